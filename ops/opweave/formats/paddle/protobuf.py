"""Paddle's own formats: a protobuf program, and the files of its weights."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from opweave.descriptors import message_classes
from opweave.dialects.paddle.schema import DTYPES
from opweave.errors import ModelError
from opweave.formats import folders
from opweave.formats.flatbuffer import DamageError
from opweave.formats.paddle import find_joined_weights, joined_weights_names
from opweave.formats.paddle.program import TENSOR_ARRAY, Block, Cursor, Op, Program, Variable, as_tensor
from opweave.graph.types import Array

_message = message_classes("opweave.formats.paddle", "paddle_program.desc", "opweave.paddle")
# The field that holds an attribute, by its type.
_FIELDS = (
    *("i", "f", "s", "ints", "floats", "strings", "b", "bools", "block", "l", "blocks", "longs", "doubles"),
    *("variable", "variables", "double", "scalar", "scalars"),
)


def _parse(message: str, data: bytes) -> Any:
    try:
        return _message(message).FromString(data)
    except DecodeError as error:
        raise DamageError(f"its {message.lower()} does not parse") from error


def read_program(content: bytes) -> Program:
    message = _parse("Program", content)
    blocks = [Block({_plain(v.name): _variable(v) for v in b.variables}, list(map(_op, b.ops))) for b in message.blocks]
    return Program(blocks, message.version.version)


def _variable(message: Any) -> Variable:
    held = message.type.array if message.type.kind == TENSOR_ARRAY else message.type.tensor
    dtype = DTYPES.get(held.tensor.dtype)
    return Variable(message.type.kind, dtype, list(held.tensor.dims), held.levels, message.persistable)


def _op(message: Any) -> Op:
    inputs, outputs = (
        {_plain(slot.name): _plain(slot.variables) for slot in side} for side in (message.inputs, message.outputs)
    )
    op = Op(_plain(message.type), inputs, outputs)
    for attribute in message.attributes:
        if not 0 <= attribute.type < len(_FIELDS):
            raise DamageError(f"the attribute '{attribute.name}' has the unknown type {attribute.type}")
        field = _FIELDS[attribute.type]
        value = _plain(getattr(attribute, field))
        # Since Paddle 2.4 an attribute may name variables. They become inputs, named as the PIR reader names them.
        if field == "variable":
            op.inputs[f"{attribute.name}_tensor"] = [value]
        elif field == "variables":
            op.inputs[f"{attribute.name}_tensor"] = value
        else:
            op.attributes[_plain(attribute.name)] = value
    return op


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, int | float | str):
        return value
    if hasattr(value, "WhichOneof"):
        return getattr(value, value.WhichOneof("value") or "i")
    return list(map(_plain, value))


def read_weights(program: Program, file: Path) -> dict[str, Array]:
    """The weights that lie beside the program's file: joined in one file, or each in a file of its name."""
    stored = program.stored()
    if not stored:
        return {}
    if joined := find_joined_weights(file):
        return _read_tensors(folders.inside(joined, file), stored)
    # A name may hold slashes, but may not lead out of the folder.
    missing = [n for n in stored if not folders.is_plain_relative(n) or not (file.parent / n).is_file()]
    if missing:
        expected = joined_weights_names(file)[0] if file.suffix else "params"
        raise ModelError(f"its weights are missing: beside it is neither '{expected}' nor a file '{missing[0]}'")
    files = {name: folders.inside(file.parent / name, file) for name in stored}
    return {name: _read_tensors(files[name], {name: variable})[name] for name, variable in stored.items()}


def _read_tensors(file: Path, variables: dict[str, Variable]) -> dict[str, Array]:
    cursor, weights = Cursor(file.read_bytes()), {}
    for name, variable in variables.items():
        if "__non_persistable" in name and not _holds_bytes(cursor):
            continue
        if not cursor.rest:
            raise ModelError(f"the weights in {file.name} do not match it: they end before '{name}'")
        try:
            weights[name] = tensor = _tensor(cursor)
        except DamageError as error:
            raise ModelError(f"the weights in {file.name} are truncated or damaged at '{name}': {error}") from error
        dims = list(variable.dims or ())
        # Quantisation tools change a weight's type, and the shape of its scales, without declaring so.
        if len(dims) > 1 and min(dims) >= 0 and dims != list(tensor.shape):
            raise ModelError(f"the weights in {file.name} do not match it: '{name}' is {tensor.shape}, not {(*dims,)}")
    if cursor.rest:
        raise ModelError(f"the weights in {file.name} do not match it: there are more than its {len(variables)}")
    return weights


def _holds_bytes(cursor: Cursor) -> bool:
    """Whether a recurrent layer's dropout state comes next. Only some ways of saving write it."""
    try:
        return _tensor(Cursor(cursor.rest)).dtype == DTYPES[20]
    except DamageError:
        return False


def _tensor(cursor: Cursor) -> Array:
    if cursor.number("I"):
        raise DamageError("it does not start as a tensor does")
    cursor.each(lambda level: level.take(level.number("Q")))
    cursor.number("I")
    described = _parse("Tensor", bytes(cursor.take(cursor.number("i"))))
    size = DTYPES[described.dtype].itemsize if described.dtype in DTYPES else 0
    for dim in described.dims:
        size *= dim
    return as_tensor(cursor.take(size), described.dtype, list(described.dims))
