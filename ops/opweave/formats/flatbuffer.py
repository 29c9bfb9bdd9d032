"""Reads FlatBuffers tables by field number, holding every offset against the file's size.

The Python classes that `flatc` generates check nothing: a negative offset reads from the end of the file.
"""

import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.graph.types import Array


class DamageError(ValueError):
    """The bytes contradict their format."""


def span(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or start + size > len(data):
        raise DamageError(f"it refers to bytes {start} to {start + size}, and has {len(data)}")
    return data[start : start + size]


def _number(data: memoryview, position: int, code: str) -> Any:
    return struct.unpack("<" + code, span(data, position, struct.calcsize("<" + code)))[0]


class Table:
    def __init__(self, data: memoryview, reference: int = 0) -> None:
        """The table that the offset at `reference` points to: by default, the root."""
        self._data = data
        self._position: int = reference + _number(data, reference, "I")
        vtable = self._position - _number(data, self._position, "i")
        self._fields = span(data, vtable, _number(data, vtable, "H"))[4:]

    def number(self, field: int, code: str, default: Any = 0) -> Any:
        """A scalar, whose type is a `struct` code."""
        position = self._find(field)
        return default if position is None else _number(self._data, position, code)

    def has(self, field: int) -> bool:
        return self._find(field) is not None

    def table(self, field: int) -> "Table | None":
        position = self._find(field)
        return None if position is None else Table(self._data, position)

    def tables(self, field: int) -> list["Table"]:
        start, count = self._vector(field, 4)
        return [Table(self._data, start + 4 * index) for index in range(count)]

    def array(self, field: int, dtype: npt.DTypeLike) -> Array:
        """A view of a vector of scalars, which is empty if the field is absent."""
        dtype = np.dtype(dtype).newbyteorder("<")
        start, count = self._vector(field, dtype.itemsize)
        return np.frombuffer(self._data, dtype, count, start)

    def integers(self, field: int) -> list[int]:
        numbers: list[int] = self.array(field, np.int32).tolist()
        return numbers

    def text(self, field: int) -> str:
        return self.array(field, np.uint8).tobytes().decode(errors="replace")

    def texts(self, field: int) -> list[str]:
        start, count = self._vector(field, 4)
        places = [at + _number(self._data, at, "I") for at in range(start, start + 4 * count, 4)]
        return [str(span(self._data, at + 4, _number(self._data, at, "I")), errors="replace") for at in places]

    def _find(self, field: int) -> int | None:
        offset = int.from_bytes(self._fields[2 * field : 2 * field + 2], "little")
        return self._position + offset if offset else None

    def _vector(self, field: int, item_size: int) -> tuple[int, int]:
        position = self._find(field)
        if position is None:
            return 0, 0
        position += _number(self._data, position, "I")
        count = _number(self._data, position, "I")
        span(self._data, position + 4, count * item_size)
        return position + 4, count
