"""Messages between the front and one child: pickles on a socket, with their large arrays in shared memory.

The shared memory is an anonymous file (`memfd_create`), which needs no room in /dev/shm. Each direction has one half.
A message's large arrays share one block of it, and later messages in the other direction say which blocks are free
again. Arrays that find no room there follow their message through the socket.
"""

import mmap
import os
import pickle
import socket
import struct
import weakref
from array import array
from collections import deque
from collections.abc import Generator
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

Message = tuple[Any, ...]
_HALF_BYTES = 8 << 20
_LEAST_SHARED_BYTES = 16 << 10
_ALIGNMENT = 64
# The size of the pickle, the number of arrays outside it, and the number of blocks that the sender has finished with.
# Then come the size and the offset of each array, the offset of each such block, and the pickle.
_HEADER = struct.Struct("<QQQ")
_NUMBER_BYTES = 8
_IN_SOCKET = -1
_MOST_PIECES_AT_ONCE = 64


def new_shared_memory() -> int:
    """The descriptor that both ends of a channel need. Its pages only exist once they are written."""
    descriptor = os.memfd_create("opweave-channel")
    os.ftruncate(descriptor, 2 * _HALF_BYTES)
    return descriptor


class Channel:
    """One end. It works on a blocking socket and on a non-blocking one. One thread may write while another reads."""

    def __init__(self, connection: socket.socket, shared_memory: int, is_front: bool, borrows: bool = False) -> None:
        """An end that `borrows` does not copy arrays out, and their block stays taken for as long as they live."""
        self.socket, self._borrows = connection, borrows
        self._shared = mmap.mmap(shared_memory, 2 * _HALF_BYTES)
        self._start = 0 if is_front else _HALF_BYTES
        self._taken: dict[int, int] = {}
        """The start and the end of each block of ours that the other side still has."""
        self._finished = deque[int]()
        """The other side's blocks that it has yet to be told are free."""
        self._borrowed: dict[int, weakref.ref[Any]] = {}
        self._unsent = deque[memoryview]()
        self._decoder = self._decode()
        self._unfilled = next(self._decoder)

    @classmethod
    def of_child(cls, connection: int, shared_memory: int, borrows: bool = False) -> "Channel":
        """A child's end, from the descriptors that it was given."""
        channel = cls(socket.socket(fileno=connection), shared_memory, False, borrows)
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
        numbers, rest = self._share(arrays)
        finished = [self._finished.popleft() for _ in range(len(self._finished))]
        head = _HEADER.pack(len(pickled), len(arrays), len(finished)) + array("q", numbers + finished)
        self._unsent += memoryview(head), memoryview(pickled), *rest

    def _share(self, arrays: list[memoryview]) -> tuple[list[int], list[memoryview]]:
        """Copy what fits into one block. Returns each array's size and offset, and the arrays that are left."""
        if not arrays:
            return [], []
        start, limit = self._find_room(sum(map(len, arrays)) + _ALIGNMENT * len(arrays))
        numbers, rest, offset = list[int](), [], start
        for data in arrays:
            if (end := offset + len(data)) <= limit:
                self._shared[offset:end] = data
                numbers += len(data), offset
                offset = end + -end % _ALIGNMENT
            else:
                numbers += len(data), _IN_SOCKET
                rest.append(data)
        if offset > start:
            self._taken[start] = offset
        return numbers, rest

    def _find_room(self, size: int) -> tuple[int, int]:
        """The first gap that is large enough, so that few pages are ever touched, or else the last gap."""
        start = self._start
        for taken, end in sorted(self._taken.copy().items()):
            if taken - start >= size:
                return start, taken
            start = end
        return start, self._start + _HALF_BYTES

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
        if not self._taken and self.socket.fileno() >= 0:
            self._shared.madvise(mmap.MADV_REMOVE, self._start, _HALF_BYTES)

    def close(self) -> None:
        self.socket.close()
        self._unsent.clear()
        self._decoder.close()
        self._unfilled = ()
        # It closes itself once no array points into it.
        del self._shared

    def _decode(self) -> Generator[memoryview | Message]:
        """Yields each buffer that the socket must fill, and each message once it is whole."""
        header = memoryview(bytearray(_HEADER.size))
        while True:
            yield header
            yield (yield from self._decode_body(*_HEADER.unpack(header)))

    def _decode_body(self, size: int, count: int, finished: int) -> Generator[memoryview, None, Message]:
        body = memoryview(bytearray((2 * count + finished) * _NUMBER_BYTES + size))
        yield body
        numbers = body[:-size].cast("q").tolist() if count or finished else []
        for offset in numbers[2 * count :]:
            del self._taken[offset]
        arrays, block, start = [], None, 0
        for length, offset in zip(numbers[: 2 * count : 2], numbers[1 : 2 * count : 2], strict=True):
            if offset == _IN_SOCKET:
                arrays.append(np.empty(length, np.uint8))
                yield arrays[-1].data
                continue
            if block is None:
                block, start = np.frombuffer(self._shared, np.uint8, offset=offset), offset
                self._borrowed[start] = weakref.ref(block, partial(self._on_block_unused, start))
            arrays.append(
                block[offset - start :][:length] if self._borrows else block[offset - start :][:length].copy()
            )
        message: Message = pickle.loads(body[-size:], buffers=arrays)
        return message

    def _on_block_unused(self, start: int, _: object) -> None:
        del self._borrowed[start]
        self._finished.append(start)
