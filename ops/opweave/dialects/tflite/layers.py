"""TFLite's convolutions, pooling, matrix products, normalisations and resizing. Images are channels last."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import op
from opweave.builder.quantization import dequantize
from opweave.dialects.tflite.options import Fused, bias_for, tflite, weights_for
from opweave.families import normalization, resize, sizes
from opweave.families.convolution import convolve, convolve_transposed, dense_rows, transposed_to
from opweave.families.pooling import average_pool, max_pool
from opweave.families.shapes import swap_last_axes
from opweave.families.sizes import Size
from opweave.families.window import Window, channels_first, channels_last
from opweave.graph.ir import Value

_SHUFFLED_4X16_INT8, _SHUFFLED_16X1_FLOAT32 = 1, 127


@dataclass(frozen=True)
class _Sliding:
    window: Window
    same: bool

    def over(self, x: Value, size: Sequence[int]) -> Window:
        if min(size) < 1:
            raise ValueError(f"its window is {list(size)}, and must be positive")
        return self.window.same(self.window.lengths(x), size) if self.same else self.window

    def back_to(self, lengths: Sequence[Size], x: Value, size: Sequence[int]) -> Window:
        """The window of a transposed convolution, padded like the convolution that would undo it."""
        return transposed_to(lengths, x, size, self.window.same(lengths, size) if self.same else self.window)


def _sliding(
    *,
    padding: str,
    stride_w: int,
    stride_h: int,
    stride_d: int | None = None,
    dilation_w_factor: int = 1,
    dilation_h_factor: int = 1,
    dilation_d_factor: int = 1,
) -> _Sliding:
    strides = [stride_h, stride_w] if stride_d is None else [stride_d, stride_h, stride_w]
    dilations = [dilation_d_factor, dilation_h_factor, dilation_w_factor][-len(strides) :]
    none = [0] * len(strides)
    return _Sliding(Window(strides, none, none, True, None if set(dilations) == {1} else dilations), padding == "SAME")


Sliding = Annotated[_Sliding, Group(_sliding)]


def _size(weights: Value) -> list[int]:
    return [weights.size(axis) for axis in range(2, weights.rank)]


def _convolved(x: Value, kernel: Value, perm: list[int], bias: Value | None, sliding: _Sliding, groups: int) -> Value:
    """`groups` only counts if the input's channels are not known at load."""
    weights, channels = op.Transpose(weights_for(x, kernel), perm=perm), sizes.extent(x, -1)
    groups = channels // weights.size(1) if isinstance(channels, int) else groups
    if groups < 1 or weights.size(0) % groups:
        raise ValueError(f"its kernel {kernel} does not divide into groups for its input {x}")
    return convolve(x, weights, bias_for(x, bias), sliding.over(x, _size(weights)), groups)


@tflite.lowering
def CONV_2D(x: Value, kernel: Value, bias: Value | None = None, *, sliding: Sliding, activate: Fused) -> Value:
    return activate(_convolved(x, kernel, [0, 3, 1, 2], bias, sliding, groups=1))


@tflite.lowering
def DEPTHWISE_CONV_2D(
    x: Value, kernel: Value, bias: Value | None = None, *, sliding: Sliding, activate: Fused, depth_multiplier: int
) -> Value:
    return activate(_convolved(x, kernel, [3, 0, 1, 2], bias, sliding, kernel.size(3) // max(depth_multiplier, 1)))


@tflite.lowering
def CONV_3D(x: Value, kernel: Value, bias: Value | None = None, *, sliding: Sliding, activate: Fused) -> Value:
    return activate(_convolved(x, kernel, [4, 3, 0, 1, 2], bias, sliding, groups=1))


def _spread(x: Value, kernel: Value, perm: list[int], bias: Value | None, sliding: _Sliding, to: list[Size]) -> Value:
    weights = op.Transpose(weights_for(x, kernel), perm=perm)
    return convolve_transposed(x, weights, sliding.back_to(to, x, _size(weights)), bias_for(x, bias))


@tflite.lowering
def TRANSPOSE_CONV(
    shape: Value, kernel: Value, x: Value, bias: Value | None = None, *, sliding: Sliding, activate: Fused
) -> Value:
    return activate(_spread(x, kernel, [3, 0, 1, 2], bias, sliding, sizes.entries(shape)[1:-1]))


@tflite.lowering
def CONV_3D_TRANSPOSE(
    shape: Value, kernel: Value, x: Value, bias: Value | None = None, *, sliding: Sliding, activate: Fused
) -> Value:
    return activate(_spread(x, kernel, [4, 3, 0, 1, 2], bias, sliding, sizes.entries(shape)[1:-1]))


@tflite.lowering
def Convolution2DTransposeBias(x: Value, kernel: Value, bias: Value, *, custom_options: bytes) -> Value:
    # MediaPipe stores LiteRT's C struct, in which SAME is 1 and VALID is 2.
    padding, stride_w, stride_h = struct.unpack_from("<3i", custom_options)
    sliding = _sliding(padding="SAME" if padding == 1 else "VALID", stride_w=stride_w, stride_h=stride_h)
    axes = zip(sliding.window.lengths(x), (stride_h, stride_w), (kernel.size(1), kernel.size(2)), strict=True)
    lengths = [n * stride if sliding.same else (n - 1) * stride + size for n, stride, size in axes]
    return _spread(x, kernel, [3, 0, 1, 2], bias, sliding, lengths)


@tflite.lowering(quantized="kept")
def MAX_POOL_2D(x: Value, *, sliding: Sliding, filter_width: int, filter_height: int, activate: Fused) -> Value:
    size = [filter_height, filter_width]
    return activate(max_pool(x, size, sliding.over(x, size)))


@tflite.lowering(quantized="kept")
def AVERAGE_POOL_2D(x: Value, *, sliding: Sliding, filter_width: int, filter_height: int, activate: Fused) -> Value:
    size = [filter_height, filter_width]
    return activate(average_pool(x, size, sliding.over(x, size), count_padding=False))


@tflite.lowering
def L2_POOL_2D(x: Value, *, sliding: Sliding, filter_width: int, filter_height: int, activate: Fused) -> Value:
    size = [filter_height, filter_width]
    return activate(op.Sqrt(average_pool(x * x, size, sliding.over(x, size), count_padding=False)))


@tflite.lowering
def FULLY_CONNECTED(
    x: Value, weights: Value, bias: Value | None = None, *, activate: Fused, weights_format: int, keep_num_dims: bool
) -> list[Value | None]:
    weights = _unshuffled(weights, weights_format) if weights_format else weights_for(x, weights)
    y = activate(dense_rows(x, weights, bias_for(x, bias)))
    if keep_num_dims and x.rank != 2:
        y = sizes.reshape(y, [*sizes.extents(x)[:-1], sizes.extent(weights, 0)])
    # Shuffled int8 weights come with a second output, which is only a workspace.
    return [y, None]


def _unshuffled(weights: Value, weights_format: int) -> Value:
    """Weights that were stored block by block, for one kernel's sake, as a plain matrix."""
    stored = weights.stored or weights
    if weights_format not in (_SHUFFLED_4X16_INT8, _SHUFFLED_16X1_FLOAT32) or stored.const is None:
        raise ValueError(f"its weights have the format {weights_format}, which is unknown or needs them constant")
    height, width = (4, 16) if weights_format == _SHUFFLED_4X16_INT8 else (16, 1)
    rows, columns = stored.const.shape
    plain = stored.const.reshape(rows // height, columns // width, height, width).swapaxes(1, 2).reshape(rows, columns)
    if weights_format == _SHUFFLED_4X16_INT8:
        plain = plain ^ np.uint8(128)
    return dequantize(weights.builder.constant(plain, stored.quantization))


@tflite.lowering
def BATCH_MATMUL(a: Value, b: Value, *, adj_x: bool, adj_y: bool) -> Value:
    return op.MatMul(swap_last_axes(a) if adj_x else a, swap_last_axes(b) if adj_y else b)


@tflite.lowering
def L2_NORMALIZATION(x: Value, *, activate: Fused) -> Value:
    return activate(normalization.l2_normalize(x, [-1], least_norm=1e-6))


@tflite.lowering
def LOCAL_RESPONSE_NORMALIZATION(x: Value, *, radius: int, bias: float, alpha: float, beta: float) -> Value:
    return normalization.local_response_normalize(x, radius, bias, alpha, beta)


@tflite.lowering(quantized="kept")
def RESIZE_BILINEAR(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    if align_corners and half_pixel_centers:
        raise ValueError("it has both align_corners and half_pixel_centers")
    grid: resize.Grid = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return channels_last(resize.resize_bilinear(channels_first(x, 4), sizes.entries(size), grid), 4)


@tflite.lowering(quantized="kept")
def RESIZE_NEAREST_NEIGHBOR(x: Value, size: Value, *, align_corners: bool, half_pixel_centers: bool) -> Value:
    y = resize.resize_nearest(channels_first(x, 4), sizes.entries(size), align_corners, half_pixel_centers)
    return channels_last(y, 4)
