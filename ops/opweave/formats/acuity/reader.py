"""Reads an export of VeriSilicon's Acuity toolkit: `vnn_NAME.c`, its header, and the weights in `NAME.export.data`."""

import re
from collections.abc import Sequence
from functools import cached_property, partial
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

import numpy as np

from opweave.errors import ModelError, UnknownTensorError
from opweave.formats import Selection, SourceModel, folders, model_files
from opweave.formats.acuity import WEIGHTS_SUFFIX, tensors
from opweave.formats.acuity.expressions import Fields, Place, as_memory, value_of
from opweave.formats.acuity.nodes import node_of, tensors_of
from opweave.formats.acuity.program import Call, Program, assign
from opweave.formats.acuity.tokens import Preprocessor, Token, beside
from opweave.graph.ir import Graph, Node, Value


def read(file: Path, selection: Selection) -> SourceModel:
    if selection.signature:
        raise ModelError(f"{file.name} has no signatures")
    export = _Export(file)
    export.follow()
    nodes = [node_of(fields, export.version) for fields in export.nodes]
    inputs, outputs = export.edges("input"), export.edges("output")
    for index, value in enumerate(inputs):
        value.name = f"input{index}"
    for index, value in enumerate(outputs):
        if value in inputs or value in outputs[:index] or value.const is not None:
            outputs[index] = Value(value.dtype, value.shape, quantization=value.quantization)
            nodes.append(Node("ovx", "NOOP", [value], [outputs[index]], label=f"ovx.NOOP (output{index})"))
        outputs[index].name = f"output{index}"
    nodes = _in_order(file, nodes, inputs, outputs)
    if selection.outputs is not None:
        by_name = {value.name: value for node in nodes for value in node.results}
        if unknown := [name for name in selection.outputs if name not in by_name]:
            raise UnknownTensorError(unknown[0])
        outputs = [by_name[name] for name in selection.outputs]
    return SourceModel(Graph(inputs, outputs, nodes))


def _in_order(file: Path, nodes: Sequence[Node], inputs: Sequence[Value], outputs: Sequence[Value]) -> list[Node]:
    makers: dict[Value, Node] = {}
    for node in nodes:
        for value in node.results:
            if value in makers or value in inputs or value.const is not None:
                raise ModelError(f"{node.label} writes to a tensor that has another source")
            makers[value] = node
    for reader, values in (*((node.label, node.reads()) for node in nodes), (f"{file.name}: an output", outputs)):
        if any(value.const is None and value not in makers and value not in inputs for value in values):
            raise ModelError(f"{reader} needs a tensor that is no input, has no data, and is made by no node")
    try:
        sorter = TopologicalSorter({node: [makers[v] for v in node.reads() if v in makers] for node in nodes})
        return list(sorter.static_order())
    except CycleError as error:
        raise ModelError(f"{error.args[1][0].label} depends on its own output") from None


def _plain(name: str) -> str:
    """A name reduced for comparison, since Acuity spells it with and without capitals and underscores."""
    return re.sub(r"[\W_]", "", name.lower())


class _Export:
    """Collects the tensors and nodes that the calls in the C source would create."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._graph = Fields()
        self._counts: dict[str, int] = {}
        self.nodes: list[Fields] = []
        self.version: list[int] = []

    def follow(self) -> None:
        file, program = self._file, Program(self._calls())
        preprocessor = Preprocessor(program.holds)
        if (header := beside(file, f"{file.stem}.h")) is None:
            raise ModelError(f"{file} needs its header {file.stem}.h, which says what ovxlib it was made for")
        preprocessor.read(header)
        program.define(preprocessor.read(file))
        entries = [name for name in program.functions if name.startswith("vnn_Create")]
        if extra := beside(file, f"{file.stem}_tensor.c"):
            program.define(preprocessor.read(extra))
        entries = [name for name in entries if name.removesuffix("Tensor") not in set(entries) - {name}]
        if len(entries) != 1:
            raise ModelError(f"{file} has {len(entries)} functions vnn_Create..., and an Acuity network has one")
        parts = [preprocessor.macros.get(f"VNN_VERSION_{part}") or [] for part in ("MAJOR", "MINOR", "PATCH")]
        digits = [[token.text for token in part if token.text.isdecimal()] for part in parts]
        self.version = [int(each[0]) for each in digits] if all(digits) else []
        program.run(entries[0])

    def edges(self, side: str) -> list[Value]:
        try:
            listed = tensors_of(self._graph[side])
        except ValueError as error:
            raise ModelError(f"{self._file.name}: at the graph's {side}s, {error}") from error
        values = [value for value in listed if value]
        if len(values) < max(len(listed), self._counts.get(side, 0), side == "output"):
            raise ModelError(f"{self._file.name}: one of the graph's {side}s is not connected")
        if side == "input" and (len(set(values)) < len(values) or any(v.const is not None for v in values)):
            raise ModelError(f"{self._file.name}: an input of the graph is a constant, or is listed twice")
        return values

    def _calls(self) -> dict[str, Call]:
        def number(dtype: str, _: Token, _file: Any, offset: Any, size: Any) -> Any:
            return np.frombuffer(self._slice(offset, size), dtype, 1).item()

        def count(side: str, _: Token, _graph: Any, _tensors: Any, total: Any) -> None:
            self._counts[side] = int(value_of(total))

        return {
            "NEW_VXNODE": self._node,
            "NEW_NORM_TENSOR": self._tensor,
            "NEW_NORM_TENSOR_FROM_HANDLE": self._tensor,
            "NEW_VIRTUAL_TENSOR": self._tensor,
            "NEW_CONST_TENSOR": self._constant,
            "vsi_nn_CreateGraph": lambda *_: self._graph,
            "vsi_nn_SetGraphInputs": partial(count, "input"),
            "vsi_nn_SetGraphOutputs": partial(count, "output"),
            "vsi_nn_SetGraphVersion": self._set_version,
            "memset": _clear,
            "malloc": lambda *_: Fields(),
            "load_data": lambda _, _file, offset, size: bytes(self._slice(offset, size)),
            "load_scale": partial(number, "<f4"),
            "load_zero_point": partial(number, "<i4"),
            "load_fl": partial(number, "i1"),
            "load_quant_param_from_stack": lambda _, numbers, _size: as_memory(value_of(numbers)),
        }

    def _set_version(self, _: Token, _graph: Any, *parts: Any) -> None:
        self.version = [int(value_of(part)) for part in parts]

    def _node(self, token: Token, place: Place, op: Any, *counts_and_uid: Any) -> None:
        # The oldest exports give no counts of inputs and outputs.
        self.nodes.append(Fields(token=token, op=value_of(op), uid=value_of(counts_and_uid[-1])))
        assign(place, self.nodes[-1])

    def _tensor(self, token: Token, place: Place, attr: Place, dtype: Any, *_graph_and_name: Any) -> None:
        fields, virtual = value_of(attr), token.text == "NEW_VIRTUAL_TENSOR"
        if virtual:
            fields.update(size=Fields(), dim_num=0)
        assign(place, tensors.described(fields, value_of(dtype), virtual))

    def _constant(self, _: Token, place: Place, attr: Place, dtype: Any, offset: Any, size: Any) -> None:
        tensor = tensors.described(value_of(attr), value_of(dtype), virtual=False)
        assign(place, tensors.filled(tensor, self._slice(offset, size)))

    def _slice(self, offset: Any, size: Any) -> memoryview:
        (name, data), start, length = self._weights, value_of(offset), value_of(size)
        if min(start, length) < 0 or start + length > len(data):
            raise ValueError(f"{length} bytes at offset {start} reach past the end of {name}, which has {len(data)}")
        return data[start : start + length]

    @cached_property
    def _weights(self) -> tuple[str, memoryview]:
        folder, name = self._file.parent, self._file.stem[len("vnn_") :]
        files = sorted(path for path in folder.iterdir() if path.name.lower().endswith(WEIGHTS_SUFFIX))
        named = [path for path in files if _plain(path.name) == _plain(name + WEIGHTS_SUFFIX)]
        chosen = named or (files if len(model_files(folder)) <= 1 else [])
        if len(chosen) != 1:
            raise ValueError(f"it needs its weights, {name}{WEIGHTS_SUFFIX}, beside it")
        return chosen[0].name, memoryview(folders.inside(chosen[0], self._file).read_bytes())


def _clear(_: Token, target: Any, filler: Any, _size: Any) -> None:
    fields = target.owner[target.key] if isinstance(target, Place) else target
    if not isinstance(fields, Fields) or value_of(filler) != 0:
        raise ValueError("this memset is not understood, and could change the graph")
    fields.clear()
