"""The rewrites for onnxruntime's blocked layout and integer kernels, against onnxruntime on the plain model."""

import numpy as np
import pytest

from opweave.rewrites.passes import Target
from tests.engine.rewrites.test_rewrites import rewritten, run_lowered
from tests.support.models import assert_same, floats, onnxruntime_answers, parse

WEIGHTS = {
    "first": floats(20, 3, 3, 3) / 4,
    "same": floats(20, 20, 1, 1) / 4,
    "bias": floats(20),
    "to24": floats(24, 20, 1, 1) / 4,
    "to40": floats(40, 20, 1, 1) / 4,
    "from24": floats(5, 24, 1, 1) / 4,
    "from40": floats(5, 40, 1, 1) / 4,
    "one": floats(1, 20, 3, 3) / 4,
    "by4": np.int64([0, 0, 0, 0, 0, 4, 0, 0]),
    "by20": np.int64([0, 0, 0, 0, 0, 20, 0, 0]),
    "in_front": np.int64([0, 4, 0, 0, 0, 0, 0, 0]),
    "twice": np.float32([1, 1, 2, 2]),
    "low": np.float32(-0.5),
    "high": np.float32(1),
}
GATE = "p = GlobalAveragePool(a) q = Conv(p, same) g = Sigmoid(q) m = Mul(g, a)"
# What follows the first convolution, and the ops that it becomes.
BODIES = {
    "shortcut within a block": ("b = Conv(a, to24) p = Pad(a, by4) s = Add(p, b) y = Conv(s, from24)", "Conv Add Conv"),
    "shortcut past a block": (
        "b = Conv(a, to40) p = Pad(a, by20) s = Add(b, p) y = Conv(s, from40)",
        "Conv Conv Add Conv",
    ),
    "shortcut whose spare channels are not zero": (
        "h = Sigmoid(a) b = Conv(h, to24) p = Pad(h, by4) s = Add(p, b) y = Conv(s, from24)",
        "Sigmoid Conv Conv Add Conv",
    ),
    "shortcut padded in front": ("b = Conv(a, to24) p = Pad(a, in_front) y = Add(p, b)", "Conv Pad Add"),
    "shortcut padded with ones": ("b = Conv(a, to24) p = Pad(a, by4, high) y = Add(p, b)", "Conv Pad Add"),
    "projection": ('r = Resize<mode = "linear">(a, "", twice) y = Conv(r, same, bias)', "Conv Resize"),
    "padded projection": ('r = Resize(a, "", twice) y = Conv<pads = [1, 1, 1, 1]>(r, same, bias)', "Resize Conv"),
    "gate": (f"{GATE} y = Relu(m)", "GlobalAveragePool Conv Sigmoid Resize Mul Relu"),
    "gate and shortcut": (f"{GATE} y = Add(a, m)", "GlobalAveragePool Conv Sigmoid Add Resize Mul"),
    "one channel": ("y = Conv<pads = [1, 0, 1, 2], strides = [2, 1]>(a, one)", "Conv Conv"),
    "clipped sums": (
        "b = Conv(a, same) s = Add(a, b) c = Clip(s, low, high) d = Conv(c, same, bias) t = Add(d, c) y = Clip(t, low)",
        "FusedConv FusedConv",
    ),
    "clipped sum that broadcasts": (
        "b = Conv(a, same) p = GlobalAveragePool(a) s = Add(p, b) y = Clip(s, low, high)",
        "Conv GlobalAveragePool Add Conv Clip",
    ),
}


def answer(model, x, tmp_path):
    lowered = rewritten(model, Target(channel_block=16), tmp_path)
    got = run_lowered(lowered, {"x": x})
    return got, [node for node in lowered.graph.nodes if node.op != "Identity"]


@pytest.mark.parametrize("name", BODIES)
def test_float_layers(name, tmp_path):
    (body, ops), x = BODIES[name], floats(2, 3, 8, 9)
    model = parse(f"g (float[n, 3, 8, 9] x) => (y) {{ a = Conv(x, first, bias) {body} }}", **WEIGHTS)
    got, nodes = answer(model, x, tmp_path)
    assert_same(got, onnxruntime_answers(model, {"x": x})["y"], rtol=1e-4, atol=1e-4)
    assert [node.op for node in nodes[1:]] == ops.split()


def first_layer(size, pads, strides, channels=3, count=6, side=12, by_channel=True):
    rng = np.random.default_rng(0)
    scale = np.float32(2.0 ** -rng.integers(6, 9, count) if by_channel else 2**-7)
    weights = {
        "step": np.float32(1 / 64),
        "zero": np.uint8(110),
        "w": rng.integers(-60, 60, (count, channels, size, size)).astype(np.int8),
        "w_step": scale,
        "w_zero": np.full(scale.shape, 0 if by_channel else 3, np.int8),
        "b": rng.integers(-999, 999, count).astype(np.int32),
        "b_step": scale / 64,
        "b_zero": np.zeros(scale.shape, np.int32),
    }
    text = f"""g (uint8[n, {side}, {side}, {channels}] x) => (y) {{
        t = Transpose<perm = [0, 3, 1, 2]>(x)  real = DequantizeLinear(t, step, zero)
        kernel = DequantizeLinear<axis = 0>(w, w_step, w_zero)  bias = DequantizeLinear<axis = 0>(b, b_step, b_zero)
        c = Conv<pads = {pads}, strides = {strides}>(real, kernel, bias)
        q = QuantizeLinear(c, step, zero)  y = Transpose<perm = [0, 2, 3, 1]>(q)
    }}"""
    return parse(text, **weights), rng.integers(0, 256, (2, side, side, channels)).astype(np.uint8)


@pytest.mark.parametrize(
    ("layer", "channels_seen"),
    [
        (first_layer(3, [0, 0, 1, 1], [2, 2]), 12),
        (first_layer(3, [1, 1, 1, 1], [1, 2], by_channel=False), 12),
        (first_layer(5, [1, 2, 2, 1], [2, 2], channels=2), 8),
        (first_layer(2, [0, 0, 0, 0], [2, 2]), 12),
        (first_layer(3, [0, 0, 0, 0], [2, 2]), 3),
        (first_layer(3, [0, 0, 1, 1], [2, 2], side=10), 3),
    ],
)
def test_a_quantised_first_layer_gives_the_same_integers(layer, channels_seen, tmp_path):
    got, nodes = answer(*layer, tmp_path)
    assert_same(got, onnxruntime_answers(layer[0], {"x": layer[1]})["y"])
    assert next(node for node in nodes if node.op == "Conv").inputs[0].shape[1] == channels_seen
