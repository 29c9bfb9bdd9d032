"""Universal Binary JSON, in which XGBoost saves by default. Numbers are big-endian."""

from typing import Any

import numpy as np

from opweave.graph.types import Array

_NUMBERS = {b"i": "i1", b"U": "u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    """The document, with typed arrays as NumPy's. Damage raises ValueError."""
    return _Parser(content).value()


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content, self._at = content, 0

    def value(self) -> Any:
        marker = self._take(1)
        if marker in _NUMBERS:
            return self._numbers(marker, 1).item()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        if marker == b"S":
            return self._text()
        if marker == b"[":
            return self._array()
        if marker == b"{":
            members = {}
            while not self._skips(b"}"):
                key = self._text()
                members[key] = self.value()
            return members
        raise ValueError(f"byte {self._at - 1} starts no value")

    def _array(self) -> Any:
        if self._skips(b"$"):
            if (marker := self._take(1)) not in _NUMBERS or not self._skips(b"#"):
                raise ValueError(f"the typed array at byte {self._at} has no type of number, or no count")
            return self._numbers(marker, self._count())
        if self._skips(b"#"):
            return [self.value() for _ in range(self._count())]
        items = []
        while not self._skips(b"]"):
            items.append(self.value())
        return items

    def _text(self) -> str:
        return self._take(self._count()).decode()

    def _count(self) -> int:
        if type(count := self.value()) is not int or count < 0:
            raise ValueError(f"there is no length before byte {self._at}")
        return count

    def _numbers(self, marker: bytes, count: int) -> Array:
        dtype = np.dtype(_NUMBERS[marker])
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _skips(self, marker: bytes) -> bool:
        found = self._content.startswith(marker, self._at)
        self._at += found
        return found

    def _take(self, size: int) -> bytes:
        self._at += size
        if self._at > len(self._content):
            raise ValueError("it ends in the middle of a value")
        return self._content[self._at - size : self._at]
