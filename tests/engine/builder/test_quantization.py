"""Quantised tensors, as every dialect gets them."""

import numpy as np
import pytest

import opweave
from opweave.exporting import convert
from opweave.formats import Selection
from tests.support.models import assert_same, onnxruntime_answers, optimized_ops, save_one_op


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(len(shape)).integers(limits.min, limits.max, shape, endpoint=True).astype(dtype)


def quantized(real, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.round(real / scale) + zero_point, limits.min, limits.max).astype(zero_point.dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32])
@pytest.mark.parametrize(
    "scale", [0.5, [[0.5], [2.0]], [[0.5, 1, 2], [4, 8, 16]]], ids=["tensor", "channel", "element"]
)
def test_requantising_rounds_to_even_and_saturates(tmp_path, dtype, scale):
    x = np.array([[5, 7, 13], [0, 100, 127]], dtype)
    zero_in, zero_out = np.full(np.shape(scale), 4, dtype), np.array(3, dtype)
    quantization = {"x0": (scale, zero_in), "y0": (1, zero_out)}
    feeds = save_one_op(tmp_path / "m.onnx", "mir", "abs", {}, [x], [dtype], quantization)
    model = opweave.load(tmp_path / "m.onnx")
    assert_same(model.run(feeds)["y0"], quantized(np.abs((x - 4.0) * scale), 1, zero_out))
    assert np.array_equal(model.inputs[0].scale, scale)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("bias_scale", [1, 3], ids=["product's scale", "another scale"])
def test_convolution_runs_in_integer_kernels(tmp_path, dtype, per_channel, bias_scale):
    x, kernel, bias = integers(dtype, 1, 4, 4, 8), integers(dtype, 3, 1, 1, 8), np.int32([5000, -7000, 90])
    middle = np.array(128 if dtype is np.uint8 else 0, dtype)
    scales = np.float32([0.01, 0.02, 0.005] if per_channel else 0.01)
    quantization = {
        "x0": (0.02, middle + 3),
        "x1": (scales.reshape(-1, 1, 1, 1), middle),
        "x2": (0.02 * scales * bias_scale, np.int32(0)),
        "y0": (0.1, middle),
    }
    feeds = save_one_op(tmp_path / "m.onnx", "mir", "conv2D", {}, [x, kernel, bias], [dtype], quantization)
    total = (x - (middle + 3.0)) @ (kernel[:, 0, 0] - middle.astype(float)).T + bias * bias_scale
    want = quantized(total * 0.02 * scales, 0.1, middle)
    assert_same(opweave.load(tmp_path / "m.onnx").run(feeds)["y0"], want, atol=1)

    convert(tmp_path / "m.onnx", tmp_path / "plain.onnx", Selection())
    ops = optimized_ops(tmp_path / "plain.onnx")
    assert "QLinearConv" in ops and "DequantizeLinear" not in ops
    assert opweave.load(tmp_path / "plain.onnx").outputs[0].scale == pytest.approx(0.1)
    if dtype is np.uint8:
        assert_same(onnxruntime_answers(tmp_path / "plain.onnx", feeds)["y0"], want, atol=1)


SCALES = "float x_scale = {0.5}, uint8 x_zero_point = {10}"


def test_ops_that_move_values_keep_the_scale(load_text):
    model = load_text(f"""g (uint8[2, 2] x) => (t, float[2, 2] y) <{SCALES}> {{
        t = mir.transpose <axis_order = [1, 0]> (x)
        y = mir.abs(t)
    }}""")
    answers = model.run({"x": np.uint8([[0, 11], [255, 10]])})
    assert_same(answers["t"], np.uint8([[0, 255], [11, 10]]))
    assert_same(answers["y"], np.float32([[5, 122.5], [0.5, 0]]))


def test_other_ops_need_a_scale_for_their_result(load_text):
    with pytest.raises(opweave.ModelError, match="result 'y' needs a scale and a zero point"):
        load_text(f"g (uint8[2] x) => (uint8[2] y) <{SCALES}> {{ y = mir.add(x, x) }}")


def test_the_names_of_a_quantize_linear_do_not_annotate_its_float_input(load_text):
    model = load_text(f"""g (float[2] a) => (y) <{SCALES}> {{
        x = mir.abs(a)
        y = QuantizeLinear(x, x_scale, x_zero_point)
    }}""")
    assert_same(model.run({"a": [-1, 2]})["y"], np.uint8([12, 14]))


def test_a_scale_must_be_positive(load_text):
    with pytest.raises(opweave.ModelError, match="scale must be positive"):
        load_text("g (uint8[2] x) => (y) <float x_scale = {0}, uint8 x_zero_point = {1}> { y = mir.dequantize(x) }")
