"""Reads frozen TensorFlow graphs, binary or text."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opweave.compiler.dataflow import Dataflow
from opweave.errors import ModelError
from opweave.formats import Selection, SourceModel
from opweave.formats.graphdef import schema
from opweave.formats.graphdef.nodes import Library, Nodes
from opweave.formats.refusals import UNFROZEN

_VARIABLES = {"Variable", "VariableV2", "VarHandleOp", "ReadVariableOp", "ResourceGather"}


def read(file: Path, selection: Selection) -> SourceModel:
    return _source_model(schema.parse_binary(file, schema.GraphMessage, "a GraphDef"), selection)


def read_text(file: Path, selection: Selection) -> SourceModel:
    return _source_model(schema.parse_text(file, schema.GraphMessage), selection)


def _source_model(message: Any, selection: Selection) -> SourceModel:
    if selection.signature:
        raise ModelError("a GraphDef has no signatures")
    if not message.node:
        raise ModelError("it has no nodes, so it is not a GraphDef")
    nodes = Nodes(message.node, {}, Library(message))
    flow = Dataflow(nodes.vertices, "tf")
    graph = flow.model_graph(flow.pick(selection.outputs, nodes.find))
    if variable := next((node for node in graph.walk() if node.op in _VARIABLES), None):
        raise ModelError(f"it is not frozen: {variable.label} is a variable. {UNFROZEN}")
    if untyped := next((value for value in graph.inputs if value.dtype is None), None):
        raise ModelError(f"its input '{untyped.name}' has a type that opweave does not")
    return SourceModel(graph, advice=_advice)


def _advice(_missing: Sequence[str]) -> str:
    return "If the answers that you want do not need these ops, name them with --outputs. Otherwise write a plugin."
