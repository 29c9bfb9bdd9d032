"""Reads FlatBuffers tables by field number, holding every offset against the file's size.

The Python classes that `flatc` generates check nothing: a negative offset reads from the end of the file.
"""

import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from opweave.graph.types import Array

MOST_READS = 16
_FREE_BYTES = 1 << 20


class DamageError(ValueError):
    """The bytes contradict their format."""


def span(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or start + size > len(data):
        raise DamageError(f"it refers to bytes {start} to {start + size}, and has {len(data)}")
    return data[start : start + size]


def _number(data: memoryview, position: int, code: str) -> Any:
    return struct.unpack("<" + code, span(data, position, struct.calcsize("<" + code)))[0]


class _Allowance:
    """Bounds the bytes read from one file.

    Many offsets may point at one vector, so a small file could take for ever.
    """

    def __init__(self, file_size: int) -> None:
        self._left = MOST_READS * file_size + _FREE_BYTES

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left < 0:
            raise DamageError(f"its tables refer to the same bytes more than the limit of {MOST_READS} times over")


class Table:
    """One FlatBuffers table. Each method reads a field by its number, and raises DamageError on a bad offset."""

    def __init__(self, data: memoryview, reference: int = 0, allowance: _Allowance | None = None) -> None:
        """The table that the offset at `reference` points to: by default, the root."""
        self._data, self.file_size, self._allowance = data, len(data), allowance or _Allowance(len(data))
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
        return None if position is None else Table(self._data, position, self._allowance)

    def tables(self, field: int) -> list["Table"]:
        start, count = self._vector(field, 4)
        return [Table(self._data, start + 4 * index, self._allowance) for index in range(count)]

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
        texts = [span(self._data, at + 4, _number(self._data, at, "I")) for at in places]
        self._allowance.spend(sum(map(len, texts)))
        return [str(text, errors="replace") for text in texts]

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
        self._allowance.spend(count * item_size)
        return position + 4, count
