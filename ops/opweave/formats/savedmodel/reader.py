"""Reads one signature of a TensorFlow SavedModel, with its variables and tables as constants."""

from pathlib import Path
from typing import Any

from opweave.compiler.dataflow import Dataflow
from opweave.errors import ModelError, UnknownTensorError, quoted
from opweave.formats import Selection, SourceModel
from opweave.formats.graphdef.nodes import Nodes
from opweave.formats.graphdef.schema import array_of, dtype_of, tensor_name
from opweave.formats.savedmodel.files import asset_files, serving_meta_graph
from opweave.formats.savedmodel.reach import needed_nodes, node_of, refuse_effects
from opweave.formats.savedmodel.signatures import INIT_SIGNATURE, signatures_of
from opweave.formats.savedmodel.state import State
from opweave.graph.ir import Graph, Value
from opweave.graph.signatures import DEFAULT_SIGNATURE, SignatureDef, SignatureTensor, default_signature
from opweave.graph.types import Array, shapes_agree


def read(file: Path, selection: Selection) -> SourceModel:
    meta_graph = serving_meta_graph(file)
    signatures = signatures_of(meta_graph)
    if (name := selection.signature or default_signature(list(signatures))) not in signatures:
        raise ModelError(f"it has no signature '{name or DEFAULT_SIGNATURE}'; pick one of {quoted(list(signatures))}")
    state, assets = State(file, meta_graph.graph_def), asset_files(meta_graph)
    state.load(meta_graph.saver_def, _init_op(meta_graph), assets)
    graph = _graph(signatures[name], selection, state)
    state.refuse_unfilled(graph)
    state.give_assets(graph, assets.values())
    unranked = any(value.shape is None for value in graph.inputs)
    return SourceModel(graph, needs_ranks=unranked, defaults=_defaults(meta_graph.signature_def[name], graph, state))


def _defaults(signature: Any, graph: Graph, state: State) -> dict[str, Array]:
    defaults = {}
    for value in (each for each in graph.inputs if each.name in signature.defaults):
        tensor = signature.defaults[value.name]
        shape = tuple(dim.size for dim in tensor.tensor_shape.dim)
        has_type = (dtype := dtype_of(tensor.dtype)) is not None and dtype == value.dtype
        if not (has_type and (value.shape is None or shapes_agree(value.shape, shape))):
            raise ModelError(f"the default of its input '{value.name}' does not have that input's type and shape")
        defaults[value.name] = array_of(tensor, value.name, state.library.claims)
    return defaults


def _init_op(meta_graph: Any) -> str:
    if INIT_SIGNATURE in meta_graph.signature_def:
        return str(meta_graph.signature_def[INIT_SIGNATURE].outputs[INIT_SIGNATURE].name)
    collections = (meta_graph.collection_def[key] for key in ("saved_model_main_op", "legacy_init_op"))
    return next((name for collection in collections for name in collection.node_list.value), "")


def _graph(signature: SignatureDef, selection: Selection, state: State) -> Graph:
    # An output is a key of the signature, or else any tensor of the graph.
    keys = signature.outputs if selection.outputs is None else selection.outputs
    outputs = {key: signature.outputs.get(key) or SignatureTensor(key, 0, None) for key in keys}
    for key, tensor in (*signature.inputs.items(), *outputs.items()):
        if not tensor.name:
            raise ModelError(f"'{key}' is a sparse or ragged tensor; export a signature with its parts as dense ones")
        if key in outputs and key not in signature.outputs and node_of(key) not in state.nodes:
            raise UnknownTensorError(key, f"; its signature has {quoted(list(signature.outputs))}")
    inputs = {tensor_name(tensor.name): _input(key, tensor) for key, tensor in signature.inputs.items()}
    protos = needed_nodes(state.nodes, [tensor.name for tensor in outputs.values()], inputs)
    refuse_effects(protos, state.library.proto, serving=True)
    nodes = Nodes(protos, inputs, state.library)
    flow = Dataflow(nodes.vertices, "tf")
    graph = flow.model_graph(flow.pick(list(outputs), lambda key: nodes.find(outputs[key].name)))
    if graph.inputs:
        raise ModelError(f"it needs the placeholder '{graph.inputs[0].name}', which is no input of its signature")
    graph.inputs = list(inputs.values())
    for value, tensor in zip(graph.outputs, outputs.values(), strict=True):
        value.shape = tensor.shape if value.shape is None else value.shape
    return graph


def _input(key: str, tensor: SignatureTensor) -> Value:
    if (dtype := dtype_of(tensor.dtype)) is None:
        raise ModelError(f"its input '{key}' has a type that opweave does not")
    return Value(dtype, tensor.shape, name=key)
