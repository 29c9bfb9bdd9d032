"""Folds products and sums with constants into the convolutions beside them.

Each batch norm, bias or learnt scale is a pass over the whole image, and takes it out of onnxruntime's blocked layout
and back.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array
from opweave.rewrites.rewriting import Editor, constant, count_readers, fixed, rewrite

_AFFINE_OPS = ("Mul", "Add", "Div", "Sub", "BatchNormalization")


def fold_affine(graph: Graph) -> None:
    for rule in _into_maker, _into_reader:
        rewrite(graph, partial(rule, count_readers(graph)))


def shifts_as_convolutions(graph: Graph) -> None:
    """A sum that padding keeps out of the next convolution becomes a 1x1 depthwise one, which has a blocked kernel."""
    rewrite(graph, _shift_as_convolution)


class _Affine(NamedTuple):
    """x * scale + shift, for a float32 image and finite numbers for each of its channels."""

    x: Value
    scale: Array
    shift: Array


def _affine(node: Node | None) -> _Affine | None:
    """What the node computes, if it can be said so."""
    if node is None or node.op not in _AFFINE_OPS or len(node.results) != 1:
        return None
    x, *others = node.reads()
    if node.op in ("Mul", "Add") and x.const is not None:
        x, others = others[0], [x]
    arrays = [value.const.astype(np.float64) for value in others if value.const is not None]
    channels = x.shape[1] if x.dtype == np.float32 and x.shape and x.rank == 4 else None
    if not isinstance(channels, int) or len(arrays) < len(others) or node.attributes.get("training_mode"):
        return None
    with np.errstate(all="ignore"):
        if node.op == "BatchNormalization" and all(array.shape == (channels,) for array in arrays):
            gain, bias, mean, variance = arrays
            scale = gain / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
            pair: Any = scale, bias - mean * scale
        elif len(arrays) == 1 and (1,) * (4 - arrays[0].ndim) + arrays[0].shape in ((1, 1, 1, 1), (1, channels, 1, 1)):
            numbers = arrays[0].ravel()
            pair = {"Mul": (numbers, 0), "Div": (1 / numbers, 0), "Add": (1, numbers), "Sub": (1, -numbers)}[node.op]
        else:
            return None
        scale, shift = (np.full(channels, part, np.float32) for part in pair)
    return _Affine(x, scale, shift) if np.isfinite([scale, shift]).all() else None


def _parameters(node: Node) -> tuple[Array, Array] | None:
    weights, bias = fixed(node, 1), fixed(node, 2, np.float32(0))
    return None if weights is None or bias is None or weights.ndim != 4 else (weights, bias)


def _with(editor: Editor, node: Node, x: Value, weights: Array, bias: Array) -> list[Value]:
    channels = weights.shape[0] if node.op == "Conv" else weights.shape[1]
    parameters = [constant(array, np.float32) for array in (weights, np.broadcast_to(bias, channels).copy())]
    return editor.again(replace(node, inputs=[x, *parameters]), x)


def _into_maker(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    if not (found := _affine(node)):
        return None
    x, scale, shift = found
    maker = editor.maker(x, "Conv", "ConvTranspose")
    if not maker or readers[x] != 1 or not (parameters := _parameters(maker)):
        return None
    if maker.op == "ConvTranspose" and maker.attributes.get("group", 1) != 1:
        return None
    weights, bias = parameters
    weights = weights * scale.reshape((-1, 1, 1, 1) if maker.op == "Conv" else (-1, 1, 1))
    results = _with(editor, maker, maker.reads()[0], weights, bias * scale + shift)
    readers[results[0]] = readers[node.results[0]]
    return results


def _into_reader(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op != "Conv" or not (parameters := _parameters(node)):
        return None
    (weights, bias), x, groups = parameters, node.reads()[0], node.attributes.get("group", 1)
    if any(node.attributes.get("pads", ())) or node.attributes.get("auto_pad", "NOTSET") != "NOTSET":
        return None
    while found := _affine(editor.maker(x, *_AFFINE_OPS)):
        x = found.x
        scale, shift = (part.reshape(groups, -1, 1, 1).repeat(len(weights) // groups, axis=0) for part in found[1:])
        weights, bias = weights * scale, bias + (weights * shift).sum(axis=(1, 2, 3), dtype=np.float64)
    return None if x is node.inputs[0] else _with(editor, node, x, weights, bias)


def _shift_as_convolution(editor: Editor, node: Node) -> Sequence[Value] | None:
    last = _affine(node) if node.op == "Add" else None
    first = last and _affine(editor.maker(last.x, "Mul"))
    if not last or not first or len(first.scale) % 4:
        return None
    parameters = constant(first.scale.reshape(-1, 1, 1, 1)), constant(last.shift)
    return [editor.add("Conv", [first.x, *parameters], first.x.shape, group=len(first.scale))]
