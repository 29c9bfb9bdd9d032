"""Restates the forms that exporters write as those that lowering makes, which the other rewrites know."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.weights import movement
from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, constant, operand, rewrite


def fold_moved_constants(graph: Graph) -> None:
    """PyTorch shares equal weights through an Identity, and Paddle reshapes each bias in the graph."""
    rewrite(graph, _moved_constant)


def fuse_hard_sigmoids(graph: Graph) -> None:
    """Clip(x + 3, 0, 6) / 6, alone or in a hard swish, becomes a HardSigmoid, which has a blocked kernel."""
    rewrite(graph, _hard_sigmoid)


def _moved_constant(_editor: Editor, node: Node) -> Sequence[Value] | None:
    x = operand(node, 0)
    if x is None or x.const is None:
        return None
    if node.op == "Identity":
        return [x]
    move = movement(node)
    return [constant(move(x.const))] if move else None


def _hard_sigmoid(editor: Editor, node: Node) -> Sequence[Value] | None:
    inner = _without(node, "Div", 6) or _without(node, "Mul", 1 / 6)
    product, shape = editor.maker(inner, "Mul"), node.results[0].shape
    for clipped, factor in (product.reads(), product.reads()[::-1]) if product else [(inner, None)]:
        clip = editor.maker(clipped, "Clip")
        if not (clip and _is_number(operand(clip, 1), 0) and _is_number(operand(clip, 2), 6)):
            continue
        if x := _without(editor.maker(clip.inputs[0], "Add"), "Add", 3):
            gate = editor.add("HardSigmoid", [x], x.shape, alpha=1 / 6, beta=0.5)
            return [editor.add("Mul", [factor, gate], shape) if factor else gate]
    return None


def _without(node: Node | None, op: str, number: float) -> Value | None:
    """The other operand, if the node is this op of an image and this number."""
    if node is None or node.op != op:
        return None
    for x, other in [node.reads()] if op == "Div" else [node.reads(), node.reads()[::-1]]:
        if _is_number(other, number) and len(x.shape or ()) == 4:
            return x
    return None


def _is_number(value: Value | None, number: float) -> bool:
    array = value.const if value and value.dtype == np.float32 else None
    return array is not None and array.size == 1 and array.ndim <= 4 and abs(array.item() - number) <= 1e-6 * number
