"""Decoding by a known layout, against the full decoder and against NumPy."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2

from opweave.kernels import HAS_C
from opweave_server.protocol import grpc_codec, http_codec
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.layouts import cut_json, cut_message
from opweave_server.protocol.request import Request
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.transport.grpc.native.framing import PREFIX, MessageReader
from tests.support.server import tensor

pytestmark = pytest.mark.skipif(not HAS_C, reason="without the C kernels every request is decoded in full")


def signature_of(datatype="FP32"):
    tensors = [TensorInfo(name, datatype, (None,)) for name in "ab"]
    return Signature("m", "1", tensors, tensors, Regions(allowed=False))


def seen(request):
    return request.id, {name: array.tolist() for name, array in request.inputs.items()}


def over_http(signature, text, binary=b""):
    body = text.encode() + binary
    http_codec.decode(request := Request(len(body)), signature, body, len(text.encode()) if binary else None)
    return seen(request)


def over_grpc(signature, data):
    message = grpc_codec.parse_by_outline(data) or grpc_codec.from_whole(service_pb2.ModelInferRequest.FromString(data))
    grpc_codec.decode(request := Request(len(data)), signature, message)
    return seen(request)


def pair(a, b, datatype="FP32", **more):
    inputs = [tensor("B", [2], datatype, "b"), tensor("A", [2], datatype, "a")]
    return json.dumps({**more, "inputs": inputs}, ensure_ascii=False).replace('"A"', a).replace('"B"', b)


@pytest.mark.parametrize(
    ("datatype", "text", "values"),
    [
        ("FP32", "[0.1, -3e38]", np.float32([0.1, -3e38]).tolist()),
        ("FP32", '[[1], ["Infinity"]]', [1, np.inf]),
        ("FP64", "[ [0.1,5e-324] ]", [0.1, 5e-324]),
        ("INT64", "[-9223372036854775808, 3.0]", [-(2**63), 3]),
        ("UINT64", "[18446744073709551615, 0]", [2**64 - 1, 0]),
    ],
)
def test_later_requests_keep_their_own_id_and_data(datatype, text, values):
    signature = signature_of(datatype)
    assert over_http(signature, pair("[1, 2]", "[3, 4]", datatype, id="one")) == ("one", {"a": [1, 2], "b": [3, 4]})
    assert over_http(signature, pair(text, "[5, 6]", datatype, id="zwö")) == ("zwö", {"a": values, "b": [5, 6]})
    assert len(signature.layouts) == 1


@pytest.mark.parametrize(
    "wrong", ["[1]", "[1, 2, 3]", "[true, 2]", "[1e39, 2]", "[1, 2,]", "[01, 2]", '["]", 2]', "[]"]
)
def test_wrong_data_gets_the_same_error_once_the_layout_is_known(wrong):
    signature, errors = signature_of(), []
    for _ in range(2):
        with pytest.raises(BadRequest) as raised:
            over_http(signature, pair(wrong, "[3, 4]"))
        errors.append(str(raised.value))
        over_http(signature, pair("[1, 2]", "[3, 4]"))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    "text",
    [
        pair("[1, 2]", "[3, 4]", parameters={"id": "not the request's"}),
        pair("[1, 2]", "[3, 4]", parameters={"data": [7, 8]}),
        pair('[7, 8], "data": [1, 2]', "[3, 4]"),
        pair('[7, 8], "d\\u0061ta": [1, 2]', "[3, 4]"),
        pair('[7, 8], "data" : [1, 2]', "[3, 4]"),
        pair("[1, 2]", "[3, 4]", id="x").replace('"x"', '"x", "id": null'),
    ],
    ids=range(6),
)
def test_a_key_in_another_place_is_not_taken_for_the_id_or_the_data(text):
    signature = signature_of()
    assert over_http(signature, text) == over_http(signature, text) == (None, {"a": [1, 2], "b": [3, 4]})


def test_binary_tensors():
    inputs = [{"name": n, "datatype": "INT16", "shape": [2], "parameters": {"binary_data_size": 4}} for n in "ab"]
    signature, text = signature_of("INT16"), json.dumps({"inputs": inputs})
    for first in 0, 10:
        binary = np.arange(first, first + 4, dtype=np.int16).tobytes()
        assert over_http(signature, text, binary)[1] == {"a": [first, first + 1], "b": [first + 2, first + 3]}
    assert signature.layouts
    with pytest.raises(BadRequest, match="1 bytes that no input"):
        over_http(signature, text, bytes(9))


def test_grpc():
    def message(*values, **more):
        inputs = [{"name": name, "datatype": "FP32", "shape": [1]} for name in "ba"]
        raw = [np.float32(value).tobytes() for value in values]
        return service_pb2.ModelInferRequest(inputs=inputs, raw_input_contents=raw, **more).SerializeToString()

    signature = signature_of()
    assert over_grpc(signature, message(1, 2, id="one")) == ("one", {"b": [1], "a": [2]})
    assert over_grpc(signature, message(3, 4)) == ("", {"b": [3], "a": [4]})
    assert len(signature.layouts) == 1
    # In protobuf the last id counts, and an unknown field is skipped.
    assert over_grpc(signature, message(5, 6, id="one") + b"\x1a\x01z\x78\x01") == ("z", {"b": [5], "a": [6]})
    for values, cause in ((1,), "no entry"), ((1, 2, 3), "3 raw_input_contents"), ((1, [2, 3]), "has 8 bytes"):
        with pytest.raises(BadRequest, match=cause):
            over_grpc(signature, message(*values))


PIECES = [b'{"id":', b'"id": "', b'"data": [', b"]", b'"', b"\\", b"1,", b"\xff", b"1," * 1100, b'"data":[1],' * 40]
PIECES += [b"\x3a", b"\x1a", b"\x0a", b"\0", b"\1", b"\x80", b"\x3a\0" * 40, b"\x0a\x80\x10" + bytes(2048)]


@given(st.lists(st.sampled_from(PIECES), max_size=6).map(b"".join))
def test_cutting_loses_no_byte_of_json_and_invents_none_of_a_message(content):
    """The pieces reach past each of the C code's fixed buffers, which `make test-sanitizers` watches."""
    if cut := cut_json(content):
        outline, given_id, texts = cut
        between = outline.replace(b"\1", f'"{given_id}"'.encode()).split(b"\0")
        assert b"".join(part for pair in zip(between, [*texts, b""], strict=True) for part in pair) == content
    if cut := cut_message(content):
        assert len(cut[0]) + sum(len(raw) + 2 for raw in cut[2]) <= len(content)


@pytest.mark.parametrize("given_id", ["", "a", "ab", "abc"])
@pytest.mark.parametrize("frame_bytes", [3, 1 << 14])
def test_a_large_raw_tensor_is_used_where_it_arrived(given_id, frame_bytes):
    a, b = np.arange(20_000, dtype=np.float32), -np.arange(30_000, dtype=np.float32)
    inputs = [{"name": name, "datatype": "FP32", "shape": x.shape} for name, x in [("a", a), ("b", b)]]
    sent = service_pb2.ModelInferRequest(id=given_id, inputs=inputs, raw_input_contents=[a.tobytes(), b.tobytes()])
    stream, reader = PREFIX.pack(0, sent.ByteSize()) + sent.SerializeToString(), MessageReader(1 << 20, "identity")
    for _ in range(2):
        for start in range(0, len(stream), frame_bytes):
            assert reader.take() is None
            reader.feed(stream[start : start + frame_bytes])
        data, _ = reader.take()
        grpc_codec.decode(request := Request(len(data)), signature_of(), grpc_codec.parse_by_outline(data))
        assert seen(request) == (given_id, {"a": a.tolist(), "b": b.tolist()})
        assert all(array.flags.aligned for array in request.inputs.values())
        # A prefix that comes in pieces gives no chance to align the message.
        assert np.shares_memory(request.inputs["b"], np.frombuffer(data, np.uint8)) or frame_bytes < PREFIX.size
