"""ovxlib's convolutions and dense layers. The weights' shape decides the kernel's size and the channel count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import op
from opweave.dialects.ovx.conventions import Enum, in_own_types, numpy_axis, older, outermost_first, real
from opweave.dialects.ovx.pooling import POOL
from opweave.dialects.ovx.windows import Geometry, Sliding, pad_mode_of, padded
from opweave.families import sizes
from opweave.families.convolution import convolve, convolve_transposed, dense_rows
from opweave.families.shapes import split
from opweave.graph.ir import Value


def _bias(bias: Value | None, x: Value, w: Value) -> Value | None:
    """Plain integers beside quantised operands are steps of their product, which the family knows."""
    if bias is None:
        return None
    bias = bias if x.stored and w.stored and bias.dtype == np.int32 else real(bias)
    return bias if bias.rank == 1 else op.Reshape(bias, [-1])


def _kernel_size(w: Value) -> list[int]:
    return [w.size(axis) for axis in range(2, w.rank)]


def _channels_swapped(w: Value) -> Value:
    return op.Transpose(w, perm=[1, 0, *range(2, w.rank)])


@dataclass(frozen=True, kw_only=True)
class _Convolver:
    sliding: Sliding
    weights: int = 0
    group: int = 0
    multiplier: int = 0
    """Above 0 it is depthwise, with weights [1, channels * multiplier, ...]."""
    pad_mode: Enum = 0

    def __call__(self, x: Value, w: Value, bias: Value | None) -> Value:
        x, w, groups = real(x), real(w), self.group or 1
        if self.multiplier > 0:
            w = _channels_swapped(w) if w.size(0) == 1 else w
            groups = w.size(0) // self.multiplier
        window = self.sliding.window(x, _kernel_size(w))
        if pad_mode_of(self.pad_mode) != "CONSTANT":
            x, window = padded(x, [0, 0, *window.before], [0, 0, *window.after], self.pad_mode), window.unpadded()
        return convolve(x, w, _bias(bias, x, w), window, groups)


Convolver = Annotated[_Convolver, Group(_Convolver)]


@in_own_types.named("CONV1D", "CONV2D", "CONV3D", "GROUPED_CONV1D", "GROUPED_CONV2D")
def convolution(x: Value, w: Value, bias: Value | None = None, *, convolver: Convolver) -> Value:
    return convolver(x, w, bias)


@in_own_types
def DEPTHWISE_CONV1D(x: Value, w: Value, bias: Value | None = None, *, convolver: Convolver) -> Value:
    return replace(convolver, multiplier=convolver.multiplier or 1)(x, w, bias)


@in_own_types
def CONV_RELU(x: Value, w: Value, bias: Value | None = None, *, convolver: Convolver, has_relu: bool = False) -> Value:
    y = convolver(x, w, bias)
    return op.Relu(y) if has_relu else y


@in_own_types
def CONV_RELU_POOL(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    convolver: Convolver,
    has_relu: bool = False,
    pool_type: Enum = 0,
    pool_round_type: Enum = 0,
    pool_ksize: Sequence[int] = (),
    pool_stride: Sequence[int] = (),
    pool_pad: Sequence[int] = (),
    pool_pad_type: Enum = 0,
    pool_dilation: Sequence[int] = (),
) -> Value:
    y = CONV_RELU(x, w, bias, convolver=convolver, has_relu=has_relu)
    pool = Geometry(ksize=pool_ksize, stride=pool_stride, pad=pool_pad, pad_type=pool_pad_type, dilation=pool_dilation)
    return POOL(y, sliding=pool, type=pool_type, round_type=pool_round_type)


@in_own_types.named("DECONVOLUTION1D", "DECONVOLUTION", "DECONV3D")
def deconvolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    sliding: Sliding,
    weights: int = 0,
    group: int = 0,
    output_padding: Any = 0,
    pad_mode: Enum = 0,
    graph_version: Sequence[int] = (),
) -> Value:
    """The weights are ONNX's with the first two axes swapped. Upstream does not read `pad_type`."""
    x, w = real(x), real(w)
    w = _channels_swapped(w) if older(graph_version, 1, 1, 21) and w.rank < 5 else w
    window = replace(sliding, pad_type=0).window(x, _kernel_size(w))
    more = outermost_first(output_padding, w.rank - 2)
    window = replace(window, after=[back - n for back, n in zip(window.after, more, strict=True)])
    if group <= 1:
        return convolve_transposed(x, _channels_swapped(w), window, _bias(bias, x, w))
    channels = x.size(1)
    if channels % group or w.size(1) not in (channels, channels // group):
        raise ValueError(f"its weights {w} do not fit {group} groups of its input {x}")
    # The weights hold all of the input's channels and a group's share of the output's, or the other way round.
    axis = 1 if w.size(1) == channels else 0
    kernels = split(w, [w.size(axis) // group] * group, axis)
    parts = zip(split(x, [channels // group] * group, 1), map(_channels_swapped, kernels), strict=True)
    y = op.Concat(*(convolve_transposed(part, kernel, window) for part, kernel in parts), axis=1)
    return y + op.Reshape(real(bias), [-1, *[1] * (w.rank - 2)]) if bias else y


@in_own_types
def FCL(x: Value, w: Value, bias: Value | None = None, *, weights: int = 0, axis: int = 0) -> Value:
    x, w = real(x), real(w)
    if w.rank != 2:
        w = op.Reshape(w, [weights or w.size(0), -1])
    return dense_rows(x, w, _bias(bias, x, w))


@in_own_types
def FCL_RELU(
    x: Value, w: Value, bias: Value | None = None, *, weights: int = 0, axis: int = 0, has_relu: bool = False
) -> Value:
    y = FCL(x, w, bias, weights=weights)
    return op.Relu(y) if has_relu else y


@in_own_types
def FCL2(x: Value, w: Value, bias: Value | None = None, *, weights: int = 0, axis: int = 0) -> Value:
    y, outer = FCL(x, w, bias, weights=weights), sizes.extents(x)[: numpy_axis(x.rank, axis)]
    return y if len(outer) == 1 else sizes.reshape(y, [*outer, sizes.extent(y, 1)])
