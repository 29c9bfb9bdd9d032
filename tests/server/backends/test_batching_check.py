"""Which models may batch."""

import re

import numpy as np
import pytest

from opweave import ModelError
from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import examine
from opweave_server.config.pbtxt import read_spec
from tests.support.models import save_text

CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, float big = {1000}, int64 first = {0}, int64 last = {-1},
    int64[1] back = {-2}, int64[1] flat = {-1}, int64[1] end = {9223372036854775807}, float[2, 2] w = {1, 2, 3, 4}>"""
# Only a neighbour with large values would show in the answer.
BOUNDED = "d = Max(m, big)  y = Div(x, d)"


@pytest.fixture(params=["model.onnx", "model.onnxtxt"])
def verdict(request, tmp_path):
    def judge(inputs, nodes, config="", outputs="y"):
        save_text(tmp_path / request.param, f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {nodes} }}")
        (tmp_path / "config.pbtxt").write_text(config)
        return examine(read_spec(tmp_path), tmp_path, Settings()).verdict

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
        ("float[n, 4] x", "s = Shape(x)  t = ReduceMin(s)  u = Mul(t, zero)  c = Cast <to = 1> (u)  y = Add(x, c)"),
    ],
)
def test_models_that_batch(verdict, inputs, nodes):
    assert verdict(inputs, nodes).merger


@pytest.mark.parametrize(
    ("inputs", "nodes", "reason"),
    [
        ("float[2, 4] x", "y = Relu(x)", "input 'x' has no free first axis"),
        ("float[n, 4] x, float k", "y = Mul(x, k)", "input 'k' has no free first axis"),
        ("float[n, 4] x", "y = Transpose(x)", "output 'y' has no free first axis"),
        ("float[n, 4] x", "y = Softmax <axis = 0> (x)", "'y' differs"),
        ("float[n, 4] x", "m = ReduceMax(x, zero)  d = Max(m, big)  y = Div(x, d)", "ReduceMax.* mixes rows"),
        (
            "int64[n, 16] x",
            "t = Transpose(x)  a = Concat <axis = 0> (zero, one)  m = ReduceMax(t, a)  y = Sub(m, x)",
            "differs|mixes",
        ),
        (
            "int64[n, 16] x",
            "t = Transpose(x)  k = ReduceMax(t, one)  m = ReduceMax(k, zero)  y = Sub(m, x)",
            "'y' differs",
        ),
        ("float[n, 4] x", f"m = ReduceMax(x, back)  {BOUNDED}", "ReduceMax.* mixes rows"),
        ("float[n, 2] x", f"h = MatMul(x, w)  m = ReduceMax(h, back)  {BOUNDED}", "ReduceMax.* mixes rows"),
        ("float[n, 4] x", f"f = Reshape(x, flat)  m = Gather(f, first)  {BOUNDED}", "Gather.* mixes rows"),
        ("float[n, 4] x", f"m = Slice(x, zero, one, zero)  {BOUNDED}", "Slice.* mixes rows"),
        ("float[n, 4] x", f"t = Transpose(x)  r = ReduceMax(t, one)  m = Transpose(r)  {BOUNDED}", "'y' differs"),
        (
            "float[n, 4] x, float[n, 4] mask",
            "t = Transpose(mask)  m = Gather <axis = 1> (t, first)  y = Mul(x, m)",
            "'y' differs",
        ),
        ("float[n, 4] x", "y = CumSum(x, first)", "'y' differs"),
        ("float[n, 4] x", "y = Gemm <transB = 1> (x, x)", "'y' differs"),
        ("float[n, 4] x", "y = Concat <axis = 0> (x, x)", "8 rows for 4 rows"),
        ("float[n, 4] x", "y, s, z = DynamicQuantizeLinear(x)", "DynamicQuantizeLinear.* mixes rows"),
        ("float[n, 4] x", "m = ReduceMax(x)  d = Max(m, big)  y = Div(x, d)", "ReduceMax.* mixes rows"),
        ("float[n, 4] x", "y = Greater(x, big)", "all alike"),
        ("int64[n, 4] x", "z = Sub(x, x)  y = Div(x, z)", "rejects the trial data"),
    ],
)
def test_models_that_do_not(verdict, inputs, nodes, reason):
    found = verdict(inputs, nodes)
    assert found.merger is None
    assert re.search(reason, found.reason), found.reason


def test_the_models_own_data_is_used(verdict, tmp_path):
    np.savez(tmp_path / "io.npz", **{"in:x": np.float32([[5], [2000], [7]])})
    assert verdict("float[n, 1] x", "y = Greater(x, big)").merger


def test_so_is_its_warm_up_data(verdict, tmp_path):
    (tmp_path / "warmup").mkdir()
    (tmp_path / "warmup/large").write_bytes(np.float32(2000).tobytes())
    sample = 'model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 %s } } }'
    config = "max_batch_size: 4 " + sample % "zero_data: true" + sample % 'input_data_file: "large"'
    assert verdict("float[n, 1] x", "y = Greater(x, big)", config).merger


def test_padding_needs_a_mask_that_works(verdict):
    inputs = "float[n, s] x, float[n, s] attention_mask"
    assert verdict(inputs, "k = Mul(x, attention_mask)  y = ReduceSum(k, one)").merger.padding
    for ignores_the_mask in "y = ReduceMean(x, one)", "y = Gather <axis = 1> (x, last)":
        found = verdict(inputs, ignores_the_mask)
        assert found.merger.padding is None and "equal lengths only" in found.reason
    assert verdict("float[n, s] x", "y = ReduceSum(x, one)").merger.padding is None


def test_the_config_has_the_last_word(verdict):
    def mode(word):
        return f'parameters {{ key: "batching" value {{ string_value: "{word}" }} }}'

    assert verdict("float[n, 4] x", "y = Softmax <axis = 0> (x)", mode("on")).merger
    for config in mode("off"), "max_batch_size: 0":
        assert verdict("float[n, 4] x", "y = Relu(x)", config).merger is None
    with pytest.raises(ModelError, match="not auto, on or off"):
        verdict("float[n, 4] x", "y = Relu(x)", mode("maybe"))
    with pytest.raises(ModelError, match="cannot batch: input 'x' has no free first axis"):
        verdict("float[2, 4] x", "y = Relu(x)", mode("on"))
