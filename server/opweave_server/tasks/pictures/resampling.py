"""Resizes pictures as Pillow does, which antialiases, or as OpenCV does, which does not."""

from typing import TYPE_CHECKING

import numpy as np

from opweave import Array
from opweave_server.tasks.pictures.geometry import Geometry, KeepRatio, Placement

if TYPE_CHECKING:
    from PIL.Image import Image

PILLOW_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""In the order of Pillow's numbers, which transformers' files use."""
OPENCV_FILTERS = ("opencv_nearest", "opencv_linear", "opencv_cubic")
"""In the order of OpenCV's numbers, which Paddle's files use."""
FILTERS = (*PILLOW_FILTERS, *OPENCV_FILTERS)
OPENCV_LINEAR = OPENCV_FILTERS[1]
_OPENCV_CUBIC_SLOPE = -0.75
_PILLOW_TALL = 100


def steps_by_ratio(geometry: Geometry) -> bool:
    """PaddleDetection gives OpenCV the ratio, not the size, so its pixels are spaced by the ratio before rounding."""
    return isinstance(geometry.resize, KeepRatio) and geometry.resize.turns


def resample(picture: "Image", placement: Placement, geometry: Geometry) -> Array:
    """The levels of the resized picture, [height, width] or [height, width, 3], as far as the canvas shows it.

    The part that a crop drops is never computed, so a very long and thin picture costs no more than another.
    """
    (width, height), visible = placement.resized.size, placement.visible
    left, top = visible.left - placement.offset[0], visible.top - placement.offset[1]
    across, down = picture.width / width, picture.height / height
    if geometry.filter in PILLOW_FILTERS:
        right, bottom = (left + visible.width) * across, (top + visible.height) * down
        box = left * across, top * down, min(right, picture.width), min(bottom, picture.height)
        return np.asarray(picture.resize((visible.width, visible.height), PILLOW_FILTERS.index(geometry.filter), box))
    if steps_by_ratio(geometry):
        across, down = (1 / ratio for ratio in placement.resized.ratios)
    passes = [(0, np.arange(top, top + visible.height), down), (1, np.arange(left, left + visible.width), across)]
    levels = np.asarray(picture)
    # The pass that leaves fewer pixels goes first, or a long and thin picture would become a huge one in between.
    rows_first = visible.height * picture.width <= visible.width * picture.height
    for axis, cells, step in passes if rows_first else reversed(passes):
        levels = interpolate(levels, axis, cells, step, geometry.filter)
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def resampling_bytes(placement: Placement, geometry: Geometry) -> int:
    """At most this much memory is in use during `resample`, with the picture itself."""
    (width, height), visible = placement.original, placement.visible
    between = visible.height * width, visible.width * height
    if geometry.filter in PILLOW_FILTERS:
        # Pillow resizes across first, unless the picture is very tall. It keeps weights for each row and column.
        return 8 * width * height + 4 * between[height <= _PILLOW_TALL * width] + 64 * (width + height)
    return 11 * width * height + 48 * max(min(between), visible.width * visible.height)


def interpolate(values: Array, axis: int, cells: Array, step: float, filter: str) -> Array:
    """Samples one axis at the centres of `cells`, each of which is `step` source cells wide."""
    if filter == "opencv_nearest":
        return values.take((cells * step).astype(np.intp), axis, mode="clip")
    before, fraction = np.divmod((cells + 0.5) * step - 0.5, 1)
    shape = [-1 if each == axis else 1 for each in range(values.ndim)]
    total = np.zeros((), np.float32)
    for tap in (0, 1) if filter == OPENCV_LINEAR else (-1, 0, 1, 2):
        distance = np.abs(fraction - tap)
        weights = 1 - distance if filter == OPENCV_LINEAR else _cubic(distance)
        taken = values.take(before.astype(np.intp) + tap, axis, mode="clip")
        total = total + taken * weights.astype(np.float32).reshape(shape)
    return total


def _cubic(distance: Array) -> Array:
    """Keys' cubic convolution kernel."""
    slope = _OPENCV_CUBIC_SLOPE
    near = ((slope + 2) * distance - (slope + 3)) * distance**2 + 1
    return np.asarray(np.where(distance <= 1, near, slope * (distance - 1) * (distance - 2) ** 2))
