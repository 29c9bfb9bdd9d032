"""Turns a frame into a model's input: convert, crop, resize, normalise and quantise in one pass.

The arithmetic is ovxlib's fixed point. A resized pixel is a whole level, so all that follows is a table of 256 entries.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from opweave.graph.types import Array, DType, Quantization
from opweave.kernels.extension import HAS_C
from opweave.kernels.images.pixel_formats import MATRIX_BITS, Channels, PixelFormat

if HAS_C:
    from opweave.kernels import _native

MOST_OUTPUT_PIXELS = 1 << 26
_ONE = 1 << 15


class Crop(NamedTuple):
    left: int
    top: int
    width: int
    height: int


@lru_cache(64)
def _taps(start: int, length: int, count: int, limit: int, nearest: bool, raised: bool = False) -> Array:
    """For each of `count` cells: its two source cells, below `limit`, and the second's weight out of 1024."""
    cells, ratio = np.arange(count), length * _ONE // count
    if nearest:
        first = cells if length == count else cells * ((ratio * count >> 15 << 16) // count + 1) >> 16
        weight = 0 * cells
    else:
        first, rest = np.divmod(cells * ratio + (ratio >> 1) - _ONE // 2, _ONE)
        first, weight = np.maximum(first, 0) if raised else first, rest + 16 >> 5
    return np.array([*np.clip([start + first, start + first + 1], 0, limit - 1), weight], np.int32)


def checked_crop(crop: Crop | None, width: int, height: int) -> Crop:
    """The part of a frame to use: the crop, or else all of it."""
    crop = crop or Crop(0, 0, width, height)
    if not width or not height:
        raise ValueError("the frame is empty")
    if crop.left + crop.width > width or crop.top + crop.height > height:
        where = f"{crop.width}x{crop.height} at {crop.left},{crop.top}"
        raise ValueError(f"the crop of {where} lies outside the frame of {width}x{height}")
    return crop


def stored(values: Array, dtype: DType, quantization: Quantization | None) -> Array:
    """Real numbers [channels, n] as a tensor of this type holds them."""
    if quantization:
        values = np.rint(values / quantization.scale.reshape(-1, 1)) + quantization.zero_point.reshape(-1, 1)
    if dtype.kind in "iu":
        values = np.clip(np.rint(values).astype(np.float64), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


class Preprocessor:
    """Makes a model's input of one size from frames of any size.

    `mean` and `scale` have one entry for each of the result's channels, in the result's order.
    """

    def __init__(
        self,
        size: tuple[int, int],
        mean: Sequence[float],
        scale: Sequence[float],
        dtype: DType,
        quantization: Quantization | None = None,
        crop: Crop | None = None,
        channels_last: bool = False,
    ) -> None:
        self._width, self._height = size
        if min(size) < 1 or self._width * self._height > MOST_OUTPUT_PIXELS:
            raise ValueError(f"its result would be {size[0]}x{size[1]}, not from 1 to {MOST_OUTPUT_PIXELS} pixels")
        if crop and (min(crop[:2]) < 0 or min(crop[2:]) < 1):
            raise ValueError(f"its crop of {crop.width}x{crop.height} at {crop.left},{crop.top} is empty or negative")
        if quantization and quantization.axes not in ([], [3 if channels_last else 1]):
            raise ValueError("its result may only be quantised as a whole or by channel")
        self._crop, self._channels_last = crop, channels_last
        affine = np.array([mean, scale], np.float32).T
        self._table = stored((np.arange(256, dtype=np.float32) - affine[:, :1]) * affine[:, 1:], dtype, quantization)
        # The kernel takes the tables in the order of the source's channels, so both orders are kept.
        self._levels = [
            (self._table[::step, :, None].copy().view(np.uint8), affine[::step].copy() if dtype == np.float32 else None)
            for step in (1, -1)
        ]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image of the result."""
        count = len(self._table)
        return (self._height, self._width, count) if self._channels_last else (count, self._height, self._width)

    def __call__(self, channels: Channels, source: PixelFormat, reverse: bool = False, in_c: bool = HAS_C) -> Array:
        """Convert a frame. Its channels keep their order, or are R, G, B from YUV, unless `reverse` is set."""
        images, height, width = channels[0].shape
        crop = checked_crop(self._crop, width, height)
        copies = (crop.width, crop.height) == (self._width, self._height)
        nearest, is_yuv = source.nearest or copies, source.matrix is not None
        rows = _taps(crop.top, crop.height, self._height, height, nearest, raised=is_yuv)
        columns = _taps(crop.left, crop.width, self._width, width, nearest)
        result = np.empty((images, *self.shape), self._table.dtype)
        table, affine = self._levels[reverse]
        resample = _native.resample_frame if in_c else resample_in_numpy
        for image in range(images):
            planar = result[image].transpose(2, 0, 1) if self._channels_last else result[image]
            planes = tuple([channel[image] for channel in channels])
            out = tuple([planar[-1 - at if reverse else at] for at in range(len(planar))])
            resample(planes, rows, columns, not nearest, source.chroma_shifts, source.matrix, table, affine, out)
        return result


def resample_in_numpy(
    channels: tuple[Array, ...],
    rows: Array,
    columns: Array,
    blend: bool,
    chroma_shifts: tuple[int, int],
    matrix: Array | None,
    table: Array,
    _affine: Array | None,
    out: tuple[Array, ...],
    /,
) -> None:
    def pixels(down: Array, across: Array) -> Array:
        shifts = zip(channels, [(0, 0), chroma_shifts, chroma_shifts], strict=False)
        levels = np.array([plane[down[:, None] >> dy, across >> dx] for plane, (dy, dx) in shifts], np.int32)
        if matrix is None:
            return levels
        colours: Array = np.tensordot(matrix[:, :3], levels, 1) + matrix[:, 3:, None]
        return np.asarray(np.clip(colours >> MATRIX_BITS, 0, 255))

    def mixed(first: Array, second: Array, weight: Array) -> Array:
        return np.asarray(weight * (second - first) + (first << 10))

    if blend:
        top, bottom = (mixed(pixels(y, columns[0]), pixels(y, columns[1]), columns[2]) for y in rows[:2])
        levels = mixed(top, bottom, rows[2][:, None]) + (1 << 19) >> 20
    else:
        levels = pixels(rows[0], columns[0])
    for plane, entries, channel in zip(out, table, levels, strict=True):
        plane[...] = entries.view(plane.dtype)[channel, 0]
