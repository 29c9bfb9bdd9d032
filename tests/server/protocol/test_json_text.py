"""Large JSON, held against the standard library's reader."""

import json
import math
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opweave.kernels import HAS_C
from opweave_server.protocol import json_text
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.json_text import Misfit, Numbers, dump_array, parse

pytestmark = pytest.mark.skipif(not HAS_C, reason="without the C kernels, documents are read whole")
PADDING = " " * 5000
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | st.text('ab"\\[]{},é'),
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.text('k"\\,', max_size=2), inner, max_size=4),
    max_leaves=40,
)


def numbers(text):
    found = parse(f"[{PADDING}{text}]".encode(), keeps_numbers=True)
    assert type(found) is Numbers
    return found


def plain(value):
    if type(value) is Numbers:
        return value.as_list()
    if type(value) is dict:
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if type(value) is list else value


@pytest.fixture(scope="module")
def in_pieces():
    """Reads even a short document in pieces, and never whole."""

    def read(text, piece):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_text, "_PIECE_BYTES", piece)
            patch.setattr(json_text, "_MOST_READ_WHOLE", 0)
            return plain(parse(text.encode(), keeps_numbers=True))

    return read


@settings(max_examples=300, derandomize=True, deadline=None)
@given(VALUES, st.integers(1, 200), st.sampled_from([None, 0, 40]))
def test_pieces_add_up_to_the_document(in_pieces, value, piece, indent):
    assert in_pieces(json.dumps(value, indent=indent), piece) == value


@settings(max_examples=500, derandomize=True, deadline=None)
@given(VALUES, st.integers(1, 30), st.integers(0, 1000), st.sampled_from(["", *'[]{},:"\\ 1']))
def test_a_damaged_document_is_refused_or_read_as_the_standard_library_does(in_pieces, value, piece, at, wrong):
    text = json.dumps([value, value])
    text = text[: at % len(text)] + wrong + text[at % len(text) + 1 :]
    try:
        expected = json.loads(text, parse_int=lambda digits: int(digits) if len(digits) < 19 else None)
    except ValueError:
        with pytest.raises(BadRequest, match="not valid JSON"):
            in_pieces(text, piece)
    else:
        if expected == json.loads(text) and ("Infinity" in text or "inf" not in str(expected)):
            assert in_pieces(text, piece) == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_rounded_as_python_rounds_them(dtype):
    random = np.random.default_rng(0)
    floats = random.standard_normal(20_000).astype(np.float32)
    half_way = (floats.astype(float) + np.nextafter(floats, np.float32(9)).astype(float)) / 2
    spread = random.standard_normal(20_000) * 10.0 ** random.integers(-50, 37, 20_000)
    texts = [f"{value:{form}}" for form in ("", ".18e", ".16g", ".25f") for value in [*half_way, *spread]]
    texts += ["0", "-0.0", "1E2", "1e+2", "5e-324", "1e-999", "0e999", "0.00000000000000000000001", "9007199254740993"]
    texts += ["1.00000000000000011102230246251565404236316680908203125" + tail for tail in ("", "0" * 900 + "1")]
    expected = np.array(list(map(float, texts))).astype(dtype)
    assert numbers(",".join(texts)).as_array(np.dtype(dtype)).tobytes() == expected.tobytes()


def test_words_and_whole_numbers():
    floats = numbers("NaN, -Infinity,Infinity").as_array(np.dtype("f"))
    np.testing.assert_array_equal(floats, [math.nan, -math.inf, math.inf])
    signed = numbers("-9223372036854775808,9223372036854775807,-0,3.0,1e3").as_array(np.dtype("q"))
    assert signed.tolist() == [-(2**63), 2**63 - 1, 0, 3, 1000]
    assert numbers("18446744073709551615").as_array(np.dtype("Q")).tolist() == [2**64 - 1]
    assert struct.pack("f", 3.4028235e38) == numbers("3.4028235e38").as_array(np.dtype("f")).tobytes()


@pytest.mark.parametrize(
    ("code", "text"),
    [
        *(("q", text) for text in ("9223372036854775808", "-9223372036854775809", "1.5", "1e16", "Infinity")),
        *(("Q", text) for text in ("-1", "18446744073709551616")),
        ("f", "3.4028236e38"),
    ],
)
def test_a_number_that_does_not_fit_is_named(code, text):
    with pytest.raises(Misfit) as caught:
        numbers(f"1,2,{text},4").as_array(np.dtype(code))
    assert (caught.value.index, caught.value.text) == (2, text)


@pytest.mark.parametrize(
    "text",
    ["", "1,", ",1", "1 2", "01", "1.", ".5", "+1", "-", "1e", "-NaN", "Na", "[1],2", "1,[2]", "[1],[2,3]", "[]"],
)
def test_only_valid_rectangles_are_arrays(text):
    assert numbers(text).as_array(np.dtype("f")) is None


def test_nesting_gives_the_shape():
    expected = np.arange(6000).reshape(2, 1, 3, 1000)
    found = parse(json.dumps({"x": expected.tolist()}, indent=1).encode(), keeps_numbers=True)["x"]
    np.testing.assert_array_equal(found.as_array(np.dtype("q")), expected, strict=True)


def test_too_many_values_are_refused():
    with pytest.raises(BadRequest, match="more than 4194304 JSON values"):
        parse(b"[%snull]" % (b"null," * json_text.MOST_VALUES))


@pytest.mark.parametrize("shape", [(40_000,), (3, 20_000), (9000, 2, 3), (1, 2, 17_000)])
def test_an_array_written_in_pieces(shape):
    array = np.arange(math.prod(shape)).reshape(shape)
    assert json.loads(dump_array(array, lambda piece: json.dumps(piece.tolist()).encode())) == array.tolist()
