"""Values, nodes and graphs to and from ONNX protos."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array, Dim, DType

IR_VERSION = 10
# Larger constants are data. Smaller ones may be shapes or axes, which shape inference must be able to read.
INLINE_BYTES = 1024


def dtype_code(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def type_name(dtype: DType) -> str:
    """A dtype as op schemas spell it."""
    return f"tensor({onnx.TensorProto.DataType.Name(dtype_code(dtype)).lower()})"


def dtype_named(name: str) -> DType:
    return helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(name[len("tensor(") : -1].upper()))


def type_proto(value: Value) -> onnx.TypeProto:
    if value.dtype is None:
        return value.container or onnx.TypeProto()
    return helper.make_tensor_type_proto(dtype_code(value.dtype), value.shape)


def value_of_type(proto: onnx.TypeProto, name: str = "") -> Value:
    if not proto.HasField("tensor_type"):
        return Value(name=name, container=proto if proto.WhichOneof("value") else None)
    tensor = proto.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
    return Value(dtype, tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None, name=name)


def _dim(proto: onnx.TensorShapeProto.Dimension) -> Dim:
    # Some exporters write -1 for a free size, and shape inference invents names that mean nothing.
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    return None if proto.dim_param.startswith("unk__") else proto.dim_param or None


def attribute_value(proto: onnx.AttributeProto, read_tensor: Callable[[onnx.TensorProto], Array]) -> Any:
    """Any attribute but a body, as a plain value."""
    match value := helper.get_attribute_value(proto):
        case onnx.TensorProto():
            return read_tensor(value)
        case bytes():
            return value.decode()
        case [bytes(), *_]:
            return [item.decode() for item in value]
    return value


def node_proto(node: Node, inputs: Sequence[str], outputs: Sequence[str], opsets: Mapping[str, int]) -> onnx.NodeProto:
    proto = helper.make_node(node.op, inputs, outputs, domain=node.domain)
    for name, value in node.attributes.items():
        kind: Any = None
        if isinstance(value, Graph):
            value = _graph_proto(value, name, opsets)
        elif isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        elif (schema := find_schema(node, opsets)) and name in schema.attributes:
            kind = int(cast(int, schema.attributes[name].type))
        elif value == []:
            kind = onnx.AttributeProto.INTS
        if kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return proto


def find_schema(node: Node, opsets: Mapping[str, int]) -> onnx.defs.OpSchema | None:
    version = opsets.get(node.domain, 1)
    known = onnx.defs.has(node.op, version, node.domain)
    return onnx.defs.get_schema(node.op, version, node.domain) if known else None


def model_proto(graph: Graph, opsets: Mapping[str, int]) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """A graph of named values as a model, and its large constants, which the model only refers to.

    Leaving them out spares a copy, and keeps a model of any size under protobuf's limit of 2 GB.
    """
    proto = _graph_proto(graph, "main", opsets)
    outside = {}
    for value in graph.captures():
        assert value.const is not None, f"nothing makes {value.name}"
        if value.const.nbytes <= INLINE_BYTES or value.const.dtype.kind not in "biuf":
            proto.initializer.append(numpy_helper.from_array(value.const, value.name))
            continue
        outside[value.name] = value.const
        tensor = proto.initializer.add(name=value.name, data_type=dtype_code(value.dtype), dims=value.const.shape)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    used = {"", *(node.domain for node in graph.walk())}
    imports = [helper.make_opsetid(domain, opsets.get(domain, 1)) for domain in sorted(used)]
    ir_version = max(IR_VERSION, helper.find_min_ir_version_for(imports[:1]))
    return helper.make_model(proto, ir_version=ir_version, opset_imports=imports, producer_name="opweave"), outside


def lone_node_graph(node: Node, keep_shapes: bool = False) -> Graph:
    """A copy of a node as a graph of its own, with inputs i0, i1... and outputs o0, o1..."""

    def copy(prefix: str, index: int, value: Value | None) -> Value | None:
        shape = value.shape if value and keep_shapes else None
        return value and Value(value.dtype, shape, name=f"{prefix}{index}", container=value.container)

    inputs = list(map(partial(copy, "i"), range(len(node.inputs)), node.inputs))
    outputs = list(map(partial(copy, "o"), range(len(node.outputs)), node.outputs))
    lone = Node(node.domain, node.op, inputs, outputs, node.attributes, node.label, node.kernel)
    return Graph(lone.reads(), lone.results, [lone])


def _graph_proto(graph: Graph, name: str, opsets: Mapping[str, int]) -> onnx.GraphProto:
    def names(values: list[Value | None]) -> list[str]:
        return [value.name if value else "" for value in values]

    def declare(value: Value) -> onnx.ValueInfoProto:
        typed = value.dtype is not None or value.container is not None
        return onnx.ValueInfoProto(name=value.name, type=type_proto(value) if typed else None)

    proto = onnx.GraphProto(name=name, input=map(declare, graph.inputs), output=map(declare, graph.outputs))
    for index, node in enumerate(graph.nodes):
        proto.node.append(node_proto(node, names(node.inputs), names(node.outputs), opsets))
        # onnxruntime quotes the name in its errors, and wants it unique.
        proto.node[-1].name = f"{node.label} #{index}"
    return proto
