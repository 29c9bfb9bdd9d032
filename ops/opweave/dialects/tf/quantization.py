"""TensorFlow's ops between real numbers and integers that stand for the steps of a range."""

from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import tf
from opweave.families import arithmetic
from opweave.graph.ir import Value
from opweave.graph.types import DType

Mode = Literal["MIN_COMBINED", "MIN_FIRST", "SCALED"]
_FLOAT32 = np.dtype(np.float32)


def _along(x: Value, axis: int, *bounds: Value) -> list[Value]:
    """The ends of a range, shaped to broadcast. An axis of -1 stands for one range for the whole tensor."""
    shape = np.array([] if axis == -1 else [-1, *[1] * (x.rank - 1 - axis)], np.int64)
    return [op.Reshape(bound, shape) for bound in bounds]


def _round_away(x: Value) -> Value:
    """C's `round`: a half goes away from zero."""
    whole = op.Floor(op.Abs(x))
    return op.Sign(x) * (whole + cast(op.GreaterOrEqual(op.Abs(x) - whole, 0.5), x.dtype))


@tf()
def Dequantize(
    x: Value,
    low: Value,
    high: Value,
    *,
    mode: Mode = "MIN_COMBINED",
    narrow_range: bool = False,
    axis: int = -1,
    dtype: DType = _FLOAT32,
) -> Value:
    limits, steps, (low, high) = np.iinfo(str(x.dtype)), cast(x, np.float32), _along(x, axis, low, high)
    if mode == "SCALED":
        scale = op.Max(low / (limits.min + narrow_range), high / limits.max) if limits.min else high / limits.max
        return cast(steps * scale, dtype)
    scale = (high - low) / (limits.max - limits.min)
    if mode == "MIN_FIRST":
        low = op.Where(op.Equal(scale, 0), low, _round_away(low / scale) * scale)
    return cast((steps - limits.min) * scale + low, dtype)


@tf()
def QuantizeV2(
    x: Value,
    low: Value,
    high: Value,
    *,
    T: DType,
    mode: Mode = "MIN_COMBINED",
    round_mode: Literal["HALF_AWAY_FROM_ZERO", "HALF_TO_EVEN"] = "HALF_AWAY_FROM_ZERO",
    narrow_range: bool = False,
    axis: int = -1,
    ensure_minimum_range: float = 0.01,
) -> list[Value]:
    """The integers, and the range that they really span: it holds 0, and is not empty."""
    least, most, rounded = np.iinfo(T).min, np.iinfo(T).max, op.Round if round_mode == "HALF_TO_EVEN" else _round_away
    margin = op.Max(op.Abs(low), op.Abs(high), 1) * ensure_minimum_range
    low = op.Min(low, 0)
    high = op.Max(high, low + margin, 0)
    if mode == "SCALED":
        least += narrow_range
        scale = _symmetric_scale(low, high, least, most)
        low, high = least / scale, most / scale
        first, last, scale = _along(x, axis, low, high, scale)
        return [cast(rounded(op.Min(op.Max(x, first), last) * scale), T), low, high]
    first, last = _along(x, axis, low, high)
    scale = (most - least) / (last - first)
    if mode == "MIN_FIRST":
        steps = rounded(x * scale) - rounded(first * scale) + least
    else:
        steps = rounded((op.Min(op.Max(x, first), last) - first) * scale + least)
    return [cast(op.Clip(steps, least, most), T), low, high]


def _symmetric_scale(low: Value, high: Value, least: int, most: int) -> Value:
    """The most steps to a unit with which both ends of the range fit."""
    largest = float(np.finfo(np.float32).max)
    from_low = op.Where(op.Greater(low * least, 0), least / low, largest)
    return op.Min(from_low, op.Where(op.Greater(high * most, 0), most / high, largest))


@tf("QuantizeAndDequantizeV4")
def QuantizeAndDequantizeV2(
    x: Value,
    low: Value,
    high: Value,
    *,
    signed_input: bool = True,
    num_bits: int = 8,
    range_given: bool = False,
    round_mode: Literal["HALF_TO_EVEN", "HALF_UP"] = "HALF_TO_EVEN",
    narrow_range: bool = False,
    axis: int = -1,
) -> Value:
    if not 0 < num_bits < 64:
        raise ValueError(f"it has {num_bits} bits")
    most = 2 ** (num_bits - signed_input) - 1
    least = narrow_range - most - 1 if signed_input else 0
    if range_given:
        low, high = _along(x, axis, low, high)
    else:
        axes = [other for other in range(x.rank) if other != axis]
        low, high = (
            extreme(x, np.array(axes, np.int64), noop_with_empty_axes=1) for extreme in (op.ReduceMin, op.ReduceMax)
        )
    scale = _symmetric_scale(low, high, least, most)
    steps = op.Min(op.Max(x, least / scale), most / scale) * scale if range_given else x * scale
    return (op.Floor(steps + 0.5) if round_mode == "HALF_UP" else op.Round(steps)) / scale


@tf("FakeQuantWithMinMaxVarsPerChannel")
def FakeQuantWithMinMaxVars(
    x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    return arithmetic.fake_quantize_between(x, low, high, num_bits, narrow_range, by_inverse=True)


@tf()
def FakeQuantWithMinMaxArgs(
    x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = (x.builder.constant(np.float32(bound)) for bound in (min, max))
    return arithmetic.fake_quantize_between(x, low, high, num_bits, narrow_range, by_inverse=True)
