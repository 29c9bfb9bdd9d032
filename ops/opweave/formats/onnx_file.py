"""Reads `.onnx` and `.onnxtxt` files, which may mix standard ops with source ops.

A binary file is read without the `onnx` package, and its weights are views of the file, mapped into memory.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from google.protobuf.message import DecodeError

from opweave.errors import ModelError, UnknownTensorError, one_line, reading
from opweave.formats import Selection, SourceModel, folders
from opweave.formats.metadata import Metadata
from opweave.formats.onnx_claims import check_claims
from opweave.formats.onnx_graph import GraphReader, domain_of
from opweave.formats.onnx_wire import FileBytes, parse_metadata, parse_without_weights
from opweave.graph.ir import Graph, Value
from opweave.graph.limits import MOST_NESTING
from opweave.graph.protos import ModelProto, Proto
from opweave.graph.types import Array
from opweave.rewrites.prune import prune

# Before this version of the format, every initializer had to be listed as an input.
_IR_WITH_OVERRIDES = 4


@dataclass(frozen=True)
class OnnxModel(SourceModel):
    """Also has what it takes to hand the file itself to onnxruntime."""

    overridable: Sequence[Value] = ()
    """The constants that the file lists as inputs too, so that a run may replace them."""
    external_files: Mapping[str, Path] = field(default_factory=dict)
    edited: bool = False
    """Whether the graph's outputs differ from the file's."""
    external_in_nodes: bool = False
    """Whether a node keeps a tensor in an external file, as the body of a branch or a loop may."""


def read(file: Path, selection: Selection) -> OnnxModel:
    content = _mapped(file)
    return source_model(_parse(file, content.data), content, file, selection)


def read_text(file: Path, selection: Selection) -> OnnxModel:
    return source_model(_parse_text(file), None, file, selection)


def read_metadata(file: Path, signature: str) -> Metadata:
    """The `metadata_props` of a binary file, in which exporters note such things as the names of classes."""
    try:
        with file.open("rb") as stream:
            return Metadata({str(entry.key): str(entry.value) for entry in parse_metadata(stream).metadata_props})
    except (DecodeError, OSError):
        raise ModelError(f"{file} is truncated, damaged or not an ONNX model") from None


def companions(file: Path) -> list[str]:
    # The server's front asks for this, and a mapped file that someone shortens would end it with SIGBUS.
    with file.open("rb") as stream:
        return _external_locations(_parse(file, FileBytes(stream)), file)


def companions_of_text(file: Path) -> list[str]:
    # Every external tensor has this key. A cached plan can then run without the `onnx` package.
    return _external_locations(_parse_text(file), file) if b"location" in file.read_bytes() else []


def _mapped(file: Path) -> Array:
    return np.asarray(np.memmap(file, mode="r"))


def _parse(file: Path, content: memoryview | FileBytes) -> Proto:
    try:
        model = parse_without_weights(content)
    except DecodeError:
        raise ModelError(f"{file} is truncated, damaged, nested too deeply or not an ONNX model") from None
    if not model.HasField("graph") or (not model.opset_import and model.ir_version >= 3):
        raise ModelError(f"{file} is truncated or not an ONNX model: it has no graph or no opset")
    # Protobuf gives such a name as bytes.
    if any(isinstance(info.name, bytes) for info in (*model.graph.input, *model.graph.output)):
        raise ModelError(f"{file} is damaged: the name of an input or output is not UTF-8")
    return model


def _parse_text(file: Path) -> Proto:
    # Imported only now, because it is slow to import.
    from onnx import parser

    try:
        return ModelProto.FromString(parser.parse_model(file.read_text(encoding="utf-8-sig")).SerializeToString())
    except DecodeError:
        # The parser's result passes through protobuf, which takes little more than our own limit.
        raise ModelError(f"{file} nests deeper than the limit of {MOST_NESTING}") from None
    except (parser.ParseError, ValueError, RuntimeError, IndexError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else str(error)
        hint = "" if reason.isascii() else " A name that is not ASCII must be in double quotes."
        raise ModelError(f"{file} is not valid ONNX text: {' '.join(reason.split())[:300]}{hint}") from error


def _external_locations(model: Proto, file: Path) -> list[str]:
    """The names of the files that hold the model's weights, all of them inside its folder."""
    tensors = (*model.graph.initializer, *_tensors_in_nodes(model))
    with reading(file):
        locations = sorted({e.value for tensor in tensors for e in tensor.external_data if e.key == "location"})
        if outside := [location for location in locations if not folders.is_plain_relative(location)]:
            raise ModelError(f"{file} keeps weights in '{outside[0]}', which is outside its folder")
    return locations


def _tensors_in_nodes(model: Proto) -> Iterator[Proto]:
    return _tensors([*model.graph.node, *(node for function in model.functions for node in function.node)])


def _tensors(nodes: Proto) -> Iterator[Proto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from (*attribute.g.initializer, *_tensors(attribute.g.node))


def source_model(model: Proto, content: Array | None, file: Path, selection: Selection) -> OnnxModel:
    """`content` is the bytes of a binary file."""
    if selection.signature is not None:
        raise ModelError(f"ONNX files have no signatures, so there is none called '{selection.signature}'")
    check_claims(model)
    files = {location: folders.inside(file.parent / location, file) for location in _external_locations(model, file)}
    for location, path in files.items():
        if not path.is_file() or not path.stat().st_size:
            raise ModelError(f"{file} keeps weights in '{location}', which is missing or empty")
    reader = GraphReader(model, content, {location: _mapped(path) for location, path in files.items()})
    try:
        graph, values = reader.read()
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"{file} is damaged: {one_line(error)}") from error
    picked = selection.outputs is not None and list(selection.outputs) != [value.name for value in graph.outputs]
    if picked:
        _select(graph, values, selection)
    if not graph.outputs:
        raise ModelError("the model has no outputs")
    if untyped := [value.name for value in graph.inputs if value.dtype is None and value.container is None]:
        raise ModelError(f"{file} gives no type for its input '{untyped[0]}'")
    labels = _bypass_zip_maps(graph)
    imports = [*(opset for function in model.functions for opset in function.opset_import), *model.opset_import]
    listed = [values[info.name] for info in model.graph.input] if model.ir_version >= _IR_WITH_OVERRIDES else []
    return OnnxModel(
        graph,
        {domain_of(opset): opset.version for opset in imports},
        labels,
        overridable=[value for value in listed if value.const is not None],
        external_files=files,
        edited=picked or bool(labels),
        external_in_nodes=bool(files) and any(tensor.external_data for tensor in _tensors_in_nodes(model)),
    )


def _select(graph: Graph, values: Mapping[str, Value], selection: Selection) -> None:
    """Give the graph the selected outputs, and drop the nodes and inputs that only other outputs needed."""
    if unknown := [name for name in selection.outputs or () if name not in values]:
        declared = ", ".join(f"'{value.name}'" for value in graph.outputs)
        raise UnknownTensorError(unknown[0], f"; its own outputs are {declared}")
    graph.outputs = [values[name] for name in selection.outputs or ()]
    prune(graph)
    needed = set(Graph([], graph.outputs, graph.nodes).captures())
    graph.inputs = [value for value in graph.inputs if value in needed or value.name in selection.inputs]


def _bypass_zip_maps(graph: Graph) -> dict[str, tuple[str, ...]]:
    """A ZipMap turns class scores into a list of maps. Answer with the scores, and return the keys as labels."""
    labels = {}
    for node in graph.nodes:
        result = node.results[0] if node.op == "ZipMap" else None
        if result and result in graph.outputs and not any(result in other.inputs for other in graph.walk()):
            labels[result.name] = tuple(map(str, max(node.attributes.values(), key=len, default=())))
            node.domain, node.op, node.attributes, result.container = "", "Identity", {}, None
    return labels
