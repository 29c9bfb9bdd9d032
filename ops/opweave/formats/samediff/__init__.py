"""Reads SameDiff's FlatBuffers graphs."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from opweave.compiler.dataflow import Dataflow, Vertex
from opweave.dialects.nd4j.arguments import DTYPES
from opweave.errors import ModelError
from opweave.formats import Selection, SourceModel
from opweave.formats.flatbuffer import DamageError, Table
from opweave.formats.samediff import names
from opweave.formats.samediff.arrays import array_of
from opweave.graph.ir import Node, Value, node_label
from opweave.graph.limits import Claims

_RESULT, _PLACEHOLDER = 2, 3
_WITHOUT_MEANING = ("Assert", "noop", "create_list")
"""Ops whose results are never outputs by default."""


def read(file: Path, selection: Selection) -> SourceModel:
    try:
        if selection.signature:
            raise ModelError("a SameDiff graph has no signatures")
        vertices, by_name = _vertices(Table(memoryview(file.read_bytes())))
        flow = Dataflow(vertices, "nd4j")
        outputs = flow.pick(selection.outputs, by_name.get)
        if selection.outputs is None:
            idle = {value for v in vertices if v.node.op in _WITHOUT_MEANING for value in v.node.results}
            outputs = {name: value for name, value in outputs.items() if value not in idle}
        return SourceModel(flow.model_graph(outputs), advice=_advice)
    except ValueError as error:
        raise ModelError(f"{file} is truncated or damaged, or is not a SameDiff graph: {error}") from error


def _key(pair: Table | None) -> tuple[int, int]:
    if pair is None:
        raise DamageError("a variable has no id")
    return pair.number(0, "i"), pair.number(1, "i")


def _vertices(graph: Table) -> tuple[list[Vertex], dict[str, Value]]:
    variables, nodes = graph.tables(1), graph.tables(2)
    values = {_key(variable.table(0)): Value(name=variable.text(1)) for variable in variables}
    if not variables or len(values) < len(variables) or len({node.number(0, "i") for node in nodes}) < len(nodes):
        raise DamageError("it has no variables, or uses an id twice")
    counts: dict[int, int] = defaultdict(int)
    for maker, index in values:
        counts[maker] = max(counts[maker], index + 1)
    Claims().ops(sum(max(count - 1, 0) for count in counts.values()))
    vertices = []
    for table in nodes:
        maker = table.number(0, "i")
        vertex = _operation(table, values)
        vertex.node.outputs = [values.get((maker, index)) or Value() for index in range(counts[maker])]
        vertices.append(vertex)
        for value, code in zip(vertex.node.results, table.array(17, np.int8).tolist(), strict=False):
            value.dtype = DTYPES.get(code)
    made = {value for vertex in vertices for value in vertex.node.results}
    vertices += [
        _source(table, value) for table, value in zip(variables, values.values(), strict=True) if value not in made
    ]
    makers = {value: vertex for vertex in vertices for value in vertex.node.results}
    by_name = {value.name: value for value in values.values()}
    # A control dependency is given by the name of a variable or of a node.
    named = {vertex.name: vertex for vertex in vertices} | {
        name: makers[v] for name, v in by_name.items() if v in makers
    }
    for table, vertex in zip(nodes, vertices, strict=False):
        vertex.after += [named[name] for name in (*table.texts(19), *table.texts(20)) if name in named]
    for table, value in zip(variables, values.values(), strict=True):
        makers[value].after += [named[name] for name in table.texts(7) if name in named]
    _type_lists(makers)
    return vertices, by_name


def _source(variable: Table, value: Value) -> Vertex:
    """A placeholder, a weight or a constant."""
    node = Node("nd4j", "variable", [], [value], label=f"the variable '{value.name}'")
    if variable.number(6, "b") == _PLACEHOLDER:
        if variable.number(2, "b") not in DTYPES:
            raise DamageError(f"the placeholder '{value.name}' has the unknown type {variable.number(2, 'b')}")
        value.dtype = DTYPES[variable.number(2, "b")]
        if variable.has(3):
            value.shape = tuple(size if size >= 0 else None for size in variable.array(3, np.int64).tolist())
        return Vertex(node, value.name, "input")
    stored = variable.table(4)
    if stored is None or variable.number(6, "b") == _RESULT:
        node.op = "variable_without_a_value"
        return Vertex(node, value.name)
    value.const = array_of(stored)
    value.dtype, value.shape = value.const.dtype, value.const.shape
    return Vertex(node, value.name, "constant")


def _operation(table: Table, values: dict[tuple[int, int], Value]) -> Vertex:
    kind, number, name, written = table.number(2, "b"), table.number(3, "q"), table.text(1), table.text(16)
    keys = list(map(_key, table.tables(6)))
    if any(key not in values for key in keys):
        raise DamageError(f"nothing makes an input of the node '{name}'")
    op = names.ALIASES.get(written, written) if kind == names.CUSTOM else names.LEGACY.get(kind, {}).get(number)
    op = op or (written if kind == names.LOGIC else f"{written}({kind},{number})")
    attributes: dict[str, Any] = {
        "targs": table.array(8, np.float64).tolist(),
        "iargs": table.integers(11) if kind in names.REDUCING_TYPES else table.array(9, np.int64).tolist(),
        "bargs": [bool(flag) for flag in table.array(10, np.uint8)],
        "dargs": [DTYPES[code].name for code in table.array(22, np.int8).tolist() if code in DTYPES],
    }
    node = Node("nd4j", op, [values[key] for key in keys], [], attributes, node_label("nd4j", op, name))
    if kind in names.REDUCING_TYPES:
        attributes["targs"] = []
    elif kind in names.SCALAR_TYPES and (stored := table.table(18)):
        operand = array_of(stored).reshape(())
        if op in names.ACTIVATIONS:
            attributes["targs"] = [float(operand)]
        else:
            node.inputs.append(Value(operand.dtype, (), operand))
    role = names.ROLES.get(number, "op") if kind == names.LOGIC else "identity" if op == "identity" else "op"
    frames = [text for entry in table.tables(4) if entry.text(0) == "frameName" for text in entry.texts(6)]
    return Vertex(node, name, role, frames[0] if frames else str(attributes["iargs"]))


def _type_lists(makers: dict[Value, Vertex]) -> None:
    """Give each tensor array the type of what is read from it, since the file does not reliably state its type."""
    for item, reader in makers.items():
        if reader.node.op in ("read_list", "gather_list") and item.dtype is not None:
            maker = reader
            for _ in makers:
                if maker.node.op == "create_list" or not maker.inputs or maker.inputs[0] not in makers:
                    break
                maker = makers[maker.inputs[0]]
            if maker.node.op == "create_list":
                maker.node.attributes["dargs"] = [item.dtype.name]


def _advice(_missing: Sequence[str]) -> str:
    return "If only training needs these ops, name the predictions with --outputs. Otherwise write a plugin."
