"""Which models may batch."""

import re

import numpy as np
import pytest

from opweave import ModelError
from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.config.pbtxt import read_spec
from tests.support.models import save_text

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, float big = {1000}, int64 first = {0}, int64 last = {-1},
    int64[1] back = {-2}, int64[1] flat = {-1}, int64[1] end = {9223372036854775807}, float[2, 2] w = {1, 2, 3, 4}>"""
# Only a neighbour with large values would show in the answer.
BOUNDED = "d = Max(m, big)  y = Div(x, d)"

# Padding the first axis is beyond the proof, and here it shifts the rows.
SWAPS_LARGE_ROWS = """p = Concat <axis = 0> (flat, one)  m = Pad(x, p, "", zero)  y = Max(m, big)"""


@pytest.fixture(params=["model.onnx", "model.onnxtxt"])
def decision(request, tmp_path):
    def judge(inputs, nodes, config="", outputs="y"):
        save_text(tmp_path / request.param, f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {nodes} }}")
        (tmp_path / "config.pbtxt").write_text(config)
        return load_and_check(read_spec(tmp_path), tmp_path, Settings()).decision

    return judge


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n, 4] x", "y = Softmax(x)"),
        ("float[n, 4] x", "y = Log(x)"),
        ("float[n, 4] x", "t = Transpose(x)  s = ReduceSum(t, zero)  y = Transpose(s)"),
        ("int64[n] x", "y = Neg(x)"),
        ("float[n, 4] x", "y = Slice(x, zero, end, zero)"),
        ("float[n, 4] x", "y = Gather <axis = 1> (x, first)"),
        ("int64[n, 9] x", "e = Gather(w, x)  h = MatMul(e, w)  y = ReduceSum(h, back)"),
        ("float[n, 4] x", "u = Unsqueeze(x, flat)  y = ReduceSum(u, back)"),
        ("string[n, 1] x", "y = StringConcat(x, x)"),
        ("float[n, 1, h, w] x", "y = MaxPool <kernel_shape = [20, 20]> (x)"),
        ("float[n, 4] x", "y = Greater(x, big)"),
        ("int64[n, 4] x", "z = Sub(x, x)  y = Div(x, z)"),
    ],
)
def test_models_that_batch(decision, inputs, nodes):
    assert decision(inputs, nodes).merger


@pytest.mark.parametrize(
    ("inputs", "nodes", "reason"),
    [
        ("float[2, 4] x", "y = Relu(x)", "input 'x' has no free first axis"),
        ("float[n, 4] x, float k", "y = Mul(x, k)", "input 'k' has no free first axis"),
        ("float[n, 4] x", "y = Transpose(x)", "output 'y' has no free first axis"),
        ("float[n, 4] x", "y = Softmax <axis = 0> (x)", "Softmax.* works across the rows$"),
        ("float[n, 4] x", f"m = ReduceMax(x, back)  {BOUNDED}", "ReduceMax.* across the rows"),
        ("float[n, 4] x", f"f = Reshape(x, flat)  m = Gather(f, first)  {BOUNDED}", "Gather.* across the rows"),
        ("float[n, 4] x", f"m = Slice(x, zero, one, zero)  {BOUNDED}", "Slice.* across the rows"),
        ("float[n, 4] x", f"t = Transpose(x)  r = ReduceMax(t, one)  m = Transpose(r)  {BOUNDED}", "ReduceMax"),
        ("float[n, 4] x", "y = CumSum(x, first)", "CumSum.* across the rows"),
        ("float[n, 4] x", "y = Gemm <transB = 1> (x, x)", "Gemm.* each row with every other"),
        ("float[n, 4] x", "y = Concat <axis = 0> (x, x)", "Concat.* not followed; .* `batching` to `on`"),
        ("float[n, 4] x", "y, s, z = DynamicQuantizeLinear(x)", "DynamicQuantizeLinear.* one scale"),
        ("float[n, 4] x", "s = Size(x)  c = Cast <to = 1> (s)  y = Add(x, c)", "Size.* number of rows as a value"),
    ],
)
def test_models_that_do_not(decision, inputs, nodes, reason):
    found = decision(inputs, nodes)
    assert found.merger is None
    assert re.search(reason, found.reason), found.reason


def test_the_comparison_can_overrule_the_config_on_the_models_own_data(decision, tmp_path):
    assert decision("float[n, 1] x", SWAPS_LARGE_ROWS, "dynamic_batching {}").merger
    np.savez(tmp_path / "io.npz", **{"in:x": np.float32([[5], [2000], [7]])})
    assert "'y' differs" in decision("float[n, 1] x", SWAPS_LARGE_ROWS, "dynamic_batching {}").reason


def test_so_it_can_on_the_warm_up_data(decision, tmp_path):
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup/large").write_bytes(np.float32(2000).tobytes())
    sample = 'model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 %s } } }'
    config = "max_batch_size: 4 dynamic_batching {} " + sample % "zero_data: true" + sample % 'input_data_file: "large"'
    assert decision("float[n, 1] x", SWAPS_LARGE_ROWS, config).merger is None


def test_padding_needs_a_mask_that_works(decision):
    inputs = "float[n, s] x, float[n, s] attention_mask"
    assert decision(inputs, "k = Mul(x, attention_mask)  y = ReduceSum(k, one)").merger.padding
    for ignores_the_mask in "y = ReduceMean(x, one)", "y = Gather <axis = 1> (x, last)":
        found = decision(inputs, ignores_the_mask)
        assert found.merger.padding is None and "equal lengths only" in found.reason
    assert decision("float[n, s] x", "y = ReduceSum(x, one)").merger.padding is None


def test_the_config_vouches_for_what_is_unknown_and_not_for_what_mixes(decision):
    def mode(word):
        return f'parameters {{ key: "batching" value {{ string_value: "{word}" }} }}'

    unknown = "d = Concat <axis = 0> (x, x)  a, b = Split <num_outputs = 2> (d)  y = Add(a, b)"
    assert decision("float[n, 4] x", unknown, "max_batch_size: 8").merger is None
    for config in mode("on"), "max_batch_size: 8 dynamic_batching {}":
        assert "its config says so" in decision("float[n, 4] x", unknown, config).reason
        assert decision("float[n, 4] x", f"m = ReduceMax(x, zero)  {BOUNDED}", config).merger is None
    for config in mode("off"), "max_batch_size: 0":
        assert decision("float[n, 4] x", "y = Relu(x)", config).merger is None
    with pytest.raises(ModelError, match="not auto, on or off"):
        decision("float[n, 4] x", "y = Relu(x)", mode("maybe"))
    with pytest.raises(ModelError, match="cannot batch: input 'x' has no free first axis"):
        decision("float[2, 4] x", "y = Relu(x)", mode("on"))


@pytest.mark.parametrize(
    ("inputs", "nodes", "alone"),
    [
        ("float[n, s] x, float[n, s] mask", "k = Mul(x, mask)  y = ReduceSum(k, one)", True),
        ("float[n, 2] x, float[n, 2] mask", "k = Mul(x, mask)  y = ReduceMax(k, one)", True),
        ("float[n, 2] x, float[n, 2] other", "y = Mul(x, other)", False),
    ],
)
def test_floats_that_the_proof_does_not_cover_run_alone(decision, inputs, nodes, alone):
    merger, second = decision(inputs, nodes).merger, inputs.split()[-1]
    for value in -1e9, np.nan, np.inf, -3e38:
        group, _, _ = merger.classify({"x": np.float32([[1, value]]), second: np.ones((1, 2), "f")})
        assert (group is None) == (alone and value != -1e9)


def test_a_request_that_replaces_a_weight_runs_alone(tmp_path):
    """Two such gains, joined, would scale the two columns of both requests."""
    text = "g (float[n, 2] x, float[k] gain) => (y) { y = Mul(x, gain) }"
    save_text(tmp_path / "model.onnx", text, gain=np.float32([2]))
    entries = '{ name: "x" data_type: TYPE_FP32 dims: [-1, 2] }, { name: "gain" data_type: TYPE_FP32 dims: -1 }'
    (tmp_path / "config.pbtxt").write_text(f"input [{entries}]")
    merger, x = load_and_check(read_spec(tmp_path), tmp_path, Settings()).decision.merger, np.ones((1, 2), "f")
    assert merger.classify({"x": x})[0] is not None
    assert merger.classify({"x": x, "gain": np.float32([3])})[0] is None
