"""Tensors whose size is a value. Each is held against the limit before anything is allocated."""

import numpy as np

from opweave.builder.op import cast, op
from opweave.families import sizes
from opweave.families.arithmetic import is_integer
from opweave.families.sizes import Size
from opweave.graph.ir import Value


def fill(shape: Value, value: Value) -> Value:
    return op.Expand(value, sizes.allowed_shape(sizes.longs(shape)))


def broadcast_to(x: Value, shape: Value) -> Value:
    """Broadcast `x` to exactly this shape. ONNX's Expand alone would also grow the shape to fit `x`."""
    if shape.const is not None and (y := fill(shape, x)).shape == tuple(shape.const.tolist()):
        return y
    lengths, rank = sizes.longs(shape), op.Size(op.Shape(x))
    lengths = sizes.require(lengths, op.Less(op.Size(lengths), rank), "its shape has fewer axes than its input")
    padded = op.Concat(lengths * 0 + 1, op.Shape(x), axis=0)
    own = op.Slice(padded, op.Shape(op.Shape(x)), op.Shape(padded))
    fits = op.Or(op.Equal(own, lengths), op.Equal(own, 1))
    lengths = sizes.require(lengths, op.Not(fits), "its input does not broadcast to its shape")
    checked, listed = fill(lengths, x), sizes.listed(shape)
    return checked if listed is None else sizes.sized(checked, listed)


def full_like(x: Value, value: Value) -> Value:
    y = op.Expand(value, op.Shape(x))
    if y.const is None:
        y.shape = x.shape
    return y


def zeros_like(x: Value) -> Value:
    return full_like(x, x.builder.constant(np.zeros((), x.dtype)))


def tile(x: Value, multiples: Value) -> Value:
    counts = sizes.longs(multiples)
    if counts.const is None:
        shape = cast(op.Shape(x), np.float64) * cast(counts, np.float64)
        counts = sizes.within_limit(counts, shape)
    return op.Tile(x, counts)


def number_range(start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (sizes.reshape(value, []) for value in (start, limit, delta))
    delta = sizes.require(delta, op.Equal(delta, 0), "its step is 0")
    if is_integer(start):
        span, step = cast(limit, np.float64) - cast(start, np.float64), cast(delta, np.float64)
        return op.Range(start, limit, sizes.within_limit(delta, op.Max(op.Ceil(span / step), 0)))
    # The count is worked out in the tensor's own precision, where ONNX would use doubles.
    count = op.Ceil((limit - start) / delta)
    count = op.Where(op.Less(count, 0), 0, count)
    count = sizes.within_limit(cast(count, np.int64), cast(count, np.float64))
    return start + cast(sizes.count_to(start, count), start.dtype) * delta


def linear_space(start: Value, stop: Value, count: Size) -> Value:
    first, last = (cast(sizes.reshape(value, []), np.float64) for value in (start, stop))
    step = (last - first) / cast(sizes.scalar(start, sizes.larger(count - 1, 1)), np.float64)
    return cast(first + cast(sizes.count_to(start, sizes.allowed_count(count)), np.float64) * step, start.dtype)
