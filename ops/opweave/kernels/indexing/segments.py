"""Scatters, segment reductions, partitions and sets."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.rows import (
    Combiner,
    as_ids,
    check_range,
    combine_rows,
    count_ids,
    group_rows,
    number_values,
)
from opweave.kernels.limits import allowed_shape

Reduction = Literal["sum", "prod", "max", "min", "mean", "sqrt_n"]
_COMBINERS: dict[Reduction, Combiner] = {"prod": "multiply", "max": "maximum", "min": "minimum"}
_MOSTLY_EMPTY = 32


def _matrix(x: Array, leading: int) -> Array:
    return x.reshape(math.prod(x.shape[:leading]), math.prod(x.shape[leading:]))


def _rows(data: Array, ids: Array) -> Array:
    if data.shape[: ids.ndim] != ids.shape:
        raise ValueError(f"its data {list(data.shape)} do not start with the shape of its ids, {list(ids.shape)}")
    return _matrix(data, ids.ndim)


def _scattered(target: Array, depth: int, ids: Array, updates: Array, combiner: Combiner) -> Array:
    inner = target.shape[depth:]
    if updates.size != ids.size * math.prod(inner) or updates.shape[updates.ndim - len(inner) :] != inner:
        raise ValueError(f"its updates {list(updates.shape)} are not {ids.size} slices of shape {list(inner)}")
    combine_rows(_matrix(target, depth), as_ids(ids), updates.reshape(ids.size, math.prod(inner)), combiner)
    return target


def _positions(indices: Array, shape: Sequence[int]) -> Array:
    """Coordinates along the last axis, as positions among the slices that they pick."""
    if indices.ndim == 0 or not 0 < indices.shape[-1] <= len(shape):
        raise ValueError(f"its indices {list(indices.shape)} are not coordinates in the shape {list(shape)}")
    first, *others = as_ids(indices).reshape(-1, indices.shape[-1]).T
    positions: Array = first
    if others:
        check_range(first, shape[0])
    for column, size in zip(others, shape[1:], strict=False):
        check_range(column, size)
        positions = positions * np.int64(size) + column
    return positions


def scatter(x: Array, indices: Array, updates: Array, *, combiner: Combiner) -> Array:
    if x.ndim == 0:
        raise ValueError("it cannot scatter into a scalar")
    return _scattered(x.copy(), 1, indices, updates, combiner)


def scatter_nd(x: Array, indices: Array, updates: Array, *, combiner: Combiner) -> Array:
    positions = _positions(indices, x.shape)
    return _scattered(x.copy(), indices.shape[-1], positions, updates, combiner)


def scatter_into_zeros(indices: Array, updates: Array, shape: Array) -> Array:
    target = np.zeros(allowed_shape(as_ids(shape).tolist()), updates.dtype)
    positions = _positions(indices, target.shape)
    return _scattered(target, indices.shape[-1], positions, updates, "add")


def _sorted_count(ids: Array) -> int:
    if ids.size and (ids[0] < 0 or (ids[1:] < ids[:-1]).any()):
        raise ValueError("its segment ids are negative or not sorted")
    return int(ids[-1]) + 1 if ids.size else 0


def _identity(reduction: Reduction, dtype: Any) -> Any:
    if reduction not in ("max", "min"):
        return int(reduction == "prod")
    limits: Any = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return limits.min if reduction == "max" else limits.max


def segment_reduce(
    data: Array, ids: Array, count: Array | None = None, *, reduction: Reduction, drop_negative: bool = False
) -> Array:
    """Reduce the rows that share an id.

    Without a count the ids must be sorted, and the maximum or minimum of an empty segment is 0.
    """
    rows, flat = _rows(data, ids), as_ids(ids)
    if drop_negative and flat.min(initial=0) < 0:
        rows, flat = rows[flat >= 0], flat[flat >= 0]
    total = _sorted_count(flat) if count is None else int(count.item())
    shape = allowed_shape([total, *data.shape[ids.ndim :]])
    needs_counts = reduction in ("mean", "sqrt_n") or (count is None and reduction in ("max", "min"))
    if needs_counts and total > _MOSTLY_EMPTY * len(flat):
        # A count for each empty segment would take several times the memory of the result.
        check_range(flat, total)
        used, places = np.unique(flat, return_inverse=True)
        spread = np.zeros((total, rows.shape[1]), data.dtype)
        spread[used] = segment_reduce(rows, places, None if count is None else np.array(len(used)), reduction=reduction)
        return spread.reshape(shape)
    dtype = np.dtype(np.float32) if data.dtype == np.float16 else data.dtype
    if reduction in ("mean", "sqrt_n") and dtype.kind != "f":
        dtype = np.dtype(np.int64)
    result = np.full((total, rows.shape[1]), _identity(reduction, data.dtype), dtype)
    counts = None if count is not None or reduction in ("sum", "prod") else _run_lengths(flat, total)
    if reduction in ("max", "min") and counts is not None:
        # Each segment starts from its own last row, so that one of infinities stays infinite.
        result[:] = np.where(counts[:, None] > 0, rows[counts.cumsum() - 1], 0)
    combine_rows(result, flat, rows, _COMBINERS.get(reduction, "add"))
    if reduction in ("mean", "sqrt_n"):
        counts = count_ids(flat, total) if counts is None else counts
        result = result / _divisors(counts, reduction).astype(dtype if dtype.kind == "f" else np.float64)
    return result.astype(data.dtype, copy=False).reshape(shape)


def _run_lengths(ids: Array, count: int) -> Array:
    """`count_ids` for sorted ids."""
    if count > len(ids) // 32:
        return count_ids(ids, count)
    return np.diff(np.searchsorted(ids, np.arange(count, dtype=ids.dtype), "right"), prepend=0)


def _divisors(counts: Array, reduction: Reduction) -> Array:
    column: Array = np.maximum(counts, 1)[:, None]
    return np.sqrt(column) if reduction == "sqrt_n" else column


def segment_gradient(
    data: Array, ids: Array, gradient: Array, count: Array | None = None, *, reduction: Reduction
) -> Array:
    """The gradient of a segment reduction. Each element that ties for a maximum or a minimum gets all of it."""
    rows, flat = _rows(data, ids), as_ids(ids)
    total = _sorted_count(flat) if count is None else int(count.item())
    if gradient.shape != (total, *data.shape[ids.ndim :]):
        raise ValueError(f"its gradient {list(gradient.shape)} does not have one slice for each of {total} segments")
    check_range(flat, total)

    def spread(values: Array, reduction: Reduction) -> Array:
        return segment_reduce(values, flat, np.array(total), reduction=reduction)[flat]

    result = _matrix(gradient, 1)[flat]
    if reduction in ("mean", "sqrt_n"):
        result = result / _divisors(count_ids(flat, total), reduction)[flat]
    elif reduction in ("max", "min"):
        result = np.where(rows == spread(rows, reduction), result, 0)
    elif reduction == "prod":
        zeros = (rows == 0).astype(np.int32)
        factors = np.where(zeros, 1, rows)
        result = result * np.where(spread(zeros, "sum") > zeros, 0, spread(factors, "prod") / factors)
    return result.astype(gradient.dtype, copy=False).reshape(data.shape)


def partition(data: Array, ids: Array, *, count: int) -> list[Array]:
    parts = group_rows(_rows(data, ids), as_ids(ids), count)
    return [part.reshape(len(part), *data.shape[ids.ndim :]) for part in parts]


def partition_gradient(data: Array, ids: Array, *gradients: Array) -> Array:
    places = partition(np.arange(len(_rows(data, ids))).reshape(ids.shape), ids, count=len(gradients))
    return stitch(*places, *gradients).reshape(data.shape)


def stitch(*arrays: Array) -> Array:
    """DynamicStitch, of tensors of indices and then as many of data.

    A later row replaces an earlier one, and a row that no index names is 0.
    """
    pairs = list(zip(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], strict=True))
    first_ids, first = pairs[0]
    count = max((int(ids.max()) + 1 for ids, _ in pairs if ids.size), default=0)
    shape = allowed_shape([max(count, 0), *first.shape[first_ids.ndim :]])
    target = np.full(shape, "", object) if first.dtype.hasobject else np.zeros(shape, first.dtype)
    for ids, data in pairs:
        _scattered(target, 1, ids, data, "assign")
    return target


def unique(x: Array, *, counted: bool) -> list[Array]:
    values, places = number_values(x.reshape(-1))
    return [values, places, count_ids(places, len(values))] if counted else [values, places]


def difference(x: Array, unwanted: Array) -> list[Array]:
    kept = np.flatnonzero(~np.isin(x, unwanted))
    return [x.reshape(-1)[kept], kept]


def repeat(x: Array, counts: Array, *, axis: int) -> Array:
    """Each slice along the axis, as many times as its count says."""
    if counts.shape != (x.shape[axis],) or (counts < 0).any():
        raise ValueError(f"it needs {x.shape[axis]} counts that are not negative")
    allowed_shape([*x.shape[:axis], int(counts.sum(dtype=np.float64)), *x.shape[axis + 1 :]])
    return x.repeat(counts, axis)


def bincount(x: Array, length: Array, weights: Array | None = None, *, dtype: Any) -> Array:
    """Count or weigh each value below `length`. Empty weights count as none."""
    ids, (count,) = as_ids(x), allowed_shape([int(length.item())])
    inside = ids < count
    if weights is None or not weights.size:
        return count_ids(ids[inside], count).astype(dtype)
    if weights.size != x.size:
        raise ValueError(f"it has {x.size} values and {weights.size} weights")
    return segment_reduce(weights.reshape(-1)[inside], ids[inside], length, reduction="sum").astype(dtype)
