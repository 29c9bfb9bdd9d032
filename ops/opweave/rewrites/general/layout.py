"""Removes the transposes between the layers of a channels-last model.

A dialect wraps each convolution in a transpose to channels first and one back. This pass carries the one back
past every op that can work in either layout, until it meets the next layer's and both vanish.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from opweave.analysis.effects import RULES
from opweave.analysis.rules import pointwise
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Shape
from opweave.rewrites.rewriting import Editor, constant, fixed, operand, rewrite

Perm: TypeAlias = tuple[int, ...]


def sink_transposes(graph: Graph) -> None:
    rewrite(graph, _sink)
    rewrite(graph, _as_reshape)


def _sink(editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op == "Transpose":
        x, perm = node.inputs[0], node.attributes.get("perm")
        return [_transposed(editor, x, tuple(perm))] if x and perm else None
    data = node.inputs if _HANDLERS.get(node.op) in (_elementwise, _concat) else node.inputs[:1]
    perm = next(filter(None, (_to_channels_last(editor, value) for value in data)), None)
    return _HANDLERS[node.op](editor, node, perm) if perm and node.op in _HANDLERS else None


def _to_channels_last(editor: Editor, value: Value | None) -> Perm | None:
    maker = editor.maker(value, "Transpose")
    perm = tuple(maker.attributes.get("perm", ())) if maker else ()
    return perm if len(perm) > 2 and perm == (0, *range(2, len(perm)), 1) else None


def _inverse(perm: Perm) -> Perm:
    return tuple(map(perm.index, range(len(perm))))


def _permuted(shape: Shape | None, perm: Perm) -> Shape:
    return tuple(None if shape is None else shape[axis] for axis in perm)


def _transposed(editor: Editor, x: Value, perm: Perm) -> Value:
    if (maker := editor.maker(x, "Transpose")) and "perm" in maker.attributes:
        x, perm = maker.reads()[0], tuple(maker.attributes["perm"][axis] for axis in perm)
    if perm == tuple(range(len(perm))):
        return x
    if x.const is not None:
        return constant(x.const.transpose(perm))
    if (x, perm) not in editor.memo:
        editor.memo[x, perm] = editor.add("Transpose", [x], _permuted(x.shape, perm), perm=list(perm))
    return editor.memo[x, perm]


def _before(editor: Editor, x: Value, perm: Perm) -> Value:
    """The operand in the layout from before the transpose, broadcast to its rank."""
    if x.shape is not None and (missing := len(perm) - x.rank):
        if all(size == 1 for size in x.shape):
            return x
        shape = (1,) * missing + x.shape
        if x.const is None:
            x = editor.add("Unsqueeze", [x, constant(range(missing), np.int64)], shape)
        else:
            x = constant(x.const[(None,) * missing])
    return _transposed(editor, x, _inverse(perm))


def _moved(editor: Editor, node: Node, perm: Perm, inputs: Sequence[Value | None] = (), **changed: Any) -> list[Value]:
    """The node in the earlier layout, then the transpose. `inputs` are its new ones, if more than the first change."""
    inputs = inputs or [_before(editor, node.reads()[0], perm), *node.inputs[1:]]
    outputs = [value and Value(value.dtype, _permuted(value.shape, _inverse(perm))) for value in node.outputs]
    results = editor.append(replace(node, inputs=list(inputs), outputs=outputs, attributes=node.attributes | changed))
    return [_transposed(editor, result, perm) for result in results]


def _with_axes(editor: Editor, node: Node, perm: Perm, index: int, default: Any) -> list[Value | None] | None:
    """The node's inputs in the earlier layout, of which the one at `index` lists axes."""
    axes = fixed(node, index, default)
    if axes is None or not len(axes):
        return None
    between = [operand(node, position) for position in range(1, index)]
    moved = constant([perm[axis] for axis in axes], np.int64)
    return [_before(editor, node.reads()[0], perm), *between, moved, *node.inputs[index + 1 :]]


def _elementwise(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    if any(value.shape is None or value.rank > len(perm) for value in node.reads()):
        return None
    return _moved(editor, node, perm, [value and _before(editor, value, perm) for value in node.inputs])


def _concat(editor: Editor, node: Node, perm: Perm) -> list[Value]:
    inputs = [_transposed(editor, value, _inverse(perm)) for value in node.reads()]
    return _moved(editor, node, perm, inputs, axis=perm[node.attributes["axis"]])


def _along(default: int) -> Callable[[Editor, Node, Perm], list[Value]]:
    return lambda editor, node, perm: _moved(editor, node, perm, axis=perm[node.attributes.get("axis", default)])


def _quantization(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    return _moved(editor, node, perm) if node.reads()[1].shape == () else None


def _gather(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    indices = node.reads()[1]
    return _along(0)(editor, node, perm) if indices.shape is not None and indices.rank == 1 else None


def _pad(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    pads = fixed(node, 1)
    if pads is not None and operand(node, 3) is None:
        moved = constant(pads.reshape(2, -1)[:, _inverse(perm)].ravel())
        return _moved(editor, node, perm, [_before(editor, node.reads()[0], perm), moved, *node.inputs[2:]])
    inputs = _with_axes(editor, node, perm, 3, range(len(perm)))
    return _moved(editor, node, perm, inputs) if inputs else None


def _slice(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    (count,) = node.reads()[1].shape or (None,)
    inputs = _with_axes(editor, node, perm, 3, range(count) if isinstance(count, int) else None)
    if inputs and inputs[3] and inputs[1] and inputs[1].dtype != np.int64:
        inputs[3] = constant(inputs[3].const, inputs[1].dtype)
    return _moved(editor, node, perm, inputs) if inputs else None


def _reduce(editor: Editor, node: Node, perm: Perm) -> list[Value] | None:
    inputs = _with_axes(editor, node, perm, 1, None)
    if inputs is None or node.attributes.get("keepdims", 1):
        return _moved(editor, node, perm, inputs) if inputs else None
    gone = {perm[axis] for axis in fixed(node, 1)}
    kept = [axis for axis in perm if axis not in gone]
    rest = tuple(map(sorted(kept).index, kept))
    result = Value(node.results[0].dtype, _permuted(node.results[0].shape, _inverse(rest)))
    return [_transposed(editor, editor.append(replace(node, inputs=inputs, outputs=[result]))[0], rest)]


def _shape(editor: Editor, node: Node, perm: Perm) -> list[Value]:
    source = _before(editor, node.reads()[0], perm)
    (sizes,) = editor.append(Node("", "Shape", [source], [Value(np.dtype(np.int64), (len(perm),))], label=node.label))
    axes = perm[node.attributes.get("start") : node.attributes.get("end")]
    return [editor.add("Gather", [sizes, constant(axes, np.int64)], (len(axes),))]


def _as_reshape(editor: Editor, node: Node) -> list[Value] | None:
    """A transpose that only moves axes of size 1 leaves the data as it is."""
    shape = node.results[0].shape if node.op == "Transpose" and "perm" in node.attributes else None
    if shape is None or 0 in shape or sum(not isinstance(size, int) for size in shape) > 1:
        return None
    order = [axis for axis, size in zip(node.attributes["perm"], shape, strict=True) if size != 1]
    sizes = constant([size if isinstance(size, int) else -1 for size in shape], np.int64)
    return [editor.add("Reshape", [node.inputs[0], sizes], shape)] if order == sorted(order) else None


_HANDLERS: dict[str, Callable[[Editor, Node, Perm], list[Value] | None]] = {
    **{op: _elementwise for op, rule in RULES.items() if rule in (pointwise.unary, pointwise.elementwise)},
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL2"), _reduce),
    "Concat": _concat,
    "Split": _along(0),
    "Gather": _gather,
    "Pad": _pad,
    "Slice": _slice,
    "Shape": _shape,
}
