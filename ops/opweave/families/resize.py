"""Resizing images."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.quantization import round_half_away
from opweave.families import sizes
from opweave.families.sizes import Size, size_of
from opweave.graph.ir import Value
from opweave.kernels import limits

Grid = Literal["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"]


def nearest_along(x: Value, axis: int, size: Value, scale: Value) -> Value:
    """Resize one axis to `size` cells, of which cell i is cell floor(i / scale), worked out in float32.

    ONNX's Resize ties the size to the scale, and sources that round the size do not.
    """
    shape = sizes.extents(x)
    shape[axis] = sizes.single(size)
    sources = cast(cast(sizes.count_to(x, sizes.bounded(shape)[axis]), np.float32) / scale, np.int64)
    return op.Gather(x, op.Min(sources, size_of(x, axis) - 1), axis=axis)


def allowed_size(x: Value, size: Sequence[Size]) -> list[Size]:
    """The new spatial sizes of a channels-first image, which must be positive and keep it within the limit."""
    positive = [sizes.checked(new, sizes.less(new, 1), "its new size is not positive") for new in size]
    shape = [sizes.extent(x, 0), sizes.extent(x, 1), *positive]
    limits.allowed_shape([n for n in shape if isinstance(n, int)])
    return sizes.bounded(shape)[2:]


def allowed_steps(x: Value, size: Sequence[Size]) -> list[Size]:
    """`allowed_size` for a resize of one axis after another, whose steps can be larger than its result."""
    new, old = allowed_size(x, size), sizes.extents(x)
    for done in range(1, len(new)):
        new[:done] = sizes.bounded([*old[:2], *new[:done], *old[2 + done :]])[2 : 2 + done]
    return new


def resize_bilinear(x: Value, size: Sequence[Size], grid: Grid) -> Value:
    """Resize the spatial axes of a channels-first image. Integers are rounded to the nearest."""
    if x.dtype is not None and x.dtype.kind in "iu":
        return cast(round_half_away(resize_bilinear(cast(x, np.float32), size, grid)), x.dtype)
    return _resized(x, allowed_size(x, size), mode="linear", coordinate_transformation_mode=grid)


def enlarge(x: Value, factors: Sequence[int], grid: Grid, linear: bool) -> Value:
    """Resize a channels-first image by whole factors, which onnxruntime does in its blocked layout at any size."""
    options = {"mode": "linear"} if linear else {"mode": "nearest", "nearest_mode": "floor"}
    grid = "half_pixel" if grid == "pytorch_half_pixel" else grid
    return op.Resize(x, None, np.array([1, 1, *factors], np.float32), coordinate_transformation_mode=grid, **options)


def resize_nearest(x: Value, size: Sequence[Size], align_corners: bool, half_pixel: bool) -> Value:
    """Resize a channels-first image, picking the cells that TensorFlow's float32 arithmetic does."""
    size, picks, repeats = allowed_steps(x, size), [], True
    for axis, new in enumerate(size, 2):
        old = sizes.extent(x, axis)
        ends = sizes.choose(sizes.less(1, new), int(align_corners), 0)
        scale = cast(sizes.scalar(x, old - ends), np.float32) / cast(sizes.scalar(x, new - ends), np.float32)
        at = (cast(sizes.count_to(x, new), np.float32) + 0.5 * half_pixel) * scale
        picks.append(op.Min(cast(round_half_away(at) if align_corners else at, np.int64), old - 1))
        repeats = repeats and _only_repeats(picks[-1], old)
    if repeats:
        return _resized(x, size, mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    for axis, cells in enumerate(picks, 2):
        x = op.Gather(x, cells, axis=axis)
    return x


def interpolate_along(x: Value, axis: int, positions: Value, cubic: float | None = None) -> Value:
    """Sample one axis at a vector of fractional positions, repeating the edge cells beyond the ends.

    It is linear, unless `cubic` gives the coefficient of Keys' kernel, such as -0.5 or -0.75.
    """
    axis, below = x.axis(axis), op.Floor(positions)
    last, total = sizes.scalar(x, sizes.extent(x, axis) - 1), None
    for step in (0, 1) if cubic is None else (-1, 0, 1, 2):
        gap = op.Abs(positions - below - step)
        if cubic is None:
            weight = 1 - gap
        elif step in (0, 1):
            weight = ((cubic + 2) * gap - (cubic + 3)) * gap * gap + 1
        else:
            weight = (((gap - 5) * gap + 8) * gap - 4) * cubic
        cells = op.Gather(x, op.Min(op.Max(cast(below, np.int64) + step, 0), last), axis=axis)
        term = cells * op.Reshape(cast(weight, x.dtype), [-1, *[1] * (x.rank - 1 - axis)])
        total = term if total is None else total + term
    assert total
    return total


def grid_sample(x: Value, grid: Value, mode: str, padding: str, align_corners: bool, filler: float = 0) -> Value:
    """Sample a channels-first image at `grid` [N, H, W, 2]: x and y, from -1 to 1.

    `mode` is linear, nearest or cubic. `padding` is border, reflection, or zeros, which reads `filler` outside.
    """
    inside = x - filler if filler and padding == "zeros" else x
    y = op.GridSample(inside, cast(grid, x.dtype), mode=mode, padding_mode=padding, align_corners=align_corners)
    return y if inside is x else y + filler


def _only_repeats(cells: Value, old: Size) -> bool:
    """Whether each cell is repeated equally often, which onnxruntime has a fast kernel for."""
    if cells.const is None or not isinstance(old, int) or not old:
        return False
    return np.array_equal(cells.const, np.arange(old).repeat(len(cells.const) // old))


def _resized(x: Value, size: Sequence[Size], **attributes: str) -> Value:
    old, new = sizes.known(sizes.extents(x)[2:]), sizes.known(size)
    if old and new and all(a and b % a == 0 for a, b in zip(old, new, strict=True)):
        # Whole scales keep the op in onnxruntime's blocked layout even if the batch is free.
        return op.Resize(x, None, np.array([1, 1, *np.divide(new, old)], np.float32), **attributes)
    shape = [*sizes.extents(x)[:2], *size]
    return sizes.sized(op.Resize(x, None, None, sizes.vector(x, shape), **attributes), shape)
