"""Keeps products with a vector clear of a fault in onnxruntime.

It fuses a Transpose into the MatMul that reads it. If the right operand is a vector, the fused kernel (as of 1.32)
reads the left one as if it had been reshaped instead. A matrix of one column is multiplied correctly.
"""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, constant, rewrite

# onnxruntime may fold these away, or move them out from between the two.
_TRANSPARENT = ("Identity", "Cast", "Mul", "Div", "Dropout", "Transpose")


def unsafe_optimizers(outline: Graph) -> list[str]:
    """An outline has few ranks, so any product with a transposed left operand goes unfused."""
    transposed: set[Value] = set()
    for node in outline.walk():
        if node.op == "MatMul" and transposed.intersection(node.inputs[:1]):
            return ["MatmulTransposeFusion"]
        perm = node.attributes.get("perm")
        keeps_last_axis = isinstance(perm, list) and perm[-1] == len(perm) - 1
        if (node.op == "Transpose" and not keeps_last_axis) or (
            node.op in _TRANSPARENT and transposed.intersection(node.inputs)
        ):
            transposed.update(node.results)
    return []


def vectors_as_columns(graph: Graph) -> None:
    rewrite(graph, _vector_as_column)


def _vector_as_column(editor: Editor, node: Node) -> Sequence[Value] | None:
    if node.op != "MatMul":
        return None
    (left, right), shape = node.reads(), node.results[0].shape
    if right.shape is None or right.rank != 1:
        return None
    last = constant([-1], np.int64)
    column = editor.add("Unsqueeze", [right, last], (*right.shape, 1))
    product = editor.add("MatMul", [left, column], None if shape is None else (*shape, 1))
    return [editor.add("Squeeze", [product, last], shape)]
