"""What requests may make the server hold: `--max-memory`, and the account that keeps the front within its half."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from opweave_server.protocol.errors import OutOfMemory, RequestError, Unavailable

# A claim must leave an eighth of its own size free, so that large requests never use up the room for small ones.
_WITH_HEADROOM = 1 + 1 / 8

Reserve: TypeAlias = Callable[[int, str], None]
"""Gets the bytes that a step is about to use and the step's name, and raises RequestError if there is no room."""


class MemoryAccount:
    """The bytes in arriving bodies, waiting requests and unsent replies, on all transports.

    They get half of `--max-memory`, and the models' runs get the other half, so that neither starves the other.
    Only the event loop uses it, apart from `loan`.
    """

    def __init__(self, max_memory: int = 1 << 62) -> None:
        self.max_memory = max_memory
        self.limit = max_memory // 2
        self.for_runs = max_memory - self.limit
        self.held = 0
        """Bytes that exist already, such as an encoded reply, are added directly. Each holder subtracts its own."""
        self.in_sequences = 0
        """The part of `held` that is the state of open sequences."""
        self._lent, self._lending = 0, threading.Lock()

    def has_room(self, size: int) -> bool:
        return self.held + self._lent + size * _WITH_HEADROOM <= self.limit

    def claim(self, size: int, what: str, already: int = 0) -> None:
        """Count `size` more bytes for `what`, such as "the reply", or raise. The claimant holds `already` bytes."""
        if self.held + size * _WITH_HEADROOM > self.limit:
            raise self.refusal(size + already, what)
        self.held += size

    @contextmanager
    def loan(self) -> Iterator[Reserve]:
        """Counts a worker thread's temporary memory until the block ends. Each reservation replaces the last."""
        lent = 0

        def reserve(size: int, what: str) -> None:
            nonlocal lent
            with self._lending:
                if size > lent and not self.has_room(size - lent):
                    raise self.refusal(size, what)
                self._lent, lent = self._lent + size - lent, size

        try:
            yield reserve
        finally:
            reserve(0, "")

    def refusal(self, size: int, what: str) -> RequestError:
        """The error for what does not fit: final if it never would, and worth a retry otherwise."""
        if size * _WITH_HEADROOM > self.limit:
            return OutOfMemory(
                f"{what} needs about {size} bytes, and requests may hold {self.limit} in all (half of --max-memory)"
            )
        return Unavailable(f"other requests hold the memory that {what} needs (--max-memory)")
