"""onnxruntime's Sigmoid has an absolute error of about 1e-7, which a logarithm would magnify without bound."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, rewrite


def exact_log_sigmoids(graph: Graph) -> None:
    if any(node.op == "Log" for node in graph.walk()):
        rewrite(graph, _as_softplus)


def _as_softplus(editor: Editor, node: Node) -> Sequence[Value] | None:
    sigmoid = editor.maker(node.inputs[0], "Sigmoid") if node.op == "Log" else None
    if sigmoid is None or (x := sigmoid.inputs[0]) is None or x.dtype != np.float32:
        return None
    for op in "Neg", "Softplus", "Neg":
        x = editor.add(op, [x], x.shape)
    return [x]
