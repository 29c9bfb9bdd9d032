"""Quantised tensors, for every dialect: integers to real numbers and back.

A quantised op is built as DequantizeLinear, the float op, QuantizeLinear. onnxruntime fuses that pattern into its
integer kernels, and drops the pair around ops that only move values.
"""

from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.graph.ir import Value
from opweave.graph.types import Array, Quantization

Rounding = Literal["even", "away", "down"]
"""To nearest with ties to even, to nearest with ties away from zero, or towards minus infinity."""

_QUANTIZED_BY_ONNX = tuple(map(np.dtype, (np.int8, np.uint8, np.int16, np.uint16)))


def dequantize(x: Value) -> Value:
    """The float32 numbers that a quantised value stands for. Any other value is returned as it is."""
    quantization = x.quantization
    if quantization is None:
        return x
    if len(quantization.axes) > 1 or x.dtype not in (*_QUANTIZED_BY_ONNX, np.dtype(np.int32)):
        real = (cast(x, np.float32) - quantization.zero_point.astype(np.float32)) * quantization.scale
    elif _is_held_as_uint8(quantization) and x.const is None:
        # The cast and the sum both wrap around, which together adds 128 to the signed value.
        unsigned = x.unsigned or cast(x, np.uint8) + 128
        real = _linear(op.DequantizeLinear, unsigned, _shifted(quantization))
    else:
        real = _linear(op.DequantizeLinear, x, quantization)
    real.stored = x
    return real


def real_constant(x: Value) -> Array | None:
    """The numbers of a constant, or of a dequantised one, which the builder does not fold."""
    if x.stored and x.stored.quantization and x.stored.const is not None:
        real: Array = x.stored.const.astype(np.float32)
        real -= x.stored.quantization.zero_point
        real *= x.stored.quantization.scale
        return real
    return x.const


def folded(x: Value) -> Value:
    """Dequantised weights as a plain constant, for an op that will run in floats. Any other value stays as it is."""
    real = real_constant(x) if x.stored else None
    return x if real is None else x.builder.constant(real)


def quantize(x: Value, quantization: Quantization, rounding: Rounding = "even") -> Value:
    """Real numbers as integers, rounded and saturated."""
    x = cast(x, np.float32)
    if rounding != "even" or len(quantization.axes) > 1 or quantization.dtype not in _QUANTIZED_BY_ONNX:
        result = saturate(_to_steps(x, quantization, rounding), quantization.dtype)
    elif _is_held_as_uint8(quantization):
        unsigned = _linear(op.QuantizeLinear, x, _shifted(quantization))
        result = cast(op.BitwiseXor(unsigned, 128), np.int8)
        result.unsigned = unsigned
    else:
        result = _linear(op.QuantizeLinear, x, quantization)
    result.quantization = quantization
    return result


def annotated(x: Value, quantization: Quantization) -> Value:
    """The same integers with another scale and zero point."""
    if x.dtype != quantization.dtype:
        raise TypeError(f"its result is {x}, but has a zero point of type {quantization.dtype}")
    if x.const is not None:
        return x.builder.constant(x.const, quantization)
    result = x.builder.alias(x)
    result.quantization = quantization
    return result


def saturate(x: Value, dtype: Any) -> Value:
    """Floats that are already rounded, clipped to the range of an integer type and cast to it."""
    limits = np.iinfo(dtype)
    if limits.bits > 16:
        x = cast(x, np.float64)
    # The largest int64 rounds up as a float, and would overflow on its way back.
    highest = float(limits.max) if limits.bits < 64 else float(np.nextafter(float(limits.max), 0))
    return cast(op.Clip(x, float(limits.min), highest), dtype)


def round_half_away(x: Value) -> Value:
    # floor(|x| + 0.5) is wrong for the float just below one half, where the sum rounds up.
    nearest = op.Round(x)
    return op.Where(op.Equal(op.Abs(x - nearest), 0.5), x + op.Sign(x) * 0.5, nearest)


def accumulator_bias(bias: Value | None, x: Value, weights: Value) -> Value | None:
    """The bias of a quantised product as real numbers, held as int32 steps of the product's own scale.

    onnxruntime's integer kernels add those steps without looking at their scale, so it has to be this one. An
    integer bias that has no scale is taken to be in such steps already.
    """
    if bias is None or not (x.stored and x.stored.quantization and weights.stored and weights.stored.quantization):
        return bias
    product = Quantization.of((x.stored.quantization.scale * weights.stored.quantization.scale).ravel(), 0, np.int32)
    if bias.dtype in (np.int32, np.int64):
        return dequantize(annotated(bias, Quantization.of(product.scale, 0, bias.dtype)))
    if x.stored.quantization.dtype.itemsize > 1:
        # Wider integers run in floats, and their bias may not fit int32.
        return bias
    given = bias.stored.quantization if bias.stored else None
    if bias.stored and given:
        if bias.stored.dtype == np.int32 and np.allclose(given.scale.ravel(), product.scale, rtol=1e-6, atol=0):
            return bias
        bias = (cast(bias.stored, np.float32) - given.zero_point.astype(np.float32)) * given.scale
    return dequantize(quantize(bias, product))


def _to_steps(x: Value, quantization: Quantization, rounding: Rounding) -> Value:
    steps, zero_point = x / quantization.scale, quantization.zero_point.astype(np.float32)
    if rounding == "down":
        return op.Floor(steps + zero_point)
    return (op.Round(steps) if rounding == "even" else round_half_away(steps)) + zero_point


def _is_held_as_uint8(quantization: Quantization) -> bool:
    # With int8 activations onnxruntime leaves many convolutions unfused, so between ops they are uint8.
    return quantization.dtype == np.int8 and not quantization.axes


def _shifted(quantization: Quantization) -> Quantization:
    return Quantization.of(quantization.scale, quantization.zero_point.astype(np.int16) + 128, np.uint8)


def _linear(function: Any, x: Value, quantization: Quantization) -> Value:
    shape = (-1,) if quantization.axes else ()
    axis = quantization.axes[0] if quantization.axes else None
    result: Value = function(x, quantization.scale.reshape(shape), quantization.zero_point.reshape(shape), axis=axis)
    return result
