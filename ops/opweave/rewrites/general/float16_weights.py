"""Hands onnxruntime the weights that were float16 in the file as float16 again, and lets it widen them.

It copies what it is given, so our float32 arrays would otherwise lie beside its own at the peak of the load.
"""

from collections import Counter

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_code

_LEAST_ELEMENTS = 4096


def restore_float16_weights(graph: Graph) -> None:
    readers = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.reads())])
    nodes = []
    for node in graph.nodes:
        for value in [] if node.kernel or node.bodies else node.reads():
            if readers[value] == 1 and (half := _as_float16(value)):
                nodes.append(Node("", "Cast", [half], [value], {"to": dtype_code(np.float32)}, node.label))
                value.const = None
        nodes.append(node)
    graph.nodes = nodes


@np.errstate(over="ignore")
def _as_float16(value: Value) -> Value | None:
    array = value.const
    if array is None or array.dtype != np.float32 or array.size < _LEAST_ELEMENTS:
        return None
    # A few elements rule out nearly every other array.
    if (array.flat[:64].astype(np.float16) != array.flat[:64]).any():
        return None
    half = array.astype(np.float16)
    return Value(half.dtype, half.shape, half) if (half == array).all() else None
