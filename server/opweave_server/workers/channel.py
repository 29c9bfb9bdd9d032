"""Messages between the front and one child: pickles on a socket, with their large arrays in shared memory.

The shared memory is an anonymous file (`memfd_create`), which needs no room in /dev/shm. Each direction has one half.
A receiver copies arrays out as they come, and each message tells the other side how many of its messages have been
read, so that it can use its half again. An array that finds no room there follows its message through the socket.
"""

import mmap
import os
import pickle
import socket
import struct
from collections import deque
from collections.abc import Generator
from itertools import islice
from typing import Any

import numpy as np

Message = tuple[Any, ...]
_HALF_BYTES = 8 << 20
_LEAST_SHARED_BYTES = 16 << 10
# The size of the pickle, the number of arrays outside it, and the number of messages that the sender has read.
_HEADER = struct.Struct("<QQQ")
# An array's size, and its offset in the shared memory.
_PLACE = struct.Struct("<qq")
_IN_SOCKET = -1
_MOST_PIECES_AT_ONCE = 64


def new_shared_memory() -> int:
    """The descriptor that both ends of a channel need. Its pages only exist once they are written."""
    descriptor = os.memfd_create("opweave-channel")
    os.ftruncate(descriptor, 2 * _HALF_BYTES)
    return descriptor


class Channel:
    """One end. It works on a blocking socket and on a non-blocking one. One thread may write while another reads."""

    def __init__(self, connection: socket.socket, shared_memory: int, is_front: bool) -> None:
        self.socket = connection
        self._shared = mmap.mmap(shared_memory, 2 * _HALF_BYTES)
        self._start = self._free = 0 if is_front else _HALF_BYTES
        self._written = self._read = self._read_by_peer = self._last_sharing = 0
        self._unsent = deque[memoryview]()
        self._decoder = self._decode()
        self._unfilled = next(self._decoder)

    @classmethod
    def of_child(cls, connection: int, shared_memory: int) -> "Channel":
        """A child's end, from the descriptors that it was given."""
        channel = cls(socket.socket(fileno=connection), shared_memory, is_front=False)
        channel.socket.set_inheritable(False)
        os.close(shared_memory)
        return channel

    def write(self, message: Message) -> None:
        """Queue a message for `flush`."""
        arrays: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (view := buffer.raw()).nbytes >= _LEAST_SHARED_BYTES:
                arrays.append(view)
            return view.nbytes < _LEAST_SHARED_BYTES

        pickled = pickle.dumps(message, 5, buffer_callback=is_small)
        self._written += 1
        head, rest = _HEADER.pack(len(pickled), len(arrays), self._read), []
        if self._read_by_peer >= self._last_sharing:
            self._free = self._start
        for array in arrays:
            if (end := self._free + len(array)) <= self._start + _HALF_BYTES:
                self._shared[self._free : end] = array
                head += _PLACE.pack(len(array), self._free)
                self._free, self._last_sharing = end, self._written
            else:
                head += _PLACE.pack(len(array), _IN_SOCKET)
                rest.append(array)
        self._unsent += memoryview(head), memoryview(pickled), *rest

    def flush(self) -> bool:
        """Send some of what is queued. Returns whether that was all."""
        sent = self.socket.sendmsg(islice(self._unsent, _MOST_PIECES_AT_ONCE))
        while self._unsent and sent >= len(self._unsent[0]):
            sent -= len(self._unsent.popleft())
        if sent:
            self._unsent[0] = self._unsent[0][sent:]
        return not self._unsent

    def send(self, message: Message) -> None:
        """Write a whole message to a blocking socket."""
        self.write(message)
        while not self.flush():
            pass

    def read(self) -> Message | None:
        """The next message, or None if only a part of it has come. Raises EOFError once the other end has closed."""
        while isinstance(self._unfilled, memoryview):
            if not (count := self.socket.recv_into(self._unfilled)):
                raise EOFError
            if count < len(self._unfilled):
                self._unfilled = self._unfilled[count:]
                return None
            self._unfilled = next(self._decoder)
        message, self._unfilled = self._unfilled, next(self._decoder)
        return message

    def receive(self) -> Message:
        """Wait for a whole message on a blocking socket."""
        while (message := self.read()) is None:
            pass
        return message

    def release_pages(self) -> None:
        """Give this end's shared memory back to the system, unless a message in it may still be unread."""
        if self._read_by_peer >= self._last_sharing:
            self._shared.madvise(mmap.MADV_REMOVE, self._start, _HALF_BYTES)

    def close(self) -> None:
        self.socket.close()
        self._shared.close()
        self._unsent.clear()
        self._decoder.close()
        self._unfilled = ()

    def _decode(self) -> Generator[memoryview | Message]:
        """Yields each buffer that the socket must fill, and each message once it is whole."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield header
            size, count, read_by_peer = _HEADER.unpack(header)
            yield (yield from self._decode_body(size, count, read_by_peer))

    def _decode_body(self, size: int, count: int, read_by_peer: int) -> Generator[memoryview, None, Message]:
        body = memoryview(bytearray(count * _PLACE.size + size))
        yield body
        arrays = []
        for length, offset in _PLACE.iter_unpack(body[:-size]):
            if offset == _IN_SOCKET:
                arrays.append(np.empty(length, np.uint8))
                yield arrays[-1].data
            else:
                arrays.append(np.frombuffer(self._shared, np.uint8, length, offset).copy())
        self._read, self._read_by_peer = self._read + 1, read_by_peer
        message: Message = pickle.loads(body[-size:], buffers=arrays)
        return message
