"""Ops that read or write where indices say. An index counts from the front, and one out of range is an error."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.families.shapes import pad
from opweave.families.sizes import Size, count_to, expand, extent, extents, require, reshape, vector
from opweave.graph.ir import Value
from opweave.graph.types import Array

Combiner = Literal["none", "add", "mul", "max", "min"]


def _as_indices(indices: Value) -> Value:
    """Indices as int64, with a negative one as an error. ONNX would count it from the end."""
    if indices.dtype is None or indices.dtype.kind not in "iu":
        raise TypeError(f"its indices are {indices}, not integers")
    indices = cast(indices, np.int64)
    return require(indices, op.Less(indices, 0), "an index is negative")


def gather(data: Value, indices: Value, axis: int, batch_dims: int = 0) -> Value:
    """Gather along an axis. The first `batch_dims` axes are batch axes, shared by the data and the indices."""
    if not batch_dims:
        return op.Gather(data, _as_indices(indices), axis=axis)
    axis, batch = data.axis(axis), range(batch_dims)
    if not 0 < batch_dims <= min(axis, indices.rank):
        raise ValueError(f"it has {batch_dims} batch axes, with axis {axis} and indices {indices}")
    data = op.Transpose(data, perm=[*batch, axis, *range(batch_dims, axis), *range(axis + 1, data.rank)])
    y = op.GatherND(data, op.Unsqueeze(_as_indices(indices), [-1]), batch_dims=batch_dims)
    rest = indices.rank + axis - batch_dims
    return op.Transpose(
        y, perm=[*batch, *range(indices.rank, rest), *range(batch_dims, indices.rank), *range(rest, y.rank)]
    )


def gather_nd(data: Value, indices: Value) -> Value:
    return op.GatherND(data, _as_indices(indices))


def flat_indices(indices: Value, shape: Sequence[Size]) -> Value:
    """Coordinates [..., len(shape)] as a vector of positions in a flat tensor of that shape."""
    indices = _as_indices(op.Reshape(indices, [-1, len(shape)]))
    indices = require(indices, op.GreaterOrEqual(indices, vector(indices, shape)), "an index is out of range")
    strides = [sizes.product(shape[axis + 1 :]) for axis in range(len(shape))]
    return op.ReduceSum(indices * vector(indices, strides), [1], keepdims=0)


def scatter_nd(indices: Value, updates: Value, shape: Sequence[Size], filler: Any, combiner: Combiner) -> Value:
    """A tensor of fillers, combined with the updates at the coordinates along the last axis of `indices`."""
    depth, shape = indices.size(-1), sizes.bounded(shape)
    rows = flat_indices(indices, shape[:depth])
    return reshape(_scatter_rows(rows, updates, sizes.product(shape[:depth]), shape[depth:], filler, combiner), shape)


def segment_reduce(data: Value, ids: Value, count: Size, combiner: Combiner) -> Value:
    """Combine the slices that share an id. A negative id drops its slice, and an empty segment is the identity."""
    assert data.dtype is not None
    limits: Any = np.finfo(data.dtype) if data.dtype.kind == "f" else np.iinfo(data.dtype)
    identity = {"add": 0, "mul": 1, "max": limits.min, "min": limits.max}[combiner]
    rows, inner, spare = op.Reshape(cast(ids, np.int64), [-1]), extents(data)[ids.rank :], sizes.scalar(ids, count)
    rows = require(rows, op.GreaterOrEqual(rows, spare), "a segment id is not below the number of segments")
    combined = _scatter_rows(op.Where(op.Less(rows, 0), spare, rows), data, count + 1, inner, identity, combiner)
    return reshape(op.Slice(combined, [0], [-1]), [count, *inner])


def sorted_segment_count(ids: Value) -> Value:
    """How many segments there are, for ids that may not be negative or fall."""
    padded = op.Pad(cast(ids, np.int64), [1, 0])
    falls = op.Less(op.Slice(padded, [1], [np.iinfo(np.int64).max]), op.Slice(padded, [0], [-1]))
    ends = require(cast(ids, np.int64) + 1, falls, "its segment ids are negative or not sorted")
    return op.ReduceMax(op.Pad(ends, [1, 0]), keepdims=0)


def _scatter_rows(rows: Value, updates: Value, count: Size, inner: Sequence[Size], filler: Any, combiner: str) -> Value:
    # onnxruntime's ScatterND shares its updates among threads, which race where an index repeats.
    shape = [extent(rows, 0), sizes.product(inner)]
    filler = filler if isinstance(filler, Value) else updates.builder.constant(np.array(filler, updates.dtype))
    base, at = expand(filler, sizes.bounded([count, shape[1]])), expand(op.Unsqueeze(rows, [1]), shape)
    return op.ScatterElements(base, at, reshape(updates, shape), reduction=combiner)


def update_slice(x: Value, update: Value, starts: Sequence[Size]) -> Value:
    """`x` with a block overwritten. A start is moved as far as it takes for the block to fit."""
    room = [whole - part for whole, part in zip(extents(x), extents(update), strict=True)]
    room = [sizes.checked(n, sizes.less(n, 0), "the update is larger than the tensor") for n in room]
    before = [sizes.smaller(sizes.larger(start, 0), n) for start, n in zip(starts, room, strict=True)]
    after = [n - start for start, n in zip(before, room, strict=True)]
    inside = pad(expand(x.builder.constant(np.uint8(1)), extents(update)), before, after)
    return sizes.sized(op.Where(cast(inside, bool), pad(update, before, after), x), extents(x))


def one_hot(indices: Value, depth: Size, on: Value, off: Value, axis: int) -> Value:
    """One-hot encoding, in which an index outside [0, depth) gives `off` for every class."""
    fixed = None if indices.shape is None else sizes.known(extents(indices))
    count = sizes.allowed_count(depth, op.Size(indices) if fixed is None else math.prod(fixed))
    spread = op.Unsqueeze(cast(indices, np.int64), [axis])
    classes = reshape(count_to(indices, count), [depth, *[1] * (spread.rank - 1 - spread.axis(axis))])
    return op.Where(op.Equal(spread, classes), on, off)


def with_diagonal(matrices: Value, diagonal: Value) -> Value:
    """[..., rows, columns] with their main diagonals replaced."""
    rows, columns = extent(matrices, -2), extent(matrices, -1)
    on_it = op.Equal(op.Unsqueeze(count_to(matrices, rows), [1]), count_to(matrices, columns))
    longer = pad(diagonal, [0] * diagonal.rank, [*[0] * (diagonal.rank - 1), rows - extent(diagonal, -1)])
    return op.Where(on_it, op.Unsqueeze(longer, [-1]), matrices)


def top_k(x: Value, k: Size) -> list[Value]:
    """The largest along the last axis and their int64 indices, best first, ties in input order."""
    if k == 0:
        # ONNX's shape inference refuses a TopK with this k.
        nothing = op.Slice(x, [0], [0], [-1])
        return [nothing, cast(nothing, np.int64)]
    return multi_op(2).TopK(x, vector(x, [k]))


def unique(x: Value) -> tuple[Value, Value]:
    """The distinct values in order of first appearance, and where each element is among them."""
    values, _, places, _ = multi_op(4).Unique(x, sorted=0)
    return values, sizes.sized(places, extents(x))


def bucketize(x: Value, boundaries: Sequence[float]) -> Value:
    """How many of the sorted boundaries are not above each element, as int32."""
    if list(boundaries) != sorted(boundaries) or any(map(math.isnan, boundaries)):
        raise ValueError("its boundaries are not sorted")
    x = x if x.dtype == np.float64 else cast(x, np.float32)
    above = op.Less(op.Unsqueeze(x, [-1]), np.array([*boundaries, -np.inf], x.dtype))
    return len(boundaries) - op.ReduceSum(cast(above, np.int32), [-1], keepdims=0)


def diagonal_matrices(diagonal: Value) -> Value:
    side = extent(diagonal, -1)
    allowed = sizes.allowed_count(side, sizes.product(extents(diagonal)))
    zeros = expand(diagonal.builder.constant(np.zeros((), diagonal.dtype)), [allowed, allowed])
    return with_diagonal(sizes.sized(zeros, [side, side]), diagonal)


def diagonal_of(matrices: Value) -> Value:
    *batch, rows, columns = extents(matrices)
    places = count_to(matrices, sizes.smaller(rows, columns)) * (columns + 1)
    return op.Gather(reshape(matrices, [*batch, rows * columns]), places, axis=-1)


def nth_element(x: Value, n: Size, from_largest: bool) -> Value:
    """The element that would be at place `n` if the last axis were sorted. That axis is dropped."""
    n = sizes.checked(n, sizes.less(sizes.smaller(n, extent(x, -1) - 1 - n), 0), "its n is outside the last axis")
    result, rule = typed(x.dtype, x.shape and x.shape[:-1]), "n -> n" if len(x.shape or ()) > 1 else None
    return call(_nth, [x, sizes.scalar(x, n)], result, from_largest=from_largest, rows=rule)[0]


def _nth(x: Array, n: Array, *, from_largest: bool) -> Array:
    place = -1 - n.item() if from_largest else n.item()
    return np.partition(x, place)[..., place].copy()


def in_top_k(scores: Value, targets: Value, k: Size) -> Value:
    """Whether each row's target is among its k best scores. It is not if it is no class, or a score is not finite."""
    return call(
        _in_top_k, [scores, targets, sizes.scalar(scores, k)], typed(bool, [extent(scores, 0)]), rows="n, n -> n"
    )[0]


def _in_top_k(scores: Array, targets: Array, k: Array) -> Any:
    if scores.ndim != 2 or targets.shape != scores.shape[:1]:
        raise ValueError(f"its scores {list(scores.shape)} do not have a row for each of {targets.size} targets")
    nearest = targets.clip(0, scores.shape[1] - 1)
    own = scores[np.arange(len(scores)), nearest]
    # Counting packed bits is several times faster than adding up booleans.
    better = np.bitwise_count(np.packbits(scores > own[:, None], axis=1)).sum(axis=1, dtype=np.int32)
    return (nearest == targets) & np.isfinite(own) & (better < k)


def select_rows(condition: Value, a: Value, b: Value) -> Value:
    """ONNX's Where, but a vector of conditions picks whole rows."""
    by_rows = condition.rank == 1 and a.rank > 1
    return op.Where(op.Unsqueeze(condition, list(range(1, a.rank))) if by_rows else condition, a, b)


def sparse_to_dense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    dense_shape = sizes.entries(sizes.allowed_shape(sizes.longs(shape)))
    indices = reshape(indices, [-1, len(dense_shape)])
    return scatter_nd(indices, expand(values, [extent(indices, 0)]), dense_shape, reshape(default, []), "none")
