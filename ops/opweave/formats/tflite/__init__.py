"""Reads `.tflite` and `.circle` files. Circle is TFLite's schema with a few more ops."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from opweave.errors import ModelError, UnknownTensorError
from opweave.formats import Selection, SourceModel
from opweave.formats.flatbuffer import DamageError, Table
from opweave.formats.tflite import metadata, tensors
from opweave.formats.tflite.subgraphs import Scope, SubgraphReader
from opweave.graph.ir import Graph, Value

_DEFAULT_SIGNATURE = "serving_default"


def read(file: Path, selection: Selection) -> SourceModel:
    return read_content(file.read_bytes(), selection)


def read_metadata(file: Path, signature: str) -> metadata.ModelMetadata:
    return metadata.ModelMetadata(file.read_bytes())


def read_content(content: bytes, selection: Selection) -> SourceModel:
    if content[4:8] not in (b"TFL3", b"CIR0"):
        raise DamageError("it lacks the identifier TFL3 or CIR0")
    model = Table(memoryview(content))
    reader = SubgraphReader(memoryview(content), model, circle=content[4:8] == b"CIR0")
    signature = _signature(model.tables(7), selection.signature)
    scope = reader.open(signature.number(4, "I") if signature else 0)
    inputs = _inputs(scope)
    declared = reader.run(scope)
    _rename_twins([*inputs, *declared])
    input_aliases = _aliases(signature, 0, dict(zip(scope.table.integers(1), inputs, strict=True)))
    output_aliases = _aliases(signature, 1, scope.values)
    outputs = declared if selection.outputs is None else _picked(selection.outputs, scope, output_aliases)
    if not outputs or any(value.dtype is None for value in (*inputs, *outputs)):
        raise ModelError("it has no outputs, or has a resource or a variant as an input or output")
    found = metadata.ModelMetadata(content, scope.index).axis_labels()
    labels = {value.name: names for value, names in zip(declared, found, strict=False) if names}
    graph = Graph(inputs, list(dict.fromkeys(outputs)), scope.nodes)
    return SourceModel(graph, {}, labels, input_aliases, output_aliases, reader.state, _advice)


def _signature(signatures: list[Table], wanted: str | None) -> Table | None:
    by_key = {signature.text(2): signature for signature in signatures}
    if wanted is None:
        return by_key.get(_DEFAULT_SIGNATURE) or next(iter(signatures), None)
    # LiteRT gives the default name to the first subgraph of a file that has no signatures.
    if wanted not in by_key and (by_key or wanted != _DEFAULT_SIGNATURE):
        raise ModelError(f"there is no signature '{wanted}'; it has {', '.join(map(repr, by_key)) or 'none'}")
    return by_key.get(wanted)


def _inputs(scope: Scope) -> list[Value]:
    # An empty shape is a scalar, unless the file is new enough to say which tensors have a rank.
    tells_ranks = any(map(tensors.has_rank, scope.tensors))
    indices = scope.table.integers(1)
    if len(set(indices)) < len(indices):
        raise DamageError("it lists one tensor as two inputs")
    for index in indices:
        shape, ranked = tensors.input_shape(scope.tensor(index)), tensors.has_rank(scope.tensor(index))
        scope.write(index).shape = shape if shape or ranked or not tells_ranks else None
    return [scope.values[index] for index in indices]


def _rename_twins(edges: Sequence[Value]) -> None:
    """Number the inputs and outputs that share a name. A file allows that, and a request could not tell them apart."""
    taken, seen = {value.name for value in edges}, Counter[str]()
    for value in dict.fromkeys(edges):
        name = value.name
        while seen[name] and value.name in taken:
            value.name = f"{name}_{seen[name]}"
            seen[name] += 1
        seen[name] = seen[name] or 1
        taken.add(value.name)


def _aliases(signature: Table | None, field: int, values: dict[int, Value]) -> dict[str, str]:
    entries = [(entry.text(0), entry.number(1, "I")) for entry in signature.tables(field)] if signature else []
    if any(index not in values for _, index in entries):
        raise DamageError("its signature names a tensor that is not an input or an output")
    return {alias: values[index].name for alias, index in entries}


def _picked(names: Sequence[str], scope: Scope, aliases: dict[str, str]) -> list[Value]:
    edges = [scope.values[index] for index in scope.table.integers(2)]
    by_name = {value.name: value for value in (*scope.values.values(), *edges)}
    by_name = {alias: by_name[name] for alias, name in aliases.items()} | by_name
    if unknown := [name for name in names if name not in by_name]:
        raise UnknownTensorError(unknown[0])
    return [by_name[name] for name in names]


def _advice(missing: Sequence[str]) -> str:
    edge_tpu = "For the Edge TPU op, export without the delegate: use the file from before edgetpu_compiler. "
    return (
        edge_tpu * ("edgetpu-custom-op" in missing)
        + "Export the model without these ops, or write a plugin that adds them."
    )
