"""Sparse tensors, as TensorFlow passes them: int64 indices [count, rank], values [count], and the dense shape."""

import math
from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.ragged import check_splits
from opweave.kernels.indexing.segments import bincount, segment_reduce
from opweave.kernels.limits import allowed_shape


def _check_indices(indices: Array, shape: Sequence[int] | Array) -> None:
    if ((indices < 0) | (indices >= shape)).any():
        raise ValueError("an index is out of range")


def to_dense(indices: Array, shape: Array, values: Array, default: Array) -> Array:
    dense = np.empty(allowed_shape(shape.tolist()), values.dtype)
    dense[...] = default
    places = indices.reshape(-1, dense.ndim)
    _check_indices(places, dense.shape)
    dense[tuple(places.T)] = values
    return dense


def reshape(indices: Array, shape: Array, new_shape: Array) -> list[Array]:
    count, sizes = math.prod(shape.tolist()), new_shape.tolist()
    known = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) == 1 and known:
        sizes[sizes.index(-1)] = count // known
    if math.prod(sizes) != count or min(sizes, default=0) < 0:
        raise ValueError(f"a tensor of shape {shape.tolist()} does not fit the shape {new_shape.tolist()}")
    if not len(indices):
        return [np.empty((0, len(sizes)), np.int64), np.array(sizes, np.int64)]
    flat = np.ravel_multi_index(tuple(indices.T), shape.tolist())
    return [np.stack(np.unravel_index(flat, sizes), axis=1), np.array(sizes, np.int64)]


def reorder(indices: Array, values: Array) -> list[Array]:
    order = np.lexsort(indices.T[::-1])
    return [indices[order], values[order]]


def cut(indices: Array, values: Array, shape: Array, start: Array, size: Array) -> list[Array]:
    kept = ((indices >= start) & (indices - start < size)).all(axis=1)
    return [indices[kept] - start, values[kept], np.clip(shape - start, 0, size)]


def concatenate(*inputs: Array, axis: int) -> list[Array]:
    """The inputs are all the indices, then all the values, then all the shapes."""
    count = len(inputs) // 3
    shapes = np.stack(inputs[2 * count :])
    if (np.delete(shapes - shapes[0], axis, axis=1)).any():
        raise ValueError(f"its inputs have the shapes {shapes.tolist()}, which only the axis {axis} may differ in")
    offsets = np.zeros_like(shapes)
    offsets[1:, axis] = shapes[:-1, axis].cumsum()
    indices = np.concatenate([part + offset for part, offset in zip(inputs[:count], offsets, strict=True)])
    return [*reorder(indices, np.concatenate(inputs[count : 2 * count])), shapes[-1] + offsets[-1]]


def fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> list[Array]:
    """The indices and values with a default in each empty row, which rows those are, and where each value went."""
    (rows,) = allowed_shape([int(shape[0])])
    _check_indices(indices[:, 0], [rows])
    empty = np.bincount(indices[:, 0], minlength=rows) == 0
    added = np.zeros((empty.sum(), len(shape)), np.int64)
    added[:, 0] = np.flatnonzero(empty)
    indices = np.concatenate([indices, added])
    order = np.argsort(indices[:, 0], kind="stable")
    filled = np.concatenate([values, np.broadcast_to(default, len(added))])
    return [indices[order], filled[order], empty, np.argsort(order)[: len(values)]]


def combine_rows(data: Array, indices: Array, ids: Array, count: Array | None = None, *, combiner: str) -> Array:
    """For each sorted id, the sum of its rows of `data`: alone, over their number (`mean`) or over its root."""
    _check_indices(indices, [len(data)])
    allowed_shape([len(indices), *data.shape[1:]])
    totals = segment_reduce(data[indices], ids, count, reduction="sum")
    if combiner == "sum":
        return totals
    numbers = np.bincount(ids, minlength=len(totals)).clip(min=1).reshape(-1, *[1] * (data.ndim - 1))
    combined: Array = totals / (numbers if combiner == "mean" else np.sqrt(numbers)).astype(data.dtype)
    return combined


def times_dense(indices: Array, values: Array, shape: Array, b: Array, *, adjoint_a: bool, adjoint_b: bool) -> Array:
    if adjoint_a:
        indices, values, shape = indices[:, ::-1], values.conj(), shape[::-1]
    b = b.conj().T if adjoint_b else b
    if b.ndim != 2 or shape[1] != len(b):
        raise ValueError(f"matrices of the shapes {shape.tolist()} and {list(b.shape)} cannot be multiplied")
    _check_indices(indices, shape)
    allowed_shape([len(indices), b.shape[1]])
    return segment_reduce(values[:, None] * b[indices[:, 1]], indices[:, 0], np.asarray(shape[0]), reduction="sum")


def _count_by_row(rows: Array, count: int, values: Array, size: Array, weights: Array, binary: bool) -> Array:
    """[count, size]: the total weight of each value in each row. Values from `size` on are left out."""
    shape = allowed_shape([count, int(size.item())])
    if (values < 0).any():
        raise ValueError("a value is negative")
    total = np.array(math.prod(shape))
    places = np.where(values < shape[1], rows * shape[1] + values, total)
    counts = bincount(places, total, None if binary else weights, dtype=weights.dtype).reshape(shape)
    return np.minimum(counts, 1) if binary else counts


def dense_bincount(x: Array, size: Array, weights: Array, *, binary: bool) -> Array:
    if x.ndim < 2:
        return _count_by_row(np.array(0), 1, x.ravel(), size, weights, binary).ravel()
    return _count_by_row(np.arange(len(x)).repeat(x.shape[1]), len(x), x.ravel(), size, weights, binary)


def ragged_bincount(splits: Array, values: Array, size: Array, weights: Array, *, binary: bool) -> Array:
    check_splits(splits, values.size)
    rows = np.arange(len(splits) - 1).repeat(np.diff(splits))
    return _count_by_row(rows, len(splits) - 1, values.ravel(), size, weights, binary)


def sparse_bincount(indices: Array, values: Array, shape: Array, size: Array, weights: Array, *, binary: bool) -> Array:
    if len(shape) == 1:
        return dense_bincount(values, size, weights, binary=binary)
    _check_indices(indices[:, 0], shape[:1])
    return _count_by_row(indices[:, 0], int(shape[0]), values, size, weights, binary)
