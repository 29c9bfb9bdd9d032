"""Rewrites that keep a graph clear of a fault in onnxruntime, as of version 1.32.

Each has a test that fails when its fault is gone. runtime/optimizers.py has the faults that a setting avoids.
"""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, constant, rewrite

_FOLDED_FROM_SHAPES = ("Shape", "Size")


def exact_log_sigmoids(graph: Graph) -> None:
    """onnxruntime's Sigmoid has an absolute error of about 1e-7, which a logarithm would magnify without bound."""
    rewrite(graph, _as_softplus)


def _as_softplus(editor: Editor, node: Node) -> Sequence[Value] | None:
    sigmoid = editor.maker(node.inputs[0], "Sigmoid") if node.op == "Log" else None
    if sigmoid is None or (x := sigmoid.inputs[0]) is None or x.dtype != np.float32:
        return None
    for op in "Neg", "Softplus", "Neg":
        x = editor.add(op, [x], x.shape)
    return [x]


def vectors_as_columns(graph: Graph) -> None:
    """onnxruntime fuses a Transpose into the MatMul that reads it, wrongly if the right operand is a vector.

    A matrix of one column is multiplied correctly. This also protects an exported file, whose session we do not set up.
    """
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


def use_builtin_locale(graph: Graph) -> None:
    """onnxruntime's StringNormalizer asks for the locale en_US.UTF-8 by default, which small Linux images lack.

    C.UTF-8 is always there, and maps cases in the same way.
    """
    for node in graph.walk():
        if node.qualified_op == "StringNormalizer" and str(node.attributes.get("locale") or "en_US")[:5] == "en_US":
            node.attributes = node.attributes | {"locale": "C.UTF-8"}


def make_loops_cancellable(graph: Graph) -> None:
    """onnxruntime checks for cancellation before each node, and so never in a loop whose body folds to nothing.

    Such a body gets a node that cannot be folded. Nothing reads its result, so no pruning may follow.
    """
    for loop in graph.walk():
        body = loop.bodies.get("body") if loop.qualified_op == "Loop" else None
        if not body or not body.inputs or any(node.kernel for node in body.walk()):
            continue
        changing = set(body.inputs)
        if all(node.op in _FOLDED_FROM_SHAPES or changing.isdisjoint(node.inputs) for node in body.nodes):
            body.nodes.append(Node("", "Neg", [body.inputs[0]], [Value(np.dtype(np.int64))], label=loop.label))
