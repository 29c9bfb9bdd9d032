"""Reads frozen TensorFlow graphs, binary or text."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opweave.compiler.dataflow import Dataflow
from opweave.errors import ModelError, one_line
from opweave.formats import Selection, SourceModel
from opweave.formats.graphdef.nodes import Nodes
from opweave.formats.graphdef.schema import GraphMessage
from opweave.formats.refusals import UNFROZEN
from opweave.graph.ir import Graph, Value
from opweave.graph.limits import Claims, check_nesting

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather"}


def read(file: Path, selection: Selection) -> SourceModel:
    try:
        return _source_model(GraphMessage.FromString(file.read_bytes()), selection)
    except DecodeError as error:
        raise ModelError(f"{file} is truncated or damaged, or is not a GraphDef") from error


def read_text(file: Path, selection: Selection) -> SourceModel:
    try:
        message = text_format.Parse(file.read_text("utf-8-sig"), GraphMessage(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        # The parser quotes the whole line, which may hold a weight, between the place and the cause.
        cause = re.sub(r" : '.*?': (?=[A-Z])", ": ", one_line(error), count=1)
        raise ModelError(f"{file} is truncated or damaged: {cause[:200]}") from error
    return _source_model(message, selection)


def _source_model(message: Any, selection: Selection) -> SourceModel:
    if selection.signature:
        raise ModelError("a GraphDef has no signatures")
    if not message.node:
        raise ModelError("it has no nodes, so it is not a GraphDef")
    nodes = _Library(message).nodes(message.node, {})
    flow = Dataflow(nodes.vertices, "tf")
    graph = flow.model_graph(flow.pick(selection.outputs, nodes.find))
    if variable := next((node for node in graph.walk() if node.op in _VARIABLES), None):
        raise ModelError(f"it is not frozen: {variable.label} is a variable. {UNFROZEN}")
    if untyped := next((value for value in graph.inputs if value.dtype is None), None):
        raise ModelError(f"its input '{untyped.name}' has a type that opweave does not")
    return SourceModel(graph, advice=_advice)


class _Library:
    def __init__(self, message: Any) -> None:
        self._protos = {function.signature.name: function for function in message.library.function}
        self._producer = message.versions.producer
        self._graphs: dict[str, Graph] = {}
        self._depth, self._claims = 0, Claims()

    def nodes(self, protos: Any, arguments: Mapping[str, Value]) -> Nodes:
        return Nodes(protos, arguments, self._function, self._producer, self._claims)

    def _function(self, name: str) -> Graph:
        if name not in self._graphs:
            if name not in self._protos:
                raise ModelError(f"its function '{name}' is missing, or calls itself")
            self._depth += 1
            check_nesting(self._depth)
            self._graphs[name] = self._read(self._protos.pop(name))
            self._depth -= 1
        else:
            self._claims.ops(sum(1 for _ in self._graphs[name].walk()))
        return self._graphs[name]

    def _read(self, proto: Any) -> Graph:
        arguments = {argument.name: Value(name=argument.name) for argument in proto.signature.input_arg}
        nodes = self.nodes(proto.node_def, arguments)
        found = [nodes.find(proto.ret[result.name]) for result in proto.signature.output_arg]
        if None in found or any(vertex.role == "input" for vertex in nodes.vertices):
            raise ModelError(f"its function '{proto.signature.name}' lacks a result or has a placeholder")
        return Dataflow(nodes.vertices, "tf").graph([value for value in found if value], list(arguments.values()))


def _advice(_missing: Sequence[str]) -> str:
    return "If the answers that you want do not need these ops, name them with --outputs. Otherwise write a plugin."
