"""JSON to tensors and back, exactly: nothing is wrapped around, truncated or turned into null."""

import json
import math
import struct
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import orjson
import simdjson

from opweave.graph.types import Array
from opweave.kernels import HAS_C
from opweave_server.protocol import features
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.signature import MOST_AXES, Incoming

if HAS_C:
    from opweave.kernels._native import pack_floats

# Below this size orjson's Python objects cost less than simdjson's proxies.
_LARGE_BODY = 4096
# A parser keeps buffers of many times its largest document, so only ordinary sizes share one.
_MOST_FOR_SHARED_PARSER = 8 << 20
_shared_parser = simdjson.Parser()

_STRUCT_CODES = {"FP16": "e", "FP32": "f", "FP64": "d", "BF16": "f", "BOOL": "B"}
_STRUCT_CODES |= {f"INT{bits}": code for bits, code in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))}
_STRUCT_CODES |= {f"U{name}": code.upper() for name, code in _STRUCT_CODES.items() if name.startswith("INT")}
# Half way from the largest BF16 to the next power of two.
_PAST_BF16 = 2.0**128 - 2.0**119
_NOT_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}


def parse(body: bytes) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass
    # Slower, but it takes bare NaN and Infinity, and a byte-order mark.
    try:
        return json.loads(body, parse_float=_finite_float)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the request is not valid JSON: {error}") from None


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {shown(text)} is out of range")
    return value


def parse_request(body: bytes) -> Any:
    """Like `parse`, but in a large body each input's `data` stays unread, for `read_json` to take in one piece."""
    if len(body) < _LARGE_BODY:
        return parse(body)
    try:
        try:
            document = (_shared_parser if len(body) <= _MOST_FOR_SHARED_PARSER else simdjson.Parser()).parse(body)
        except RuntimeError:
            # A failed request's traceback may still hold the shared parser's last document.
            document = simdjson.Parser().parse(body)
        request = _opened(document, keep="inputs")
        if isinstance(request, dict) and isinstance(request.get("inputs"), simdjson.Array):
            request["inputs"] = [_opened(tensor, keep="data") for tensor in request["inputs"]]
    except (ValueError, RuntimeError, KeyError, RecursionError):
        # simdjson refuses bare NaN, and cannot look up a key that holds a NUL.
        return parse(body)
    return request


def _opened(element: Any, keep: str = "") -> Any:
    """A simdjson element as Python objects, except for an array under the key `keep`."""
    if isinstance(element, simdjson.Array):
        return element.as_list()
    if not isinstance(element, simdjson.Object):
        return element
    members = {key: element[key] for key in element}
    return {k: v if k == keep and isinstance(v, simdjson.Array) else _opened(v) for k, v in members.items()}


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
    elif isinstance(data, simdjson.Array):
        with suppress(TypeError, ValueError, FloatingPointError, OverflowError):
            return _read_in_one_piece(incoming, data)
        return read_json(incoming, _opened(data))
    return _read_carefully(incoming, data)


def _packed(incoming: Incoming, values: list[Any]) -> Array:
    """struct refuses what does not fit the type, where NumPy would wrap it around or parse it."""
    raw = struct.pack(f"<{len(values)}{_STRUCT_CODES[incoming.datatype]}", *values)
    if incoming.datatype == "BF16":
        wide = np.frombuffer(raw, np.float32)
        if len(past := np.flatnonzero(np.isfinite(wide) & (np.abs(wide) >= _PAST_BF16))):
            raise _misfit(incoming, values[past[0]], past[0])
        return wide.astype(incoming.dtype).reshape(incoming.shape)
    return np.ndarray(incoming.shape, incoming.dtype, raw)


def _read_in_one_piece(incoming: Incoming, data: Any) -> Array:
    kind = incoming.dtype.kind
    if kind not in "fiu":
        raise TypeError
    wide = np.frombuffer(data.as_buffer(of_type="d" if kind == "f" else kind), f"{kind}8")
    incoming.check_count(wide.size)
    with np.errstate(over="raise"):
        array = wide.astype(incoming.dtype, casting="same_kind", copy=False)
    if kind != "f" and array is not wide and (array != wide).any():
        raise OverflowError
    return array.reshape(incoming.shape)


def _read_carefully(incoming: Incoming, data: Any) -> Array:
    """The slow path, for nested lists, quoted NaN and text. It also finds and names a wrong value."""
    values = features.listed(incoming.tensor, data) if type(data) is list else [data]
    for _ in range(MOST_AXES):
        if not values or any(type(value) is not list for value in values):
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
            raise _misfit(incoming, value, index) from None
    incoming.check_count(len(values))
    return (
        np.array(values, object).reshape(incoming.shape) if incoming.datatype == "BYTES" else _packed(incoming, values)
    )


def _misfit(incoming: Incoming, value: Any, index: int) -> BadRequest:
    return incoming.error(f"has {shown(value)} at index {index}, which is no {incoming.datatype} value")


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


def dump(document: Any) -> bytes:
    """JSON with NaN and the infinities as quoted words."""
    text = orjson.dumps(document, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes them as null, which is rare enough to look for afterwards.
    return orjson.dumps(document, default=_spelled_out) if b"null" in text else text


def _spelled_out(array: Array) -> Any:
    values = array.astype(object)
    if array.dtype.kind == "f":
        for word, number in _NOT_FINITE.items():
            values[np.isnan(array) if math.isnan(number) else array == number] = word
    return values.tolist()
