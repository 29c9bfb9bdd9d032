"""One HTTP/1.1 connection.

A request to a route with a codec takes the short path: straight to its model's pipeline, with no asyncio task. Every
other request takes the long path, in dispatch.py. Replies leave in the order of the requests, whichever path each took.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from http import HTTPStatus
from itertools import islice
from time import perf_counter
from typing import NamedTuple, cast

import httptools

from opweave_server.api.calls import Reply, error_reply, plain_error
from opweave_server.api.routes import Role
from opweave_server.observe.traces import KEY_LABEL
from opweave_server.protocol.errors import (
    BadRequest,
    MethodNotAllowed,
    NoKey,
    RequestError,
    TooLarge,
    TooSlow,
    as_request_error,
)
from opweave_server.protocol.request import MOST_HEADER_BYTES, Request
from opweave_server.transport.access import Keys
from opweave_server.transport.http.body import BodyReader
from opweave_server.transport.http.compression import CompressingClient
from opweave_server.transport.http.dispatch import respond
from opweave_server.transport.http.head import Head, HeadersTooLarge, read_head
from opweave_server.transport.http.site import Site
from opweave_server.transport.http.tls import close_without_goodbye, unsent_bytes

_MOST_PIPELINED = 64
_KEY_LABEL = KEY_LABEL.encode()
# Closing while a client still sends would reset the connection, and lose the error reply on its way.
_LINGER_SECONDS = 10
_HEAD = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n%scontent-length: %d\r\n\r\n".encode() for s in HTTPStatus}


class Progress(NamedTuple):
    """What the idle reaper compares from one look to the next."""

    began: float
    """When the latest request's first byte came."""
    received: int
    in_body: bool
    pending_replies: int
    unsent: int


class _Stop(Exception):
    """Ends parsing from inside a callback."""


class HttpConnection(asyncio.Protocol):
    """Parses one client's requests, enforces the limits on their size, and writes their replies in order."""

    def __init__(self, site: Site, connections: set["HttpConnection"]) -> None:
        self._site, self._service, self._connections = site, site.service, connections
        self._limit, self._memory = site.limit, site.service.memory
        self._held = self._written = self._unsent = 0
        """The bytes that count against --max-memory: of the request that is arriving, and of replies not yet sent."""
        self._keys, self._role = site.access.keys, Role.ADMIN
        self._raw_headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        # The parser calls these two directly, with no Python frame between.
        self.on_header, self.on_body = self._raw_headers.__setitem__, self._chunks.append
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._head: Head | None = None
        self._reader: BodyReader | None = None
        self._in_body = self._upgrading = False
        self._received = 0
        self._body_mark = (0, 0)
        """The counts of chunks and of bytes received, when a large body last grew."""
        self.opened = self._began = perf_counter()
        self._replies: dict[object, Reply | None] = {}
        """What is owed, in order, under the request or task that will give it."""
        self._backlog: deque[tuple[Callable[[], None], int]] = deque()
        """How to start each request that has to wait for earlier replies to leave, and the bytes that it holds."""
        self._head_requests: set[object] = set()
        self._closing = self._ignoring_input = self._lingering = False
        self._writing_paused = self._reading_paused = self._starting = False

    # asyncio and the listener call these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if not transport.get_extra_info("sslcontext"):
            # Below this mark, uvloop keeps a reply until the end of its turn. Its TLS layer stalls on so low a one.
            self._transport.set_write_buffer_limits(high=1)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        owed, self._replies = self._replies, {}
        for source in owed:
            if isinstance(source, Request):
                source.abandon()
            elif isinstance(source, asyncio.Task):
                source.cancel()
        self._drop_body()
        self._memory.held -= self._unsent + sum(size for _, size in self._backlog)
        self._unsent = 0
        self._backlog.clear()
        # It refers back to this object, which would otherwise wait for the garbage collector.
        del self._parser, self._reader

    def data_received(self, data: bytes) -> None:
        if self._ignoring_input:
            return
        if not self._received:
            self._began = perf_counter()
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserCallbackError as error:
            if not self._ignoring_input:
                self._give_up(as_request_error(cast(Exception, error.__context__)))
        except httptools.HttpParserError as error:
            if not self._ignoring_input:
                self._give_up(BadRequest(f"the request is not valid HTTP: {error}"))
        if self._received and not self._ignoring_input:
            self._check_unfinished()
        if self._in_body and not self._ignoring_input:
            self._read_the_rest_in_place(cast(Head, self._head))

    def pause_writing(self) -> None:
        self._writing_paused = True
        self._update_reading()

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._go_on()

    def shutdown(self) -> None:
        """Close as soon as nothing is owed or half received."""
        self._closing = True
        if not (self._replies or (self._received and not self._ignoring_input) or self._transport.is_closing()):
            close_without_goodbye(self._transport)

    # The idle reaper calls these.

    def progress(self) -> Progress:
        unsent = unsent_bytes(self._transport)
        if self._unsent:
            self._count_unsent()
        return Progress(
            self._began, self._received * (not self._ignoring_input), self._in_body, len(self._replies), unsent
        )

    def close_after_next_reply(self) -> None:
        self._closing = True

    def time_out(self) -> None:
        if unsent_bytes(self._transport) or self._ignoring_input:
            self._transport.abort()
        elif self._received:
            self._give_up(TooSlow())
        else:
            self._transport.close()

    # The parser calls these.

    def on_url(self, part: bytes) -> None:
        self._url += part
        if not self._received:
            self._received, self._began = 1, perf_counter()

    def on_headers_complete(self) -> None:
        if self._keys:
            self._role = self._take_role(self._keys)
        head, method = self._head, self._parser.get_method()
        if head is None or head.url != self._url or head.raw_headers != self._raw_headers or head.method != method:
            head = self._head = read_head(self._parser, self._url, self._raw_headers, self._site)
        self._in_body = True
        if head.is_unusual:
            self._act_before_body(head)

    def on_message_complete(self) -> None:
        self._take_request(b"".join(self._chunks))

    # Requests

    def _take_request(self, body: bytes | memoryview) -> None:
        head = self._head
        assert head
        self._drop_body()
        self._raw_headers.clear()
        if len(body) > self._limit:
            self._give_up(TooLarge(self._limit))
            raise _Stop
        self._url, self._received, self._in_body = b"", 0, False
        if self._upgrading:
            return None
        if head.is_last:
            self._closing = self._ignoring_input = True
        must_wait = self._reading_paused or len(self._replies) >= _MOST_PIPELINED
        if (codec := head.codec) and self._role:
            encoding = head.reply_encoding
            request = codec(body, head.target, CompressingClient(self, encoding) if encoding else self)
            self._replies[request] = None
            if must_wait:
                return self._put_off(partial(self._service.submit, request, self._began), len(body))
            self._service.submit(request, self._began)
        else:
            self._take_long_path(head, bytes(body), must_wait)
        return None

    def _put_off(self, start: Callable[[], None], size: int) -> None:
        """One read may hold thousands of requests, whose replies must not all pile up for a client that reads none."""
        self._backlog.append((start, size))
        self._memory.held += size
        self._update_reading()

    def _go_on(self) -> None:
        """Replies have left, so more requests may start."""
        self._count_unsent()
        # A request may be answered as it starts, which comes back here.
        if not self._starting:
            self._starting = True
            backlog = self._backlog
            while backlog and not self._writing_paused and len(self._replies) - len(backlog) < _MOST_PIPELINED:
                start, size = backlog.popleft()
                self._memory.held -= size
                start()
            self._starting = False
        self._update_reading()

    def _take_role(self, keys: Keys) -> Role:
        """The key leaves the headers, so that nothing else compares, keeps or logs it. Its label takes its place."""
        names = [name for name in self._raw_headers if name.lower() == b"authorization"]
        role, label = keys.caller(b",".join(map(self._raw_headers.pop, names)))
        self._raw_headers[_KEY_LABEL] = label.encode()
        return role

    def _act_before_body(self, head: Head) -> None:
        self._upgrading = self._parser.should_upgrade()
        if head.length > self._limit:
            self._give_up(TooLarge(self._limit) if self._role or head.route.key_field else NoKey())
            raise _Stop
        # Behind other requests an interim reply would be out of order; the client then sends its body unasked.
        waits = (
            head.target.headers.get("expect", "").lower() == "100-continue" and self._parser.get_http_version() == "1.1"
        )
        if waits and not self._replies and not self._upgrading:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Some clients offer HTTP/2 with their first request. The parser then skips its body, so parse it again."""
        if not self._upgrading or self._head is None or self._head.method == b"CONNECT":
            return self._give_up(MethodNotAllowed({"GET", "POST"}))
        head, version, self._upgrading = self._head, self._parser.get_http_version().encode(), False
        kept = [header for header in head.raw_headers.items() if header[0].lower() not in (b"upgrade", _KEY_LABEL)]
        lines = [b"%s: %s\r\n" % header for header in kept]
        if self._keys:
            self._raw_headers[_KEY_LABEL] = head.raw_headers[_KEY_LABEL]
        self._parser = httptools.HttpRequestParser(self)
        # Its key has been taken out, so its role stands for this one head.
        keys, self._keys = self._keys, None
        self.data_received(b"%s %s HTTP/%s\r\n%s\r\n" % (head.method, head.url, version, b"".join(lines)))
        self._keys = keys
        return self.data_received(rest)

    def _take_long_path(self, head: Head, body: bytes, must_wait: bool) -> None:
        async def answer(role: Role, began: float) -> Reply:
            await turn.wait()
            return await respond(self._site, head, role, body, self, began)

        turn = asyncio.Event()
        task = asyncio.ensure_future(answer(self._role, self._began))
        self._replies[task] = None
        if head.method == b"HEAD":
            self._head_requests.add(task)
        task.add_done_callback(lambda _: None if task.cancelled() else self.answer(task, task.result()))
        return self._put_off(turn.set, len(body)) if must_wait else turn.set()

    def _read_the_rest_in_place(self, head: Head) -> None:
        # With nothing owed or unsent, the transport has nothing else to tell this protocol meanwhile.
        if head.binary_lengths and self._role and not (self._replies or self._transport.get_write_buffer_size()):
            self._reader = BodyReader(self._transport, self._chunks, *head.binary_lengths, self._on_body_bytes)
            self._chunks.clear()

    def _on_body_bytes(self, count: int, body: memoryview | None) -> None:
        self._received += count
        if body is None:
            return self._check_unfinished()
        # The old parser is still waiting for that body.
        self._reader, self._parser = None, httptools.HttpRequestParser(self)
        return self._take_request(body)

    def _check_unfinished(self) -> None:
        self._memory.held += self._received - self._held
        self._held = self._received
        if self._received > MOST_HEADER_BYTES:
            self._check_large()
        elif self._memory.held > self._memory.limit and self._limit:
            self._give_up(self._memory.refusal(self._received, "the request"))

    def _check_large(self) -> None:
        if self._reader or not self._body_mark[1] or len(self._chunks) != self._body_mark[0]:
            self._body_mark = len(self._chunks), self._received
        # The parser has no limit of its own, on headers or on the trailers of a chunked body.
        if not self._in_body or self._received - self._body_mark[1] > MOST_HEADER_BYTES:
            self._give_up(HeadersTooLarge())
        elif not self._role and not cast(Head, self._head).route.key_field:
            self._give_up(NoKey())
        elif self._received > self._limit and sum(map(len, self._chunks)) > self._limit:
            self._give_up(TooLarge(self._limit))
        elif not self._memory.has_room(max(0, (length := cast(Head, self._head).length) - self._received)):
            self._give_up(self._memory.refusal(max(length, self._received), "the request"))

    def _drop_body(self) -> None:
        self._chunks.clear()
        if self._held:
            self._memory.held -= self._held
            self._held, self._body_mark = 0, (0, 0)

    def _give_up(self, error: RequestError) -> None:
        """Send one last reply, and drop whatever else the client sends."""
        self._closing = self._ignoring_input = self._lingering = True
        self._drop_body()
        if self._reader:
            self._reader.leave()
            self._reader = None
        self._site.count(error)
        # Before the headers are whole, the route and its error form are not known.
        head = self._head if self._in_body else None
        reply = head.with_cors(error_reply(error, head.route.errors)) if head else error_reply(error, plain_error)
        self._replies[reply] = None
        self.answer(reply, reply)

    # Replies

    def answer(self, source: object, reply: Reply) -> None:
        replies = self._replies
        if source not in replies:
            return None
        if len(replies) == 1 and not (self._closing or self._head_requests or self._reading_paused):
            replies.clear()
            body = reply.body
            return self._write(_HEAD[reply.status] % (reply.headers, len(body)), body)
        replies[source] = reply
        while replies and (ready := replies[source := next(iter(replies))]):
            del replies[source]
            last = self._closing and not replies and (self._ignoring_input or not self._received)
            head = _HEAD[ready.status] % (ready.headers + b"connection: close\r\n" * last, len(ready.body))
            self._write(head, b"" if source in self._head_requests else ready.body)
            self._head_requests.discard(source)
            if last:
                self._close()
        return self._go_on()

    def _write(self, head: bytes, body: bytes) -> None:
        if self._transport.is_closing():
            return
        if len(body) < 1 << 14:
            self._transport.write(head + body)
        else:
            self._count_unsent()
            self._transport.writelines((head, body))
            self._written += len(body)
            self._count_unsent()

    def _count_unsent(self) -> None:
        """A large body stays in memory until its last byte has left, as does a reply that waits for an earlier one."""
        if self not in self._connections:
            return
        if self._written and not unsent_bytes(self._transport):
            self._written = 0
        unsent = self._written + sum(
            [len(reply.body) for reply in islice(self._replies.values(), _MOST_PIPELINED) if reply]
        )
        self._memory.held += unsent - self._unsent
        self._unsent = unsent

    def _close(self) -> None:
        if self._lingering:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)
            if self._transport.can_write_eof() and not self._transport.is_closing():
                self._transport.write_eof()
        else:
            self._transport.close()

    def _update_reading(self) -> None:
        """Stop reading from a client that does not read its replies, or has many requests under way."""
        pause = self._writing_paused or bool(self._backlog)
        if pause != self._reading_paused and not self._transport.is_closing():
            self._reading_paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()
