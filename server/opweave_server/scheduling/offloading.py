"""Decoding and encoding that would hold up the event loop: what it costs, and how it gets to a thread."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.workers.pool import Workers

SMALL_BYTES, SMALL_ELEMENTS = 1 << 18, 1 << 14
"""A request or an answer up to this size takes a few milliseconds at most, in any form."""
_MOST_COPIED_INLINE = 1 << 22
# Two characters of JSON may become eight bytes, and those may be converted once more.
_MEMORY_PER_PARSED_BYTE = 5
# A number takes up to 24 characters. A class is a Python string.
_MEMORY_PER_WRITTEN_VALUE, _MEMORY_PER_CLASS = 48, 160
# A Python object, however short.
_MEMORY_PER_STRING = 48


class Expense(NamedTuple):
    """What it will take to decode one request, or to encode its answer."""

    memory: int
    """The bytes that the work may need while it goes on."""
    is_slow: bool


def expense_of_decoding(request: Request, signature: Signature) -> Expense:
    has_strings = any(tensor.datatype == "BYTES" for tensor in signature.inputs)
    parsed = request.size if has_strings else request.bytes_to_parse()
    return Expense(parsed * _MEMORY_PER_PARSED_BYTE, parsed > SMALL_BYTES or request.size > _MOST_COPIED_INLINE)


def memory_once_decoded(request: Request) -> int:
    arrays = request.inputs.values()
    strings = sum([array.size for array in arrays if array.dtype.hasobject])
    return max(request.size, sum([array.nbytes for array in arrays])) + _MEMORY_PER_STRING * strings


def expense_of_encoding(request: Request, answers: dict[str, Any]) -> Expense:
    copied = written = 0
    for wanted in request.wanted:
        if (array := answers.get(wanted.tensor.name)) is None:
            continue
        if wanted.classes:
            rows = len(array) if array.ndim else 1
            written += 16 * array.size + _MEMORY_PER_CLASS * min(array.size, rows * wanted.classes)
        elif (request.replies_in_binary or wanted.binary or wanted.span) and array.dtype != object:
            copied += 12 * array.size if wanted.dequantize else array.nbytes
        else:
            written += _MEMORY_PER_WRITTEN_VALUE * array.size
    return Expense(2 * copied + written, written > 0 or copied > _MOST_COPIED_INLINE)


class Offloader:
    """Runs slow decoding or encoding in a thread. With `keeps_order`, results come in the order of the calls."""

    def __init__(self, workers: Workers, keeps_order: bool) -> None:
        self._workers, self._keeps_order = workers, keeps_order
        self.pending: dict[Hashable, Callable[[], None] | None] = {}

    @property
    def is_in_the_way(self) -> bool:
        """Whether even quick work must go through `run`, because it would otherwise overtake pending work."""
        return self._keeps_order and bool(self.pending)

    def run(self, key: Hashable, work: Callable[[], Any], done: Callable[[Any], None]) -> None:
        """`done` gets the result of `work`, or its exception, on the event loop."""
        self.pending[key] = None
        self._workers.run(partial(_outcome, work), partial(self._finish, key, done))

    def in_turn(self, action: Callable[[], None]) -> None:
        """Call this at once or, if that would overtake work, when that work is done."""
        if self.is_in_the_way:
            self.pending[object()] = action
        else:
            action()

    def _finish(self, key: Hashable, done: Callable[[Any], None], outcome: Any) -> None:
        if not self._keeps_order:
            del self.pending[key]
            return done(outcome)
        self.pending[key] = partial(done, outcome)
        while self.pending and (ending := self.pending[first := next(iter(self.pending))]):
            del self.pending[first]
            ending()
        return None


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except Exception as error:
        return error
