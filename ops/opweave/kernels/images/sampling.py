"""TensorFlow's crops and resizes of channels-last images that ONNX has no op for. Positions are float32, as there."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.limits import allowed_shape

_Taps: TypeAlias = tuple[Array, Array]
"""For each new cell along an axis, the old cells that it reads and their weights. Both are [new cells, taps]."""
_CUBIC_TABLE_STEPS = 1024


def crop_and_resize(x: Array, boxes: Array, images: Array, size: Array, *, nearest: bool, outside: float) -> Array:
    """A box is [top, left, bottom, right], from 0 at the centre of the first pixel to 1 at that of the last."""
    height, width = _new_size(x, size)
    if boxes.size and (boxes.shape != (len(images), 4) or not np.isfinite(boxes).all()):
        raise ValueError(f"it takes finite boxes [{len(images)}, 4], and is given {list(boxes.shape)}")
    if images.size and not 0 <= images.min() <= images.max() < len(x):
        raise ValueError("the index of an image is out of range")
    crops = np.empty(allowed_shape([len(images), height, width, x.shape[3]]), np.float32)
    for crop, (top, left, bottom, right), image in zip(crops, boxes.reshape(-1, 4), images, strict=True):
        rows, columns = _spread(top, bottom, height, x.shape[1]), _spread(left, right, width, x.shape[2])
        down, across = rows.clip(0, x.shape[1] - 1), columns.clip(0, x.shape[2] - 1)
        if nearest:
            crop[...] = x[image][np.ix_(_rounded(down), _rounded(across))]
        else:
            upper, lower = (_along_rows(x[image], whole(down).astype(int), across) for whole in (np.floor, np.ceil))
            crop[...] = upper + (lower - upper) * (down % 1)[:, None, None]
        crop[down != rows] = crop[:, across != columns] = outside
    return crops


def _spread(first: np.float32, last: np.float32, count: int, cells: int) -> Array:
    if count == 1:
        return np.array([0.5 * (first + last) * (cells - 1)], np.float32)
    return first * (cells - 1) + np.arange(count, dtype=np.float32) * ((last - first) * (cells - 1) / (count - 1))


def _rounded(positions: Array) -> Array:
    return np.floor(positions.astype(np.float64) + 0.5).astype(int)


def _along_rows(image: Array, rows: Array, columns: Array) -> Array:
    left, right = (image[np.ix_(rows, whole(columns).astype(int))].astype(np.float32) for whole in (np.floor, np.ceil))
    blended: Array = left + (right - left) * (columns % 1)[:, None]
    return blended


def _new_size(x: Array, size: Array) -> list[int]:
    if x.ndim != 4 or size.shape != (2,) or min(*x.shape[1:3], *size) < 1:
        raise ValueError(f"images of shape {list(x.shape)} cannot be brought to the size {size.tolist()}")
    return list(size.tolist())


def _resampled(x: Array, size: Array, taps: Callable[[int, int, int], _Taps]) -> Array:
    """`taps` is given 0 for the rows or 1 for the columns, the old size and the new."""
    y = x.astype(np.float32)
    for axis, new in enumerate(_new_size(x, size), 1):
        total = np.zeros(allowed_shape([*y.shape[:axis], new, *y.shape[axis + 1 :]]), np.float32)
        cells, weights = taps(axis - 1, y.shape[axis], new)
        for cell, weight in zip(cells.T, weights.T.astype(np.float32), strict=True):
            total += y.take(cell, axis, mode="clip") * weight.reshape(-1, *[1] * (3 - axis))
        y = total
    return y


def _step(old: int, new: int, align_corners: bool) -> np.float32:
    return np.float32((old - 1) / (new - 1) if align_corners and new > 1 else old / new)


def _windows(starts: Array, width: int) -> Array:
    allowed_shape([len(starts), width])
    return np.asarray(starts.astype(int)[:, None] + np.arange(width))


def _normalised(weights: Array) -> Array:
    totals = weights.sum(axis=1, keepdims=True)
    return np.where(totals != 0, weights / totals, 0)


def _cubic(gap: Array, a: float = -0.5) -> Array:
    return np.where(gap < 1, ((a + 2) * gap - (a + 3)) * gap * gap + 1, (((gap - 5) * gap + 8) * gap - 4) * a)


def resize_bicubic(x: Array, size: Array, *, align_corners: bool, half_pixel: bool) -> Array:
    def taps(_: int, old: int, new: int) -> _Taps:
        shift = np.float32(0.5 * half_pixel)
        positions = (np.arange(new, dtype=np.float32) + shift) * _step(old, new, align_corners) - shift
        cells = _windows(np.floor(positions) - 1, 4)
        # TensorFlow reads the weights from a table.
        fractions = np.rint((positions - np.floor(positions)) * _CUBIC_TABLE_STEPS) / _CUBIC_TABLE_STEPS
        gaps = abs(fractions[:, None] - np.arange(-1, 3))
        return cells, _normalised(_cubic(gaps) * (cells >= 0) * (cells < old)) if half_pixel else _cubic(gaps, -0.75)

    return _resampled(x, size, taps)


def resize_area(x: Array, size: Array, *, align_corners: bool) -> Array:
    def taps(_: int, old: int, new: int) -> _Taps:
        step = _step(old, new, align_corners)
        edges = np.arange(new + 1, dtype=np.float32) * step
        cells = _windows(edges[:-1], int(step) + 2)
        return cells, (np.minimum(cells + 1, edges[1:, None]) - np.maximum(cells, edges[:-1, None])).clip(0) / step

    return _resampled(x, size, taps)


def _lanczos(radius: int) -> tuple[float, Callable[[Array], Array]]:
    return radius, lambda gap: np.sinc(gap) * np.sinc(gap / radius)


def _mitchell(gap: Array) -> Array:
    return np.where(gap < 1, (7 / 6 * gap - 2) * gap * gap + 8 / 9, ((2 - 7 / 18 * gap) * gap - 10 / 3) * gap + 16 / 9)


# By name: the radius, and the weight at a distance within it.
FILTERS: dict[str, tuple[float, Callable[[Array], Array]]] = {
    **{f"lanczos{radius}": _lanczos(radius) for radius in (1, 3, 5)},
    "gaussian": (1.5, lambda gap: np.exp(-2 * gap * gap) * (gap < 1.5)),
    "box": (1, lambda gap: (gap < 0.5) + 0.5 * (gap == 0.5)),
    "triangle": (1, lambda gap: 1 - gap),
    "keyscubic": (2, _cubic),
    "mitchellcubic": (2, _mitchell),
}


def scale_and_translate(x: Array, size: Array, scales: Array, shifts: Array, *, name: str, antialias: bool) -> Array:
    radius, weight = FILTERS[name]
    if not (scales > 0).all():
        raise ValueError(f"its scales are {scales.tolist()}, and must be positive")

    def taps(axis: int, old: int, new: int) -> _Taps:
        step = 1 / scales[axis]
        spread = max(step, np.float32(1)) if antialias else np.float32(1)
        positions = (np.arange(new, dtype=np.float32) + 0.5) * step - step * shifts[axis]
        first = np.ceil(positions - radius * spread - 0.5).clip(0, old - 1)
        cells = _windows(first, int(min(2 * np.ceil(radius * spread) + 1, old)))
        gaps = abs((cells.astype(np.float32) + 0.5 - positions[:, None]) * (1 / spread))
        inside = (gaps <= radius) & (cells < old) & ((positions >= 0) & (positions <= old))[:, None]
        return cells, _normalised(np.where(inside, weight(gaps), 0))

    return _resampled(x, size, taps)
