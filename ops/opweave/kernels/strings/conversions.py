"""Strings to and from numbers, raw bytes, base64 and CSV."""

import base64
import binascii
import re
from typing import Any

import numpy as np

from opweave.graph.types import Array, DType
from opweave.kernels.limits import allowed_shape
from opweave.kernels.strings.elements import check_bytes, strings, utf8

_SHOWN_BYTES = 40


def formatted(x: Array, *, flag: str, width: int, precision: int, style: str) -> Array:
    """C's printf. `style` is `f`, `e` or `g`, for floats. A negative width or precision is none."""
    check_bytes(x.size * (max(width, 0) + max(precision, 0)))
    start, items = f"%{flag}{width if width > 0 else ''}".encode(), x.ravel().tolist()
    if x.dtype.kind == "b":
        return strings([b"true" if item else b"false" for item in items], x.shape)
    if x.dtype.hasobject:
        return strings([(start + b"s") % item for item in utf8(x)], x.shape)
    end = "d" if x.dtype.kind in "iu" else f".{precision}{style}" if precision >= 0 else style
    return strings([(start + end.encode()) % item for item in items], x.shape)


def _number(item: bytes, dtype: DType) -> Any:
    try:
        if b"_" in item:
            raise ValueError("only Python groups digits so")
        if dtype.kind in "iu":
            return dtype.type(int(item))
        return float.fromhex(item.decode()) if b"x" in item.lower() else float(item)
    except (ValueError, OverflowError):
        raise ValueError(f"{item[:_SHOWN_BYTES].decode(errors='replace')!r} is not a number of type {dtype}") from None


def parsed(x: Array, *, dtype: DType) -> Array:
    return np.array([_number(item, dtype) for item in utf8(x)], dtype).reshape(x.shape)


def from_raw(x: Array, length: Array | None = None, *, dtype: DType, little_endian: bool) -> Array:
    """Each string as a row of numbers. With a length, it is first cut or padded with zeros to that many bytes."""
    items = utf8(x)
    if length is not None:
        size = allowed_shape([len(items), int(length.item())])[1]
        items = [item[:size].ljust(size, b"\0") for item in items]
    else:
        size = len(items[0]) if items else 0
    if any(len(item) != size for item in items):
        raise ValueError("its strings differ in length")
    if size % dtype.itemsize:
        raise ValueError(f"a string of {size} bytes does not hold whole numbers of type {dtype}")
    numbers = np.frombuffer(b"".join(items), dtype).reshape(*x.shape, size // dtype.itemsize)
    return numbers if little_endian else numbers.byteswap()


def to_base64(x: Array, *, pad: bool) -> Array:
    return strings([base64.urlsafe_b64encode(item).rstrip(b"" if pad else b"=") for item in utf8(x)], x.shape)


def from_base64(x: Array) -> Array:
    """TensorFlow takes only the URL-safe alphabet, with or without padding."""
    items = utf8(x)
    try:
        if not all(re.fullmatch(rb"[\w-]*={0,2}", item) for item in items):
            raise binascii.Error("it has another character")
        return strings([base64.urlsafe_b64decode(item + b"==") for item in items], x.shape)
    except binascii.Error as error:
        raise ValueError("a string is not URL-safe base64") from error


def _fields(record: bytes, delimiter: bytes, quoted: bool) -> list[bytes]:
    if not (quoted and b'"' in record):
        return record.split(delimiter) if record else []
    field = re.compile(rb'(?:"((?:[^"]|"")*+)"|([^"%b]*+))(%b|\Z)' % (re.escape(delimiter), re.escape(delimiter)))
    fields, at = [], 0
    while match := field.match(record, at):
        fields.append(match[2] if match[1] is None else match[1].replace(b'""', b'"'))
        if not match[3]:
            return fields
        at = match.end()
    raise ValueError("a record has a quote inside a field, or one that is not closed")


def from_csv(x: Array, *defaults: Array, delimiter: str, quoted: bool, missing: str, columns: list[int]) -> list[Array]:
    """A tensor for each column. A column whose default is empty is required."""
    rows = [_fields(item.rstrip(b"\r\n"), delimiter.encode(), quoted) for item in utf8(x)]
    rows = [[row[at] for at in columns if at < len(row)] for row in rows] if columns else rows
    if wrong := [len(row) for row in rows if len(row) != len(defaults)]:
        raise ValueError(f"it takes {len(defaults)} fields, and a record has {wrong[0]}")
    results = []
    for at, default in enumerate(defaults):
        given = [None if row[at] in (b"", missing.encode()) else row[at] for row in rows]
        if None in given and not default.size:
            raise ValueError(f"field {at} is required, and a record lacks it")
        if default.dtype.hasobject:
            results.append(strings([item or utf8(default)[0] for item in given], x.shape))
        else:
            numbers = [default.flat[0] if item is None else _number(item, default.dtype) for item in given]
            results.append(np.array(numbers, default.dtype).reshape(x.shape))
    return results
