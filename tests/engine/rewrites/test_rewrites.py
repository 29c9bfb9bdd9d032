"""The shared passes, on graphs of standard ops that onnxruntime also runs as they are."""

import numpy as np
import onnx
import pytest

from opweave import formats
from opweave.compiler.compile import compile_graph
from opweave.loading.lowering import read_and_lower
from opweave.rewrites.passes import Target
from opweave.runtime.executor import Executor
from opweave.runtime.session import Settings
from tests.support.models import assert_same, floats, onnxruntime_answers, parse

X = floats(2, 6, 6, 3)
WEIGHTS = {
    "first": floats(8, 3, 3, 3) / 4,
    "bias": floats(8),
    "each": floats(8, 1, 3, 3),
    "last": floats(2, 8, 1, 1),
    "slopes": floats(8, seed=1),
    "image": floats(6, 1, 8),
    "six": np.float32(6),
    "zero": np.float32(0),
    "rim": np.int64([0, 1, 2, 0, 0, 0, 1, 0]),
    "one": np.int64([1]),
    "four": np.int64([4]),
    "hw": np.int64([1, -2]),
    "step": np.float32(0.05),
    "middle": np.uint8(100),
    "order": np.int64([7, 0, 1, 1, 2, 3, 4, 5]),
}
BETWEEN_LAYERS = {
    "elementwise": "c = Mul(a, image)  b = Max(c, slopes, a)",
    "prelu": "b = PRelu(a, slopes)",
    "clipped sum": "c = Add(a, a)  b = Clip(c, zero, six)",
    "sigmoid": "b = Sigmoid(a)",
    "pad": "b = Pad(a, rim)",
    "pad with a value": "b = Pad(a, rim, six)",
    "slice": "b = Slice(a, one, four, one)",
    "split and concat": "c, d = Split <axis = -1, num_outputs = 2> (a)  b = Concat <axis = 3> (d, c)",
    "gather": "b = Gather <axis = 3> (a, order)",
    "squeeze and excite": "c = ReduceMean(a, hw)  b = Mul(a, c)",
    "shape": "s = Shape <start = -1> (a)  c = Cast <to = 1> (s)  b = Div(a, c)",
    "quantised": """c = Clip(a, zero, six)  q = QuantizeLinear(c, step, middle)
        d = DequantizeLinear(q, step, middle)  b = Pad(d, rim)""",
}


def two_layers(between):
    text = f"""g (float[n, 6, 6, 3] x) => (float[n, h, w, 2] y) {{
        x1 = Transpose <perm = [0, 3, 1, 2]> (x)
        x2 = Conv <pads = [1, 1, 1, 1]> (x1, first, bias)
        a = Transpose <perm = [0, 2, 3, 1]> (x2)
        {between}
        y1 = Transpose <perm = [0, 3, 1, 2]> (b)
        y2 = Conv <group = 8, pads = [1, 1, 1, 1]> (y1, each)
        y3 = Conv(y2, last)
        y = Transpose <perm = [0, 2, 3, 1]> (y3)
    }}"""
    return parse(text, **WEIGHTS)


def run_lowered(lowered, feeds):
    return Executor(compile_graph(lowered.graph, lowered.opsets), Settings()).run(["y"], feeds)[0]


def rewritten(model, target, tmp_path):
    onnx.save(model, tmp_path / "m.onnx")
    return read_and_lower(tmp_path / "m.onnx", formats.ONNX, formats.Selection(), target)


@pytest.mark.parametrize("block", [0, 8, 16])
@pytest.mark.parametrize("between", BETWEEN_LAYERS)
def test_answers_stay_and_inner_transposes_go(between, block, tmp_path):
    model = two_layers(BETWEEN_LAYERS[between])
    lowered = rewritten(model, Target(channel_block=block), tmp_path)
    got = run_lowered(lowered, {"x": X})
    assert_same(got, onnxruntime_answers(model, {"x": X})["y"], rtol=1e-4, atol=1e-4)
    assert [node.op for node in lowered.graph.nodes].count("Transpose") == 2


@pytest.mark.parametrize(("between", "gone"), [("pad", "Pad"), ("quantised", "Pad"), ("prelu", "PRelu")])
def test_ops_without_a_blocked_kernel_become_convolutions(between, gone, tmp_path):
    lowered = rewritten(two_layers(BETWEEN_LAYERS[between]), Target(channel_block=16), tmp_path)
    assert gone not in {node.op for node in lowered.graph.nodes}


@pytest.mark.parametrize(("between", "channels"), [("sigmoid", 16), ("gather", 8)])
def test_channels_are_widened_only_where_convolutions_alone_see_them(between, channels, tmp_path):
    lowered = rewritten(two_layers(BETWEEN_LAYERS[between]), Target(channel_block=16), tmp_path)
    assert next(node for node in lowered.graph.nodes if node.op == "Conv").inputs[1].shape == (channels, 3, 3, 3)
