"""Kernels over sequences that lie end to end. Each takes time linear in the rows, and none loops over them."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.sequential.lod import check, from_lengths, offsets_of, owners, pack, ranges, unpack


def _reduced(function: np.ufunc, x: Array, offsets: Array) -> Array:
    """One row for each sequence that is not empty."""
    starts = offsets[:-1][offsets[:-1] < offsets[1:]]
    return function.reduceat(x, starts, axis=0, dtype=x.dtype) if len(starts) else x[:0]


def _column(numbers: Array, like: Array) -> Array:
    return numbers.reshape(-1, *[1] * (like.ndim - 1))


def pool(x: Array, lod: Array | None, *, kind: str, filler: float, by_row: bool) -> tuple[Array, Array]:
    offsets = offsets_of(x, lod)
    lengths = np.diff(offsets)
    filled = lengths > 0
    if kind in ("FIRST", "LAST"):
        pooled = x[offsets[:-1][filled] if kind == "FIRST" else offsets[1:][filled] - 1]
    else:
        pooled = _reduced({"MAX": np.maximum, "MIN": np.minimum}.get(kind, np.add), x, offsets)
        if kind in ("AVERAGE", "SQRT"):
            pooled = pooled / _column(lengths[filled] ** (0.5 if kind == "SQRT" else 1), x)
    result = np.full((len(lengths), *x.shape[1:]), filler, x.dtype)
    result[filled] = pooled
    return result, pack(*unpack(lod)[:-1] or [np.arange(len(offsets) if by_row else 1)])


def softmax(x: Array, lod: Array | None) -> Array:
    offsets = offsets_of(x, lod)
    lengths = np.diff(offsets)[np.diff(offsets) > 0]
    powers = np.exp(x - _reduced(np.maximum, x, offsets).repeat(lengths, axis=0))
    result: Array = powers / _reduced(np.add, powers, offsets).repeat(lengths, axis=0)
    return result


def reverse(x: Array, lod: Array | None) -> Array:
    offsets = offsets_of(x, lod)
    result: Array = x[(offsets[:-1] + offsets[1:] - 1).repeat(np.diff(offsets)) - np.arange(len(x))]
    return result


def _same_count(*offsets: Array) -> None:
    if len(counts := {len(each) - 1 for each in offsets}) > 1:
        raise ValueError(f"its inputs have different numbers of sequences: {sorted(counts)}")


def expand(x: Array, x_lod: Array | None, y: Array, y_lod: Array | None, *, level: int) -> tuple[Array, Array]:
    """Each sequence of `x`, or each row unless it has exactly one level, as often as `y` has entries for it."""
    reference, own = (unpack(y_lod) or [np.array([0, len(y)])])[level], len(unpack(x_lod)) == 1
    if len(reference) <= 1:
        return x, pack(*unpack(x_lod))
    offsets = offsets_of(x, x_lod) if own else np.arange(len(x) + 1)
    _same_count(offsets, reference)
    picked = owners(reference)
    lengths = np.diff(offsets)[picked]
    return x[ranges(offsets[picked], lengths)], pack(from_lengths(lengths)) if own else pack()


def expand_as(x: Array, y: Array, y_lod: Array | None) -> tuple[Array, Array]:
    offsets = offsets_of(y, y_lod, 0)
    _same_count(np.arange(len(x) + 1), offsets)
    return x.repeat(np.diff(offsets), axis=0), pack(offsets)


def concat(*operands: Array) -> tuple[Array, Array]:
    """Join the first sequences of all tensors, then the second, and so on.

    The inputs are the tensors, then their LoDs.
    """
    tensors = operands[: len(operands) // 2]
    offsets = [offsets_of(x, lod, 0) for x, lod in zip(tensors, operands[len(tensors) :], strict=True)]
    _same_count(*offsets)
    starts = np.stack(offsets, axis=1) + from_lengths(list(map(len, tensors)))[:-1]
    rows = ranges(starts[:-1].ravel(), np.diff(starts, axis=0).ravel())
    return np.concatenate(tensors)[rows], pack(np.sum(offsets, axis=0))


def reshape(x: Array, lod: Array | None, *, width: int) -> tuple[Array, Array]:
    cells = offsets_of(x, lod, 0) * x.shape[1]
    if (cells % width).any():
        raise ValueError(f"a sequence does not divide into rows of {width}")
    return x.reshape(-1, width), pack(cells // width)


def reset(
    x: Array, x_lod: Array | None, y: Array | None, y_lod: Array | None, *, target: Sequence[int], append: bool
) -> Array:
    """A new LoD for `x`: that of `y`, or else the values of `y`, or else `target`."""
    levels = unpack(y_lod)
    if not levels and y is not None and y.dtype.kind == "f":
        levels = [np.array([0, len(y)])]
    levels = levels or [np.array(target if y is None else y, np.int64).ravel()]
    check(levels[-1], len(x), "the new LoD")
    return pack(*(unpack(x_lod) if append else []), *levels)


def evenly(counts: Array) -> Array:
    """The LoD of sequences of one length. `counts` is their number and that length."""
    return pack(np.arange(counts[0] + 1) * counts[1])


def real_patches(
    rows: Array, grid: Array, sizes: Array, *, shrink: Sequence[int], spare: Sequence[int], strides: Sequence[int]
) -> tuple[Array, Array]:
    """Keep the patches that lie within each image's real size.

    `grid` counts the images, and the patches down and across. `spare` is the padding less the window.
    """
    if grid[0] == 1:
        return rows, pack(np.array([0, len(rows)]))
    counts = (-(-sizes.reshape(grid[0], 2).astype(np.int64) // shrink) + spare) // strides + 1
    if ((counts < 1) | (counts > grid[1:])).any():
        raise ValueError("an image's real size is larger than the input, or smaller than the window")
    inside = (np.indices(tuple(grid[1:])) < counts[:, :, None, None]).all(axis=1)
    return rows[inside.ravel()], pack(from_lengths(counts.prod(axis=1)))


def padded(x: Array, offsets: Array, length: int, filler: Array | float) -> Array:
    """The sequences padded to one length, as [sequences, length, ...]."""
    lengths = np.diff(offsets)
    if length < lengths.max(initial=0):
        raise ValueError(f"a sequence is longer than {length}")
    result = np.full((len(lengths), length, *x.shape[1:]), filler, x.dtype)
    result[np.arange(length) < lengths[:, None]] = x
    return result


def pad(x: Array, lod: Array | None, filler: Array, *, length: int) -> tuple[Array, Array]:
    offsets = offsets_of(x, lod, 0)
    return padded(x, offsets, length if length >= 0 else np.diff(offsets).max(initial=0), filler), np.diff(offsets)


def unpad(x: Array, lengths: Array) -> tuple[Array, Array]:
    lengths = lengths.ravel()
    if len(lengths) != len(x) or ((lengths < 0) | (lengths > x.shape[1])).any():
        raise ValueError(f"it needs {len(x)} lengths between 0 and {x.shape[1]}")
    rows = x[np.arange(x.shape[1]) < lengths[:, None]]
    return rows if rows.ndim > 1 else rows[:, None], pack(from_lengths(lengths))


def contexts(x: Array, lod: Array | None, *, start: int, length: int) -> Array:
    """Each row beside its neighbours in its sequence, with zeros beyond the ends."""
    offsets = offsets_of(x, lod)
    owner, rows = owners(offsets)[:, None], np.arange(len(x))[:, None] + np.arange(start, start + length)
    inside = (rows >= offsets[owner]) & (rows < offsets[owner + 1])
    return np.where(inside[..., None], x[rows * inside], 0).reshape(len(x), length * x.shape[1])


def combine(x: Array, x_lod: Array | None, y: Array, y_lod: Array | None, *, operation: np.ufunc) -> Array:
    """Combine each sequence of `x` with the matching one of `y`, as far as the shorter goes. The rest of `x` stays."""
    left, right = offsets_of(x, x_lod, 0), offsets_of(y, y_lod, 0)
    _same_count(left, right)
    shared, result = np.minimum(np.diff(left), np.diff(right)), x.copy()
    rows = ranges(left[:-1], shared)
    result[rows] = operation(x[rows], y[ranges(right[:-1], shared)])
    return result


def pad_group(x: Array, lod: Array | None, *, pad_id: int) -> list[Array]:
    offsets = offsets_of(x, lod, 0)
    longest, zeros = np.diff(offsets).max(initial=0), np.zeros((len(x), 1), x.dtype)
    even, marks = pack(np.arange(len(offsets)) * longest), padded(zeros, offsets, longest, pad_id).reshape(-1, 1)
    return [padded(x, offsets, longest, 0).reshape(-1, x.shape[1]), even, zeros, pack(offsets), marks, even]


def unpad_group(x: Array, x_lod: Array | None, source: Array, source_lod: Array | None) -> tuple[Array, Array]:
    given, wanted = offsets_of(x, x_lod, 0), offsets_of(source, source_lod, 0)
    if len(given) < len(wanted) or (np.diff(given[: len(wanted)]) < np.diff(wanted)).any():
        raise ValueError("a padded sequence is missing, or shorter than its source")
    return x[ranges(given[: len(wanted) - 1], np.diff(wanted))], pack(wanted)


def _stacked(x: Array, lod: Array | None) -> Array:
    lengths = np.diff(offsets_of(x, lod, 0))
    if not len(lengths) or np.ptp(lengths):
        raise ValueError("it needs sequences of one length")
    return x.reshape(len(lengths), lengths[0], *x.shape[1:])


def mask_attention(
    x: Array, x_lod: Array | None, y: Array, y_lod: Array | None, *, pad_id: int, mask: float
) -> list[Array]:
    """Hides the columns of `x` that stand for the padding at the end of a sequence of `y`."""
    scores, ids = _stacked(x, x_lod), _stacked(y.reshape(len(y)), y_lod)
    places = np.arange(ids.shape[1])
    begins = ((ids.astype(np.int64) != pad_id) * (places + 1)).max(axis=1, initial=0)
    hidden = places >= np.resize(begins, len(scores))[:, None, None]
    return [np.where(hidden, x.dtype.type(mask), scores).reshape(x.shape), begins.astype(np.int32)]


def multiply_aligned(
    x: Array, x_lod: Array | None, y: Array, y_lod: Array | None, *, swap_x: bool, swap_y: bool, alpha: float
) -> tuple[Array, Array]:
    left, right = _stacked(x, x_lod), _stacked(y, y_lod)
    product = (left.swapaxes(1, 2) if swap_x else left) @ (right.swapaxes(1, 2) if swap_y else right) * alpha
    return product.reshape(-1, product.shape[2]), evenly(np.array(product.shape))


def _flat(parts: Sequence[Array], dtype: np.dtype[np.generic]) -> tuple[Array, Array]:
    column = np.concatenate([np.zeros(0, dtype), *(part.ravel() for part in parts)])[:, None]
    return column, from_lengths([part.size for part in parts])


def match_matrices(x: Array, x_lod: Array | None, y: Array, y_lod: Array | None, *, sides: bool) -> list[Array]:
    """For `x` [rows, channels, width] and `y` [rows, width], each pair's [channels, rows of x, rows of y]."""
    left, right = offsets_of(x, x_lod, 0), offsets_of(y, y_lod, 0)
    _same_count(left, right)
    pairs = zip(np.split(x, left[1:-1]), np.split(y, right[1:-1]), strict=True)
    column, offsets = _flat([a.swapaxes(0, 1) @ b.T for a, b in pairs], x.dtype)
    return [column, pack(offsets, left, right) if sides else pack(offsets)]


def _matrices(x: Array, lods: Sequence[Array | None], channels: int) -> tuple[list[Array], Array]:
    """A flat tensor as one [channels, height, width] for each pair, and the offsets of the heights.

    `lods` are its own LoD, then the rows and their LoD, then the columns and theirs. Without those, it has 3 levels.
    """
    own, row, row_lod, column, column_lod = lods
    if row is not None and column is not None:
        rows, columns = offsets_of(row, row_lod, 0), offsets_of(column, column_lod, 0)
    elif len(unpack(own)) == 3:
        _, rows, columns = unpack(own)
    else:
        raise ValueError("it needs ROW and COLUMN, or an input with three LoD levels")
    _same_count(rows, columns)
    heights, widths = np.diff(rows), np.diff(columns)
    offsets = check(from_lengths(channels * heights * widths), x.size, "its matrices' sizes", "cells")
    parts = zip(np.split(x.ravel(), offsets[1:-1]), heights, widths, strict=False)
    return [part.reshape(channels, height, width) for part, height, width in parts], rows


def convolve_matrices(x: Array, weights: Array, *lods: Array | None, strides: Sequence[int]) -> tuple[Array, Array]:
    size, results = weights.shape[2:], []
    for image in _matrices(x, lods, weights.shape[1])[0]:
        if image.size:
            image = np.pad(image, [(0, 0), *((n // 2, (n - 1) // 2) for n in size)])
            windows = np.lib.stride_tricks.sliding_window_view(image, size, axis=(1, 2))
            image = np.tensordot(weights, windows[:, :: strides[0], :: strides[1]], ((1, 2, 3), (0, 3, 4)))
        results.append(image)
    column, offsets = _flat(results, x.dtype)
    return column, pack(offsets)


def average_best(x: Array, *lods: Array | None, channels: int, counts: Sequence[int]) -> tuple[Array, Array]:
    """For each row of each matrix, the sum of its k largest cells over k, for each k in `counts`."""
    matrices, rows = _matrices(x, lods, channels)
    result = np.zeros((rows[-1], channels, len(counts)), x.dtype)
    for start, matrix in zip(rows, matrices, strict=False):
        if matrix.size:
            sums = np.sort(matrix)[..., ::-1].cumsum(axis=2)[..., np.minimum(counts, matrix.shape[2]) - 1]
            result[start : start + matrix.shape[1]] = (sums / counts).swapaxes(0, 1)
    return result.reshape(rows[-1], channels * len(counts)), pack(rows)
