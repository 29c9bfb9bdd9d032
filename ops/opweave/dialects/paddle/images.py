"""Pooling, resizing and sampling images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.layers import window_of
from opweave.dialects.paddle.schema import Values, listed, operator
from opweave.families import pooling, resize, sizes
from opweave.families.sizes import Size, extent
from opweave.families.window import Window, channels_first, channels_last, pad_spatial
from opweave.graph.ir import Value


@operator("pool2d", "pool3d", "max_pool2d_with_index", shares="X")
def pool(
    X: Value,
    *,
    pooling_type: Literal["max", "avg"] = "max",
    ksize: Sequence[int],
    strides: Sequence[int] = (),
    paddings: Sequence[int] = (),
    global_pooling: bool = False,
    adaptive: bool = False,
    exclusive: bool = True,
    ceil_mode: bool = False,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
) -> Value:
    largest, ones, zeros = pooling_type == "max", [1] * (X.rank - 2), [0] * (X.rank - 2)
    strides, paddings = strides or ones, paddings or zeros
    if global_pooling or adaptive:
        layout = Window(ones, zeros, zeros, data_format in ("NHWC", "NDHWC"))
        return layout.leave(pooling.adaptive_pool(layout.enter(X), ones if global_pooling else ksize, largest))
    given = window = window_of(X, ksize, strides, paddings, padding_algorithm, data_format)
    lengths = window.lengths(X)
    counts = [
        sizes.quotient(n + before + after - size + (stride - 1) * ceil_mode, stride) + 1
        for n, before, after, size, stride in zip(lengths, window.before, window.after, ksize, strides, strict=True)
    ]
    if ceil_mode and max(strides) > 1:
        axes = zip(counts, strides, ksize, lengths, window.before, strict=True)
        window = replace(window, after=[(count - 1) * s + size - n - before for count, s, size, n, before in axes])
    if largest:
        return pooling.max_pool(X, ksize, window)
    y = pooling.average_pool(X, ksize, window, count_padding=not exclusive)
    for index, axis in enumerate(window.spatial_axes):
        if not exclusive and window.after[index] != given.before[index]:
            # Paddle counts padding at the far end only as far as that at the near end reaches.
            room = lengths[index] + 2 * given.before[index] - sizes.count_to(X, counts[index]) * strides[index]
            counted = cast(op.Min(room, ksize[index]), X.dtype)
            y = y * op.Reshape(ksize[index] / counted, [-1, *[1] * (X.rank - 1 - axis)])
    return y


def _real(x: Value, size: Size) -> Value:
    return cast(sizes.scalar(x, size), np.float32)


def _scales(x: Value, tensor: Value | None, attribute: Any) -> list[Value]:
    numbers = np.array(attribute, np.float32).ravel()
    if not tensor and not (numbers.size and numbers.min() > 0):
        return []
    pair = op.Expand(op.Reshape(cast(tensor, np.float32), [-1]) if tensor else x.builder.constant(numbers), [2])
    return [op.Gather(pair, np.int64(index)) for index in range(2)]


def _register(method: str, newer: bool) -> None:
    @operator(f"{method}_interp{'_v2' * newer}", shares="X")
    def interpolate(
        X: Value,
        OutSize: Value | None = None,
        SizeTensor: Values = (),
        Scale: Value | None = None,
        *,
        out_h: int = -1,
        out_w: int = -1,
        scale: Any = (),
        align_corners: bool = True,
        align_mode: int = 1,
        data_layout: str = "NCHW",
    ) -> Value:
        """The newer ops step through the image by the scale itself, and the older by the ratio of the sizes."""
        x = channels_first(X, 4) if data_layout == "NHWC" else X
        scales = [] if SizeTensor or (OutSize and not newer) else _scales(x, Scale, scale)
        size = listed([out_h, out_w], SizeTensor, OutSize)
        whole = [int(s.const) for s in scales if s.const is not None and s.const % 1 == 0 and not OutSize]
        if scales and not OutSize:
            size = [sizes.single(cast(_real(x, extent(x, 2 + i)) * s, np.int64)) for i, s in enumerate(scales)]
        centred = not align_corners and (method == "bicubic" or (method == "bilinear" and align_mode == 0))
        grid: resize.Grid = "align_corners" if align_corners else "pytorch_half_pixel" if centred else "asymmetric"
        if len(whole) == 2 and (method == "bilinear" or (method == "nearest" and not align_corners)):
            resize.allowed_size(x, size)
            y = resize.enlarge(x, whole, grid, linear=method == "bilinear")
        elif method == "bilinear" and not (newer and scales):
            y = resize.resize_bilinear(x, size, grid)
        else:
            y = x
            for index, new in enumerate(resize.allowed_steps(x, size)):
                y = _resampled(y, 2 + index, new, scales[index] if newer and scales else None, method, grid)
        return channels_last(y, 4) if data_layout == "NHWC" else y


def _resampled(x: Value, axis: int, new: Size, scale: Value | None, method: str, grid: resize.Grid) -> Value:
    old, ends = extent(x, axis), int(grid == "align_corners")
    ratio = 1 / scale if scale and not ends else _real(x, old - ends) / _real(x, sizes.larger(new - ends, 1))
    ratio = ratio * _real(x, sizes.choose(sizes.less(1, new), 1, 0))
    steps = cast(sizes.count_to(x, new), np.float32)
    at = (steps + 0.5) * ratio - 0.5 if grid == "pytorch_half_pixel" else steps * ratio
    if method == "nearest":
        return op.Gather(x, op.Min(cast(at + 0.5 * ends, np.int64), old - 1), axis=axis)
    return resize.interpolate_along(x, axis, at, -0.75 if method == "bicubic" else None)


for _method in ("nearest", "bilinear", "bicubic"):
    _register(_method, newer=False)
    _register(_method, newer=True)


@operator(gives="Output")
def grid_sampler(
    X: Value, Grid: Value, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = True
) -> Value:
    return resize.grid_sample(X, Grid, "linear" if mode == "bilinear" else mode, padding_mode, align_corners)


def patches(x: Value, size: Sequence[int], window: Window) -> Value:
    """[N, C, H, W] as [N, C, rows, window rows, columns, window columns]."""
    x = pad_spatial(x, window.before, window.after)
    for axis in (1, 0):
        span, stride = window.spans(size)[axis], window.strides[axis]
        starts = op.Range(0, sizes.scalar(x, extent(x, 2 + axis) - span + 1), stride)
        cells = op.Unsqueeze(starts, [1]) + np.arange(size[axis]) * (window.dilations or [1, 1])[axis]
        x = op.Gather(x, cells, axis=2 + axis)
    return x


@operator(gives="Y")
def unfold(
    X: Value, *, kernel_sizes: Sequence[int], strides: Sequence[int], paddings: Sequence[int], dilations: Sequence[int]
) -> Value:
    cut = patches(X, kernel_sizes, Window(strides, paddings[:2], paddings[2:], dilations=dilations))
    width = extent(X, 1) * sizes.product(kernel_sizes)
    return sizes.reshape(op.Transpose(cut, perm=[0, 1, 3, 5, 2, 4]), [extent(X, 0), width, -1])
