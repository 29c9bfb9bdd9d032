"""Ops that Paddle-Lite's `opt` adds, and Paddle's simulated quantisation."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.precision import to_int8, to_steps
from opweave.dialects.paddle.schema import Values, operator
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value


@operator("io_copy", "io_copy_once", shares="Input")
def io_copy(Input: Value) -> Value:
    return Input


@operator("layout", "layout_once", shares="Input")
def layout(Input: Value, *, kernel: str = "") -> Value:
    """OpenCL's and Metal's image layouts leave the logical tensor alone."""
    if kernel.endswith("nchw2nhwc") and Input.rank == 4:
        return channels_last(Input, 4)
    return channels_first(Input, 4) if kernel.endswith("nhwc2nchw") and Input.rank == 4 else Input


@operator("calib", "calib_once", shares="Input")
def calib(Input: Value, *, scale: float = 1, kernel: str = "") -> Value:
    """A device's float16 stays float32 here."""
    target = kernel.rpartition("_to_")[2] if "_to_" in kernel else "fp32" if Input.dtype == np.int8 else "int8"
    if target == "int8":
        return to_int8(Input, scale)
    if Input.dtype == np.int8:
        return cast(Input, np.float32) * scale
    return cast(Input, target if target in ("int32", "int64") else np.float32)


@operator(runs="refused")
def graph_op(Inputs: Values = (), Weight: Value | None = None) -> Value:
    raise ValueError(
        "it holds a model compiled for a Huawei NPU, which has no meaning on a CPU. Export for the CPU: serve the "
        "Paddle model itself, or run `opt` on it with --valid_targets=arm or x86"
    )


def _largest(bits: int) -> int:
    return (1 << bits - 1) - 1


def _steps(x: Value, scale: Value, bits: int, round_type: int) -> Value:
    inverse = 1 / op.Where(op.LessOrEqual(scale, 1e-30), scale + 1e-6, scale)
    steps, largest = x * (inverse * _largest(bits)), _largest(bits)
    return to_steps(steps, largest) if round_type else op.Clip(op.Round(steps), -largest - 1, largest)


@operator("fake_quantize_range_abs_max", "fake_quantize_moving_average_abs_max", gives="Out OutScale", shares="X")
def fake_quantize(X: Value, InScale: Value, *, bit_length: int = 8, round_type: int = 1) -> Values:
    return _steps(X, InScale, bit_length, round_type), InScale


@operator(gives="Out OutScale", shares="X")
def fake_quantize_dequantize_moving_average_abs_max(
    X: Value, InScale: Value, *, bit_length: int = 8, round_type: int = 1
) -> Values:
    return _steps(X, InScale, bit_length, round_type) * InScale / _largest(bit_length), InScale


@operator(gives="Out OutScale", shares="X")
def fake_quantize_dequantize_abs_max(X: Value, *, bit_length: int = 8, round_type: int = 1) -> Values:
    scale = op.Reshape(op.ReduceMax(op.Abs(X)), [1])
    return _steps(X, scale, bit_length, round_type) * scale / _largest(bit_length), scale


@operator(gives="Out OutScale", shares="X")
def fake_channel_wise_quantize_dequantize_abs_max(
    X: Value, *, bit_length: int = 8, round_type: int = 1, quant_axis: int = 0
) -> Values:
    scale = op.ReduceMax(op.Abs(X), [axis for axis in range(X.rank) if axis != quant_axis])
    return _steps(X, scale, bit_length, round_type) * scale / _largest(bit_length), op.Reshape(scale, [-1])


@operator(shares="X")
def fake_dequantize_max_abs(X: Value, Scale: Value, *, max_range: float) -> Value:
    return cast(X, Scale.dtype) * Scale / max_range


def _along(scales: Value, x: Value, axis: int) -> Value:
    return op.Reshape(scales, [-1, *[1] * (x.rank - 1 - axis)] if axis >= 0 else np.zeros(0, np.int64))


@operator(shares="X")
def fake_channel_wise_dequantize_max_abs(
    X: Value, Scales: Values, *, quant_bits: Sequence[int] = (8,), quant_axis: int = 0, x_num_col_dims: int = 1
) -> Value:
    """One scale is that of weights. Two are those of a product's weights and of its input."""
    x = cast(X, Scales[0].dtype)
    if len(Scales) == 1:
        return x * _along(Scales[0], x, quant_axis) / _largest(quant_bits[0])
    scales = _along(Scales[0], x, x_num_col_dims) * Scales[1]
    return x * (scales / (_largest(quant_bits[0]) * _largest(quant_bits[1])))


@operator(gives="Y", shares="X")
def quantize_linear(
    X: Value,
    Scale: Value,
    *,
    quant_axis: int = 0,
    bit_length: int = 8,
    round_type: int = 0,
    only_observer: bool = False,
) -> Value:
    return X if only_observer else _steps(X, _along(Scale, X, quant_axis), bit_length, round_type)


@operator(gives="Y", shares="X")
def dequantize_linear(
    X: Value, Scale: Value, *, quant_axis: int = 0, bit_length: int = 8, only_observer: bool = False
) -> Value:
    return X if only_observer else cast(X, Scale.dtype) * _along(Scale, X, quant_axis) / _largest(bit_length)
