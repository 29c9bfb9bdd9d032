"""Where onnxruntime's binding would give a wrong answer or none, and what we rely on it for."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest

import opweave
from opweave.runtime.session import CPU, resolve_providers
from tests.support.models import assert_same, floats, save_text

both_paths = pytest.mark.parametrize("binary", [True, False], ids=["plain", "lowered"])
NARROW = [
    ("bfloat16", ml_dtypes.bfloat16, [1.5, -2, 0.25]),
    ("float8e4m3fn", ml_dtypes.float8_e4m3fn, [1.5, -2, 0.25]),
    ("float8e5m2", ml_dtypes.float8_e5m2, [1.5, -2, 0.25]),
    ("float8e8m0", ml_dtypes.float8_e8m0fnu, [1, 8, 0.25]),
    ("int4", ml_dtypes.int4, [-8, 7, -1, 2, 3]),
    ("uint4", ml_dtypes.uint4, [15, 0, 9]),
    ("int2", ml_dtypes.int2, [-2, 1, -1, 0, 1]),
    ("uint2", ml_dtypes.uint2, [3, 0, 1, 2, 3]),
]
CANCELLED_RUN = """
import sys, threading, opweave
from opweave.runtime.cancel import Cancellation
model, cancellation = opweave.load(sys.argv[1]), Cancellation()
threading.Timer(0.05, cancellation.cancel).start()
with cancellation:
    model.run({"n": 2**60, "x": 1})
"""


@pytest.mark.parametrize("file", ["m.onnx", "m.onnxtxt"])
@pytest.mark.parametrize(("name", "dtype", "values"), NARROW, ids=[name for name, *_ in NARROW])
def test_narrow_types_as_inputs_and_as_inner_outputs(tmp_path, file, name, dtype, values):
    code = getattr(onnx.TensorProto, name.upper())
    text = f"""g ({name}[n, 3] x) => (z) {{
        wide = Cast<to = 1>(x)  narrow = Cast<to = {code}>(wide)  z = Cast<to = 1>(narrow)
    }}"""
    model = opweave.load(save_text(tmp_path / file, text, opset=25), outputs=["wide", "narrow"])
    x = np.float32([values, values[::-1], values]).T
    answers = model.run({"x": x.astype(dtype)})
    assert_same(answers["wide"], x, 0, 0)
    assert_same(answers["narrow"], x.astype(dtype), 0, 0)


@both_paths
@pytest.mark.parametrize("dtype", [object, "S"])
def test_bytes_in_a_sequence_are_text(load_text, binary, dtype):
    model = load_text("g (seq(string[n]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }", binary=binary)
    assert model.run({"s": [np.array([b"ab", b"c"], dtype)]})["y"].tolist() == ["ab", "c"]
    with pytest.raises(opweave.InputError, match="'s' is a sequence"):
        model.run({"s": ["ab"]})


@both_paths
def test_big_endian_arrays_in_a_sequence(load_text, binary):
    model = load_text("g (seq(float[n]) s) => (y) { y = ConcatFromSequence<axis = 0>(s) }", binary=binary)
    assert_same(model.run({"s": [np.array([1, 2], ">f4")]})["y"], np.float32([1, 2]))


@both_paths
def test_optional_text_may_be_left_out(load_text, binary):
    model = load_text("g (optional(string[n]) s) => (y) { y = OptionalHasElement(s) }", binary=binary)
    assert [model.run(feeds)["y"] for feeds in ({}, {"s": [b"a"]})] == [False, True]


@both_paths
def test_any_layout_goes_in_and_answers_are_the_callers_own(load_text, binary):
    model = load_text("g (float[a, b] x) => (x, y, w) <float[1] w = {3}> { y = Identity(x) }", binary=binary)
    x = floats(4, 6)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    for given in x, x.T, x[::-1, ::2], np.broadcast_to(x[0], (3, 6)), unaligned:
        wanted = {"x": given.copy(), "y": given.copy(), "w": np.float32([3])}
        for name, answer in model.run({"x": given}).items():
            assert_same(answer, wanted[name], 0, 0)
            answer[...] = 0
        assert_same(given, wanted["x"], 0, 0)


@pytest.mark.parametrize("file", ["m.onnx", "m.onnxtxt"])
@pytest.mark.parametrize(
    "body",
    ["(bool on, float a) {}", "(bool on, float b) { k = Size(a)  b = Cast<to = 1>(k) }"],
    ids=["empty", "folded"],
)
def test_a_loop_whose_body_has_nothing_to_run_can_be_cancelled(tmp_path, file, body):
    text = f'g (int64 n, float x) => (y) {{ y = Loop<body = turn (int64 i, bool on, float a) => {body}>(n, "", x) }}'
    path = save_text(tmp_path / file, text)
    assert_same(opweave.load(path).run({"n": 3, "x": 1})["y"], np.float32(1))
    # In a process of its own, since nothing else could end the loop if this fails.
    child = subprocess.run([sys.executable, "-c", CANCELLED_RUN, path], capture_output=True, text=True, timeout=120)
    assert "InputError: Loop" in child.stderr and "terminate" in child.stderr


def test_a_provider_under_two_names_counts_once():
    assert resolve_providers(["cpu", CPU]) == [CPU]


def test_an_error_from_a_lambda_has_no_cpp_location(load_text):
    text = 'g (string[n] s) => (y) { y = StringNormalizer<case_change_action = "LOWER", locale = "absent">(s) }'
    with pytest.raises(opweave.ModelError, match="initialization: Failed to construct locale with name:absent"):
        load_text(text)
