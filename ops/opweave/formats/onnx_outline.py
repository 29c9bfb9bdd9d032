"""The outline of an ONNX file: its nodes, its edges and its external files. This needs no `onnx` package."""

import mmap
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from opweave.errors import ModelError, UnknownTensorError, reading
from opweave.formats import Selection, folders
from opweave.formats.onnx_claims import check_claims
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.types import Array, DType
from opweave.runtime.outline import Outline, OutlineIntegers, OutlineModel, all_nodes, external_files
from opweave.runtime.session import DOMAINS

_INTEGER_LIST = 7
_INT64 = 7
_TAKE_LISTS = ("Reduce", "Slice", "Reshape", "Squeeze", "Unsqueeze")
_WIDE_INTEGERS: dict[int, DType] = {6: np.dtype(np.int32), 7: np.dtype(np.int64)}


def read(file: Path, message: Outline = OutlineModel) -> Outline:
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        try:
            with memoryview(content) as view:
                model = message.FromString(view)
            with reading(file):
                check_claims(model)
        except DecodeError:
            raise ModelError(f"{file} is truncated, damaged, nested too deeply or not an ONNX model") from None
    if not model.HasField("graph") or (not model.opset_import and model.ir_version >= 3):
        raise ModelError(f"{file} is truncated or not an ONNX model: it has no graph or no opset")
    # Protobuf gives such a name as bytes.
    if any(isinstance(info.name, bytes) for info in (*model.graph.input, *model.graph.output)):
        raise ModelError(f"{file} is damaged: the name of an input or output is not UTF-8")
    return model


def companions(file: Path) -> list[str]:
    return external_locations(read(file), file) if _may_have_external_data(file) else []


def companions_of_text(file: Path) -> list[str]:
    if not _may_have_external_data(file):
        return []
    # Imported only now: it needs the `onnx` package, which a cached plan runs without.
    from opweave.formats.onnx_file import parse_text

    return external_locations(parse_text(file), file)


def _may_have_external_data(file: Path) -> bool:
    """Every external tensor has the key `location`. Searching for that word is much faster than parsing."""
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"location") >= 0


def external_locations(model: Outline, file: Path) -> list[str]:
    """The names of the files that hold the model's weights, all of them inside its folder."""
    with reading(file):
        locations = external_files(model)
        if outside := [location for location in locations if not folders.is_plain_relative(location)]:
            raise ModelError(f"{file} keeps weights in '{outside[0]}', which is outside its folder")
    return locations


def find_external_files(model: Outline, file: Path) -> dict[str, Path]:
    files = {location: folders.inside(file.parent / location, file) for location in external_locations(model, file)}
    for location, path in files.items():
        if not path.is_file() or not path.stat().st_size:
            raise ModelError(f"{file} keeps weights in '{location}', which is missing or empty")
    return files


@reading("the ONNX file")
def adapt(model: Outline, selection: Selection) -> tuple[bool, dict[str, tuple[str, ...]]]:
    """Give the model the selected outputs, as tensors. Returns whether that changed it, and the outputs' labels."""
    if selection.signature is not None:
        raise ModelError(f"ONNX files have no signatures, so there is none called '{selection.signature}'")
    graph = model.graph
    picked = selection.outputs is not None and list(selection.outputs) != [info.name for info in graph.output]
    if picked:
        _select_outputs(graph, list(selection.outputs or ()))
        _keep_needed(graph, selection.inputs)
    if not graph.output:
        raise ModelError("the model has no outputs")
    labels = _bypass_zip_maps(graph)
    return picked or bool(labels), labels


def _select_outputs(graph: Outline, names: list[str]) -> None:
    known = {name for node in graph.node for name in node.output if name}
    known.update(item.name for item in (*graph.input, *graph.initializer))
    if unknown := [name for name in names if name not in known]:
        declared = ", ".join(f"'{info.name}'" for info in graph.output)
        raise UnknownTensorError(unknown[0], f"; its own outputs are {declared}")
    declarations = {info.name: info.SerializeToString() for info in (*graph.value_info, *graph.input, *graph.output)}
    graph.value_info.extend(info for info in graph.output if info.name not in names)
    del graph.output[:]
    for name in names:
        graph.output.add(name=name).MergeFromString(declarations.get(name, b""))


def _keep_needed(graph: Outline, kept_inputs: Collection[str]) -> None:
    """Drop the standard nodes and the inputs that only other outputs needed: onnxruntime would still run them."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    needed = {info.name for info in graph.output}
    waiting = [index for index, node in enumerate(graph.node) if node.domain not in DOMAINS]
    waiting += [makers[name] for name in needed if name in makers]
    kept: set[int] = set()
    while waiting:
        if (index := waiting.pop()) not in kept:
            kept.add(index)
            for inner in all_nodes([graph.node[index]]):
                read = [*inner.input, *(info.name for attribute in inner.attribute for info in attribute.g.output)]
                needed.update(read)
                waiting += [makers[name] for name in read if name in makers]
    for index in sorted(set(range(len(graph.node))) - kept, reverse=True):
        del graph.node[index]
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name not in needed and graph.input[index].name not in kept_inputs:
            del graph.input[index]


def _bypass_zip_maps(graph: Outline) -> dict[str, tuple[str, ...]]:
    """A ZipMap turns class scores into a list of maps. Answer with the scores, and keep the keys as labels."""
    outputs, labels = {info.name: info for info in graph.output}, {}
    read = {name for node in all_nodes(graph.node) for name in node.input}
    for node in graph.node:
        if node.op_type == "ZipMap" and node.output[0] in outputs and node.output[0] not in read:
            keys = [(*map(str, attribute.ints), *map(bytes.decode, attribute.strings)) for attribute in node.attribute]
            labels[node.output[0]] = max(keys, key=len, default=())
            node.op_type, node.domain = "Identity", ""
            del node.attribute[:]
            outputs[node.output[0]].ClearField("type")
    for index in reversed(range(len(graph.value_info))):
        if graph.value_info[index].name in labels:
            del graph.value_info[index]
    return labels


@reading("the ONNX file")
def skeleton(model: Outline) -> Graph:
    """The model's nodes and how they connect, with local functions inlined.

    The only types are those of int32 and int64 inputs, and only inputs and constants have ranks. The only constants
    with values are the short int64 lists that nodes take as axes and bounds.
    """
    functions = {(function.domain, function.name): function for function in model.functions}
    values: defaultdict[str, Value] = defaultdict(Value)

    def graph_of(nodes: Outline, inputs: list[Value], calling: frozenset[tuple[str, str]]) -> Graph:
        graph = Graph(inputs)
        for proto in nodes:
            key = (proto.domain, proto.op_type)
            operands, results = ([values[n] if n else None for n in names] for names in (proto.input, proto.output))
            if key in functions and key not in calling:
                names = functions[key].input
                graph.nodes += [Node("", "Identity", [v], [values[n]]) for v, n in zip(operands, names, strict=False)]
                graph.nodes += graph_of(functions[key].node, [], calling | {key}).nodes
                graph.nodes.append(Node("", "Identity", operands, results))
                continue
            attributes = {
                a.name: graph_of(a.g.node, [values[i.name] for i in a.g.input], calling)
                if a.HasField("g")
                else (a.ints[:] if a.type == _INTEGER_LIST else a.i)
                for a in proto.attribute
            }
            if proto.op_type.startswith(_TAKE_LISTS):
                for name in filter(None, proto.input[1:]):
                    values[name].const = _integers(constants.get(name))
            label = node_label(*key, proto.name or next(iter(proto.output), ""))
            graph.nodes.append(Node(*key, operands, results, attributes, label))
        return graph

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in constants]
    for info in inputs:
        values[info.name].dtype = _WIDE_INTEGERS.get(info.type.tensor_type.elem_type)
        values[info.name].shape = (None,) * len(info.type.tensor_type.shape.dim) or None
    constants |= {n.output[0]: n.attribute[0] for n in model.graph.node if n.op_type == "Constant" and n.attribute}
    for name, constant in constants.items():
        values[name].shape = (None,) * (
            len(getattr(constant, "t", constant).dims) or bool(getattr(constant, "ints", 0))
        )
    return graph_of(model.graph.node, [values[info.name] for info in inputs], frozenset())


def _integers(constant: Outline) -> Array | None:
    """The int64 values of an initializer, or of a Constant's attribute."""
    if constant is None:
        return None
    if getattr(constant, "ints", None):
        return np.array(constant.ints)
    tensor: Outline = getattr(constant, "t", constant)
    if tensor.data_type != _INT64:
        return None
    content = OutlineIntegers.FromString(tensor.SerializeToString())
    return np.append(content.int64_data, np.frombuffer(content.raw_data, np.int64, len(content.raw_data) // 8))
