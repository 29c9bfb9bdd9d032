"""Reads frozen TensorFlow graphs, binary or text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opweave.errors import ModelError, UnknownTensorError, one_line
from opweave.formats import Selection, SourceModel
from opweave.formats.graphdef.nodes import Nodes
from opweave.formats.graphdef.schema import GraphMessage
from opweave.formats.refusals import UNFROZEN
from opweave.graph.ir import Graph, Value
from opweave.passes.dataflow import Dataflow

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather"}
_DEEPEST_CALLS = 32


def read(file: Path, selection: Selection) -> SourceModel:
    try:
        return _source_model(file, GraphMessage.FromString(file.read_bytes()), selection)
    except DecodeError as error:
        raise ModelError(f"{file} is truncated or damaged, or is not a GraphDef") from error


def read_text(file: Path, selection: Selection) -> SourceModel:
    try:
        message = text_format.Parse(file.read_text("utf-8-sig"), GraphMessage(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(f"{file} is truncated or damaged: {one_line(error)[:200]}") from error
    return _source_model(file, message, selection)


def _source_model(file: Path, message: Any, selection: Selection) -> SourceModel:
    try:
        if selection.signature:
            raise ModelError("a GraphDef has no signatures")
        if not message.node:
            raise ModelError("it has no nodes, so it is not a GraphDef")
        nodes = Nodes(message.node, {}, _Library(message).function, message.versions.producer)
        flow = Dataflow(nodes.vertices, "tf")
        graph = flow.model_graph(flow.pick(selection.outputs, nodes.find))
        if variable := next((node for node in graph.walk() if node.op in _VARIABLES), None):
            raise ModelError(f"it is not frozen: {variable.label} is a variable. {UNFROZEN}")
        if untyped := next((value for value in graph.inputs if value.dtype is None), None):
            raise ModelError(f"its input '{untyped.name}' has a type that opweave does not")
    except UnknownTensorError:
        raise
    except ModelError as error:
        raise ModelError(f"{file.name}: {error}") from error
    return SourceModel(graph, advice=_advice)


class _Library:
    def __init__(self, message: Any) -> None:
        self._protos = {function.signature.name: function for function in message.library.function}
        self._producer = message.versions.producer
        self._graphs: dict[str, Graph] = {}
        self._depth = 0

    def function(self, name: str) -> Graph:
        if name not in self._graphs:
            if name not in self._protos or self._depth == _DEEPEST_CALLS:
                raise ModelError(f"its function '{name}' is missing, calls itself or is nested too deeply")
            self._depth += 1
            self._graphs[name] = self._read(self._protos[name])
            self._depth -= 1
        return self._graphs[name]

    def _read(self, proto: Any) -> Graph:
        arguments = {argument.name: Value(name=argument.name) for argument in proto.signature.input_arg}
        nodes = Nodes(proto.node_def, arguments, self.function, self._producer)
        found = [nodes.find(proto.ret[result.name]) for result in proto.signature.output_arg]
        if None in found or any(vertex.role == "input" for vertex in nodes.vertices):
            raise ModelError(f"its function '{proto.signature.name}' lacks a result or has a placeholder")
        return Dataflow(nodes.vertices, "tf").graph([value for value in found if value], list(arguments.values()))


def _advice(_missing: Sequence[str]) -> str:
    return "If the answers that you want do not need these ops, name them with --outputs. Otherwise write a plugin."
