"""Runs a SavedModel's restore op and init op, which fill its variables and tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from opweave.builder.builder import Builder
from opweave.builder.registry import find_op
from opweave.compiler.fold import RuntimeEvaluator
from opweave.compiler.lower import lower
from opweave.compiler.standard import StandardOps, lowered_opsets
from opweave.errors import ModelError, one_line
from opweave.formats.folders import inside, is_plain_relative
from opweave.formats.graphdef import schema
from opweave.formats.graphdef.nodes import Library, Nodes
from opweave.formats.graphdef.outputs import output_count, output_index
from opweave.formats.graphdef.schema import tensor_name
from opweave.formats.savedmodel.checkpoint import INDEX, Checkpoint
from opweave.formats.savedmodel.reach import needed_nodes, refuse_effects
from opweave.formats.savedmodel.vocabulary import read_vocabulary
from opweave.graph.ir import Graph, Value, node_label
from opweave.graph.limits import check_nesting
from opweave.graph.types import Array, text_array
from opweave.kernels.indexing.lookup import Index
from opweave.kernels.indexing.tables import Table

_VARIABLES = {"VarHandleOp", "VariableV2", "Variable"}
_TABLES = {
    *("HashTable", "HashTableV2", "MutableHashTable", "MutableHashTableV2"),
    *("MutableHashTableOfTensorsV2", "MutableDenseHashTableV2"),
}
_UNTAKEN: Any = object()
"""Every tensor in the branch that a Switch did not take."""


@dataclass(eq=False)
class _Resource:
    """A variable or a table, which is also what its handle stands for here."""

    attributes: Mapping[str, Any]
    content: Array | None = None
    unused_keys: Sequence[Array] = ()
    """The keys that mark the empty and the deleted buckets of a dense table."""


class _Resources:
    """Apart from State, so that no cycle of references keeps the weights in memory once the graph is lowered."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[bool, bytes, bytes], _Resource] = {}

    def content(self, proto: Any) -> Array | None:
        return self.of(proto).content if proto.op in _VARIABLES or proto.op in _TABLES else None

    def of(self, proto: Any) -> _Resource:
        key = proto.op in _TABLES, proto.attr["container"].s, proto.attr["shared_name"].s or proto.name.encode()
        if key not in self._by_name:
            attributes = schema.attributes_of(proto)
            resource = self._by_name[key] = _Resource(attributes)
            if proto.op.startswith("Mutable"):
                values = np.empty((0, *attributes.get("value_shape", ())), attributes["value_dtype"])
                resource.content = Table(np.empty(0, attributes["key_dtype"]), values).handle()
        return self._by_name[key]


class State:
    """The variables and tables of one meta graph. Once they are filled, its signatures read them as constants."""

    def __init__(self, file: Path, graph: Any) -> None:
        self._resources = _Resources()
        self.library = Library(graph, self._resources.content)
        self.nodes = {node.name: node for node in graph.node}
        self._file = file
        self._checkpoint: Checkpoint | None = None

    def load(self, saver: Any, init_op: str, assets: Mapping[str, str]) -> None:
        """`assets` has a path in the folder for each tensor that stands for one."""
        feeds = {tensor_name(name): np.array(file, object) for name, file in assets.items()}
        if saver.restore_op_name and (self._file.parent / INDEX).exists():
            self._checkpoint = Checkpoint(self._file)
            prefix = np.array(INDEX.removesuffix(".index"), object)
            self._run_op(saver.restore_op_name, feeds | {tensor_name(saver.filename_tensor_name): prefix})
            self._checkpoint = None
        if init_op:
            self._run_op(init_op, feeds)

    def refuse_unfilled(self, graph: Graph) -> None:
        for node in graph.walk():
            if node.op in _TABLES:
                raise ModelError(f"{node.label} is a table that its init op does not fill")
            if node.op in _VARIABLES:
                cause = (
                    "whose value is random, or is not restored"
                    if (self._file.parent / INDEX).exists()
                    else f"and {INDEX} is missing"
                )
                raise ModelError(f"{node.label} is a variable {cause}")

    def give_assets(self, graph: Graph, paths: Iterable[str]) -> None:
        """A signature may read the model's own assets, such as its labels. Their content becomes a constant."""
        if readers := [node for node in graph.walk() if node.op == "ReadFile"]:
            contents = {path: inside(self._file.parent / path, self._file).read_bytes() for path in paths}
            for node in readers:
                node.attributes["assets"] = contents

    def _run_op(self, name: str, feeds: Mapping[str, Any]) -> None:
        if name.partition(":")[0] not in self.nodes:
            raise ModelError(f"it has no node '{name}' to load it with")
        protos = needed_nodes(self.nodes, [name], feeds)
        refuse_effects(protos, self.library.proto, serving=False)
        self._run(protos, feeds, [], depth=0)

    def _run(self, protos: Iterable[Any], feeds: Mapping[str, Any], wanted: Sequence[str], depth: int) -> list[Any]:
        """Run nodes that are in order. A tensor is an array or a `_Resource`."""
        done: dict[str, tuple[str, Mapping[str, Any], Sequence[Any]]] = {}
        untaken: set[str] = set()

        def tensor(name: str) -> Any:
            maker, *path = name.split(":")
            if tensor_name(name) in feeds:
                return feeds[tensor_name(name)]
            if maker not in done:
                raise ValueError(f"its input '{name}' is missing, or comes from a loop")
            op, attributes, results = done[maker]
            if (index := output_index(op, attributes, path)) is None or index >= len(results):
                raise ValueError(f"nothing makes its input '{name}'")
            return results[index]

        for proto in protos:
            attributes = schema.attributes_of(proto)
            self.library.claims.ops(depth > 1)
            try:
                inputs = [tensor(name) for name in proto.input if not name.startswith("^")]
                taken = [value for value in inputs if value is not _UNTAKEN]
                if proto.op in ("Merge", "RefMerge") and taken:
                    results: Sequence[Any] = taken[:1]
                elif len(taken) < len(inputs) or not untaken.isdisjoint(proto.input):
                    untaken.add(f"^{proto.name}")
                    results = [_UNTAKEN] * min(output_count(proto.op, attributes), len(self.nodes))
                else:
                    results = self._step(proto, attributes, inputs, depth)
            except (ValueError, TypeError) as error:
                raise ModelError(f"{node_label('tf', proto.op, proto.name)}: {one_line(error)}") from error
            done[proto.name] = proto.op, attributes, results
        return list(map(tensor, wanted))

    def _step(self, proto: Any, attributes: Mapping[str, Any], inputs: list[Any], depth: int) -> Sequence[Any]:
        if proto.op in _VARIABLES or proto.op in _TABLES:
            self._resources.of(proto).unused_keys = inputs
            return [self._resources.of(proto)]
        functions = schema.functions_of(proto)
        match proto.op.removesuffix("V2"), inputs:
            case "NoOp" | "Print", _:
                return inputs[:1]
            case "Const", _:
                return [schema.array_of(proto.attr["value"].tensor, proto.name, self.library.claims)]
            case "Placeholder", _:
                raise ValueError("loading needs it, and nothing feeds it")
            case "Identity" | "IdentityN" | "PlaceholderWithDefault", _:
                return inputs
            case "Switch" | "RefSwitch", [value, condition]:
                return [_UNTAKEN, value] if _array(condition) else [value, _UNTAKEN]
            case "PartitionedCall" | "StatefulPartitionedCall", _:
                return self._call(functions["f"], inputs, depth + 1)
            case "If" | "StatelessIf", [condition, *arguments]:
                return self._call(
                    functions["then_branch" if _array(condition) else "else_branch"], arguments, depth + 1
                )
            case "Restore", [_, names, parts] if self._checkpoint:
                return [self._checkpoint.tensor(name, part) for name, part in zip(names, parts, strict=True)]
            case "Assign" | "AssignVariableOp", [_Resource() as variable, value]:
                variable.content = value.content if isinstance(value, _Resource) else value
                return [variable]
            case "ReadVariableOp", [variable]:
                return [_array(variable)]
            case "VarIsInitializedOp" | "IsVariableInitialized", [_Resource() as variable]:
                return [np.array(variable.content is not None)]
            case "ReadFile", [name]:
                return [text_array([self._asset(name).read_bytes()]).reshape(())]
            case "InitializeTableFromTextFile", [_Resource() as table, name]:
                types = table.attributes["key_dtype"], table.attributes["value_dtype"]
                _fill(table, *read_vocabulary(self._asset(name), attributes, *types))
            case "InitializeTable" | "LookupTableImport", [_Resource() as table, keys, values]:
                _fill(table, _array(keys), _array(values))
            case "LookupTableInsert", [_Resource() as table, keys, values]:
                table.content = _array(table).item().updated(_array(keys), _array(values)).handle()
            case _ if any(value is None for value in inputs):
                # Such as a random initial value. A variable that gets it is only refused if a signature reads it.
                return [None] * min(output_count(proto.op, attributes), len(self.nodes))
            case _:
                return self._evaluate(proto, list(map(_array, inputs)))
        return []

    def _call(self, name: str, inputs: Sequence[Any], depth: int) -> list[Any]:
        check_nesting(depth)
        function = self.library.proto(name)
        feeds = {argument.name: value for argument, value in zip(function.signature.input_arg, inputs, strict=True)}
        nodes = {node.name: node for node in function.node_def}
        results = [function.ret[result.name] for result in function.signature.output_arg]
        return self._run(needed_nodes(nodes, nodes, feeds), feeds, results, depth)

    def _evaluate(self, proto: Any, inputs: Sequence[Array]) -> list[Array | None]:
        """Any other op is lowered as in a signature, and folds, since its inputs are constants."""
        alone = type(proto)(name=proto.name, op=proto.op, attr=proto.attr)
        node = Nodes([alone], {}, self.library).vertices[0].node
        if find_op("tf", node.op) is None:
            raise ValueError("loading needs it, and it is an unknown op")
        node.inputs = [Value(array.dtype, array.shape, array) for array in inputs]
        opsets = lowered_opsets({})
        builder = Builder(opsets, RuntimeEvaluator(opsets))
        results = lower(Graph([], node.results, [node]), builder, StandardOps(builder, {})).outputs
        return [value.const for value in results]

    def _asset(self, name: Any) -> Path:
        relative = str(_array(name).item())
        if not (relative.startswith("assets/") and is_plain_relative(relative)):
            raise ValueError(f"it reads '{relative}', which is not in the model's assets folder")
        return inside(self._file.parent / relative, self._file)


def _array(value: Any) -> Array:
    """TensorFlow 1 passes a variable where its value is meant."""
    array = value.content if isinstance(value, _Resource) else value
    if not isinstance(array, np.ndarray):
        raise ValueError("one of its inputs has no value yet, or none that can be worked out at load")
    return array


def _fill(table: _Resource, keys: Array, values: Array) -> None:
    if table.unused_keys:
        # A checkpoint holds every bucket of a dense table, as a row.
        keys = keys.reshape(len(keys))
        used = Index(np.stack(table.unused_keys)).find(keys) < 0
        keys, values = keys[used], values[used].reshape(-1, *table.attributes.get("value_shape", ()))
    table.content = Table.of(keys, values).handle()
