"""Paddle-Lite's `.nb` files. Meta version 0 is untagged records; 1 and 2 are FlatBuffers."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from opweave.dialects.paddle.schema import DTYPES
from opweave.errors import ModelError
from opweave.formats import folders
from opweave.formats.flatbuffer import DamageError, Table
from opweave.formats.paddle import LITE_PROGRAM, LITE_WEIGHTS
from opweave.formats.paddle.program import TENSOR_ARRAY, Block, Cursor, Op, Program, Variable, as_tensor
from opweave.graph.types import Array

# Meta version 0 numbers the types in its own way.
_OLD_TYPES = (*range(7), 19, 20, 21, *range(7, 16), 17, 18)


def read_program(file: Path, content: bytes) -> Program:
    cursor = Cursor(content)
    # The two-file form has no header. Its count of blocks comes first, where a header has the text of a version.
    if file.name.lower() == LITE_PROGRAM and content[2:8] == bytes(6):
        program, weights = _old_program(cursor), folders.inside(file.with_name(LITE_WEIGHTS), file)
        if program.stored() and not weights.exists():
            raise ModelError(f"its weights are missing: there is no '{weights.name}' beside it")
        program.weights = dict(Cursor(weights.read_bytes()).each(_old_weight)) if weights.exists() else {}
        return program
    version = cursor.number("H")
    if version > 2:
        raise ModelError(f"it has the unknown .nb meta version {version}; opweave reads 0, 1 and 2")
    cursor.take(16)
    described = cursor.take(cursor.number("Q"))
    program = _program(Table(described)) if version else _old_program(Cursor(described))
    if version == 0:
        program.weights = dict(cursor.each(_old_weight))
    else:
        program.weights = dict(map(_weight, Table(cursor.rest).tables(0) if version == 1 else _weight_tables(cursor)))
    return program


def _old_type(cursor: Cursor) -> int:
    code = cursor.number("i")
    return _OLD_TYPES[code] if 0 <= code < len(_OLD_TYPES) else -1


def _old_program(cursor: Cursor) -> Program:
    return Program(cursor.each(_old_block), lite=True)


def _old_block(cursor: Cursor) -> Block:
    cursor.take(8)
    block = Block(dict(cursor.each(_old_variable)), cursor.each(_old_op))
    cursor.take(4)
    return block


def _old_variable(cursor: Cursor) -> tuple[str, Variable]:
    def held(cursor: Cursor) -> tuple[int, list[int], int]:
        return _old_type(cursor), cursor.numbers("q"), cursor.number("i")

    name, kind, _, _ = cursor.text(), _old_type(cursor), _old_type(cursor), cursor.numbers("q")
    tensor, array, _, _ = held(cursor), held(cursor), cursor.each(held), cursor.numbers("i")
    code, dims, levels = array if kind == TENSOR_ARRAY else tensor
    return name, Variable(kind, DTYPES.get(code) if dims else None, dims or None, levels, cursor.number("?"))


def _old_op(cursor: Cursor) -> Op:
    def slot(cursor: Cursor) -> tuple[str, list[str]]:
        return cursor.text(), cursor.each(Cursor.text)

    op = Op(cursor.text(), dict(cursor.each(slot)), dict(cursor.each(slot)), dict(cursor.each(_old_attribute)))
    cursor.take(1)
    return op


def _old_attribute(cursor: Cursor) -> tuple[str, Any]:
    name, kind, number, numbers = cursor.text(), cursor.number("i"), cursor.number, cursor.numbers
    values = [number("i"), number("f"), cursor.text(), numbers("i"), numbers("f"), cursor.each(Cursor.text)]
    values += [number("?"), numbers("?"), number("i"), number("q"), numbers("i"), numbers("q")]
    if not 0 <= kind < len(values):
        raise DamageError(f"the attribute '{name}' has the unknown type {kind}")
    return name, values[kind]


def _old_weight(cursor: Cursor) -> tuple[str, Array]:
    name, _, _, _ = cursor.text(), cursor.take(12), cursor.each(lambda level: level.numbers("Q")), cursor.take(4)
    code, dims = _old_type(cursor), cursor.numbers("q")
    return name, as_tensor(cursor.take(cursor.number("Q")), code, dims)


def _program(table: Table) -> Program:
    blocks = [Block(dict(map(_variable, b.tables(2))), list(map(_op, b.tables(3)))) for b in table.tables(0)]
    return Program(blocks, lite=True)


def _variable(table: Table) -> tuple[str, Variable]:
    described = table.table(1)
    kind = described.number(0, "i") if described else -1
    held = described and described.table(3 if kind == TENSOR_ARRAY else 2)
    tensor, persistable = held and held.table(0), table.number(2, "?", False)
    if not held or not tensor:
        return table.text(0), Variable(kind, persistable=persistable)
    dims = tensor.array(1, np.int64).tolist()
    dtype = DTYPES.get(tensor.number(0, "i")) if dims else None
    return table.text(0), Variable(kind, dtype, dims or None, held.number(1, "i"), persistable)


_ATTRIBUTES: dict[int, Callable[[Table], Any]] = {
    0: lambda table: table.number(2, "i"),
    1: lambda table: table.number(3, "f"),
    2: lambda table: table.text(4),
    3: lambda table: table.integers(5),
    4: lambda table: table.array(6, np.float32).tolist(),
    5: lambda table: table.texts(7),
    6: lambda table: table.number(8, "?"),
    7: lambda table: table.array(9, bool).tolist(),
    8: lambda table: table.number(10, "i"),
    9: lambda table: table.number(11, "q"),
    10: lambda table: table.integers(12),
    11: lambda table: table.array(13, np.int64).tolist(),
    12: lambda table: table.array(15, np.float64).tolist(),
    15: lambda table: table.number(14, "d"),
}


def _op(table: Table) -> Op:
    inputs, outputs = ({slot.text(0): slot.texts(1) for slot in table.tables(side)} for side in (1, 2))
    op = Op(table.text(0), inputs, outputs)
    for attribute in table.tables(3):
        if (kind := attribute.number(1, "i")) not in _ATTRIBUTES:
            raise DamageError(f"the attribute '{attribute.text(0)}' has the unknown type {kind}")
        op.attributes[attribute.text(0)] = _ATTRIBUTES[kind](attribute)
    return op


def _weight_tables(cursor: Cursor) -> list[Table]:
    cursor.take(2)
    cursor.take(cursor.number("H"))
    count, tables = Cursor(cursor.take(cursor.number("H"))).number("H"), []
    for _ in range(count):
        record = Cursor(cursor.take(cursor.number("I")))
        record.take(record.number("I") - 4)
        tables.append(Table(record.rest))
    return tables


def _weight(table: Table) -> tuple[str, Array]:
    tensor = table.table(3)
    if tensor is None:
        raise DamageError(f"the weight '{table.text(1)}' has no tensor")
    dims = tensor.array(2, np.int64).tolist()
    return table.text(1), as_tensor(tensor.array(4, np.uint8).data, tensor.number(3, "i"), dims)
