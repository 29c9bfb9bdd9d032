"""Reads a large binary body from the socket straight into the memory that its tensors will use."""

import asyncio
from collections.abc import Callable, Sequence

import numpy as np

_ALIGNMENT = 64


class BodyReader(asyncio.BufferedProtocol):
    """Stands in for a connection's own protocol until the body is whole."""

    def __init__(
        self,
        transport: asyncio.Transport,
        so_far: Sequence[bytes],
        length: int,
        json_length: int,
        on_bytes: Callable[[int, memoryview | None], None],
    ) -> None:
        """`on_bytes` gets the count of each read, and with the last one the body."""
        self._transport, self._owner, self._on_bytes = transport, transport.get_protocol(), on_bytes
        # The system only backs the pages that are written to, so a length that is merely claimed costs nothing.
        memory = np.empty(length + _ALIGNMENT, np.uint8)
        start = -(memory.ctypes.data + json_length) % _ALIGNMENT
        self._body, self._filled = memory.data[start : start + length], 0
        for chunk in so_far:
            self._body[self._filled : self._filled + len(chunk)] = chunk
            self._filled += len(chunk)
        self._hand_to(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._body[self._filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._filled += nbytes
        if self._filled < len(self._body):
            return self._on_bytes(nbytes, None)
        self.leave()
        return self._on_bytes(nbytes, self._body.toreadonly())

    def leave(self) -> None:
        self._hand_to(self._owner)

    def connection_lost(self, exc: Exception | None) -> None:
        self._owner.connection_lost(exc)

    def _hand_to(self, protocol: asyncio.BaseProtocol) -> None:
        # uvloop only looks at what kind of protocol it has when it starts to read.
        self._transport.pause_reading()
        self._transport.set_protocol(protocol)
        self._transport.resume_reading()
