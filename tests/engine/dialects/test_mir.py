"""MIR's ops beyond their cases: other types, quirks and mistakes, against plain loops and NumPy."""

import itertools

import numpy as np
import pytest

import opweave
from opweave.builder.registry import all_ops
from tests.support.models import assert_same, floats, save_one_op

TYPES = [np.float32, np.float64, np.int32, np.int64, np.uint8]
u8 = np.uint8


@pytest.fixture
def run(tmp_path):
    def run(op, *inputs, result=None, quantization=(), **attributes):
        file = tmp_path / "op.onnx"
        feeds = save_one_op(file, "mir", op, attributes, inputs, [result or inputs[0].dtype], quantization)
        return opweave.load(file).run(feeds)["y0"]

    return run


def numbers(dtype, *shape, seed=0):
    if np.dtype(dtype).kind == "f":
        return floats(*shape, seed=seed, dtype=dtype)
    return np.random.default_rng(seed).integers(0 if dtype is u8 else -4, 5, shape).astype(dtype)


def check(got, want, dtype):
    tolerance = 1e-12 if dtype is np.float64 else 1e-5
    assert_same(got, np.asarray(want).astype(dtype), tolerance, tolerance)


def over_windows(x, size, strides, before, after, reduce):
    """`reduce(cells)` for each window of an NHWC image. `cells` maps window positions to the pixels inside."""
    counts = [
        (n + b + a - k) // s + 1 for n, b, a, k, s in zip(x.shape[1:3], before, after, size, strides, strict=True)
    ]

    def cells(image, row, column):
        places = {
            (i, j): (row * strides[0] + i - before[0], column * strides[1] + j - before[1])
            for i, j in np.ndindex(*size)
        }
        return {at: image[r, c] for at, (r, c) in places.items() if 0 <= r < x.shape[1] and 0 <= c < x.shape[2]}

    return np.array([[[reduce(cells(image, r, c)) for c in range(counts[1])] for r in range(counts[0])] for image in x])


SPATIAL = {"strides": [2, 1], "padding_before": [1, 0], "padding_after": [1, 1]}


def test_all_39_ops_are_registered():
    assert len([name for domain, name in all_ops() if domain == "mir"]) == 39


def test_input_output_and_constant(load_text):
    model = load_text("""
        g (float[2] x) => (float[2] y, int64[3] c) {
            a = mir.input(x)
            k = mir.constant <value = float[2] {10, 20}> ()
            c = mir.constant <value = int64[3] {1, 2, 3}> ()
            b = mir.add(a, k)
            y = mir.output(b)
        }""")
    for _ in range(2):
        answers = model.run({"x": np.float32([1, 2])})
        assert_same(answers["y"], np.float32([11, 22]))
        assert_same(answers["c"], np.int64([1, 2, 3]))
        answers["c"][:] = 0


def test_edges_keep_quantisation(load_text):
    model = load_text("""
        g (uint8[2] x) => (float[2] y, uint8[2] same, float[1] k)
        <float x_scale = {0.5}, uint8 x_zero_point = {10}, float c_scale = {2}, uint8 c_zero_point = {1}> {
            a = mir.input(x)
            y = mir.dequantize(a)
            same = mir.output(a)
            c = mir.constant <value = uint8[1] {4}> ()
            k = mir.dequantize(c)
        }""")
    x = u8([12, 4])
    answers = model.run({"x": x})
    assert (answers["y"].tolist(), answers["same"].tolist(), answers["k"].tolist()) == ([1, -3], [12, 4], [6])
    assert not np.shares_memory(answers["same"], x)
    assert (model.outputs[1].scale, model.outputs[1].zero_point) == (0.5, 10)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(
    ("op", "attributes", "reference"),
    [
        ("abs", {}, np.abs),
        ("ReLU", {}, lambda x: np.maximum(x, 0)),
        ("cappedReLU", {"cap": 2}, lambda x: np.clip(x, 0, 2)),
        ("transpose", {"axis_order": [1, 0]}, np.transpose),
        ("reshape", {"shape": [-1, 2]}, lambda x: x.reshape(-1, 2)),
        ("broadcast", {"target_shape": [2, 1, 1]}, lambda x: np.stack([x, x])),
        ("slice", {"starts": [1, 2], "sizes": [-1, 1]}, lambda x: x[1:, 2:3]),
        ("reduceMean", {"reduction_dims": [1], "keep_dims": 0}, lambda x: x.mean(1)),
        (
            "pad",
            {"padding_before": [1, 0], "padding_after": [0, 2], "padding_value": 3},
            lambda x: np.pad(x, [(1, 0), (0, 2)], constant_values=3),
        ),
    ],
)
def test_unary_ops_in_every_type(run, dtype, op, attributes, reference):
    x = numbers(dtype, 3, 4)
    check(run(op, x, **attributes), reference(x), dtype)


@pytest.mark.parametrize(
    ("op", "attributes", "reference"),
    [
        ("ELU", {"alpha": 0.5}, lambda x: np.where(x < 0, 0.5 * np.expm1(x), x)),
        ("leakyReLU", {"alpha": 2}, lambda x: np.where(x < 0, 2 * x, x)),
        ("hardswish", {}, lambda x: x * np.clip(x + 3, 0, 6) / 6),
        ("sigmoid", {}, lambda x: 1 / (1 + np.exp(-x))),
        ("tanh", {}, np.tanh),
        ("softmax", {"axis": 0}, lambda x: np.exp(x) / np.exp(x).sum(0)),
    ],
)
def test_activations_keep_float64(run, op, attributes, reference):
    x = 3 * numbers(np.float64, 3, 4)
    check(run(op, x, **attributes), reference(x), np.float64)


@pytest.mark.parametrize("dtype", TYPES)
def test_binary_ops_in_every_type(run, dtype):
    a, b = numbers(dtype, 3, 4), (np.abs(numbers(dtype, 4, seed=1)) + 1).astype(dtype)
    for op, want in {"add": a + b, "sub": a - b, "mul": a * b, "div": a / b, "max": np.maximum(a, b)}.items():
        check(run(op, a, b), want, dtype)
    for op, want in {"equal": a == b, "less": a < b, "greater": a > b}.items():
        check(run(op, a, b, result=u8), want, u8)
    check(run("fullyConnected", a, b.reshape(4, 1)), a @ b.reshape(4, 1), dtype)


def test_integer_division_survives_its_two_traps(run):
    assert run("div", np.int32([-(2**31), -7]), np.int32([-1, 2])).tolist() == [-(2**31), -3]
    with pytest.raises(opweave.Error, match="divided by zero"):
        run("div", np.int32([1]), np.int32([0]))


def test_an_activation_on_integers_keeps_its_fractional_attribute(run):
    assert run("leakyReLU", np.int32([-5, 16]), alpha=0.5).tolist() == [-2, 16]


def test_int64_is_exact_beyond_float64(run):
    big = np.int64([[[[2**62 + 1], [2**62 + 2]], [[-(2**62) - 1], [2**31]]]])
    assert_same(run("ReLU", big), np.maximum(big, 0))
    assert_same(run("max", big, big[:, ::-1].copy()), np.maximum(big, big[:, ::-1]))
    assert run("maxPool2D", big, window=[2, 2]).item() == 2**62 + 2


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_convolutions_in_every_type(run, dtype):
    x, kernel, bias = numbers(dtype, 2, 5, 4, 4), numbers(dtype, 6, 3, 2, 2, seed=1), numbers(dtype, 6, seed=2)

    def grouped(cells):
        return [sum(kernel[o][at] @ pixel[o // 3 * 2 :][:2] for at, pixel in cells.items()) for o in range(6)]

    want = over_windows(x, (3, 2), *SPATIAL.values(), grouped) + bias
    check(run("conv2D", x, kernel, bias, num_groups=2, **SPATIAL), want, dtype)

    depthwise = numbers(dtype, 3, 2, 4, 2, seed=3)
    want = over_windows(
        x, (3, 2), *SPATIAL.values(), lambda c: sum(depthwise[at] * p[:, None] for at, p in c.items()).ravel()
    )
    check(run("depthwiseConv", x, depthwise, **SPATIAL), want, dtype)


def scattered(x, kernel, strides, before, size):
    y = np.zeros((len(x), *size, kernel.shape[2]), x.dtype)
    for r, c, i, j in itertools.product(*map(range, (*x.shape[1:3], *kernel.shape[:2]))):
        row, column = r * strides[0] + i - before[0], c * strides[1] + j - before[1]
        if 0 <= row < size[0] and 0 <= column < size[1]:
            y[:, row, column] += x[:, r, c] @ kernel[i, j].T
    return y


@pytest.mark.parametrize("dtype", TYPES[:4])
def test_transposed_convolution_in_every_type(run, dtype):
    x, kernel = numbers(dtype, 2, 3, 4, 3), numbers(dtype, 3, 2, 5, 3, seed=1)
    check(run("deConv2D", x, kernel, **SPATIAL), scattered(x, kernel, (2, 1), (1, 0), (5, 4)), dtype)


@pytest.mark.parametrize(("padding", "before"), [("SameUpper", (0, -1)), ("SameLower", (-1, -1))])
def test_transposed_convolution_to_a_larger_shape(run, padding, before):
    x, kernel = floats(1, 3, 3, 2), floats(1, 1, 4, 2)
    got = run("deConv2D", x, kernel, strides=[2, 3], padding_type=padding, output_shape=[1, 6, 9, 4])
    check(got, scattered(x, kernel, (2, 3), before, (6, 9)), np.float32)


@pytest.mark.parametrize("dtype", TYPES[:4])
@pytest.mark.parametrize("after", [[1, 1], [0, 3]], ids=["narrow", "wider than the window"])
def test_pooling_in_every_type(run, dtype, after):
    x, window = numbers(dtype, 2, 5, 4, 3), {"strides": [2, 4], "padding_before": [1, 1], "padding_after": after}
    for op, extra, reduce in [
        ("maxPool2D", {}, lambda cells: np.max([*cells.values()], 0)),
        ("avgPool2D", {}, lambda cells: sum(cells.values()) / 6),
        ("avgPool2D", {"include_pad": 0}, lambda cells: sum(cells.values()) / len(cells)),
    ]:
        want = over_windows(x, (3, 2), *window.values(), reduce)
        check(run(op, x, window=[3, 2], **window, **extra), want, dtype)


@pytest.mark.parametrize("size", [(2, 1), (3, 2), (7, 6)])
def test_quantised_average_rounds_half_up(run, size):
    x = np.random.default_rng(0).integers(0, 256, (2, 16, 16, 8)).astype(u8)
    count = size[0] * size[1]
    want = over_windows(x.astype(int), size, (1, 1), (1, 0), (0, 0), lambda c: (sum(c.values()) + count // 2) // count)
    quantization = dict.fromkeys(["x0", "y0"], (0.1, u8(7)))
    check(run("avgPool2D", x, window=size, padding_before=[1, 0], quantization=quantization), want, u8)


def test_quantize_rounds_ties_away_from_zero_and_saturates(run):
    x = np.float32([0.5, 1.5, 2.5, -0.5, -2.5, 0.49999997, 1e9, -np.inf])
    got = run("quantize", x, result=u8, quantization={"y0": (1, u8(10))})
    assert got.tolist() == [11, 12, 13, 9, 7, 10, 255, 0]


def test_quantised_capped_relu_truncates(run):
    got = run("cappedReLU", u8([0, 13, 17, 200]), cap=6, quantization={"x0": (0.25, u8(10)), "y0": (1, u8(1))})
    assert got.tolist() == [1, 1, 2, 7]


@pytest.mark.parametrize("scale", [1 / 256, 1 / 100])
def test_quantised_softmax_ignores_the_zero_point(run, scale):
    x = np.random.default_rng(0).integers(0, 256, (4, 9)).astype(u8)
    weights = np.exp(0.05 * x)
    want = np.minimum(np.round(weights / weights.sum(1, keepdims=True) / scale), 255).astype(u8)
    assert_same(run("softmax", x, axis=1, quantization={"x0": (0.05, u8(3)), "y0": (scale, u8(40))}), want, atol=1)


def test_quantised_dense_layer_with_leading_axes(run):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 256, (2, 3, 8)).astype(u8), rng.integers(0, 256, (2, 8, 4)).astype(u8)
    bias = np.int32([900, -900, 0, 4000])
    want = np.clip(np.round(((x - 100.0) @ (w - 120.0) + bias) * 0.0002 / 0.05) + 128, 0, 255).astype(u8)
    quantization = {"x0": (0.02, u8(100)), "x1": (0.01, u8(120)), "y0": (0.05, u8(128))}
    assert_same(run("fullyConnected", x, w, bias, quantization=quantization), want, atol=1)


def test_resize_rounds_the_size_and_floors_the_index(run):
    x = floats(1, 3, 5, 2)
    want = x[:, [0, 0, 1, 2, 2]][:, :, [0, 2, 4]]
    assert_same(run("resizeIm", x, mode="nearestNeighbor", scales=[1.0, 1.5, 0.5, 1.0]), want)


def test_squeezing_every_axis_leaves_one(run):
    assert run("squeeze", floats(1, 1)).shape == run("squeeze", floats(1, 1), dims_to_squeeze=[0, 1]).shape == (1,)


def test_zero_in_a_reshape_is_a_size(run):
    assert run("reshape", floats(3, 0), shape=[0, 5]).shape == (0, 5)


@pytest.mark.parametrize(("index", "cause"), [(-1, "an index is negative"), (3, "out of data bounds")])
def test_gather_refuses_bad_indices(load_text, index, cause):
    model = load_text("g (float[3] x, int32[1] i) => (y) { [pick] y = mir.gather <axis = 0> (x, i) }")
    with pytest.raises(opweave.InputError, match=rf"^mir.gather \(node 'pick'\): .*{cause}"):
        model.run({"x": floats(3), "i": np.int32([index])})


def test_slice_past_a_free_size_fails_the_run(load_text):
    model = load_text("g (float[n] x) => (y) { y = mir.slice <starts = [1], sizes = [2]> (x) }")
    assert model.run({"x": [1, 2, 3]})["y"].tolist() == [2, 3]
    with pytest.raises(opweave.InputError, match="past the end of axis 0"):
        model.run({"x": [1, 2]})


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("mir.ELU(x)", "attribute 'alpha' is missing"),
        ("mir.ReLU <alpha = 1.0> (x)", "no attribute 'alpha'"),
        ("mir.softmax <axis = 1.5> (x)", "'axis' is 1.5, not of type int"),
        ("mir.add(x)", r"input 1 \(b\) is missing"),
        ("mir.abs(x, x)", "at most 1 inputs"),
        ('mir.maxPool2D <data_format = "HWCN"> (x)', "not one of NHWC, NCHW"),
        ('mir.deConv2D <padding_type = "Valid"> (x, k)', "not one of Explicit"),
        ("mir.avgPool2D <include_pad = 2> (x)", "not 0 or 1"),
        ("mir.conv2D(x, k)", "3 channels, and its kernel takes 2"),
        ("mir.fullyConnected(k, k, k)", "bias only when it is quantised"),
        ("mir.slice <starts = [0, 0, 0, 2], sizes = [1, 1, 1, 2]> (x)", "past the end of axis 3"),
        ("mir.less(s, x)", "does not broadcast"),
        ("mir.quantize(x)", "no scale and zero point"),
        ("mir.dequantize(x)", "no scale and zero point"),
    ],
)
def test_mistakes_are_refused_at_load(load_text, node, cause):
    with pytest.raises(opweave.ModelError, match=rf"mir\.\w+ \(node 'y'\): .*{cause}"):
        load_text(f"g (float[1, 4, 4, 3] x, float[1, 1, 2, 2] k, float[3] s) => (y) {{ y = {node} }}")
