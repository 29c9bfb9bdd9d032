"""Keeps a conv net inside onnxruntime's convolution kernels.

On x86 those work on blocks of channels, and any op that does not costs a copy out of that layout and one back in.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, constant, fixed, operand, rewrite
from opweave.rewrites.x86.blocked import is_blocked


def fold_pads(graph: Graph) -> None:
    """Zeros that are padded around an image become the padding of the convolution that reads it."""
    rewrite(graph, _fold_pad)


def prelus_as_convolutions(graph: Graph) -> None:
    """PRelu has no blocked kernel. A 1x1 depthwise convolution has one, and two of them with a Relu compute PRelu."""
    rewrite(graph, lambda editor, node: _as_convolution(editor, node) if node.op == "PRelu" else None)


def clips_after_convolutions(graph: Graph) -> None:
    """Clip only has a blocked kernel as part of a convolution, so an identity convolution is put after a sum."""
    rewrite(graph, lambda editor, node: _as_convolution(editor, node) if node.op == "Clip" else None)


def _fold_pad(editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op != "Conv" or node.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    check = _channel_check(editor, node.reads()[0])
    dequantize = editor.maker((check or node).inputs[0], "DequantizeLinear")
    transpose = editor.maker((dequantize or check or node).inputs[0], "Transpose")
    pad = editor.maker((transpose or dequantize or check or node).inputs[0], "Pad")
    if not pad or pad.attributes.get("mode", "constant") != "constant" or operand(pad, 3):
        return None
    amounts, filler, zero = fixed(pad, 1), fixed(pad, 2, 0), fixed(dequantize, 2, 0) if dequantize else 0
    if amounts is None or filler is None or zero is None or np.any(filler != zero):
        return None
    x = pad.reads()[0]
    order = transpose.attributes.get("perm") if transpose else range(len(amounts) // 2)
    if not order or x.shape is None:
        return None
    amounts, shape = amounts.reshape(2, -1)[:, order], tuple(x.shape[axis] for axis in order)
    if amounts[:, :2].any() or amounts.min() < 0:
        return None
    for between in filter(None, (transpose, dequantize, check)):
        (x,) = editor.again(between, x, shape=shape)
    pads = amounts[:, 2:].ravel() + node.attributes.get("pads", 0)
    return editor.again(replace(node, attributes=node.attributes | {"pads": pads.tolist()}), x)


def _channel_check(editor: Editor, x: Value) -> Node | None:
    """The Reshape that makes the image, if it names the number of channels and copies every other size."""
    node = editor.maker(x, "Reshape")
    if not node or node.attributes.get("allowzero") or (sizes := fixed(node, 1)) is None:
        return None
    return node if len(node.reads()[0].shape or ()) == len(sizes) and np.flatnonzero(sizes).tolist() == [1] else None


def _as_convolution(editor: Editor, node: Node) -> Sequence[Value] | None:
    x = node.reads()[0]
    if x.dtype != np.float32 or x.shape is None or x.rank != 4 or not isinstance(channels := x.shape[1], int):
        return None
    added = editor.maker(x, "Add")
    if not is_blocked(editor, x):
        return None

    def scaled(value: Value, factors: object) -> Value:
        weights = constant(np.full(channels, factors).reshape(-1, 1, 1, 1), np.float32)
        return editor.add("Conv", [value, weights], value.shape, group=channels)

    if node.op == "Clip":
        return editor.again(node, scaled(x, 1)) if added else None
    slopes = fixed(node, 1)
    if slopes is None or not (slopes.size == 1 or slopes.shape[-3:] == (slopes.size, 1, 1)):
        return None
    below_zero = editor.add("Relu", [scaled(x, -1)], x.shape)
    return [editor.add("Add", [scaled(below_zero, 1 - slopes.ravel()), x], x.shape)]
