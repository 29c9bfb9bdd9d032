"""ovxlib's resizing and sampling."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast, op
from opweave.dialects.ovx.conventions import Definer, Enum, choice, in_floats, outermost_first
from opweave.dialects.ovx.windows import pad_mode_of
from opweave.families import resize, sizes
from opweave.families.sizes import Size
from opweave.families.window import channels_first, channels_last, pad_spatial
from opweave.graph.ir import Value

_resizing = Definer(floats=True, quantized="kept")


def _method(name: Enum) -> str:
    return choice(name, "VSI_NN_INTERPOLATION_", "NEAREST_NEIGHBOR BILINEAR AREA CUBIC")


def _float(x: Value, size: Size) -> Value:
    return cast(sizes.scalar(x, size), np.float32)


class _Resizer:
    def __init__(
        self,
        *,
        type: Enum = 0,
        factor: float = 0,
        size: Sequence[int] | int = (),
        align_corners: bool = False,
        half_pixel_centers: bool = False,
        cubic_coeff_a: float = -0.5,
    ) -> None:
        self._method, self._factor, self._size = _method(type), factor, size
        self._aligned, self._centred, self._cubic = align_corners, half_pixel_centers, cubic_coeff_a

    def last_axes(self, x: Value, count: int) -> Value:
        if x.rank < count + 2:
            return op.Squeeze(self.last_axes(op.Unsqueeze(x, [0]), count), [0])
        old = sizes.extents(x)
        given = zip(outermost_first(self._size, count), old[-count:], strict=True)
        new = [*old[2:-count], *(n or sizes.single(cast(_float(x, was) * self._factor, np.int64)) for n, was in given)]
        if self._method == "NEAREST_NEIGHBOR":
            return resize.resize_nearest(x, new, self._aligned, self._centred)
        if self._method == "BILINEAR" and not (self._aligned and self._centred):
            grid: resize.Grid = "align_corners" if self._aligned else "half_pixel" if self._centred else "asymmetric"
            return resize.resize_bilinear(x, new, grid)
        new = resize.allowed_steps(x, new)
        for axis in range(x.rank - count, x.rank):
            x = self._along(x, axis, new[axis - 2])
        return x

    def _along(self, x: Value, axis: int, new: Size) -> Value:
        old, ends = sizes.extent(x, axis), sizes.choose(sizes.less(1, new), int(self._aligned), 0)
        step, cells = _float(x, old - ends) / _float(x, new - ends), cast(sizes.count_to(x, new), np.float32)
        if self._method != "AREA":
            positions = (cells + 0.5) * step - 0.5 if self._centred else cells * step
            return resize.interpolate_along(x, axis, positions, self._cubic if self._method == "CUBIC" else None)
        sources = op.Unsqueeze(cast(sizes.count_to(x, old), np.float32), [1])
        shares = op.Relu(op.Min(sources + 1, (cells + 1) * step) - op.Max(sources, cells * step))
        perm = [x.rank - 1 if each == axis else axis if each == x.rank - 1 else each for each in range(x.rank)]
        return op.Transpose(op.MatMul(op.Transpose(x, perm=perm), shares / op.ReduceSum(shares, [0])), perm=perm)


Resizer = Annotated[_Resizer, Group(_Resizer)]


@_resizing
def RESIZE(x: Value, *, resizer: Resizer, layout: Enum = 0) -> Value:
    if choice(layout, "VSI_NN_RESIZE_LAYOUT_", "NCHW NHWC") == "NHWC":
        return channels_last(resizer.last_axes(channels_first(x, 4), 2), 4)
    return resizer.last_axes(x, 2)


@_resizing
def RESIZE_1D(x: Value, *, resizer: Resizer) -> Value:
    return resizer.last_axes(x, 1)


@_resizing
def RESIZE_3D(x: Value, *, resizer: Resizer) -> Value:
    return resizer.last_axes(x, 3)


@_resizing
def INTERP(
    x: Value,
    like: Value | None = None,
    *,
    height: int = 0,
    width: int = 0,
    zoom_factor: int = 0,
    shrink_factor: int = 0,
    pad_beg: int = 0,
    pad_end: int = 0,
) -> Value:
    if max(pad_beg, pad_end) > 0:
        raise ValueError("its pads may only crop, so they cannot be positive")
    x, zoom, shrink = pad_spatial(x, [pad_beg] * 2, [pad_end] * 2), max(zoom_factor, 1), max(shrink_factor, 1)
    size: Sequence[Size]
    if (zoom_factor > 0) == (shrink_factor > 0) and min(height, width) > 0:
        size = [height, width]
    elif max(zoom_factor, shrink_factor) > 0:
        size = [sizes.quotient(n - 1, shrink) * zoom + 1 for n in sizes.extents(x)[2:]]
    elif like:
        size = sizes.extents(like)[-2:]
    else:
        raise ValueError("it needs a height and a width, a factor, or a second input")
    return resize.resize_bilinear(x, size, "align_corners")


@in_floats
def UPSAMPLESCALE(x: Value, *, stride: int, scale: float = 0) -> Value:
    return _Resizer(factor=stride).last_axes(x, 2) * scale


@in_floats
def GRID_SAMPLE(
    x: Value, grid: Value, *, mode: Enum = 0, align_corners: bool = False, padding_mode: Enum = 0, const_val: float = 0
) -> Value:
    method = {"NEAREST_NEIGHBOR": "nearest", "BILINEAR": "linear", "CUBIC": "cubic"}.get(_method(mode))
    if method is None:
        raise ValueError("it cannot sample by area")
    padding = {"CONSTANT": "zeros", "REPLICATE": "border"}.get(pad_mode_of(padding_mode), "reflection")
    return resize.grid_sample(x, grid, method, padding, align_corners, const_val)


def _fixed_entries(
    *,
    has_theta_1_1: bool = False,
    has_theta_1_2: bool = False,
    has_theta_1_3: bool = False,
    has_theta_2_1: bool = False,
    has_theta_2_2: bool = False,
    has_theta_2_3: bool = False,
    theta_1_1: float = 0,
    theta_1_2: float = 0,
    theta_1_3: float = 0,
    theta_2_1: float = 0,
    theta_2_2: float = 0,
    theta_2_3: float = 0,
) -> list[float | None]:
    flags = has_theta_1_1, has_theta_1_2, has_theta_1_3, has_theta_2_1, has_theta_2_2, has_theta_2_3
    values = theta_1_1, theta_1_2, theta_1_3, theta_2_1, theta_2_2, theta_2_3
    return [value if flag else None for flag, value in zip(flags, values, strict=True)]


@in_floats
def SPATIAL_TRANSFORMER(
    x: Value,
    theta: Value | None = None,
    *,
    fixed: Annotated[list[float | None], Group(_fixed_entries)],
    output_H: int,
    output_W: int,
    align_corners: bool = False,
) -> Value:
    """Caffe's layer, whose first row of theta gives the row to read, from the output's row and column."""
    batch = sizes.extent(x, 0)
    matrix = x.builder.constant(np.array([[value or 0 for value in fixed]], np.float32))
    if free := [at for at, value in enumerate(fixed) if value is None]:
        if theta is None:
            raise TypeError("its input 1 (theta) is missing")
        given = op.Slice(sizes.reshape(theta, [batch, -1]), [0], [len(free)], [1])
        matrix = matrix + op.MatMul(given, np.eye(6, dtype=np.float32)[free])
    rows, columns = (np.arange(n) * 2 / max(n - align_corners, 1) - 1 for n in (output_H, output_W))
    cells = np.stack(np.broadcast_arrays(rows[:, None], columns, 1), axis=-1).astype(np.float32)
    # From here on the last axis is x, y.
    weights = op.Transpose(op.Gather(op.Reshape(matrix, [-1, 1, 2, 3]), [1, 0], axis=2), perm=[0, 1, 3, 2])
    image = cast(sizes.vector(x, [sizes.extent(x, 3), sizes.extent(x, 2)]), np.float32)
    at = (op.MatMul(cells, weights) + 1) * (image * 0.5)
    # Upstream moves whatever falls before the image one cell further out.
    at = op.Where(op.Less(at, 0), at - 1, at)
    grid = sizes.expand((at * 2 + 1) / image - 1, [batch, output_H, output_W, 2])
    return resize.grid_sample(x, grid, "linear", "zeros", align_corners=False)
