"""MIR's convolutions, pooling and dense layer."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast, op
from opweave.builder.registry import Dialect
from opweave.families.convolution import convolve, convolve_transposed, dense
from opweave.families.pooling import average_pool, max_pool
from opweave.families.window import Window
from opweave.graph.ir import Value

mir = Dialect("mir")


def _window(
    *,
    strides: Sequence[int] = (1, 1),
    padding_before: Sequence[int] = (0, 0),
    padding_after: Sequence[int] = (0, 0),
    data_format: Literal["NHWC", "NCHW"] = "NHWC",
) -> Window:
    return Window(strides, padding_before, padding_after, channels_last=data_format == "NHWC")


Spatial = Annotated[Window, Group(_window)]


@mir.lowering
def conv2D(x: Value, kernel: Value, bias: Value | None = None, *, spatial: Spatial, num_groups: int = 1) -> Value:
    return convolve(x, op.Transpose(kernel, perm=[0, 3, 1, 2]), bias, spatial, num_groups)


@mir.lowering
def depthwiseConv(x: Value, kernel: Value, bias: Value | None = None, *, spatial: Spatial) -> Value:
    weights = op.Reshape(op.Transpose(kernel, perm=[2, 3, 0, 1]), [-1, 1, kernel.size(0), kernel.size(1)])
    return convolve(x, weights, bias, spatial, groups=kernel.size(2))


@mir.lowering
def deConv2D(
    x: Value,
    kernel: Value,
    *,
    spatial: Spatial,
    padding_type: Literal["Explicit", "SameUpper", "SameLower"] = "Explicit",
    output_shape: Sequence[int] = (),
) -> Value:
    if padding_type != "Explicit":
        spatial = _padded_to(output_shape, x, kernel, spatial, odd_cell_last=padding_type == "SameUpper")
    return convolve_transposed(x, op.Transpose(kernel, perm=[3, 2, 0, 1]), spatial)


def _padded_to(shape: Sequence[int], x: Value, kernel: Value, window: Window, odd_cell_last: bool) -> Window:
    if len(shape) != 4:
        raise ValueError("SameUpper and SameLower need an output_shape of four sizes")
    axes = enumerate(window.spatial_axes)
    totals = [(x.size(axis) - 1) * window.strides[i] + kernel.size(i) - shape[axis] for i, axis in axes]
    # A total can be negative, and MIR halves it in C, towards zero.
    halves = [int(total / 2) for total in totals]
    rests = [total - half for total, half in zip(totals, halves, strict=True)]
    return replace(window, before=halves, after=rests) if odd_cell_last else replace(window, before=rests, after=halves)


@mir.lowering
def fullyConnected(x: Value, weights: Value, bias: Value | None = None) -> Value:
    if bias is not None and x.stored is None:
        raise ValueError("it takes a bias only when it is quantised; add one with mir.add")
    return dense(x, weights, bias)


@mir.lowering(quantized="kept")
def maxPool2D(x: Value, *, spatial: Spatial, window: Sequence[int] = (1, 1)) -> Value:
    return max_pool(x, window, spatial)


@mir.lowering(quantized="stored")
def avgPool2D(x: Value, *, spatial: Spatial, window: Sequence[int] = (1, 1), include_pad: bool = True) -> Value:
    if x.quantization is None and x.dtype != np.uint8:
        return average_pool(x, window, spatial, include_pad)
    # MIR averages the stored integers, padded with 0 rather than the zero point, and rounds half up.
    y = cast(op.Floor(average_pool(cast(x, np.float32), window, spatial, include_pad) + _JUST_OVER_HALF), x.dtype)
    y.quantization = x.quantization
    return y


# A mean that is a tie may come out of float32 a few units in the last place too low.
_JUST_OVER_HALF = 0.5 + 2**-14
