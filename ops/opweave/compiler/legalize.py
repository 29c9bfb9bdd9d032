"""Finds a way to run each node whose types onnxruntime has no kernel for.

The node runs at a wider type that holds every value exactly, if there is one. Otherwise it becomes a NumPy kernel.
Nothing is ever narrowed, so float64 stays float64.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opweave.errors import ModelError
from opweave.graph.inference import Schema, find_schema, formals, refused_types
from opweave.graph.ir import Graph, Kernel, Node, Value
from opweave.graph.protos import lone_node_graph
from opweave.graph.tensors import dtype_code
from opweave.graph.types import DType
from opweave.kernels.numeric.windows import window_kernel
from opweave.runtime.session import FALSE_KERNELS, MissingKernelError, Session, Settings, Source

_WIDER_TYPES = tuple(map(np.dtype, (np.uint8, np.int32, np.int64, np.float32, np.float64)))
# Their meaning depends on the width of the type.
_NEVER_WIDENED = {"BitCast", "BitShift", "QuantizeLinear", "DequantizeLinear"}
_COMPLEX = {"complex64", "complex128"}
_has_kernel: dict[Any, bool] = {}


def legalize(root: Graph, opsets: Mapping[str, int]) -> None:
    for graph in root.graphs():
        graph.nodes = [new for node in graph.nodes for new in _legal(node, opsets)]


def _legal(node: Node, opsets: Mapping[str, int]) -> list[Node]:
    schema = None if node.kernel or node.bodies else find_schema(node, opsets)
    if schema is None or _runs(schema, node, opsets):
        return [node]
    for variable, wider in _widenings(schema, node):
        nodes, widened = _widened(schema, node, variable, wider)
        if _runs(schema, widened, opsets):
            return nodes
    function = len(node.outputs) == 1 and window_kernel(node.op, node.attributes)
    if function:
        return [replace(node, kernel=Kernel(function))]
    for variable, dtype in refused_types(schema, node).items():
        # An op that ONNX only defines for floats runs in float64. In integers, its attributes would be truncated.
        allowed = next(each.allowed_type_strs for each in schema.type_constraints if each.type_param_str == variable)
        if dtype.kind in "iu" and "tensor(double)" in allowed and not any("int" in name for name in allowed):
            nodes, widened = _widened(schema, node, variable, np.dtype(np.float64))
            return [legal for each in nodes for legal in _legal(each, opsets)]
    # Imported only now, because it is slow to import and seldom needed.
    from opweave.kernels.reference import reference_kernel

    return [replace(node, attributes={}, kernel=reference_kernel(node, opsets))]


def _runs(schema: Schema, node: Node, opsets: Mapping[str, int]) -> bool:
    types = tuple(value and str(value.container or value.dtype) for value in (*node.inputs, *node.outputs))
    if refused_types(schema, node) or (node.op, types[0]) in FALSE_KERNELS or _COMPLEX.intersection(types):
        return False
    key = (node.domain, node.op, schema.since_version, len(node.inputs), types)
    if key not in _has_kernel:
        try:
            Session(Source.of(lone_node_graph(node), opsets), Settings(optimize=False))
        except MissingKernelError:
            _has_kernel[key] = False
        except ModelError:
            # Something other than types is wrong, and the real session will say what.
            return True
    return _has_kernel.setdefault(key, True)


def _widenings(schema: Schema, node: Node) -> Iterator[tuple[str, DType]]:
    if node.op in _NEVER_WIDENED:
        return
    for parameter, value in zip(formals(schema.inputs, len(node.inputs)), node.inputs, strict=True):
        if value and value.dtype is not None:
            yield from ((parameter.type_str, wider) for wider in _WIDER_TYPES if _holds(wider, value.dtype))


def _holds(wider: DType, dtype: DType) -> bool:
    if dtype.kind in "iu" and wider.kind == "f":
        # Sums of small integers outgrow float32, and NumPy calls int64 to float64 safe although it rounds.
        return wider == np.float64 and dtype.itemsize <= 4
    return wider != dtype and np.can_cast(dtype, wider, "safe")


def _widened(schema: Schema, node: Node, variable: str, wider: DType) -> tuple[list[Node], Node]:
    """The node with one type variable widened, between the casts that hide this. Also the new node alone."""
    before, after = [], []
    widened = replace(node, inputs=list(node.inputs), outputs=list(node.outputs))

    def cast(source: Value, target: Value) -> Node:
        return Node("", "Cast", [source], [target], {"to": dtype_code(target.dtype)}, node.label)

    for values, parameters in (widened.inputs, schema.inputs), (widened.outputs, schema.outputs):
        for index, parameter in enumerate(formals(parameters, len(values))):
            if (value := values[index]) and parameter.type_str == variable:
                wide = values[index] = Value(wider, value.shape)
                if values is widened.inputs:
                    before.append(cast(value, wide))
                else:
                    after.append(cast(wide, value))
    return [*before, widened, *after], widened
