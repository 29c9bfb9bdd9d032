"""Keeps products with a vector clear of a fault in onnxruntime.

It fuses a Transpose into the MatMul that reads it. If the right operand is a vector, the fused kernel (as of 1.32)
reads the left one as if it had been reshaped instead. A matrix of one column is multiplied correctly.
"""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.passes.rewriting import Editor, constant, rewrite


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
