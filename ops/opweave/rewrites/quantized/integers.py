"""Keeps quantised tensors as integers, so that each layer lies directly between its Dequantize and its Quantize.

That is the only pattern which onnxruntime turns into an integer kernel.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.builder.quantization import real_constant
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant, fixed, operand, rewrite

_REARRANGING = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "DepthToSpace", "Slice")
_PICKING = (*_REARRANGING, "Gather", "GatherND", "Split", "Tile", "Expand", "SpaceToDepth", "MaxPool", "Pad")
# How many nodes a search goes back, so that a long chain costs neither the stack nor quadratic time.
_FARTHEST = 32


def fold_float_weights(graph: Graph) -> None:
    """Quantised weights that meet float activations are dequantised once, rather than in every call."""
    rewrite(graph, _fold)
    prune(graph)


def keep_integers(graph: Graph) -> None:
    rewrite(graph, _keep)


def _is_weight(value: Value) -> bool:
    return value.stored is not None and value.stored.const is not None


def _fold(editor: Editor, node: Node) -> Sequence[Value] | None:
    activations = [value for value in node.reads() if value.const is None and not _is_weight(value)]
    if node.op in _PICKING or any(_is_dequantized(editor, value) for value in activations):
        return None
    for index, value in enumerate(node.inputs):
        if value and _is_weight(value):
            if value not in editor.memo:
                editor.memo[value] = constant(real_constant(value))
            node.inputs[index] = editor.memo[value]
    return None


def _is_dequantized(editor: Editor, value: Value) -> bool:
    for _ in range(_FARTHEST):
        if not (maker := editor.maker(value, *_PICKING)):
            break
        value = maker.reads()[0]
    return editor.maker(value, "DequantizeLinear") is not None


def _parameters(node: Node | None) -> tuple[Array, Array] | None:
    """The scale and zero point of a Quantize or Dequantize of 8 or 16 bits, if the tensor has one of each."""
    scale, zero_point = (fixed(node, 1), fixed(node, 2)) if node else (None, None)
    if scale is None or zero_point is None or scale.ndim or scale.dtype != np.float32 or not scale > 0:
        return None
    return (scale, zero_point) if zero_point.dtype in (np.int8, np.uint8, np.int16, np.uint16) else None


def _keep(editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op == "QuantizeLinear" and (parameters := _parameters(node)):
        return [_quantized(editor, node.reads()[0], node, *parameters)]
    source = editor.maker(node.inputs[0], "DequantizeLinear") if node.op in _PICKING else None
    if not (source and (parameters := _parameters(source))):
        return None
    if node.op == "MaxPool" and (len(node.outputs) > 1 or parameters[1].itemsize > 1):
        return None
    if node.op == "Pad":
        if (filler := _filler(editor, node, *parameters)) is None:
            return None
        node = replace(node, inputs=[*node.inputs[:2], filler, *node.inputs[3:]])
    moved = editor.again(node, source.reads()[0], dtype=parameters[1].dtype)
    return [editor.append(_like(source, value))[0] for value in moved]


def _like(node: Node, x: Value) -> Node:
    """The same Quantize or Dequantize, of another tensor."""
    return replace(node, inputs=[x, *node.inputs[1:]], outputs=[Value(node.results[0].dtype, x.shape)])


def _filler(editor: Editor, pad: Node, scale: Array, zero_point: Array) -> Value | None:
    """The integer that stands for exactly the value that a Pad fills with."""
    source = editor.maker(operand(pad, 2), "DequantizeLinear")
    if source and _same(_parameters(source), scale, zero_point):
        return source.inputs[0]
    given = operand(pad, 2)
    real = np.float32(0) if given is None else real_constant(given)
    if real is None:
        return None
    steps = _steps(real, scale, zero_point)
    return constant(steps) if (steps.astype(np.float32) - zero_point) * scale == real else None


def _same(parameters: tuple[Array, Array] | None, scale: Array, zero_point: Array) -> bool:
    return parameters is not None and parameters == (scale, zero_point) and parameters[1].dtype == zero_point.dtype


@np.errstate(over="ignore")
def _steps(real: Array | np.float32, scale: Array, zero_point: Array) -> Array:
    limits = np.iinfo(zero_point.dtype)
    return np.asarray(np.clip(np.rint(real / scale) + zero_point, limits.min, limits.max), zero_point.dtype)


def _quantized(editor: Editor, x: Value, quantize: Node, scale: Array, zero_point: Array, depth: int = 0) -> Value:
    """The integers of `x`, taken as early as they can be."""
    if (source := editor.maker(x, "DequantizeLinear")) and _same(_parameters(source), scale, zero_point):
        return source.reads()[0]
    if depth < _FARTHEST and (maker := editor.maker(x, *_REARRANGING)):
        earlier = _quantized(editor, maker.reads()[0], quantize, scale, zero_point, depth + 1)
        return editor.again(maker, earlier, dtype=zero_point.dtype)[0]
    if depth < _FARTHEST and zero_point.itemsize == 1 and (maker := editor.maker(x, "Relu", "Clip")):
        low, high = fixed(maker, 1, 0 if maker.op == "Relu" else -np.inf), fixed(maker, 2, np.inf)
        if low is not None and high is not None:
            earlier = _quantized(editor, maker.reads()[0], quantize, scale, zero_point, depth + 1)
            bounds = [_steps(np.float32(bound), scale, zero_point) for bound in (low, high)]
            limits = np.iinfo(zero_point.dtype)
            saturates_there = bounds == [limits.min, limits.max]
            return earlier if saturates_there else editor.add("Clip", [earlier, *map(constant, bounds)], x.shape)
    return editor.append(_like(quantize, x))[0]
