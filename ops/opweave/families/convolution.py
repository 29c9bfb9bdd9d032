"""Convolution, transposed convolution and dense layers. Weights come in ONNX's layouts."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.builder.op import op
from opweave.builder.quantization import accumulator_bias, dequantize
from opweave.families import sizes
from opweave.families.shapes import slice_axes
from opweave.families.sizes import Size
from opweave.families.window import Window, pad_spatial
from opweave.graph.ir import Value
from opweave.graph.types import Array, Quantization


def convolve(x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """`weights` are [out, in / groups, *spatial]."""
    x_first = window.enter(x)
    _check_channels(x_first, weights, axis=1, groups=groups)
    _check_bias(bias, weights, axis=0)
    if window.pads is None:
        x_first, window = pad_spatial(x_first, window.before, window.after), window.unpadded()
    return window.leave(
        op.Conv(x_first, weights, accumulator_bias(bias, x, weights), group=groups, **window.attributes)
    )


def convolve_transposed(x: Value, weights: Value, window: Window, bias: Value | None = None, groups: int = 1) -> Value:
    """`weights` are [in, out / groups, *spatial]. Padding crops the result; negative padding adds zeros."""
    x_first = window.enter(x)
    _check_channels(x_first, weights, axis=0, groups=1)
    _check_bias(bias, weights, axis=1, groups=groups)
    if groups == 1 and x.stored and (stored := weights.stored) and _has_phases(stored, window):
        return window.leave(_convolve_phases(x_first, x, stored, bias, window))
    bias = accumulator_bias(bias, x, weights)
    if window.pads is not None and min(window.pads) >= 0:
        return window.leave(op.ConvTranspose(x_first, weights, bias, group=groups, **window.attributes))
    whole = op.ConvTranspose(x_first, weights, group=groups, **window.unpadded().attributes)
    y = pad_spatial(whole, [-n for n in window.before], [-n for n in window.after])
    return window.leave(y if bias is None else y + op.Reshape(bias, [-1, *[1] * len(window.strides)]))


def transposed_to(lengths: Sequence[Size], x: Value, size: Sequence[int], window: Window) -> Window:
    """The window with the padding at its far ends that gives a transposed convolution of `x` these lengths."""
    axes = zip(window.lengths(x), window.strides, window.spans(size), window.before, lengths, strict=True)
    return replace(
        window, after=[(n - 1) * stride + span - before - length for n, stride, span, before, length in axes]
    )


def _has_phases(weights: Value, window: Window) -> bool:
    if weights.const is None or not weights.quantization or len(window.strides) != 2:
        return False
    by_output = weights.quantization.axes in ([], [1]) and np.ptp(weights.quantization.zero_point) == 0
    crops = all(not isinstance(n, int) or n >= 0 for n in window.before)
    return bool(by_output and crops and max(window.dilations or [1]) == 1)


def _convolve_phases(x: Value, given: Value, weights: Value, bias: Value | None, window: Window) -> Value:
    """A quantised transposed convolution, which onnxruntime has no integer kernel for, as a plain one.

    Cells whose positions agree modulo the strides share a smaller kernel. Each such phase becomes a set of channels.
    """
    assert weights.const is not None and weights.quantization
    strides, (_, channels, *size) = window.strides, weights.const.shape
    phases, zero_point = math.prod(strides), weights.quantization.zero_point.flat[0]
    taps = [-(-n // stride) for n, stride in zip(size, strides, strict=True)]
    scale = weights.quantization.scale
    scale = np.tile(scale.ravel(), phases).reshape(-1, 1, 1, 1) if scale.ndim else scale
    quantization = Quantization.of(scale, zero_point, zero_point.dtype)
    kernel = dequantize(x.builder.constant(_phase_kernels(weights.const, zero_point, taps, strides), quantization))

    inputs = [sizes.extent(x, axis) for axis in (2, 3)]
    ends = [(n - 1) * s + k - after for n, s, k, after in zip(inputs, strides, size, window.after, strict=True)]
    beyond = [sizes.larger(sizes.quotient_up(end, s) - n, 0) for end, s, n in zip(ends, strides, inputs, strict=True)]
    plain = Window([1, 1], [n - 1 for n in taps], beyond)
    if plain.pads is None:
        x, plain = pad_spatial(x, plain.before, plain.after), plain.unpadded()
    y = op.Conv(x, kernel, accumulator_bias(bias and op.Tile(bias, [phases]), given, kernel), **plain.attributes)
    if strides[0] == strides[1]:
        y = op.DepthToSpace(y, blocksize=strides[0]) if phases > 1 else y
    else:
        batch, _, height, width = sizes.extents(y)
        y = op.Transpose(sizes.reshape(y, [batch, *strides, channels, height, width]), perm=[0, 3, 4, 1, 5, 2])
        y = sizes.reshape(y, [batch, channels, height * strides[0], width * strides[1]])
    kept = {2 + i: (window.before[i], ends[i], 1) for i in range(2)}
    return slice_axes(y, {axis: cut for axis, cut in kept.items() if cut != (0, sizes.extent(y, axis), 1)})


def _phase_kernels(weights: Array, zero_point: int, taps: Sequence[int], strides: Sequence[int]) -> Array:
    """Rearrange weights [in, out, height, width] into a kernel for each phase: [phases * out, in, *taps]."""
    filled = [(0, n * stride - size) for n, stride, size in zip(taps, strides, weights.shape[2:], strict=True)]
    padded = np.pad(weights, [(0, 0), (0, 0), *filled], constant_values=zero_point)
    split = padded.reshape(*weights.shape[:2], taps[0], strides[0], taps[1], strides[1])[:, :, ::-1, :, ::-1]
    return split.transpose(3, 5, 1, 0, 2, 4).reshape(-1, len(weights), *taps)


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x @ weights + bias, with `weights` [..., in, out]."""
    bias = accumulator_bias(bias, x, weights)
    if bias is None:
        return op.MatMul(x, weights)
    # Gemm is the only op whose bias onnxruntime fuses into its integer kernel. Otherwise it only takes floats.
    if x.stored and x.shape is not None and weights.shape is not None and x.rank == weights.rank == 2:
        return op.Gemm(x, weights, bias)
    return op.MatMul(x, weights) + bias


def dense_rows(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """`dense` for `weights` [out, in], of as many rows of that length as `x` holds. The result is [rows, out]."""
    _check_bias(bias, weights, axis=0)
    width = sizes.extent(weights, 1)
    rows = x if x.shape is not None and x.shape[1:] == (width,) else sizes.reshape(x, [-1, width])
    return op.Gemm(rows, weights, accumulator_bias(bias, x, weights), transB=1)


def _check_channels(x: Value, weights: Value, axis: int, groups: int) -> None:
    """Fail at load if the input and the weights differ in their channels. ONNX's shape inference does not check."""
    given, taken = x.shape and x.shape[1], weights.shape and weights.shape[axis]
    if isinstance(given, int) and isinstance(taken, int) and given != taken * groups:
        raise ValueError(f"its input has {given} channels, and its kernel takes {taken * groups}")


def _check_bias(bias: Value | None, weights: Value, axis: int, groups: int = 1) -> None:
    """Fail at load if the bias has the wrong length. Some of onnxruntime's kernels would read past its end."""
    made = weights.shape and weights.shape[axis]
    given = bias and bias.shape and bias.shape[-1]
    if isinstance(given, int) and isinstance(made, int) and given != made * groups:
        raise ValueError(f"its kernel makes {made * groups} channels, and its bias has {given}")
