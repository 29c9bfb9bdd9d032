"""How cameras lay a frame out. Each format is split into its channels as views, so nothing is copied."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opweave.graph.types import Array

Channels = Sequence[Array]
"""One or three uint8 arrays [images, height, width]. The second and third may be subsampled."""
MATRIX_BITS = 20


def _matrix(luma: float, black: int, red_v: float, green_u: float, green_v: float, blue_u: float) -> Array:
    """From Y, U, V and 1 to rounded R, G and B, in fixed point."""
    weights = np.rint(np.array([[luma, 0, red_v], [luma, -green_u, -green_v], [luma, blue_u, 0]]) * (1 << MATRIX_BITS))
    return np.column_stack([weights, (1 << MATRIX_BITS - 1) - weights @ [black, 128, 128]]).astype(np.int32)


_PLANAR_YUV = _matrix(298 / 256, 16, 409 / 256, 100 / 256, 208 / 256, 516 / 256)
_PACKED_YUV = _matrix(1.164, 16, 1.596, 0.391, 0.813, 2.018)
_FULL_RANGE_YUV = _matrix(1, 0, 1.4065, 0.3455, 0.7169, 1.779)


@dataclass(frozen=True, eq=False)
class PixelFormat:
    """A layout, with the arithmetic that ovxlib has for it."""

    name: str
    split: Callable[..., Channels]
    """From the format's planes to its channels."""
    shape: tuple[int | None, ...]
    """The shape of a whole frame in one tensor, without the batch axis."""
    matrix: Array | None = None
    chroma_shifts: tuple[int, int] = (0, 0)
    nearest: bool = False
    blue_first: bool = False

    def in_range(self, full: bool) -> "PixelFormat":
        """The same layout, with YUV levels that span 0 to 255, or else the video range of 16 to 235."""
        if self.matrix is None or full == (self.matrix is _FULL_RANGE_YUV):
            return self
        return replace(self, matrix=_FULL_RANGE_YUV if full else _PACKED_YUV)

    def channels(self, planes: Sequence[Array]) -> Channels:
        if any(plane.dtype != np.uint8 for plane in planes):
            raise ValueError(f"a {self.name} frame must be uint8")
        channels = self.split(*planes)
        images, height, width = channels[0].shape
        down, across = self.chroma_shifts
        if height & down or width & across:
            sides = "width and height" if down else "width"
            raise ValueError(f"a {self.name} frame needs an even {sides}, and is {width}x{height}")
        wanted = (images, height >> down, width >> across)
        if any(channel.shape != wanted for channel in channels[1:]):
            shapes = " and ".join(str(list(plane.shape)) for plane in planes)
            raise ValueError(f"the planes {shapes} are not those of a {self.name} frame of {width}x{height}")
        return channels


def _plane(array: Array) -> Array:
    """One plane as [images, height, width]. It may come as [images, 1, height, width]."""
    if array.ndim == 4 and array.shape[1] == 1:
        return array[:, 0]
    if array.ndim != 3:
        raise ValueError(f"a plane is {list(array.shape)}, not [images, 1, height, width]")
    return array


def _rows(frame: Array, size: int) -> Array:
    """Interleaved pixels as [images, height, bytes]."""
    if frame.ndim == 4 and frame.shape[3] == size:
        return frame.reshape(*frame.shape[:2], frame.shape[2] * size)
    rows = _plane(frame)
    if rows.shape[2] % size:
        raise ValueError(f"a row of {rows.shape[2]} bytes does not hold whole pixels of {size}")
    return rows


def _interleaved(size: int) -> Callable[[Array], Channels]:
    return lambda frame: [rows[..., channel::size] for rows in [_rows(frame, size)] for channel in range(3)]


def _packed(y: int, u: int, v: int) -> Callable[[Array], Channels]:
    return lambda frame: [rows[..., at::step] for rows in [_rows(frame, 2)] for at, step in ((y, 2), (u, 4), (v, 4))]


def _planar(*planes: Array) -> Channels:
    if len(planes) == 3:
        return list(map(_plane, planes))
    if len(planes) != 1 or planes[0].ndim != 4 or planes[0].shape[1] != 3:
        raise ValueError("it needs three planes, or one tensor [images, 3, height, width]")
    return list(planes[0].swapaxes(0, 1))


def _luma_and_chroma(frame: Array) -> list[Array]:
    """The two parts of a 4:2:0 frame that is one tensor."""
    _, rows, width = (frame := _plane(frame)).shape
    if rows % 3 or width % 2:
        raise ValueError(f"a 4:2:0 frame has an even size and 1.5 rows for each line, and this has {rows} of {width}")
    return [frame[:, : rows // 3 * 2], frame[:, rows // 3 * 2 :]]


def _semi_planar(u: int) -> Callable[..., Channels]:
    def split(frame: Array, chroma: Array | None = None) -> Channels:
        y, pairs = _luma_and_chroma(frame) if chroma is None else (_plane(frame), _plane(chroma))
        return [y, pairs[..., u::2], pairs[..., 1 - u :: 2]]

    return split


def _yuv420(*planes: Array) -> Channels:
    if len(planes) > 1:
        return _planar(*planes)
    y, chroma = _luma_and_chroma(planes[0])
    return [y, *chroma.reshape(len(y), 2, y.shape[1] // 2, y.shape[2] // 2).swapaxes(0, 1)]


_ONE_PLANE, _THREE_PLANES = (None, None), (3, None, None)
PIXEL_FORMATS = {
    each.name: each
    for each in (
        PixelFormat("gray", lambda frame: [_plane(frame)], _ONE_PLANE),
        PixelFormat("rgb", _interleaved(3), (None, None, 3)),
        PixelFormat("bgr", _interleaved(3), (None, None, 3), blue_first=True),
        PixelFormat("bgra", _interleaved(4), (None, None, 4), blue_first=True),
        PixelFormat("rgb_planar", _planar, _THREE_PLANES),
        PixelFormat("yuv444", _planar, _THREE_PLANES, _PLANAR_YUV),
        PixelFormat("yuv420", _yuv420, _ONE_PLANE, _PLANAR_YUV, (1, 1)),
        PixelFormat("yuyv", _packed(0, 1, 3), (None, None, 2), _PACKED_YUV, (0, 1), nearest=True),
        PixelFormat("uyvy", _packed(1, 0, 2), (None, None, 2), _PACKED_YUV, (0, 1), nearest=True),
        PixelFormat("nv12", _semi_planar(0), _ONE_PLANE, _FULL_RANGE_YUV, (1, 1), nearest=True),
        PixelFormat("nv21", _semi_planar(1), _ONE_PLANE, _FULL_RANGE_YUV, (1, 1), nearest=True),
    )
}
