"""Dense layers, convolutions and normalisations."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opweave.builder.op import op
from opweave.dialects.paddle.activations import activated
from opweave.dialects.paddle.schema import Values, keeps_rank_zero, listed, operator
from opweave.dialects.paddle.shapes import as_matrix, folded
from opweave.families import convolution, normalization, shapes, sizes
from opweave.families.sizes import extent, extents
from opweave.families.window import Window, channels_first, channels_last
from opweave.graph.ir import Value


@operator(shares="X")
def mul(X: Value, Y: Value, *, x_num_col_dims: int = 1, y_num_col_dims: int = 1) -> Value:
    left, right = extents(X), extents(Y)
    matrix, kept = as_matrix(Y, y_num_col_dims), left[:x_num_col_dims]
    x = X if x_num_col_dims == X.rank - 1 else folded(X, [*([n] for n in kept), left[x_num_col_dims:]])
    y = op.MatMul(x, matrix)
    return y if y_num_col_dims == Y.rank - 1 else sizes.reshape(y, [*kept, *right[y_num_col_dims:]])


@operator(shares="Input")
def fc(
    Input: Value,
    W: Value,
    Bias: Value | None = None,
    Alpha: Value | None = None,
    *,
    in_num_col_dims: int = 1,
    activation_type: str = "",
    padding_weights: bool = False,
    **fused: Any,
) -> Value:
    # When it was a matmul, the file's count of leading axes is a guess, which Lite corrects in the same way.
    leading = Input.rank - 1 if fused.get("op_type") in ("matmul", "matmul_v2") else in_num_col_dims
    y = mul(Input, op.Slice(W, [0, 0], [-4, -4]) if padding_weights else W, x_num_col_dims=leading)
    return activated(y + op.Reshape(Bias, [-1]) if Bias else y, activation_type, fused, Alpha)


@operator(shares="X")
def matmul(
    X: Value, Y: Value, *, transpose_X: bool = False, transpose_Y: bool = False, alpha: float = 1, saved_by: int = 0
) -> Value:
    if transpose_X and transpose_Y and X.rank == Y.rank == 1:
        return matmul_v2(op.Unsqueeze(X, [1]), op.Unsqueeze(Y, [0]), alpha=alpha)
    if transpose_X and X.rank == 1 < Y.rank:
        X, transpose_X = op.Unsqueeze(X, [1]), False
    if transpose_Y and Y.rank == 1 < X.rank and extent(X, -1) == 1:
        Y, transpose_Y = op.Unsqueeze(Y, [0]), False
    return matmul_v2(X, Y, trans_x=transpose_X, trans_y=transpose_Y, alpha=alpha, saved_by=saved_by)


@operator("matmul_v2", "bmm", shares="X")
def matmul_v2(
    X: Value, Y: Value, *, trans_x: bool = False, trans_y: bool = False, alpha: float = 1, saved_by: int = 0
) -> Value:
    y = op.MatMul(*(shapes.swap_last_axes(x) if swap and x.rank > 1 else x for x, swap in ((X, trans_x), (Y, trans_y))))
    y = y if alpha == 1 else y * alpha
    return op.Reshape(y, [1]) if y.shape == () and not keeps_rank_zero(saved_by) else y


@operator()
def einsum(Operands: Values, *, equation: str) -> Value:
    return op.Einsum(*Operands, equation=equation)


def window_of(
    x: Value,
    size: Sequence[int],
    strides: Sequence[int],
    paddings: Sequence[int],
    algorithm: str,
    data_format: str,
    dilations: Sequence[int] | None = None,
) -> Window:
    """There is one padding for each axis, or one for each side. SAME resets the dilations."""
    both = len(paddings) == 2 * len(size)
    before, after = (paddings[::2], paddings[1::2]) if both else (paddings, paddings)
    window = Window(strides, before, after, data_format in ("NHWC", "NDHWC"), dilations)
    if algorithm == "SAME":
        return replace(window, dilations=None).same(window.lengths(x), size)
    return window.unpadded() if algorithm == "VALID" else window


def _fused(y: Value, fused: dict[str, Any], slopes: Value | None) -> Value:
    name = fused.get("act_type") if fused.get("with_act") else "relu" if fused.get("fuse_relu") else ""
    return activated(y, name or fused.get("fuse_activation", ""), fused, slopes)


@operator("conv2d", "depthwise_conv2d", "conv3d", gives="Output", shares="Input")
def conv2d(
    Input: Value,
    Filter: Value,
    Bias: Value | None = None,
    ResidualData: Value | None = None,
    Prelu_alpha: Value | None = None,
    SecondInput: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    **fused: Any,
) -> Value:
    size = [Filter.size(axis) for axis in range(2, Filter.rank)]
    window = window_of(Input, size, strides, paddings, padding_algorithm, data_format, dilations)
    x = op.Relu(Input) if fused.get("fuse_relu_before_depthwise_conv") else Input
    y = convolution.convolve(x, Filter, Bias and op.Reshape(Bias, [-1]), window, groups)
    y = _fused(y + ResidualData if ResidualData else y, fused, Prelu_alpha)
    if fused.get("scale_activation_type"):
        raise ValueError("it has an OpenCL kernel's fused scale; export it with --valid_targets=arm or x86")
    if SecondInput:
        relu = fused.get("fuse_elementwise_op_type") == "fusion_elementwise_add_activation"
        return op.Relu(y + SecondInput) if relu else y + SecondInput
    return y


@operator("deformable_conv", "deformable_conv_v1", gives="Output")
def deformable_conv(
    Input: Value,
    Offset: Value,
    Filter: Value,
    Mask: Value | None = None,
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] = (1, 1),
    groups: int = 1,
    deformable_groups: int = 1,
) -> Value:
    window = {"strides": list(strides), "pads": [*paddings, *paddings], "dilations": list(dilations)}
    return op.DeformConv(Input, Filter, Offset, None, Mask, group=groups, offset_group=deformable_groups, **window)


@operator("conv2d_transpose", "depthwise_conv2d_transpose", gives="Output", shares="Input")
def conv2d_transpose(
    Input: Value,
    Filter: Value,
    Bias: Value | None = None,
    Prelu_alpha: Value | None = None,
    output_size_tensor: Values = (),
    *,
    strides: Sequence[int] = (1, 1),
    paddings: Sequence[int] = (0, 0),
    dilations: Sequence[int] | None = None,
    groups: int = 1,
    output_size: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    padding_algorithm: str = "EXPLICIT",
    data_format: str = "NCHW",
    **fused: Any,
) -> Value:
    size = [Filter.size(2), Filter.size(3)]
    window = window_of(Input, size, strides, paddings, padding_algorithm, data_format, dilations)
    if lengths := listed(output_size, output_size_tensor):
        window = convolution.transposed_to(lengths, Input, size, window)
    elif output_padding:
        window = replace(window, after=[n - more for n, more in zip(window.after, output_padding, strict=True)])
    y = convolution.convolve_transposed(Input, Filter, window, Bias and op.Reshape(Bias, [-1]), groups)
    return _fused(y, fused, Prelu_alpha)


def _by_channel(numbers: Value, x: Value, layout: str) -> Value:
    return op.Reshape(numbers, [-1, *[1] * (0 if layout.endswith("C") else x.rank - 2)])


@operator(shares="X")
def affine_channel(X: Value, Scale: Value, Bias: Value, *, data_layout: str = "NCHW") -> Value:
    return X * _by_channel(Scale, X, data_layout) + _by_channel(Bias, X, data_layout)


@operator("batch_norm", "sync_batch_norm", gives="Y", shares="X")
def batch_norm(
    X: Value,
    Mean: Value,
    Variance: Value,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Value:
    factor = op.Reciprocal(op.Sqrt(Variance + epsilon))
    factor = factor * Scale if Scale else factor
    return affine_channel(X, factor, Bias - Mean * factor if Bias else -Mean * factor, data_layout=data_layout)


@operator(gives="Y Mean Variance", shares="X")
def layer_norm(
    X: Value,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    begin_norm_axis: int = 1,
    epsilon: float = 1e-5,
    saved_by: int = 0,
) -> Values:
    first = X.axis(begin_norm_axis)
    shape, axes = extents(X)[first:], list(range(first, X.rank))
    scale = sizes.reshape(Scale, shape) if Scale else sizes.expand(X.builder.constant(np.ones((), X.dtype)), shape)
    y = op.LayerNormalization(X, scale, Bias and sizes.reshape(Bias, shape), axis=first, epsilon=epsilon)
    centred = X - op.ReduceMean(X, axes)
    moments = [op.ReduceMean(x, axes, keepdims=0) for x in (X, centred * centred)]
    return [y, *(moment if saved_by >= 2006000 else op.Reshape(moment, [-1]) for moment in moments)]


def _scaled(y: Value, scale: Value | None, bias: Value | None, layout: str) -> Value:
    y = y * _by_channel(scale, y, layout) if scale else y
    return y + _by_channel(bias, y, layout) if bias else y


@operator(gives="Y", shares="X")
def instance_norm(X: Value, Scale: Value | None = None, Bias: Value | None = None, *, epsilon: float = 1e-5) -> Value:
    return _scaled(normalization.standardize(X, list(range(2, X.rank)), epsilon), Scale, Bias, "NCHW")


@operator(gives="Y", shares="X")
def group_norm(
    X: Value,
    Scale: Value | None = None,
    Bias: Value | None = None,
    *,
    groups: int,
    epsilon: float = 1e-5,
    data_layout: str = "NCHW",
) -> Value:
    last = data_layout.endswith("C")
    x = channels_first(X, X.rank) if last else X
    y = sizes.reshape(normalization.standardize(op.Reshape(x, [0, groups, -1]), [2], epsilon), extents(x))
    return _scaled(channels_last(y, X.rank) if last else y, Scale, Bias, data_layout)


@operator(gives="Out MidOut", shares="X")
def lrn(
    X: Value, *, n: int = 5, k: float = 2, alpha: float = 1e-4, beta: float = 0.75, data_format: str = "NCHW"
) -> Values:
    """`alpha` is not divided by `n`."""
    last = data_format == "NHWC"
    squares = op.Unsqueeze(channels_first(X * X, 4) if last else X * X, [1])
    means = op.AveragePool(
        squares, kernel_shape=[n, 1, 1], pads=[(n - 1) // 2, 0, 0, n // 2, 0, 0], count_include_pad=1
    )
    middle = op.Squeeze(means, [1]) * (alpha * n) + k
    middle = channels_last(middle, 4) if last else middle
    return X * op.Pow(middle, np.array(-beta, X.dtype)), middle
