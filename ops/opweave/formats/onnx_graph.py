"""Turns a parsed ONNX model into a Graph. Local functions are inlined, and Constant nodes become constants."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from opweave.errors import ModelError
from opweave.formats.onnx_claims import local_functions
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import Claims, check_nesting
from opweave.graph.protos import EXTERNAL, Proto, attribute_value, tensor_array, value_of_type
from opweave.graph.tensors import dtype_of_code, stored_bytes
from opweave.graph.types import Array, Quantization
from opweave.runtime.session import DOMAINS


@dataclass(frozen=True)
class _Scope:
    """What the names in one graph or function stand for."""

    values: ChainMap[str, Value | None]
    """None for an input that the caller of a function left out."""
    arguments: Mapping[str, tuple[Proto, "_Scope"]]
    """The attributes that the enclosing function was called with, each with the scope that it was written in."""
    depth: int = 0

    def __getitem__(self, name: str) -> Value:
        if (value := self.values.get(name)) is None:
            raise ValueError(f"nothing defines the tensor '{name}'")
        return value

    def optional(self, name: str) -> Value | None:
        return self.values[name] if name in self.values else self[name] if name else None

    def attributes(self, node: Proto) -> dict[str, tuple[Proto, "_Scope"]]:
        given = {a.name: self.arguments.get(a.ref_attr_name) if a.ref_attr_name else (a, self) for a in node.attribute}
        return {name: attribute for name, attribute in given.items() if attribute}


class GraphReader:
    def __init__(self, model: Proto, content: Array | None, external_files: Mapping[str, Array]) -> None:
        """`content` is the bytes of a binary file, and None for a model that was text."""
        self._model, self._content, self._files = model, content, external_files
        self._functions, self._claims = local_functions(model), Claims()

    def read(self) -> tuple[Graph, dict[str, Value]]:
        """The graph, and the values of its top level by name."""
        graph, scope = self._graph(self._model.graph, _Scope(ChainMap(), {}), 0)
        return graph, {name: value for name, value in scope.values.items() if value}

    def _graph(self, proto: Proto, outer: _Scope, depth: int) -> tuple[Graph, _Scope]:
        own = _results(proto)
        for info in (*proto.value_info, *proto.output):
            if info.name in own and info.HasField("type"):
                own[info.name] = value_of_type(info.type, str(info.name))
        own.update((info.name, value_of_type(info.type, str(info.name))) for info in proto.input)
        own.update((tensor.name, _constant(tensor.name, self._array(tensor))) for tensor in proto.initializer)
        own.update((s.values.name, _constant(s.values.name, self._dense(s))) for s in proto.sparse_initializer)
        scope = _Scope(outer.values.new_child(own), outer.arguments, depth)
        nodes = self._nodes(proto.node, scope)
        self._annotate(proto, scope)
        inputs = [value for info in proto.input if (value := scope[info.name]).const is None]
        return Graph(inputs, [scope[info.name] for info in proto.output], _in_running_order(nodes)), scope

    def _nodes(self, protos: Proto, scope: _Scope) -> list[Node]:
        # A body that a function takes as an attribute is read once for each use, which `check_claims` cannot count.
        check_nesting(scope.depth)
        self._claims.ops(len(protos) if scope.depth else 0)
        nodes = []
        for proto in protos:
            if self._functions and (function := self._functions.get((proto.domain, proto.op_type, proto.overload))):
                nodes += self._inlined(function, proto, scope)
            elif proto.op_type == "Constant" and not domain_of(proto):
                value, array = scope[proto.output[0]], self._constant_array(proto, scope)
                value.dtype, value.shape, value.const = array.dtype, array.shape, array
            else:
                nodes.append(self._node(proto, scope))
        return nodes

    def _node(self, proto: Proto, scope: _Scope) -> Node:
        domain, attributes = domain_of(proto), {}
        for name, (attribute, origin) in scope.attributes(proto).items():
            if attribute.HasField("g"):
                attributes[name] = self._graph(attribute.g, origin, scope.depth + 1)[0]
                continue
            value = self._attribute(attribute)
            # An empty list does not show its type, and is written as integers. Any other means the same as none.
            if not (domain in DOMAINS and isinstance(value, list) and not value and attribute.type != attribute.INTS):
                attributes[name] = value
        inputs, outputs = (list(map(scope.optional, names)) for names in (proto.input, proto.output))
        label = node_label(domain, proto.op_type, proto.name or next(filter(None, proto.output), ""))
        return Node(domain, str(proto.op_type), inputs, outputs, attributes, label)

    def _inlined(self, function: Proto, call: Proto, outer: _Scope) -> list[Node]:
        own = _results(function)
        results = [(name, outer[given]) for name, given in zip(function.output, call.output, strict=False) if given]
        own.update((name, result) for name, result in results if name in own)
        own.update(dict.fromkeys(function.input))
        own.update(zip(function.input, map(outer.optional, call.input), strict=False))
        arguments = {default.name: (default, outer) for default in function.attribute_proto} | outer.attributes(call)
        scope = _Scope(ChainMap(own), arguments, outer.depth + 1)
        label = node_label(call.domain, call.op_type, call.name)
        copies = [Node("", "Identity", [scope[name]], [result], label=label) for name, result in results]
        return self._nodes(function.node, scope) + [copy for copy in copies if copy.inputs != copy.outputs]

    def _annotate(self, proto: Proto, scope: _Scope) -> None:
        annotations = {
            annotation.tensor_name: {entry.key: entry.value for entry in annotation.quant_parameter_tensor_names}
            for annotation in proto.quantization_annotation
        }
        own = scope.values.maps[0]
        # ONNX's text form has no annotations, so there the names tell.
        if self._content is None:
            # `QuantizeLinear(x, x_scale, x_zero_point)` uses the same names for a float tensor.
            floats = {node.input[0] for node in proto.node if node.op_type == "QuantizeLinear" and node.input}
            for name in own.keys() - floats:
                parts = {"SCALE_TENSOR": f"{name}_scale", "ZERO_POINT_TENSOR": f"{name}_zero_point"}
                if all(part in scope.values and scope[part].const is not None for part in parts.values()):
                    annotations[name] = parts
        for name, parts in annotations.items():
            value = own.get(name)
            if value and (value.dtype is None or value.dtype.kind in "iu") and "SCALE_TENSOR" in parts:
                value.quantization = _quantization(value, {key: scope[part].const for key, part in parts.items()})

    def _attribute(self, attribute: Proto) -> Any:
        value = attribute_value(attribute, self._array)
        return self._dense(value) if attribute.type == attribute.SPARSE_TENSOR else value

    def _constant_array(self, node: Proto, scope: _Scope) -> Array:
        ((name, (attribute, _)),) = scope.attributes(node).items()
        kind = name.removeprefix("value_").removesuffix("s")
        dtype: Any = {"float": np.float32, "int": np.int64, "string": object}.get(kind)
        return np.asarray(self._attribute(attribute), dtype)

    def _dense(self, sparse: Proto) -> Array:
        self._claims.unstored(sparse.values.name, sparse.dims)
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
        return dense

    def _array(self, tensor: Proto) -> Array:
        if tensor.data_location != EXTERNAL:
            content = self._content if tensor.data_end else None
            return tensor_array(tensor, None if content is None else content[tensor.data_start : tensor.data_end])
        place = {entry.key: entry.value for entry in tensor.external_data}
        if (location := place["location"]) not in self._files:
            # onnxruntime would look for such a file in the working directory.
            what = "a sparse tensor or a function's default"
            raise ModelError(f"{what} is kept in '{location}'; save it inside the model")
        offset, size = int(place.get("offset", 0)), stored_bytes(dtype_of_code(tensor.data_type), tuple(tensor.dims))
        content = self._files[location][offset : offset + size]
        if offset < 0 or len(content) < size:
            raise ValueError(f"'{location}' ends before the weights of '{tensor.name}' do")
        return tensor_array(tensor, content)


def domain_of(proto: Proto) -> str:
    return "" if proto.domain == "ai.onnx" else str(proto.domain)


def _results(proto: Proto) -> dict[str, Value | None]:
    """A new value for each result of the nodes of a graph or function."""
    names = [name for node in proto.node for name in node.output if name]
    # Protobuf gives a name that is not UTF-8 as bytes.
    values: dict[str, Value | None] = {name: Value(name=str(name)) for name in names}
    if len(values) < len(names):
        raise ValueError(f"two nodes of the graph '{proto.name}' write the same tensor")
    return values


def _constant(name: str, array: Array) -> Value:
    return Value(array.dtype, array.shape, array, name=str(name))


def _quantization(value: Value, parts: dict[str, Any]) -> Quantization:
    zero_point = parts.get("ZERO_POINT_TENSOR", np.zeros((), value.dtype or np.uint8))
    quantization = Quantization.of(parts["SCALE_TENSOR"], zero_point, value.dtype or zero_point.dtype)
    if quantization.axes and value.shape is not None and quantization.scale.ndim != value.rank:
        raise ValueError(f"the per-channel scale of '{value.name}' must have that tensor's rank, {value.rank}")
    return quantization


def _in_running_order(nodes: list[Node]) -> list[Node]:
    """ONNX asks for sorted nodes, but onnxruntime does not, so files exist that are not."""
    makers = {value: index for index, node in enumerate(nodes) for value in node.results}
    needs = {index: [makers[value] for value in node.reads() if value in makers] for index, node in enumerate(nodes)}
    if all(need < index for index in needs for need in needs[index]):
        return nodes
    try:
        return [nodes[index] for index in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        raise ValueError(f"{nodes[error.args[1][0]].label} depends on its own result") from None
