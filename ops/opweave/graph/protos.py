"""Types, tensors and attributes to and from ONNX's messages, and a Graph to an ONNX model.

The messages are those of proto/onnx_subset.proto, because importing the `onnx` package takes about a second.
The functions that read a message take the `onnx` package's own as well.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from opweave.descriptors import message_classes
from opweave.graph.ir import Container, Graph, Node, Value
from opweave.graph.tensors import dtype_code, dtype_of_code, from_bytes, is_narrow, stored_bytes, to_bytes
from opweave.graph.types import Array, Dim, text_array

Proto: TypeAlias = Any
"""One of ONNX's messages."""

_message = message_classes("opweave.graph", "onnx_subset.desc", "opweave.onnx")
ModelProto, NodeProto = _message("Model"), _message("Node")
TensorProto, TypeProto = _message("Tensor"), _message("Type")

IR_VERSION = 10
EXTERNAL = 1
"""The `data_location` of a tensor whose elements are not in the model."""
INLINE_BYTES = 1024
"""Larger constants are weights. Smaller ones may be shapes or axes, which shape inference must be able to read."""
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings", 9: "tensors"}
_ATTRIBUTE_FIELDS |= {11: "sparse_tensor", 13: "tp"}
_NUMBER_FIELDS = {"float32": "float_data", "complex64": "float_data", "float64": "double_data", "int64": "int64_data"}
_NUMBER_FIELDS |= {"complex128": "double_data", "uint32": "uint64_data", "uint64": "uint64_data"}


def type_proto(value: Value) -> Proto:
    proto = TypeProto()
    if value.dtype is not None:
        proto.tensor_type.elem_type = dtype_code(value.dtype)
        if value.shape is not None:
            proto.tensor_type.shape.SetInParent()
            for dim in value.shape:
                proto.tensor_type.shape.dim.add(**{"dim_param" if isinstance(dim, str) else "dim_value": dim})
    elif (container := value.container) and container.kind == "map":
        proto.map_type.key_type = dtype_code(container.key)
        proto.map_type.value_type.CopyFrom(type_proto(container.item))
    elif container:
        getattr(proto, f"{container.kind}_type").elem_type.CopyFrom(type_proto(container.item))
    return proto


def value_of_type(proto: Proto, name: str = "") -> Value:
    match kind := proto.WhichOneof("value"):
        case "tensor_type":
            tensor = proto.tensor_type
            dtype = dtype_of_code(tensor.elem_type) if tensor.elem_type else None
            return Value(dtype, tuple(map(_dim, tensor.shape.dim)) if tensor.HasField("shape") else None, name=name)
        case "sequence_type" | "optional_type":
            item = value_of_type(getattr(proto, kind).elem_type)
            return Value(name=name, container=Container(kind.removesuffix("_type"), item))
        case "map_type":
            item, key = value_of_type(proto.map_type.value_type), dtype_of_code(proto.map_type.key_type)
            return Value(name=name, container=Container("map", item, key))
    return Value(name=name)


def _dim(proto: Proto) -> Dim:
    # Some exporters write -1 for a free size, and shape inference invents names that mean nothing.
    if proto.HasField("dim_value"):
        return proto.dim_value if proto.dim_value >= 0 else None
    name = proto.dim_param
    return name if isinstance(name, str) and name and not name.startswith("unk__") else None


def tensor_proto(array: Array, name: str = "") -> Proto:
    proto = TensorProto(name=name, data_type=dtype_code(array.dtype), dims=array.shape)
    if array.dtype.kind in "OSU":
        proto.string_data.extend(map(_encoded, array.flat))
    else:
        proto.raw_data = to_bytes(array).tobytes()
    return proto


def tensor_array(proto: Proto, content: Array | None = None) -> Array:
    """A tensor's elements. `content` has their bytes, if the message does not."""
    dtype, shape = dtype_of_code(proto.data_type), tuple(proto.dims)
    if min(shape, default=0) < 0:
        raise ValueError(f"the tensor '{proto.name}' has a negative size")
    if dtype.kind == "O":
        return text_array(proto.string_data[:]).reshape(shape)
    if content is None and proto.HasField("raw_data"):
        content = np.frombuffer(proto.raw_data, np.uint8)
    elif content is None:
        field = _NUMBER_FIELDS.get(dtype.name, "int32_data")
        numbers = np.array(getattr(proto, field), field.removesuffix("_data").replace("float", "float32"))
        # Each small integer, and the bits of each small float, take up a whole entry.
        content = (numbers.astype(f"u{dtype.itemsize}") if "int" in field else numbers).view(np.uint8)
    if content.size != stored_bytes(dtype, shape):
        raise ValueError(f"the tensor '{proto.name}' has {content.size} bytes for the shape {list(shape)}")
    return from_bytes(content, dtype, shape)


def attribute_value(proto: Proto, read_tensor: Callable[[Proto], Array] = tensor_array) -> Any:
    """An attribute as a plain value. A body or a sparse tensor stays a message."""
    if proto.type not in _ATTRIBUTE_FIELDS:
        raise ValueError(f"the attribute '{proto.name}' has no type that an op takes")
    field = _ATTRIBUTE_FIELDS[proto.type]
    value = getattr(proto, field)
    match field:
        case "s" | "strings":
            return text_array([value]).item() if field == "s" else text_array(value[:]).tolist()
        case "floats" | "ints":
            return value[:]
        case "t" | "tensors":
            return read_tensor(value) if field == "t" else list(map(read_tensor, value))
    return value_of_type(value) if field == "tp" else value


def _set_attribute(proto: Proto, value: Any) -> None:
    match value:
        case np.ndarray():
            proto.type = proto.TENSOR
            proto.t.CopyFrom(tensor_proto(value))
        case Value():
            proto.type = proto.TYPE_PROTO
            proto.tp.CopyFrom(type_proto(value))
        case str() | bytes():
            proto.type, proto.s = proto.STRING, _encoded(value)
        case float() | np.floating():
            proto.type, proto.f = proto.FLOAT, float(value)
        case int() | np.integer() | np.bool_():
            proto.type, proto.i = proto.INT, int(value)
        case [str() | bytes(), *_]:
            proto.type = proto.STRINGS
            proto.strings.extend(map(_encoded, value))
        case [np.ndarray(), *_]:
            proto.type = proto.TENSORS
            proto.tensors.extend(map(tensor_proto, value))
        case _ if any(isinstance(item, float | np.floating) for item in value):
            proto.type = proto.FLOATS
            proto.floats.extend(map(float, value))
        case _:
            proto.type = proto.INTS
            proto.ints.extend(map(int, value))


def _encoded(text: str | bytes) -> bytes:
    return text.encode() if isinstance(text, str) else bytes(text)


def node_proto(node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> Proto:
    """A node that has no body."""
    proto = NodeProto(input=inputs, output=outputs)
    _write_node(proto, node, itertools.count())
    return proto


def model_proto(graph: Graph, opsets: Mapping[str, int]) -> tuple[Proto, dict[str, Array]]:
    """A graph of named values as a model, and its weights, which the model only refers to.

    Leaving them out spares a copy, and keeps a model of any size under protobuf's limit of 2 GB.
    """
    model, weights = ModelProto(ir_version=IR_VERSION, producer_name="opweave"), {}
    _write_graph(model.graph, replace(graph, inputs=[*graph.inputs, *graph.defaults]), "main", itertools.count())
    for value in dict.fromkeys([*graph.captures(), *graph.defaults]):
        array = graph.defaults.get(value, value.const)
        assert array is not None, f"nothing makes {value.name}"
        if array.nbytes <= INLINE_BYTES or array.dtype.kind not in "biuf" or is_narrow(array.dtype):
            model.graph.initializer.append(tensor_proto(array, value.name))
            continue
        weights[value.name] = array
        tensor = model.graph.initializer.add(name=value.name, data_type=dtype_code(array.dtype), dims=array.shape)
        tensor.data_location = EXTERNAL
        tensor.external_data.add(key="location", value="memory")
    for domain in sorted({"", *(node.domain for node in graph.walk())}):
        model.opset_import.add(domain=domain, version=opsets.get(domain, 1))
    return model, weights


def _write_graph(proto: Proto, graph: Graph, name: str, numbers: Iterator[int]) -> None:
    proto.name = name
    for declarations, values in (proto.input, graph.inputs), (proto.output, graph.outputs):
        for value in values:
            typed = value.dtype is not None or value.container is not None
            declarations.add(name=value.name, type=type_proto(value) if typed else None)
    for node in graph.nodes:
        inputs, outputs = ([value.name if value else "" for value in each] for each in (node.inputs, node.outputs))
        # onnxruntime quotes the name in its errors, and wants it unique.
        written = proto.node.add(input=inputs, output=outputs, name=f"{node.label} #{next(numbers)}")
        _write_node(written, node, numbers)


def _write_node(proto: Proto, node: Node, numbers: Iterator[int]) -> None:
    proto.domain, proto.op_type = node.domain, node.op
    for name, value in node.attributes.items():
        attribute = proto.attribute.add(name=name)
        if isinstance(value, Graph):
            attribute.type = attribute.GRAPH
            _write_graph(attribute.g, _making_its_outputs(value, numbers), name, numbers)
        else:
            _set_attribute(attribute, value)


def _making_its_outputs(body: Graph, numbers: Iterator[int]) -> Graph:
    """ONNX does not let a body answer with a constant or another value from outside, so those are copied."""
    outside, outputs, nodes = set(body.captures()), list(body.outputs), list(body.nodes)
    for index, value in enumerate(outputs):
        if value in outside:
            outputs[index] = Value(value.dtype, name=f"{value.name} #{next(numbers)}", container=value.container)
            nodes.append(Node("", "Identity", [value], [outputs[index]]))
    return Graph(body.inputs, outputs, nodes)


def lone_node_graph(node: Node, keep_shapes: bool = False) -> Graph:
    """A copy of a node as a graph of its own, with inputs i0, i1... and outputs o0, o1..."""

    def copy(prefix: str, index: int, value: Value | None) -> Value | None:
        shape = value.shape if value and keep_shapes else None
        return value and Value(value.dtype, shape, name=f"{prefix}{index}", container=value.container)

    inputs = list(map(partial(copy, "i"), range(len(node.inputs)), node.inputs))
    outputs = list(map(partial(copy, "o"), range(len(node.outputs)), node.outputs))
    lone = replace(node, inputs=inputs, outputs=outputs)
    return Graph(lone.reads(), lone.results, [lone])
