"""JSON to tensors and back, exactly: nothing is wrapped around, truncated or turned into null."""

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson

from opweave import Array
from opweave.kernels import HAS_C
from opweave_server.protocol import features
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.json_text import ELEMENTS_A_PIECE, Misfit, Numbers, dump_array, opened
from opweave_server.protocol.signature import MOST_AXES, Incoming, TensorInfo

if HAS_C:
    from opweave.kernels._native import pack_floats

_STRUCT_CODES = {"FP16": "e", "FP32": "f", "FP64": "d", "BF16": "f", "BOOL": "B"}
_STRUCT_CODES |= {f"INT{bits}": code for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))}
_STRUCT_CODES |= {f"U{name}": code.upper() for name, code in _STRUCT_CODES.items() if name.startswith("INT")}
# Half way from the largest BF16 to the next power of two.
_PAST_BF16 = 2.0**128 - 2.0**119
_FLOAT32 = np.dtype(np.float32)
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def read_json(incoming: Incoming, data: Any) -> Array:
    """A tensor from a flat or nested list."""
    if type(data) is list:
        if HAS_C and incoming.datatype == "FP32" and len(data) == incoming.size and (raw := pack_floats(data)):
            return np.ndarray(incoming.shape, incoming.dtype, raw)
        if len(data) == incoming.size and incoming.datatype not in ("BOOL", "BYTES") and bool not in map(type, data):
            try:
                return _packed(incoming, data)
            except (struct.error, OverflowError):
                pass
    elif type(data) is Numbers and (array := read_numbers(incoming.tensor, incoming.datatype, data)) is not None:
        incoming.check_count(array.size)
        return array.reshape(incoming.shape)
    return _read_carefully(incoming, data)


def _packed(incoming: Incoming, values: list[Any]) -> Array:
    """struct refuses what does not fit the type, where NumPy would wrap it around or parse it."""
    raw = struct.pack(f"<{len(values)}{_STRUCT_CODES[incoming.datatype]}", *values)
    if incoming.datatype == "BF16":
        wide = np.frombuffer(raw, np.float32)
        if len(past := np.flatnonzero(np.isfinite(wide) & (np.abs(wide) >= _PAST_BF16))):
            raise misfit_error(incoming.tensor, incoming.datatype, shown(values[past[0]]), past[0])
        return wide.astype(incoming.dtype).reshape(incoming.shape)
    return np.ndarray(incoming.shape, incoming.dtype, raw)


def read_numbers(tensor: TensorInfo, datatype: str, numbers: Numbers) -> Array | None:
    """The numbers as a tensor of their own shape, or None if they have to be read one by one."""
    if datatype in ("BOOL", "BYTES"):
        return None
    dtype = dtype_of(datatype)
    try:
        wide = numbers.as_array(np.dtype(np.float32) if datatype == "BF16" else dtype)
    except Misfit as misfit:
        raise misfit_error(tensor, datatype, misfit.text, misfit.index) from None
    if wide is None or wide.dtype == dtype:
        return wide
    with np.errstate(over="ignore"):
        array = wide.astype(dtype)
    changed = array != wide if dtype.kind in "iu" else np.isfinite(array) != np.isfinite(wide)
    if changed.any():
        raise misfit_error(tensor, datatype, shown(wide.item(index := int(changed.argmax()))), index)
    return array


def _read_carefully(incoming: Incoming, data: Any) -> Array:
    """The slow path, for nested lists, quoted NaN and text. It also finds and names a wrong value."""
    values = features.listed(incoming.tensor, data) if type(data) is list else [data]
    for _ in range(MOST_AXES):
        if not (values := opened(values)) or any(type(value) is not list for value in values):
            break
        values = list(chain.from_iterable(values))
    values = features.with_missing(incoming.tensor, values)
    if incoming.datatype not in ("BOOL", "BYTES") and len(values) == incoming.size and bool not in map(type, values):
        with suppress(struct.error, OverflowError):
            return _packed(incoming, values)
    convert: Callable[[Any], Any] = _CONVERTERS.get(incoming.dtype.kind, _as_float)
    for index, value in enumerate(values):
        try:
            values[index] = convert(value)
            if incoming.datatype != "BYTES":
                struct.pack(f"<{_STRUCT_CODES[incoming.datatype]}", values[index])
        except (ValueError, KeyError, TypeError, struct.error, OverflowError):
            raise misfit_error(incoming.tensor, incoming.datatype, shown(value), index) from None
    incoming.check_count(len(values))
    return (
        np.array(values, object).reshape(incoming.shape) if incoming.datatype == "BYTES" else _packed(incoming, values)
    )


def misfit_error(tensor: TensorInfo, datatype: str, value: str, index: int) -> BadRequest:
    return BadRequest(f"input '{tensor.name}' has {value} at index {index}, which is no {datatype} value")


def _as_float(value: Any) -> float:
    return float(value) if type(value) in (int, float) else _NOT_FINITE[value]


def _as_integer(value: Any) -> int:
    if type(value) is int or (type(value) is float and value.is_integer() and abs(value) < 2**53):
        return int(value)
    raise ValueError


def _as_flag(value: Any) -> int:
    return (False, True).index(value)


_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "i": _as_integer,
    "u": _as_integer,
    "b": _as_flag,
    "O": str.encode,
}


def json_data(name: str, array: Array) -> Any:
    """A tensor in a form that `dump` writes, nested as the array is."""
    if array.dtype.kind == "O":
        try:
            texts = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
        except UnicodeDecodeError:
            raise BadRequest(f"output '{name}' is not UTF-8, so JSON cannot hold it; ask for binary data") from None
        return np.array(texts, object).reshape(array.shape).tolist()
    return array.astype(np.float32) if array.itemsize == 2 and array.dtype.kind not in "iu" else array


def flat_data(name: str, array: Array) -> Any:
    """`json_data` of a flattened tensor. A large one is written now, a piece at a time."""
    if array.size <= ELEMENTS_A_PIECE:
        return array.ravel() if array.dtype is _FLOAT32 else json_data(name, array.ravel())
    return orjson.Fragment(dump_array(array.ravel(), lambda piece: dump(json_data(name, piece))))


def dump(document: Any) -> bytes:
    """JSON with NaN and the infinities as quoted words."""
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes them as null, which is rare enough to look for afterwards. `find` is quicker than `in`.
    return orjson.dumps(document, default=_spelled_out) if text.find(b"null") >= 0 else text


def _spelled_out(array: Array) -> Any:
    values = array.astype(object)
    if array.dtype.kind == "f":
        for word, number in _NOT_FINITE.items():
            values[np.isnan(array) if math.isnan(number) else array == number] = word
    return values.tolist()
