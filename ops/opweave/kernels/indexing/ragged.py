"""Ragged tensors: flat values, with the row splits of each ragged axis. Row i is values[splits[i] : splits[i + 1]]."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.limits import allowed_shape
from opweave.kernels.sequential.lod import from_lengths


def check_splits(splits: Array, count: int) -> None:
    if splits.ndim != 1 or not splits.size or splits[0] or splits[-1] != count or (np.diff(splits) < 0).any():
        raise ValueError(f"its row splits do not rise from 0 to {count}")


def sparse_rows(counts: Sequence[int] | Array) -> tuple[Array, Array]:
    """The indices and the shape of a sparse matrix whose rows start with these numbers of values."""
    lengths = np.asarray(counts, np.int64)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    indices = np.stack([rows, np.arange(len(rows)) - from_lengths(lengths)[rows]], axis=1)
    return indices, np.array([len(lengths), lengths.max(initial=0)], np.int64)


def _coordinates(nested: Sequence[Array], count: int) -> tuple[Array, list[int]]:
    """Where each of `count` values is, and the smallest shape that holds them all."""
    indices, shape = np.arange(len(nested[0]) - 1).reshape(-1, 1), [len(nested[0]) - 1]
    for splits, inner in zip(nested, [*(len(each) - 1 for each in nested[1:]), count], strict=True):
        check_splits(splits, inner)
        places, (_, longest) = sparse_rows(np.diff(splits))
        indices, shape = np.hstack([indices[places[:, 0]], places[:, 1:]]), [*shape, int(longest)]
    return indices, shape


def to_sparse(*inputs: Array) -> list[Array]:
    *nested, values = inputs
    outer, shape = _coordinates(nested, len(values))
    places = np.indices(values.shape).reshape(values.ndim, -1).T
    indices = np.hstack([outer[places[:, 0]], places[:, 1:]])
    return [indices, values.ravel(), np.array([*shape, *values.shape[1:]], np.int64)]


def to_dense(shape: Array, values: Array, default: Array, *partitions: Array, kinds: Sequence[str]) -> Array:
    """Cut or padded to `shape`, in which -1 is as large as it takes. A partition is row splits or each value's row."""
    nested: list[Array] = []
    rows = 0
    for kind, partition in zip(kinds, partitions, strict=True):
        if kind == "FIRST_DIM_SIZE":
            (rows,) = allowed_shape([int(partition.item())])
            continue
        if kind == "VALUE_ROWIDS" and ((np.diff(partition, prepend=0) < 0).any() or (partition >= rows).any()):
            raise ValueError(f"its row ids do not rise from 0 to below {rows}")
        nested.append(partition if kind == "ROW_SPLITS" else from_lengths(np.bincount(partition, minlength=rows)))
        rows = int(nested[-1][-1])
    indices, needed = _coordinates(nested, len(values))
    needed += values.shape[1:]
    wanted = shape.tolist() if shape.ndim else [-1] * len(needed)
    sizes = allowed_shape([size if size >= 0 else least for size, least in zip(wanted, needed, strict=True)])
    dense = np.empty(sizes, values.dtype)
    dense[...] = default
    kept = (indices < sizes[: indices.shape[1]]).all(axis=1)
    dense[tuple(indices[kept].T)] = values[kept]
    return dense


def ranges(starts: Array, limits: Array, steps: Array) -> list[Array]:
    starts, limits, steps = np.broadcast_arrays(*map(np.atleast_1d, (starts, limits, steps)))
    if not steps.all():
        raise ValueError("its step is 0")
    span = limits - starts if starts.dtype.kind == "f" else limits.astype(np.float64) - starts
    counts = np.maximum(np.ceil(span / steps), 0)
    allowed_shape([int(counts.sum(dtype=np.float64))])
    row, number = sparse_rows(counts)[0].T
    return [from_lengths(counts.astype(np.int64)), (starts[row] + number * steps[row]).astype(starts.dtype)]


def gather(*inputs: Array) -> list[Array]:
    """The rows at some indices. The inputs are the row splits, the values and the indices."""
    *nested, values, indices = inputs
    rows, results = indices.ravel(), []
    if rows.size and not 0 <= rows.min() <= rows.max() < len(nested[0]) - 1:
        raise ValueError("an index is out of range")
    for axis in range(1, indices.ndim):
        results.append(np.arange(np.prod(indices.shape[:axis]) + 1) * indices.shape[axis])
    for splits in nested:
        counts = splits[rows + 1] - splits[rows]
        allowed_shape([int(counts.sum()), *values.shape[1:]])
        row, number = sparse_rows(counts)[0].T
        rows = splits[rows][row] + number
        results.append(from_lengths(counts))
    return [*(splits.astype(nested[0].dtype) for splits in results), values[rows]]
