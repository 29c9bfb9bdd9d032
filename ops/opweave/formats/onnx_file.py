"""Reads `.onnx` and `.onnxtxt` files, which may mix standard ops with source ops."""

import math
from collections import ChainMap
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, inliner, numpy_helper

from opweave.errors import ModelError, one_line
from opweave.formats import Selection, SourceModel, onnx_outline
from opweave.formats.onnx_claims import check_claims, unlisted_file
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import MOST_NESTING, Claims
from opweave.graph.protos import attribute_value, value_of_type
from opweave.graph.types import Array, Quantization


def read(file: Path, selection: Selection) -> SourceModel:
    return _source_model(onnx_outline.read(file, onnx.ModelProto), file, selection, annotate_by_name=False)


def read_text(file: Path, selection: Selection) -> SourceModel:
    return _source_model(parse_text(file), file, selection, annotate_by_name=True)


def parse_text(file: Path) -> onnx.ModelProto:
    try:
        model = onnx.parser.parse_model(file.read_text(encoding="utf-8-sig"))
    except DecodeError:
        # The parser's result passes through protobuf, which takes little more than our own limit.
        raise ModelError(f"{file} nests deeper than the limit of {MOST_NESTING}") from None
    except (onnx.parser.ParseError, ValueError, RuntimeError, IndexError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        hint = "" if reason.isascii() else " A name that is not ASCII must be in double quotes."
        raise ModelError(f"{file} is not valid ONNX text: {' '.join(reason.split())[:300]}{hint}") from error
    check_claims(model)
    return model


def _source_model(model: onnx.ModelProto, file: Path, selection: Selection, annotate_by_name: bool) -> SourceModel:
    files = onnx_outline.find_external_files(model, file)
    _, labels = onnx_outline.adapt(model, selection)
    try:
        if model.functions:
            model = inliner.inline_local_functions(model, convert_version=False)
        graph = _Reader(files, annotate_by_name).graph(model.graph, ChainMap())
    except (ValueError, TypeError, KeyError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"{file} is damaged: {one_line(error)}") from error
    if untyped := [value.name for value in graph.inputs if value.dtype is None and value.container is None]:
        raise ModelError(f"{file} gives no type for its input '{untyped[0]}'")
    return SourceModel(graph, {_domain(opset.domain): opset.version for opset in model.opset_import}, labels)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


class _Reader:
    def __init__(self, files: dict[str, Path], annotate_by_name: bool) -> None:
        self._files = {location: np.memmap(path, mode="r") for location, path in files.items()}
        self._annotate_by_name, self._claims = annotate_by_name, Claims()

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, Value]) -> Graph:
        own = {name: Value(name=name) for node in proto.node for name in node.output if name}
        if len(own) < sum(1 for node in proto.node for name in node.output if name):
            raise ValueError(f"two nodes of the graph '{proto.name}' write the same tensor")
        for info in (*proto.value_info, *proto.output):
            if info.name in own and info.HasField("type"):
                own[info.name] = value_of_type(info.type, info.name)
        own.update((info.name, value_of_type(info.type, info.name)) for info in proto.input)
        constants = {tensor.name: self._array(tensor) for tensor in proto.initializer}
        constants.update((sparse.values.name, self._dense(sparse)) for sparse in proto.sparse_initializer)
        constants.update((node.output[0], self._constant(node)) for node in proto.node if _is_constant(node))
        own.update((name, Value(array.dtype, array.shape, array, name=name)) for name, array in constants.items())
        scope = outer.new_child(own)
        self._annotate(proto, scope)
        nodes = [self._node(node, scope) for node in proto.node if not _is_constant(node)]
        inputs = [own[info.name] for info in proto.input if info.name not in constants]
        return Graph(inputs, [_find(scope, info.name) for info in proto.output], _in_running_order(nodes))

    def _node(self, proto: onnx.NodeProto, scope: ChainMap[str, Value]) -> Node:
        attributes = {
            a.name: self.graph(a.g, scope) if a.HasField("g") else attribute_value(a, self._array)
            for a in proto.attribute
        }
        inputs, outputs = ([_find(scope, n) if n else None for n in names] for names in (proto.input, proto.output))
        domain, name = _domain(proto.domain), proto.name or next(filter(None, proto.output), "")
        return Node(domain, proto.op_type, inputs, outputs, attributes, node_label(domain, proto.op_type, name))

    def _annotate(self, proto: onnx.GraphProto, scope: ChainMap[str, Value]) -> None:
        annotations = {
            annotation.tensor_name: {entry.key: entry.value for entry in annotation.quant_parameter_tensor_names}
            for annotation in proto.quantization_annotation
        }
        if self._annotate_by_name:
            # `QuantizeLinear(x, x_scale, x_zero_point)` uses the same names for a float tensor.
            floats = {node.input[0] for node in proto.node if node.op_type == "QuantizeLinear" and node.input}
            for name in scope.maps[0].keys() - floats:
                parts = {"SCALE_TENSOR": f"{name}_scale", "ZERO_POINT_TENSOR": f"{name}_zero_point"}
                if all(part in scope and scope[part].const is not None for part in parts.values()):
                    annotations[name] = parts
        for name, parts in annotations.items():
            value = scope.maps[0].get(name)
            if value and (value.dtype is None or value.dtype.kind in "iu") and "SCALE_TENSOR" in parts:
                value.quantization = _quantization(value, {key: _find(scope, n).const for key, n in parts.items()})

    def _constant(self, node: onnx.NodeProto) -> Array:
        (attribute,) = node.attribute
        value = attribute_value(attribute, self._array)
        if attribute.name == "sparse_value":
            return self._dense(value)
        kind = attribute.name.removeprefix("value_").removesuffix("s")
        return np.asarray(value, {"float": np.float32, "int": np.int64, "string": object}.get(kind))

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        self._claims.unstored(sparse.values.name, sparse.dims)
        values, indices = self._array(sparse.values), self._array(sparse.indices)
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape), values)
        return dense

    def _array(self, tensor: onnx.TensorProto) -> Array:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        place = {entry.key: entry.value for entry in tensor.external_data}
        if place["location"] not in self._files:
            raise unlisted_file(place["location"])
        dtype, offset = helper.tensor_dtype_to_np_dtype(tensor.data_type), int(place.get("offset", 0))
        size = int(place.get("length", math.prod(tensor.dims) * dtype.itemsize))
        content = self._files[place["location"]][offset : offset + size]
        if offset < 0 or len(content) < size:
            raise ValueError(f"'{place['location']}' ends before the weights of '{tensor.name}' do")
        if dtype.kind in "biuf":
            return np.asarray(content).view(dtype).reshape(tuple(tensor.dims))
        packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=content.tobytes())
        return numpy_helper.to_array(packed)


def _is_constant(node: onnx.NodeProto) -> bool:
    return node.op_type == "Constant" and not _domain(node.domain)


def _find(scope: ChainMap[str, Value], name: str) -> Value:
    if name not in scope:
        raise ValueError(f"nothing defines the tensor '{name}'")
    return scope[name]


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
