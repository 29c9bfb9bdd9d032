"""The calls of one connection. A unary inference goes straight to its model, and any other call runs in a task."""

import asyncio
import math
from collections.abc import Coroutine
from time import perf_counter
from typing import Any, Protocol

from opweave_server.protocol.errors import BadRequest, Cancelled, RequestError, TooLarge, as_request_error
from opweave_server.protocol.request import Request
from opweave_server.transport.grpc.native.framing import (
    PREFIX,
    DeadlineExceeded,
    Head,
    Headers,
    Malformed,
    MessageReader,
)
from opweave_server.transport.grpc.site import NO_MESSAGE, GrpcSite, Outcome
from opweave_server.transport.http.compression import inflated

# A stream's client is asked to wait once this much of what it sent is unread.
_MOST_UNREAD_BYTES = 1 << 20
# What the tasks and buffers of an open stream take, so that --max-memory bounds the number of streams.
_STREAM_BYTES = 1 << 14
# The event loop cannot set a timer for just any number, and a deadline this far off makes no difference.
_LONGEST_TIMER_SECONDS = 1e7
_MOST_HELD_AHEAD = 1 << 20
_PREFIX_BYTES = PREFIX.size


class Link(Protocol):
    """What a call needs of its connection."""

    site: GrpcSite

    def send(self, stream_id: int, message: bytes, headers: Headers, last: bool) -> None:
        """Queue a reply message: after `headers`, which only the first has, and before the status OK if it is last."""

    def send_status(self, stream_id: int, error: RequestError | None, first: bool) -> None: ...

    async def drain(self, stream_id: int) -> None:
        """Wait until most of what the call has queued has left."""

    def set_receiving(self, stream_id: int, receiving: bool) -> None:
        """Close or reopen the call's flow-control window."""


class Call:
    """One HTTP/2 stream, from its headers to its status."""

    def __init__(self, link: Link, stream_id: int, head: Head, now: float) -> None:
        self._link, self._id, self._head = link, stream_id, head
        self.waiting_since: float | None = now
        """Since when a message has been due that is not whole yet."""
        self.ended = self._has_replied = False
        self.deadline, self._held = math.inf, 0
        self._reader: MessageReader | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._work: Request | asyncio.Task[None] | None = None
        if head.timeout < _LONGEST_TIMER_SECONDS:
            self.deadline = now + head.timeout
            self._timer = asyncio.get_running_loop().call_later(head.timeout, self._expire)

    def receive(self, data: bytes, last: bool) -> None:
        raise NotImplementedError

    def fail(self, error: RequestError) -> None:
        """End the call for a reason of the transport's own, and count that."""
        self.end(self._link.site.service.count(error))

    def end(self, error: RequestError | None) -> None:
        if not self.ended:
            self._link.send_status(self._id, error, not self._has_replied)
            self.close()

    def on_client_gone(self) -> None:
        self.close()

    def close(self) -> None:
        """Stop the call's work, and give back its memory."""
        self.ended = True
        self.waiting_since = self._reader = None
        if self._held:
            self._hold(0)
        if self._timer:
            self._timer.cancel()
        if work := self._work:
            self._work = None
            (work.abandon if isinstance(work, Request) else work.cancel)()

    def _expire(self) -> None:
        self._link.send_status(self._id, DeadlineExceeded("Deadline Exceeded"), not self._has_replied)
        self.on_client_gone()

    def _hold(self, size: int) -> None:
        """Make `size` the bytes that count for this call against --max-memory, or raise if there is no room."""
        memory = self._link.site.service.memory
        if size > self._held:
            memory.claim(size - self._held, "the request", self._held)
        else:
            memory.held -= self._held - size
        self._held = size

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._work = asyncio.ensure_future(work)

    async def _inflated(self, message: bytes) -> bytes:
        service = self._link.site.service
        return await inflated(message, self._head.encoding, service.max_request_bytes, service.memory)


class UnaryCall(Call):
    """Starts once its message is whole, as gRPC's own servers do, and ignores whatever follows."""

    def receive(self, data: bytes, last: bool) -> None:
        if self.waiting_since is None:
            return
        if (reader := self._reader) and not last and len(reader.buffer) + len(data) < self._held:
            reader.buffer += data
            return
        site, head, compressed = self._link.site, self._head, False
        length = len(data) - _PREFIX_BYTES
        if not reader and 0 <= length <= site.service.max_request_bytes and PREFIX.unpack_from(data) == (0, length):
            message = data[_PREFIX_BYTES:]
        elif taken := self._gather(data, last):
            message, compressed = taken
        else:
            return
        self.waiting_since = None
        if compressed or not head.rpc.codec:
            self._spawn(self._answer(message, compressed))
            return
        if self._held:
            self._hold(0)
        request = site.infer(head.rpc, message, head.metadata, self.deadline, self._reply)
        if not self.ended:
            self._work = request

    def on_client_gone(self) -> None:
        if self.waiting_since is not None:
            self._link.site.service.count(Cancelled(NO_MESSAGE))
        self.close()

    def _gather(self, data: bytes, last: bool) -> tuple[bytes, bool] | None:
        reader = self._reader = self._reader or MessageReader(
            self._link.site.service.max_request_bytes, self._head.encoding
        )
        try:
            reader.feed(data)
            self._hold(size := len(reader.buffer))
            if taken := reader.take():
                self._reader = None
                return taken
            if last:
                raise BadRequest(NO_MESSAGE)
            # A large message comes in hundreds of frames. With room held ahead, most of them are only appended.
            self._hold(max(size, min(reader.whole_at, 2 * size, size + _MOST_HELD_AHEAD)))
        except RequestError as error:
            self.fail(error)
        return None

    async def _answer(self, message: bytes, compressed: bool) -> None:
        try:
            message = await self._inflated(message) if compressed else message
        except Exception as error:
            return self.fail(as_request_error(error))
        self._hold(0)
        return self._reply(
            None, await self._link.site.answer(self._head.rpc, message, self._head.metadata, self.deadline)
        )

    def _reply(self, _: object, outcome: Outcome) -> None:
        self._work = None
        if isinstance(outcome, RequestError):
            self.end(outcome)
        elif not self.ended:
            self.close()
            self._link.send(self._id, outcome, self._head.reply_headers, True)


class StreamingCall(Call):
    """The Stream that a streaming handler reads and writes. Flow control keeps either side from running ahead."""

    def __init__(self, link: Link, stream_id: int, head: Head, now: float) -> None:
        super().__init__(link, stream_id, head, now)
        self.metadata, self.waiting_since = head.metadata, None
        self._reader = MessageReader(link.site.service.max_request_bytes, head.encoding)
        self._arrival = asyncio.Event()
        self._all_received = self._paused = self._is_reading = False
        self._spawn(self._serve())

    def receive(self, data: bytes, last: bool) -> None:
        if not (reader := self._reader):
            return
        reader.feed(data)
        self._all_received = last
        self._arrival.set()
        try:
            self._hold(_STREAM_BYTES + len(reader.buffer))
        except RequestError as error:
            self.fail(error)
            return
        if len(reader.buffer) > _MOST_UNREAD_BYTES and not (self._is_reading or self._paused):
            self._pause(True)

    async def read(self) -> bytes | None:
        while reader := self._reader:
            try:
                taken = reader.take()
                self._hold(_STREAM_BYTES + len(reader.buffer))
                if taken:
                    self.waiting_since = None
                    return await self._inflated(taken[0]) if taken[1] else taken[0]
                if self._all_received and reader.is_inside_message:
                    raise Malformed("the call ended inside a message")
            except TooLarge:
                raise
            except RequestError as error:
                self.fail(error)
                break
            if self._all_received:
                break
            await self._more_bytes(reader)
        return None

    async def write(self, data: bytes) -> None:
        if not self.ended:
            self._link.send(self._id, data, () if self._has_replied else self._head.reply_headers, False)
            self._has_replied = True
            # The connection has it now, and counts it against --max-memory.
            del data
            await self._link.drain(self._id)

    async def _serve(self) -> None:
        self.receive(b"", self._all_received)
        if not self.ended:
            self.end(await self._link.site.stream(self._head.rpc, self))

    async def _more_bytes(self, reader: MessageReader) -> None:
        # A stream may be silent between messages for as long as it likes, but not inside one.
        self.waiting_since = (self.waiting_since or perf_counter()) if reader.is_inside_message else None
        if self._paused:
            self._pause(False)
        self._arrival.clear()
        self._is_reading = True
        await self._arrival.wait()
        self._is_reading = False

    def _pause(self, paused: bool) -> None:
        self._paused = paused
        self._link.set_receiving(self._id, not paused)
