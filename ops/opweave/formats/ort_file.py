"""Reads `.ort` files: onnxruntime's own FlatBuffers form of an ONNX model, usually after it has fused some ops.

The numbers of fields are those of onnxruntime's `ort.fbs`. Its tables are copied into ONNX's messages.
"""

from pathlib import Path

import numpy as np

from opweave.errors import ModelError
from opweave.formats import Selection, SourceModel, onnx_file
from opweave.formats.flatbuffer import DamageError, Table
from opweave.graph.limits import check_nesting
from opweave.graph.protos import ModelProto, Proto

_TENSOR, _SEQUENCE, _MAP = 1, 2, 3
_FIXED_SIZE, _NAMED_SIZE = 1, 2


def read(file: Path, selection: Selection) -> SourceModel:
    content = file.read_bytes()
    if content[4:8] != b"ORTM":
        raise DamageError("it lacks the identifier ORTM")
    source = _required(Table(memoryview(content)), 1, "model")
    model = ModelProto(ir_version=source.number(0, "q"))
    for opset in source.tables(1):
        model.opset_import.add(domain=opset.text(0), version=opset.number(1, "q"))
    _copy_graph(_required(source, 7, "graph"), model.graph, 0)
    return onnx_file.source_model(model, np.frombuffer(content, np.uint8), file, selection)


def _required(table: Table, field: int, what: str) -> Table:
    if (found := table.table(field)) is None:
        raise DamageError(f"it lacks a {what}")
    return found


def _copy_graph(source: Table, graph: Proto, depth: int) -> None:
    check_nesting(depth)
    graph.SetInParent()
    for tensor in source.tables(0):
        _copy_tensor(tensor, graph.initializer.add())
    for sparse in source.tables(7):
        copy = graph.sparse_initializer.add(dims=sparse.array(2, "q").tolist())
        _copy_tensor(_required(sparse, 0, "sparse tensor's values"), copy.values)
        _copy_tensor(_required(sparse, 1, "sparse tensor's indices"), copy.indices)
    types = {info.text(0): info.table(2) for info in source.tables(1)}
    for infos, field in (graph.input, 5), (graph.output, 6):
        for name in source.texts(field):
            _copy_type(types.get(name), infos.add(name=name).type)
    for node in source.tables(2):
        copy = graph.node.add(name=node.text(0), domain=node.text(2), op_type=node.text(5))
        copy.input.extend(node.texts(8))
        copy.output.extend(node.texts(9))
        for attribute in node.tables(10):
            _copy_attribute(attribute, copy.attribute.add(), depth)


def _copy_tensor(source: Table, tensor: Proto) -> None:
    if source.number(6, "q", -1) >= 0:
        raise ModelError(f"its tensor '{source.text(0)}' is kept in another file; serve the ONNX model instead")
    tensor.name, tensor.data_type = source.text(0), source.number(3, "i")
    tensor.dims.extend(source.array(2, "q").tolist())
    tensor.string_data.extend(text.encode() for text in source.texts(5))
    if source.has(4):
        tensor.raw_data = source.array(4, "B").tobytes()


def _copy_type(source: Table | None, copy: Proto) -> None:
    if source is None or (value := source.table(2)) is None:
        return
    if (kind := source.number(1, "B")) == _SEQUENCE:
        _copy_type(value.table(0), copy.sequence_type.elem_type)
    elif kind == _MAP:
        copy.map_type.key_type = value.number(0, "i")
        _copy_type(value.table(1), copy.map_type.value_type)
    elif kind == _TENSOR:
        copy.tensor_type.elem_type = value.number(0, "i")
        if shape := value.table(1):
            copy.tensor_type.shape.SetInParent()
            for size in (axis.table(0) for axis in shape.tables(0)):
                dim = copy.tensor_type.shape.dim.add()
                if size and size.number(0, "b") == _FIXED_SIZE:
                    dim.dim_value = size.number(1, "q")
                elif size and size.number(0, "b") == _NAMED_SIZE:
                    dim.dim_param = size.text(2)


def _copy_attribute(source: Table, copy: Proto, depth: int) -> None:
    copy.name, copy.type = source.text(0), source.number(2, "i")
    match copy.type:
        case copy.FLOAT:
            copy.f = source.number(3, "f")
        case copy.INT:
            copy.i = source.number(4, "q")
        case copy.STRING:
            copy.s = source.array(5, "B").tobytes()
        case copy.TENSOR:
            _copy_tensor(_required(source, 6, "tensor"), copy.t)
        case copy.GRAPH:
            _copy_graph(_required(source, 7, "body"), copy.g, depth + 1)
    copy.floats.extend(source.array(8, "f").tolist())
    copy.ints.extend(source.array(9, "q").tolist())
    copy.strings.extend(text.encode() for text in source.texts(10))
    for tensor in source.tables(11):
        _copy_tensor(tensor, copy.tensors.add())
