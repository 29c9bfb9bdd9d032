"""Speeds up a quantised convolution of a picture, whose three channels are too few for the integer kernels.

In a channels-last picture, four neighbouring pixels already lie in memory as one pixel of four times the channels.
The convolution is restated over those wide pixels, with zeros in its kernel where they reach too far. Its sums are
the same integers.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array, Shape
from opweave.rewrites.rewriting import Editor, constant, fixed, operand, rewrite

_PIXELS = 4
_TO_FIRST, _TO_LAST = [0, 3, 1, 2], [0, 2, 3, 1]


def widen_pixels(graph: Graph) -> None:
    rewrite(graph, _over_wide_pixels)


def _over_wide_pixels(editor: Editor, quantize: Node) -> Sequence[Value] | None:
    convolution = editor.maker(quantize.inputs[0], "Conv") if quantize.op == "QuantizeLinear" else None
    dequantize = convolution and editor.maker(convolution.inputs[0], "DequantizeLinear")
    transpose = dequantize and editor.maker(dequantize.inputs[0], "Transpose")
    if not (convolution and dequantize and transpose) or transpose.attributes.get("perm") != _TO_FIRST:
        return None
    x, made, options = transpose.reads()[0], quantize.results[0].shape, convolution.attributes
    if x.dtype != np.uint8 or not x.shape or not made or not all(isinstance(n, int) for n in (*x.shape[1:], *made[1:])):
        return None
    stored = [_stored(editor, value) for value in convolution.reads()[1:]]
    if None in stored or any(node.reads()[1].shape != () for node in (quantize, dequantize)):
        return None
    if options.get("group", 1) > 1 or max(options.get("dilations", [1])) > 1 or "auto_pad" in options:
        return None
    (height, width, channels), result = map(x.size, (1, 2, 3)), quantize.results[0]
    (down, across), (top, left, bottom, _) = options.get("strides", [1, 1]), options.get("pads", [0] * 4)
    phases = _PIXELS // across
    if channels >= _PIXELS or across > 2 or width % _PIXELS or result.size(3) % phases:
        return None

    weights, *bias = filter(None, stored)
    before = -(-left // _PIXELS)
    starts = [before * _PIXELS - left + phase * across for phase in range(phases)]
    kernel = _wide_kernel(fixed(weights, 0), fixed(weights, 2), starts)
    columns = result.size(3) // phases
    after = columns + kernel.shape[3] - 1 - before - width // _PIXELS
    if after < 0:
        return None
    batch, rows, count = x.shape[0], result.size(2), result.size(1)
    y = _reshaped(editor, x, (batch, height, width // _PIXELS, channels * _PIXELS))
    y = editor.add("Transpose", [y], (batch, channels * _PIXELS, height, width // _PIXELS), perm=_TO_FIRST)
    operands = [*editor.again(dequantize, y, shape=y.shape), _repeated(editor, weights, kernel, phases)]
    operands += [_repeated(editor, node, np.tile(fixed(node, 0), phases), phases) for node in bias]
    wide = (batch, count * phases, rows, columns)
    y = editor.add("Conv", operands, wide, strides=[down, 1], pads=[top, before, bottom, after])
    (y,) = editor.again(quantize, y, shape=wide)
    y = editor.add("Transpose", [y], (batch, rows, columns, count * phases), perm=_TO_LAST)
    return [editor.add("Transpose", [_reshaped(editor, y, (batch, rows, made[3], count))], made, perm=_TO_FIRST)]


def _stored(editor: Editor, value: Value) -> Node | None:
    """The Dequantize that makes the value from constants, with one scale in all or one for each output channel."""
    node = editor.maker(value, "DequantizeLinear")
    if not node or not operand(node, 2) or any(part.const is None for part in node.reads()):
        return None
    by_output = node.attributes.get("axis") == 0 and "block_size" not in node.attributes
    return node if by_output or fixed(node, 1).ndim == 0 else None


def _wide_kernel(weights: Array, zero_point: Array, starts: Sequence[int]) -> Array:
    """Rearrange weights from [out, in, height, width] to [phases * out, pixels * in, height, taps]."""
    count, channels, height, width = weights.shape
    taps = -(-(starts[-1] + width) // _PIXELS)
    shape = (len(starts), count, channels, height, taps * _PIXELS)
    kernel = np.full(shape, zero_point.reshape(-1, 1, 1, 1), weights.dtype)
    for phase, start in enumerate(starts):
        kernel[phase, ..., start : start + width] = weights
    split = kernel.reshape(-1, channels, height, taps, _PIXELS)
    return split.transpose(0, 4, 1, 2, 3).reshape(-1, _PIXELS * channels, height, taps)


def _repeated(editor: Editor, dequantize: Node, integers: Array, phases: int) -> Value:
    parameters = [np.tile(array, phases) if array.ndim else array for array in (fixed(dequantize, i) for i in (1, 2))]
    inputs: list[Value | None] = [constant(array) for array in (integers, *parameters)]
    return editor.append(replace(dequantize, inputs=inputs, outputs=[Value(np.dtype(np.float32), integers.shape)]))[0]


def _reshaped(editor: Editor, x: Value, shape: Shape) -> Value:
    return editor.add("Reshape", [x, constant([0, *shape[1:]], np.int64)], shape)
