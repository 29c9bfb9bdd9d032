"""Convolution, transposed convolution and dense layers. Weights come in ONNX's layouts."""

from dataclasses import replace

from opweave.families.window import Window, pad_spatial
from opweave.graph.ir import Value
from opweave.graph.op import op
from opweave.graph.quantization import accumulator_bias


def convolve(x: Value, weights: Value, bias: Value | None, window: Window, groups: int = 1) -> Value:
    """`weights` are [out, in / groups, *spatial]."""
    x_first = window.enter(x)
    _check_channels(x_first, weights, axis=1, groups=groups)
    return window.leave(
        op.Conv(x_first, weights, accumulator_bias(bias, x, weights), group=groups, **window.attributes)
    )


def convolve_transposed(x: Value, weights: Value, window: Window) -> Value:
    """`weights` are [in, out, *spatial]. Padding crops the result, and negative padding extends it with zeros."""
    x = window.enter(x)
    _check_channels(x, weights, axis=0, groups=1)
    cropping = replace(window, before=[max(n, 0) for n in window.before], after=[max(n, 0) for n in window.after])
    y = op.ConvTranspose(x, weights, **cropping.attributes)
    return window.leave(pad_spatial(y, [max(-n, 0) for n in window.before], [max(-n, 0) for n in window.after]))


def dense(x: Value, weights: Value, bias: Value | None = None) -> Value:
    """x @ weights + bias, with `weights` [..., in, out]."""
    bias = accumulator_bias(bias, x, weights)
    if bias is None:
        return op.MatMul(x, weights)
    # Only Gemm takes the bias into onnxruntime's integer kernel, and it only has float kernels besides.
    if x.stored and x.shape is not None and weights.shape is not None and x.rank == weights.rank == 2:
        return op.Gemm(x, weights, bias)
    return op.MatMul(x, weights) + bias


def _check_channels(x: Value, weights: Value, axis: int, groups: int) -> None:
    """ONNX's shape inference does not compare these, so the mistake would only show in a request."""
    given, taken = x.shape and x.shape[1], weights.shape and weights.shape[axis]
    if isinstance(given, int) and isinstance(taken, int) and given != taken * groups:
        raise ValueError(f"its input has {given} channels, and its kernel takes {taken * groups}")
