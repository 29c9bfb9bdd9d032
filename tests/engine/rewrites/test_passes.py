"""Each pass alone: it changes the graph that it is meant for, and onnxruntime's answer to the file stays."""

import numpy as np
import onnx
import pytest

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Quantization
from opweave.rewrites.passes import PASSES, Target
from opweave.rewrites.quantized.integers import fold_float_weights
from tests.support.models import assert_same, floats, onnxruntime_answers, save_text
from tests.support.passes import after_passes

EVERYTHING = Target(channel_block=16, served=True, packing=True, int8=True)
RANDOM = np.random.default_rng(0)
WEIGHTS = {
    "w": floats(12, 3, 3, 3),
    "same": floats(12, 12, 1, 1),
    "each": floats(12, 1, 1),
    "vector": floats(8),
    "square": floats(8, 8),
    "wide": floats(8, 512) / 100,
    "halves": np.float32(floats(8, 512, dtype=np.float16)),
    "signed": RANDOM.integers(-128, 128, (8, 4), np.int8),
    "small": RANDOM.integers(-60, 60, (4, 3, 2, 2), np.int8),
    "rim": np.int64([0, 0, 1, 2, 0, 0, 1, 0]),
    "rows": np.int64([24, 8]),
    "shape": np.int64([1, 12, 1, 1]),
    "first": np.int64(0),
    "middle": np.uint8(128),
    **{name: np.float32(number) for name, number in {"zero": 0, "three": 3, "six": 6, "step": 1 / 32}.items()},
}
IMAGE, TOKENS = "float[1, 3, 8, 8] x", "float[n, s, 8] x, int64[n, s] mask"
FEEDS = {
    IMAGE: {"x": floats(1, 3, 8, 8)},
    TOKENS: {"x": floats(2, 3, 8), "mask": np.int64([[1, 1, 0], [1, 1, 1]])},
    "uint8[2, 8] x": {"x": RANDOM.integers(0, 100, (2, 8), np.uint8)},
    "uint8[1, 8, 8, 3] x": {"x": RANDOM.integers(0, 256, (1, 8, 8, 3), np.uint8)},
}
QUANTIZED_CONV = """t = Transpose <perm = [0, 3, 1, 2]> (x)
    d = DequantizeLinear(t, step, middle)  k = DequantizeLinear(small, step, nought)
    c = Conv <strides = [2, 2]> (d, k)  y = QuantizeLinear(c, step, middle)"""
# For each pass: the inputs and nodes of a graph, and an op with how many of it the graph must then have.
CASES = {
    "prune": (IMAGE, "unread = Neg(x)  y = Abs(x)", "Neg", 0),
    "keep_first_token": (TOKENS, "h = MatMul(x, square)  y = Gather <axis = 1> (h, first)", "Slice", 1),
    "pack": (TOKENS, "y = MatMul(x, square)", "NonZero", 1),
    "sink_transposes": (
        IMAGE,
        "a = Transpose <perm = [0, 2, 3, 1]> (x)  b = Relu(a)  y = Transpose <perm = [0, 3, 1, 2]> (b)",
        "Transpose",
        0,
    ),
    "exact_log_sigmoids": (IMAGE, "s = Sigmoid(x)  y = Log(s)", "Softplus", 1),
    "keep_integers": (
        IMAGE,
        """q = QuantizeLinear(x, step, middle)  d = DequantizeLinear(q, step, middle)  r = Reshape(d, rows)
        y = QuantizeLinear(r, step, middle)""",
        "DequantizeLinear",
        0,
    ),
    "fold_moved_constants": (IMAGE, "a = Conv(x, w)  b = Reshape(each, shape)  y = Add(a, b)", "Reshape", 0),
    "fuse_hard_sigmoids": (
        IMAGE,
        "a = Conv(x, w)  s = Add(a, three)  c = Clip(s, zero, six)  y = Div(c, six)",
        "Clip",
        0,
    ),
    "fold_pads": (IMAGE, "p = Pad(x, rim)  y = Conv(p, w)", "Pad", 0),
    "fold_affine": (IMAGE, "a = Conv(x, w)  y = Mul(a, each)", "Mul", 0),
    "vectors_as_columns": (IMAGE, "y = MatMul(x, vector)", "Squeeze", 1),
    "stay_blocked": (IMAGE, "a = Conv(x, w)  g = GlobalAveragePool(a)  h = Conv(g, same)  y = Mul(a, h)", "Resize", 1),
    "prelus_as_convolutions": (IMAGE, "a = Conv(x, w)  y = PRelu(a, each)", "Conv", 3),
    "shifts_as_convolutions": (IMAGE, "a = Conv(x, w)  m = Mul(a, each)  y = Add(m, each)", "Conv", 2),
    "widen_channels": (IMAGE, "a = Conv(x, w)  y = Conv(a, same)", (12, 16, 1, 1), 1),
    "widen_pixels": ("uint8[1, 8, 8, 3] x", QUANTIZED_CONV, (4, 3, 2, 2), 0),
    "fuse_clipped_sums": (IMAGE, "a = Conv(x, w)  b = Conv(a, same)  s = Add(a, b)  y = Clip(s, zero)", "FusedConv", 1),
    "clips_after_convolutions": (IMAGE, "a = Conv(x, w)  s = Add(a, a)  y = Clip(s, zero, six)", "Conv", 2),
    "quantize_products": (IMAGE, "y = MatMul(x, wide)", "MatMulIntegerToFloat", 1),
    "make_weights_unsigned": ("uint8[2, 8] x", "y = MatMulInteger(x, signed)", "int8", 0),
    "restore_float16_weights": (IMAGE, "y = MatMul(x, halves)", "float16", 1),
}
# These are tested below, in test_exported.py and in test_workarounds.py.
ELSEWHERE = {"fold_float_weights", "record_shapes", "use_builtin_locale", "make_loops_cancellable"}


@pytest.mark.parametrize("each", [each for each in PASSES if each.name not in ELSEWHERE], ids=lambda each: each.name)
def test_a_pass_alone(tmp_path, each):
    """What is counted may also be the shape or the dtype of a constant."""
    inputs, nodes, counted, count = CASES[each.name]
    file = save_text(tmp_path / "m.onnx", f"g ({inputs}) => (y) {{ {nodes} }}", **WEIGHTS, nought=np.int8(0))
    onnx.shape_inference.infer_shapes_path(file)

    def found(model):
        constants = [value for value in model.graph.captures() if value.const is not None]
        return [*model.ops, *(fact for value in constants for fact in (value.shape, value.dtype.name))].count(counted)

    model = after_passes(file, each.function, target=EVERYTHING)
    assert found(after_passes(file)) != found(model) == count
    want = onnxruntime_answers(file, FEEDS[inputs])["y"]
    assert_same(model.run(FEEDS[inputs])["y"], want, 1e-4, 2e-3 if each.name == "quantize_products" else 1e-4)


def test_fold_float_weights_alone():
    """Only lowering notes which integers a value was dequantised from, so this graph is not read from a file."""
    stored = Value(const=np.int8([[-3, 5]]), quantization=Quantization.of(0.5, 1, np.int8))
    x, real, y = Value(), Value(stored=stored), Value()
    graph = Graph([x], [y], [Node("", "DequantizeLinear", [stored], [real]), Node("", "MatMul", [x, real], [y])])
    fold_float_weights(graph)
    (product,) = graph.nodes
    assert_same(product.inputs[1].const, np.float32([[-2, 2]]))
