"""Where only the first token of an encoder's result is read, the last layer computes only that token.

Classifiers and rerankers read nothing else. The keys and values of that layer's attention still need every token, but
its queries, its output projection and its feed-forward block do not.
"""

from collections.abc import Mapping
from functools import partial
from typing import TypeAlias

import numpy as np

from opweave.analysis.effects import Effect, NoRule
from opweave.analysis.shapes import infer
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Shape
from opweave.rewrites.general.shapes import inferred_shapes
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant, fixed

Shapes: TypeAlias = Mapping[Value, Shape | None]
Axes: TypeAlias = dict[int, int]
"""For some of a node's inputs, by position, the axis along which it reads only the first entry."""

_ALONG_OTHER_AXES = ("Transpose", "Softmax", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_integers = partial(constant, dtype=np.int64)


def keep_first_token(graph: Graph, opset: int) -> None:
    if not any(map(_picks_first_token, graph.nodes)):
        return
    shapes = {value: value.shape for value in graph.captures()} | inferred_shapes(graph, opset)
    narrowed = _find_narrowed(graph, shapes, opset)
    if any(node.op == "MatMul" for node in narrowed):
        graph.nodes = _narrow(graph, narrowed, shapes)
        prune(graph)


def _picks_first_token(node: Node) -> bool:
    def holds(index: int, number: int, default: int | None = None) -> bool:
        return list(np.ravel(fixed(node, index, default))) == [number]

    if node.kernel:
        return False
    if node.qualified_op == "Gather":
        return node.attributes.get("axis") == 1 and holds(1, 0)
    return node.qualified_op == "Slice" and holds(1, 0) and holds(2, 1) and holds(3, 1) and holds(4, 1, default=1)


def _find_narrowed(graph: Graph, shapes: Shapes, opset: int) -> dict[Node, tuple[int, Axes]]:
    """The nodes of whose result only the first token is read, each with the axis of tokens there and in its inputs."""
    narrowed, effects = {}, infer(graph, opset).effects
    # What the readers of each value need: the first entry along an axis, or None for all of it.
    needs: dict[Value, set[int | None]] = {value: {None} for value in graph.outputs}
    for node in reversed(graph.nodes):
        if node.qualified_op == "Shape" and not node.kernel:
            continue
        axes: Axes = {0: 1} if _picks_first_token(node) else {}
        axis, *others = needs.get(node.results[0], {None}) if len(node.results) == 1 else {None}
        if axis is not None and not (others or axes or node.kernel):
            axes = _token_axes(node, axis, shapes, effects[node])
            if _source_of_length(node, axis, axes, shapes) is None:
                axes = {}
            else:
                narrowed[node] = axis, axes
        for index, value in enumerate([*node.inputs, *(node.reads() if node.bodies else ())]):
            if value:
                needs.setdefault(value, set()).add(axes.get(index))
    return narrowed


def _token_axes(node: Node, axis: int, shapes: Shapes, effect: Effect | NoRule) -> Axes:
    """Where the inputs hold the tokens that the result has on `axis`. Empty unless the node takes each token alone."""
    op, before, after = node.qualified_op, shapes.get(node.reads()[0]), shapes.get(node.results[0])
    if not (before and after and isinstance(effect, Effect)):
        return {}
    if op == "Reshape":
        keeps_front = before[: axis + 1] == after[: axis + 1]
        return {0: axis} if keeps_front and all(isinstance(n, int) and n for n in after[axis + 1 :]) else {}
    is_dense = op == "MatMul" and axis == len(after) - 2
    if not (effect.pointwise or is_dense or op in _ALONG_OTHER_AXES or op.startswith("Reduce")):
        return {}
    axes = {index: links.index(axis) for index, (_, links) in enumerate(effect.links) if axis in links}
    return axes if effect.pointwise or 0 in axes else {}


def _source_of_length(node: Node, axis: int, axes: Axes, shapes: Shapes) -> int | None:
    """The position of an input that is known to have as many tokens as the result."""
    for index, own in axes.items():
        x = node.inputs[index]
        length = (shapes[node.results[0]] or ())[axis]
        if x and length is not None and (shapes[x] or ())[own] == length:
            return index
    return None


def _narrow(graph: Graph, narrowed: Mapping[Node, tuple[int, Axes]], shapes: Shapes) -> list[Node]:
    editor = Editor()
    # For each value that has lost its other tokens: their axis, and a whole tensor with the axis that counts them.
    lengths: dict[Value, tuple[int, Value, int]] = {}
    for node in graph.nodes:
        editor.label = node.label
        if node in narrowed:
            (axis, axes), result = narrowed[node], node.results[0]
            index = _source_of_length(node, axis, axes, shapes) or 0
            source = node.inputs[index]
            assert source
            lengths[result] = axis, *(lengths[source][1:] if source in lengths else (source, axes[index]))
            for index, x in enumerate(node.inputs):
                if x and index in axes and x not in lengths:
                    node.inputs[index] = _first_entry(editor, x, axes[index])
            if node.op == "Reshape":
                rest = (shapes[result] or ())[axis + 1 :]
                node.inputs[1], node.attributes = _integers([0] * (axis + 1) + list(rest)), {}
            result.shape = _with_one(result.shape, axis)
        elif node.qualified_op == "Shape" and (x := node.inputs[0]) and x in lengths:
            node = _shape_as_it_was(editor, node, len(shapes[x] or ()), *lengths[x])
        editor.append(node)
    return editor.nodes


def _first_entry(editor: Editor, x: Value, axis: int) -> Value:
    if (x, axis) not in editor.memo:
        bounds = map(_integers, ([0], [1], [axis]))
        editor.memo[x, axis] = editor.add("Slice", [x, *bounds], _with_one(x.shape, axis))
    return editor.memo[x, axis]


def _with_one(shape: Shape | None, axis: int) -> Shape | None:
    return shape and (*shape[:axis], 1, *shape[axis + 1 :])


def _shape_as_it_was(editor: Editor, node: Node, rank: int, axis: int, whole: Value, whole_axis: int) -> Node:
    """A Shape node must go on counting all of the tokens."""
    both = [editor.add("Shape", [x], None, np.int64) for x in (node.inputs[0], whole)]
    places = [rank + whole_axis if each == axis else each for each in range(rank)]
    wanted = _integers(places[node.attributes.get("start") : node.attributes.get("end")])
    return Node("", "Gather", [editor.add("Concat", both, None, axis=0), wanted], node.outputs, label=node.label)
