"""JSON text of any size, read and written without holding the interpreter's lock for long.

A JSON library holds that lock for a whole document, so a thread alone would not keep the event loop running. A large
document therefore goes to the library a piece at a time, and its long arrays of numbers go to C, which needs no lock.
Without the C kernels, the library reads the document whole.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import orjson

from opweave import Array
from opweave.kernels import HAS_C
from opweave_server.protocol.errors import BadRequest, shown

if HAS_C:
    from opweave.kernels._native import outline_json, read_numbers

MOST_DEPTH = 64
MOST_VALUES = 1 << 22
"""Outside arrays of numbers, each value becomes a Python object of many times its size."""
ELEMENTS_A_PIECE = 1 << 14
# An array shorter than this costs less as Python objects than a call to C does.
_PIECE_BYTES = 4096
# Mistakes in a document up to this size are described by the library, which reads it whole.
_MOST_READ_WHOLE = 1 << 20
_MOST_MARKS = 1 << 20
_CUT, _END_OF_NUMBERS = 0, 2
_WIDE_TYPES = {"i": np.int64, "u": np.uint64}

Text = bytes | memoryview


class Misfit(ValueError):
    """A number that its tensor's type cannot hold."""

    def __init__(self, text: str, index: int) -> None:
        self.text, self.index = text, index


class _Container(NamedTuple):
    """A long array or object, from its opening bracket to its closing one."""

    start: int
    end: int
    pieces: list[tuple[int, "_Container | None"]]
    """Where each piece ends, and the long container that is its last value."""
    only_numbers: bool


@dataclass(frozen=True, repr=False)
class Numbers:
    """A long array of numbers, perhaps nested, that has not been read yet."""

    _text: memoryview
    _container: _Container

    def __repr__(self) -> str:
        return f"{bytes(self._text[self._container.start :][:40]).decode()}...]"

    def as_array(self, dtype: np.dtype[Any]) -> Array | None:
        """In the type itself or a wider one. None if it is ragged or not valid, which `as_list` tells apart."""
        text = self._text[self._container.start : self._container.end + 1]
        # The system only backs the pages that are written to.
        out = np.empty(len(text) // 2, dtype if dtype == np.float32 else _WIDE_TYPES.get(dtype.kind, np.float64))
        outcome = read_numbers(text, out)
        if isinstance(outcome, list):
            out.resize(math.prod(outcome), refcheck=False)
            return out.reshape(outcome)
        index, place = outcome
        if place >= 0 and (number := re.match(rb"[\w.+-]{1,80}", text[place:])):
            raise Misfit(number[0].decode(), index)
        return None

    def as_list(self) -> list[Any]:
        with_cuts = _outline(self._text[: self._container.end + 1], True, self._container.start)
        assert with_cuts
        values: list[Any] = _Reader(self._text, keeps_numbers=False).read(with_cuts)
        return values


def opened(values: list[Any]) -> list[Any]:
    """The values, with lists in place of any `Numbers`."""
    if Numbers not in map(type, values):
        return values
    return [value.as_list() if type(value) is Numbers else value for value in values]


def parse(body: Text, keeps_numbers: bool = False) -> Any:
    """With `keeps_numbers`, long arrays of numbers come back as `Numbers`."""
    if len(body) < (_PIECE_BYTES if keeps_numbers else _MOST_READ_WHOLE) or not HAS_C:
        return _parse_whole(body)
    text = memoryview(body)
    try:
        root = _outline(text, not keeps_numbers)
        return _Reader(text, keeps_numbers).parse_piece(0, len(text), root, b"")
    except BadRequest:
        if len(body) > _MOST_READ_WHOLE:
            raise
    return _parse_whole(body)


def _parse_whole(body: Text) -> Any:
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError:
        pass
    # Slower, but it takes bare NaN and Infinity, and a byte-order mark.
    try:
        return json.loads(bytes(body), parse_float=_finite_float)
    except (ValueError, RecursionError) as error:
        raise BadRequest(f"the request is not valid JSON: {error}") from None


def _finite_float(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(f"the number {shown(text)} is out of range")
    return value


def _outline(text: memoryview, cuts_numbers: bool, offset: int = 0) -> _Container | None:
    """The outermost container from `offset` on, if it is long."""
    pieces_at_most = (len(text) - offset) // _PIECE_BYTES + 1
    marks = np.empty((min(pieces_at_most * 2 * MOST_DEPTH, _MOST_MARKS), 3), np.int64)
    if (count := outline_json(text[offset:], _PIECE_BYTES, cuts_numbers, marks)) < 0:
        raise BadRequest("the request is not valid JSON: its brackets do not match, or nest too deeply")
    marks[:count, :2] += offset
    pieces: defaultdict[int, list[tuple[int, _Container | None]]] = defaultdict(list)
    closed = None
    for start, at, kind in marks[:count].tolist():
        if closed and closed.start < start:
            raise BadRequest(f"the request is not valid JSON: a comma is missing after byte {closed.end}")
        # A long container makes the next comma a cut, so it is always the last value of its piece.
        pieces[start].append((at, closed))
        closed = None if kind == _CUT else _Container(start, at, pieces.pop(start), kind == _END_OF_NUMBERS)
    return closed


class _Reader:
    """Parses long containers piece by piece, and counts the values that this makes."""

    def __init__(self, text: memoryview, keeps_numbers: bool) -> None:
        self._text, self._keeps_numbers, self._values = text, keeps_numbers, 0
        self._stand_in = os.urandom(8).hex()

    def read(self, container: _Container) -> Any:
        if container.only_numbers and self._keeps_numbers:
            return Numbers(self._text, container)
        brackets = b"[]" if self._text[container.start] == ord("[") else b"{}"
        whole, after = None, container.start
        for end, inner in container.pieces:
            piece = self.parse_piece(after + 1, end, inner, brackets)
            if not piece and len(container.pieces) > 1:
                raise BadRequest(f"the request is not valid JSON: a value is missing before byte {end}")
            if whole is None:
                whole = piece
            else:
                (whole.extend if brackets == b"[]" else whole.update)(piece)
            after = end
        return whole

    def parse_piece(self, start: int, end: int, inner: _Container | None, brackets: bytes) -> Any:
        """Parse the text between `brackets`. A string stands in for `inner`, which is then read by itself."""
        text = self._text
        stand_in = f'"{self._stand_in}"'.encode()
        parts = (text[start : inner.start], stand_in, text[inner.end + 1 : end]) if inner else (text[start:end],)
        piece = b"".join((brackets[:1], *parts, brackets[1:]))
        self._values += piece.count(b",", 0, 2 * _PIECE_BYTES) + 1
        if self._values > MOST_VALUES:
            raise BadRequest(f"the request has more than {MOST_VALUES} JSON values that are not a tensor's numbers")
        try:
            value = _parse_whole(piece)
        except BadRequest as error:
            raise BadRequest(f"{error}, counted from byte {start - len(brackets) // 2}") from None
        if not (inner and brackets):
            return self.read(inner) if inner and value == self._stand_in else value
        for key in [-1] if brackets == b"[]" else value:
            if value[key] == self._stand_in:
                value[key] = self.read(inner)
        return value


def dump_array(array: Array, dump: Callable[[Array], bytes]) -> bytes:
    """An array as nested JSON. `dump` does the same for one that is small."""
    if array.size <= ELEMENTS_A_PIECE:
        return dump(array)
    if rows := ELEMENTS_A_PIECE // (array.size // len(array)):
        pieces = [dump(array[start : start + rows])[1:-1] for start in range(0, len(array), rows)]
    else:
        pieces = [dump_array(row, dump) for row in array]
    return b"".join((b"[", b",".join(pieces), b"]"))
