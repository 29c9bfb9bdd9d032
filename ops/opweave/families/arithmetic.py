"""Arithmetic and reductions that ONNX has no single op for."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.quantization import round_half_away
from opweave.families import sizes
from opweave.families.shapes import for_axis, slice_axes
from opweave.families.sizes import require
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array

MOST_WINDOW_CELLS = 4096


def is_integer(x: Value) -> bool:
    return x.dtype is not None and x.dtype.kind in "iu"


def divide(a: Value, b: Value) -> Value:
    """Division in which integers round towards zero. Dividing an integer by zero is an error."""
    if not is_integer(b) or (b.const is not None and (b.const > 0).all()):
        return a / b
    b = require(b, op.Equal(b, 0), "an integer is divided by zero")
    if b.dtype is not None and b.dtype.kind == "u":
        return a / b
    # Dividing the lowest integer by -1 overflows, which would crash the process.
    sign = 1 - 2 * cast(op.Equal(b, -1), b.dtype)
    return a / (b * sign) * sign


def floor_divide(a: Value, b: Value) -> Value:
    if not is_integer(a):
        return op.Floor(a / b)
    whole = divide(a, b)
    return whole - cast(_signs_differ(a - whole * b, b), a.dtype)


def floor_modulo(a: Value, b: Value) -> Value:
    """The remainder that has the sign of `b`."""
    rest = a - divide(a, b) * b if is_integer(a) else op.Mod(a, b, fmod=1)
    return op.Where(_signs_differ(rest, b), rest + b, rest)


def _signs_differ(rest: Value, b: Value) -> Value:
    return op.And(op.Not(op.Equal(rest, 0)), op.Xor(op.Less(rest, 0), op.Less(b, 0)))


def power(a: Value, b: Value) -> Value:
    """`a` to the power `b`. int64 runs in NumPy, because onnxruntime would lose digits by using doubles."""
    y = op.Pow(a, b)
    return (
        a.builder.call(Kernel(_whole_power, rows="elementwise"), [a, b], {}, [y])[0]
        if a.dtype == b.dtype == np.int64
        else y
    )


def _whole_power(a: Array, b: Array) -> Array:
    # A negative power is a fraction that rounds to 0, unless the base is 1 or -1.
    return np.where((b < 0) & (np.abs(a) != 1), 0, a ** np.where(b < 0, b & 1, b))


def shift_right(x: Value, bits: Value) -> Value:
    """An arithmetic shift, by an amount that is held within the type's width."""
    assert x.dtype is not None
    bits = cast(op.Clip(cast(bits, np.int64), 0, 8 * x.dtype.itemsize - 1), np.uint64)
    # Flipping a negative number's bits before and after brings ones in from the left.
    flips = cast(op.Less(x, 0), np.int64) * -1
    shifted = op.BitShift(cast(op.BitwiseXor(cast(x, np.int64), flips), np.uint64), bits, direction="RIGHT")
    return cast(op.BitwiseXor(cast(shifted, np.int64), flips), x.dtype)


def sign_bit(x: Value) -> Value:
    """Whether a float is negative, or is minus zero."""
    return op.Or(op.Less(x, 0), op.Less(op.Reciprocal(x), 0))


def atan2(y: Value, x: Value) -> Value:
    rise, run = op.Abs(y), op.Abs(x)
    # The angle is also defined where the ratio is NaN: for 0/0 and inf/inf.
    angle = op.Atan(op.Where(op.Equal(rise, run), op.Sign(rise), rise / run))
    angle = op.Where(sign_bit(x), math.pi - angle, angle)
    return angle * (1 - 2 * cast(sign_bit(y), y.dtype))


def fake_quantize(x: Value, low: float, high: float, bits: int, narrow: bool) -> Value:
    """Round to the steps of a range, which is first nudged so that zero is a step."""
    if not (low < high and 2 <= bits <= 16):
        raise ValueError(f"it cannot divide [{low}, {high}] by {bits} bits")
    first, last = np.float32(narrow), np.float32(2**bits - 1)
    scale = (np.float32(high) - np.float32(low)) / (last - first)
    zero = np.floor(np.clip(first - np.float32(low) / scale, first, last) + np.float32(0.5))
    low, high = float((first - zero) * scale), float((last - zero) * scale)
    return round_half_away((op.Clip(x, low, high) - low) * float(1 / scale)) * float(scale) + low


def reduce(reduction: Callable[..., Value], x: Value, axes: Value, keep_dims: bool) -> Value:
    """One of ONNX's Reduce ops. An axis may be listed twice, and with none the tensor stays as it is."""
    if x.shape == () or axes.shape == (0,):
        return x
    if x.dtype == bool:
        return cast(reduce(reduction, cast(x, np.uint8), axes, keep_dims), bool)
    listed: Any = op.Reshape(cast(axes, np.int64), [-1])
    if listed.const is not None and x.shape is not None:
        listed = sorted(set(map(x.axis, listed.const.tolist())))
    return reduction(x, listed, keepdims=keep_dims, noop_with_empty_axes=1 if axes.const is None else None)


def exact_sum(x: Value, axes: Any, **attributes: Any) -> Value:
    """ReduceSum that is exact for int64. onnxruntime adds as doubles, so each number is split into three parts."""
    if x.dtype != np.int64:
        return op.ReduceSum(x, axes, **attributes)
    base = 1 << 22
    upper = x / base
    top = upper / base
    high, middle, low = (op.ReduceSum(part, axes, **attributes) for part in (top, upper - top * base, x - upper * base))
    return (high * base + middle) * base + low


def exact_product(x: Value, axes: Any, **attributes: Any) -> Value:
    """ReduceProd. onnxruntime multiplies integers as doubles, so an int64 goes to NumPy."""
    y = op.ReduceProd(x, axes, **attributes)
    if x.dtype != np.int64:
        return y
    operands = [x, axes if isinstance(axes, Value) else x.builder.constant(axes)]
    return x.builder.call(Kernel(_product), operands, {"keep": bool(attributes.get("keepdims", 1))}, [y])[0]


def _product(x: Array, axes: Array, *, keep: bool) -> Any:
    return x.prod(tuple({range(x.ndim)[axis] for axis in axes.tolist()}), keepdims=keep)


def mean(x: Value, axes: Value, keep_dims: bool) -> Value:
    """The mean of integers rounds towards zero."""
    if is_integer(x):
        total = reduce(exact_sum, cast(x, np.int64), axes, keep_dims)
        return cast(total / op.Max(op.Size(x) / op.Max(op.Size(total), 1), 1), x.dtype)
    listed = None if axes.const is None or x.shape is None or x.rank != 4 else set(map(x.axis, axes.const.flat))
    if listed == {1, 2} and x.dtype == np.float32:
        # Written as a pooling op, the mean keeps onnxruntime's fast memory layout and can use its integer kernel.
        pooled = op.GlobalAveragePool(channels_first(x, 4))
        return channels_last(pooled, 4) if keep_dims else op.Flatten(pooled)
    return reduce(op.ReduceMean, x, axes, keep_dims)


def reduce_windows(
    combine: Callable[[Value, Value], Value],
    x: Value,
    initial: Value,
    window: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Value:
    """Combine the cells of each window that fits, one axis at a time, and then the initial value."""
    if not len(window) == len(strides) == len(dilations) == x.rank:
        raise ValueError(f"it needs a size, a stride and a dilation for each axis of {x}")
    if min(itertools.chain(window, strides, dilations), default=1) < 1 or sum(window) > MOST_WINDOW_CELLS:
        raise ValueError(f"its window must be positive, with sizes that add up to at most {MOST_WINDOW_CELLS}")
    for axis, (size, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
        room = sizes.larger(sizes.extent(x, axis) - (size - 1) * dilation, 0)
        cells = [slice_axes(x, {axis: (at, at + room, stride)}) for at in range(0, size * dilation, dilation)]
        x = functools.reduce(combine, cells)
    return combine(x, initial)


def as_real(x: Value) -> Value:
    """Integers and booleans as float32."""
    return cast(x, np.float32) if x.dtype is not None and x.dtype.kind in "iub" else x


def fake_quantize_between(x: Value, low: Value, high: Value, bits: int, narrow: bool, by_inverse: bool) -> Value:
    """`fake_quantize` with the bounds as tensors.

    `by_inverse` multiplies by 1 / step, which rounds some ties differently from dividing by the step.
    """
    if not 2 <= bits <= 16:
        raise ValueError(f"it has {bits} bits, and takes 2 to 16")
    first, last, low, high = int(narrow), 2**bits - 1, cast(low, x.dtype), cast(high, x.dtype)
    low = require(low, op.Greater(low, high), "its minimum is above its maximum")
    span = high - low
    scale = span / (last - first)
    zero = op.Floor(op.Clip(first - low / scale, first, last) + 0.5)
    low, high = (first - zero) * scale, (last - zero) * scale
    shifted = op.Min(op.Max(x, low), high) - low
    steps = op.Floor((shifted * ((last - first) / span) if by_inverse else shifted / scale) + 0.5)
    return op.Where(op.Equal(span, 0), 0, steps * scale + low)


def softplus(x: Value) -> Value:
    """log(1 + exp(x)). ONNX's Softplus has no float64 kernel, and its reference implementation overflows."""
    return op.Softplus(x) if x.dtype == np.float32 else op.Max(x, 0) + op.Log(1 + op.Exp(-op.Abs(x)))


def add_bias(x: Value, bias: Value, channels_first: bool) -> Value:
    """Add one number to each channel. The channels are on axis 1, or else on the last."""
    if x.shape and bias.shape is not None:
        misfit = sizes.extent(x, 1 if channels_first else -1) - sizes.product(sizes.extents(bias))
        broken, message = sizes.less(0, misfit * misfit), "its bias does not have one number for each channel"
        if broken is True:
            raise ValueError(message)
        bias = bias if isinstance(broken, bool) else require(bias, broken, message)
    if channels_first or bias.shape is None or bias.rank != 1:
        bias = op.Reshape(bias, [-1, *[1] * (x.rank - 2 if channels_first else 0)])
    return x + cast(bias, x.dtype)


def squared_difference(a: Value, b: Value) -> Value:
    difference = a - b
    return difference * difference


def index_of(best: Callable[..., Value], x: Value, axis: sizes.Size) -> Value:
    """ONNX's ArgMax or ArgMin along an axis, which is dropped."""
    x = cast(x, np.uint8) if x.dtype == bool else x
    return for_axis(x, axis, lambda x, axis: [best(x, axis=axis, keepdims=0)])[0]


def selu(x: Value) -> Value:
    """SELU that is also exact in float64. ONNX's Selu holds its two constants as float32."""
    if x.dtype != np.float64:
        return op.Selu(x)
    return op.Where(op.Less(x, 0), (op.Exp(x) - 1) * 1.6732632423543772, x) * 1.0507009873554805


def extreme(reduction: Callable[..., Value], x: Value, axes: Value, keep_dims: bool) -> Value:
    """ReduceMax or ReduceMin that passes a NaN on. Whether onnxruntime's does depends on where the NaN is."""
    y = reduce(reduction, x, axes, keep_dims)
    if x.dtype is None or x.dtype.kind != "f":
        return y
    total = reduce(op.ReduceL1, x, axes, keep_dims)
    return op.Where(op.IsNaN(total), total, y)


def mean_or_nan(x: Value, axes: Value, keep_dims: bool) -> Value:
    """`mean`, but that of no floats is NaN, where onnxruntime's is 0."""
    y = mean(x, axes, keep_dims)
    lengths = [None] if axes.const is None or not x.shape else [x.shape[x.axis(axis)] for axis in axes.const.flat]
    if is_integer(x) or all(isinstance(length, int) and length for length in lengths):
        return y
    if axes.const is None or not x.shape:
        return op.Where(op.Equal(op.Size(x), 0), math.nan, y)
    # Only the sizes of those axes count, so that the answer for one row plainly does not depend on the others.
    shortest = op.Min(*(op.Gather(op.Shape(x), np.int64(x.axis(axis))) for axis in axes.const.flat))
    return op.Where(op.Equal(shortest, 0), math.nan, y)
