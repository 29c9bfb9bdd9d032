"""Folds products and sums with constants into the convolutions beside them.

Batch norms, biases and learnt scales arrive as Mul and Add. Each is a pass over the whole image, and takes it out of
onnxruntime's blocked layout and back.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array
from opweave.rewrites.rewriting import Editor, constant, count_readers, fixed, rewrite


def fold_affine(graph: Graph) -> None:
    for rule in _into_maker, _into_reader:
        rewrite(graph, partial(rule, count_readers(graph)))


def shifts_as_convolutions(graph: Graph) -> None:
    """A sum that padding keeps out of the next convolution becomes a 1x1 depthwise one, which has a blocked kernel."""
    rewrite(graph, _shift_as_convolution)


def _by_channel(node: Node | None) -> tuple[Value, Array] | None:
    """The float32 image that a Mul or an Add reads, and its finite constant for each channel."""
    if node is None or node.op not in ("Mul", "Add"):
        return None
    x, other = sorted(node.reads(), key=lambda value: value.const is not None)
    if other.const is None or x.dtype != np.float32 or x.shape is None or x.rank != 4 or other.const.ndim > 4:
        return None
    channels, shape = x.shape[1], (1,) * (4 - other.const.ndim) + other.const.shape
    if not isinstance(channels, int) or shape not in ((1, 1, 1, 1), (1, channels, 1, 1)):
        return None
    return (x, np.broadcast_to(other.const.ravel(), channels)) if np.isfinite(other.const).all() else None


def _parameters(node: Node) -> tuple[Array, Array] | None:
    weights, bias = fixed(node, 1), fixed(node, 2, np.float32(0))
    return None if weights is None or bias is None or weights.ndim != 4 else (weights, bias)


def _with(editor: Editor, node: Node, x: Value, weights: Array, bias: Array) -> list[Value]:
    channels = weights.shape[0] if node.op == "Conv" else weights.shape[1]
    parameters = [constant(array, np.float32) for array in (weights, np.broadcast_to(bias, channels).copy())]
    return editor.again(replace(node, inputs=[x, *parameters]), x)


def _into_maker(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    if not (found := _by_channel(node)):
        return None
    x, numbers = found
    maker = editor.maker(x, "Conv", "ConvTranspose")
    if not maker or readers[x] != 1 or not (parameters := _parameters(maker)):
        return None
    if maker.op == "ConvTranspose" and maker.attributes.get("group", 1) != 1:
        return None
    weights, bias = parameters
    if node.op == "Mul":
        weights = weights * numbers.reshape((-1, 1, 1, 1) if maker.op == "Conv" else (-1, 1, 1))
    results = _with(editor, maker, maker.reads()[0], weights, bias * numbers if node.op == "Mul" else bias + numbers)
    readers[results[0]] = readers[node.results[0]]
    return results


def _into_reader(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op != "Conv" or not (parameters := _parameters(node)):
        return None
    (weights, bias), x, groups = parameters, node.reads()[0], node.attributes.get("group", 1)
    if any(node.attributes.get("pads", ())) or node.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    while found := _by_channel(maker := editor.maker(x, "Mul", "Add")):
        x, numbers = found
        scaled = weights * numbers.reshape(groups, -1, 1, 1).repeat(len(weights) // groups, axis=0)
        assert maker
        weights, bias = (scaled, bias) if maker.op == "Mul" else (weights, bias + scaled.sum(axis=(1, 2, 3), dtype="d"))
    return None if x is node.inputs[0] else _with(editor, node, x, weights, bias)


def _shift_as_convolution(editor: Editor, node: Node) -> Sequence[Value] | None:
    shift = _by_channel(node) if node.op == "Add" else None
    scale = shift and _by_channel(editor.maker(shift[0], "Mul"))
    if not shift or not scale or len(scale[1]) % 4:
        return None
    x, factors = scale
    parameters = [constant(array.copy()) for array in (factors.reshape(-1, 1, 1, 1), shift[1])]
    return [editor.add("Conv", [x, *parameters], x.shape, group=len(factors))]
