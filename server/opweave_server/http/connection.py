"""One HTTP/1.1 connection, as the protocol class that uvicorn runs.

An uncompressed inference request goes straight to the pipeline, with no task and no ASGI. Every other request goes
to the application. Replies leave in the order of the requests, whichever way each took.
"""

import asyncio
import re
from http import HTTPStatus
from time import perf_counter
from typing import Any, NamedTuple, cast
from urllib.parse import unquote

import httptools
from starlette.types import ASGIApp

from opweave_server.http.asgi import call_app
from opweave_server.http.infer import HttpRequest, Options, Reply, error_reply
from opweave_server.protocol.errors import TooLarge
from opweave_server.protocol.request import Request
from opweave_server.service import Service

MOST_HEADER_BYTES = 1 << 16
_MOST_PIPELINED = 64
# Closing while a client still sends would reset the connection, and lose the refusal on its way.
_LINGER_SECONDS = 10
_INFER_URL = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer(?:\?.*)?")
_HEAD = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n%scontent-length: %d\r\n\r\n".encode() for s in HTTPStatus}


class _Head(NamedTuple):
    """A request line and its headers. A client tends to repeat them, so the last ones are kept."""

    method: bytes
    url: bytes
    raw_headers: dict[bytes, bytes]
    headers: dict[str, str]
    route: tuple[str, str, Options] | None
    """The model, version and options of a request that takes the short path."""
    needs_attention: bool
    is_last: bool


class _Stop(Exception):
    """Ends parsing from inside a callback."""


class HttpConnection(asyncio.Protocol):
    def __init__(self, app: ASGIApp, service: Service | None, limit: int, *, server_state: Any, **_: Any) -> None:
        """Without a `service` there is no short path. `limit` is the most bytes of a body."""
        self._app, self._service, self._limit, self._connections = app, service, limit, server_state.connections
        self._raw_headers: dict[bytes, bytes] = {}
        self._chunks: list[bytes] = []
        # The parser calls these two directly, with no Python frame between.
        self.on_header, self.on_body = self._raw_headers.__setitem__, self._chunks.append
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._head: _Head | None = None
        self._in_body = self._upgrading = False
        self._received = 0
        self._began = 0.0
        self._replies: dict[object, Reply | None] = {}
        """What is owed, in order, under the request or task that will give it."""
        self._headless: set[object] = set()
        self._closing = self._deaf = self._lingering = self._writing_paused = self._reading_paused = False

    # asyncio and uvicorn call these.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self)
        owed, self._replies = self._replies, {}
        for source in owed:
            if isinstance(source, Request):
                source.abandon()
            elif isinstance(source, asyncio.Task):
                source.cancel()
        self._chunks.clear()
        # It refers back to this object, which would otherwise wait for the garbage collector.
        del self._parser

    def data_received(self, data: bytes) -> None:
        if self._deaf:
            return
        if not self._received:
            self._began = perf_counter()
        self._received += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if not self._deaf:
                self._give_up(error_reply(400, f"the request is not valid HTTP: {error}"))
        if self._received > MOST_HEADER_BYTES and not self._deaf:
            if not self._in_body:
                self._give_up(error_reply(431, f"the headers are larger than the limit of {MOST_HEADER_BYTES} bytes"))
            elif self._received > self._limit and sum(map(len, self._chunks)) > self._limit:
                self._refuse_size()

    def pause_writing(self) -> None:
        self._writing_paused = True
        self._regulate()

    def resume_writing(self) -> None:
        self._writing_paused = False
        self._regulate()

    def shutdown(self) -> None:
        """Close as soon as nothing is owed or half received."""
        self._closing = True
        if not self._replies and (self._deaf or not self._received):
            self._transport.close()

    # The parser calls these.

    def on_url(self, part: bytes) -> None:
        self._url += part
        self._received = self._received or 1

    def on_headers_complete(self) -> None:
        head, method = self._head, self._parser.get_method()
        if head is None or head.url != self._url or head.raw_headers != self._raw_headers or head.method != method:
            head = self._head = self._read_head(method)
        self._in_body = True
        if head.needs_attention:
            self._attend_to(head)

    def on_message_complete(self) -> None:
        head, body = cast(_Head, self._head), b"".join(self._chunks)
        self._chunks.clear()
        self._raw_headers.clear()
        self._url, self._received, self._in_body = b"", 0, False
        if self._upgrading:
            return
        if len(body) > self._limit:
            self._refuse_size()
            raise _Stop
        if head.is_last:
            self._closing = self._deaf = True
        if head.route and self._service:
            name, version, options = head.route
            request = HttpRequest(body, options, self)
            self._replies[request] = None
            self._service.infer(name, version, request, self._began)
        else:
            self._call_app(head, body)
        if len(self._replies) > _MOST_PIPELINED:
            self._regulate()

    # Requests

    def _read_head(self, method: bytes) -> _Head:
        headers = {
            name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in self._raw_headers.items()
        }
        match = _INFER_URL.fullmatch(self._url) if method == b"POST" and "content-encoding" not in headers else None
        route = (unquote(match[1]), unquote(match[2] or b""), Options.of(headers)) if match else None
        unusual = "expect" in headers or "upgrade" in headers or int(headers.get("content-length", 0)) > self._limit
        # An HTTP/1.0 client only keeps a connection if the reply says so, and ours do not.
        is_last = not self._parser.should_keep_alive() or self._parser.get_http_version() == "1.0"
        return _Head(method, self._url, dict(self._raw_headers), headers, route, unusual, is_last)

    def _attend_to(self, head: _Head) -> None:
        self._upgrading = self._parser.should_upgrade()
        if int(head.headers.get("content-length", 0)) > self._limit:
            self._refuse_size()
            raise _Stop
        # Behind other requests an interim reply would be out of order; the client then sends its body unasked.
        if head.headers.get("expect", "").lower() == "100-continue" and not self._replies and not self._upgrading:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _decline_upgrade(self, rest: bytes) -> None:
        """Some clients offer HTTP/2 with their first request. The parser then skips its body, so parse it again."""
        if not self._upgrading or self._head is None:
            return self._give_up(error_reply(405, "Method Not Allowed"))
        head, self._upgrading = self._head, False
        lines = [b"%s: %s\r\n" % header for header in head.raw_headers.items() if header[0].lower() != b"upgrade"]
        self._parser = httptools.HttpRequestParser(self)
        return self.data_received(b"%s %s HTTP/1.1\r\n%s\r\n%s" % (head.method, head.url, b"".join(lines), rest))

    def _call_app(self, head: _Head, body: bytes) -> None:
        task = asyncio.ensure_future(
            call_app(self._app, head.method.decode(), head.url, head.headers, body, self._began)
        )
        self._replies[task] = None
        if head.method == b"HEAD":
            self._headless.add(task)
        task.add_done_callback(lambda _: None if task.cancelled() else self.answer(task, task.result()))

    def _refuse_size(self) -> None:
        refusal = TooLarge(self._limit)
        if self._service:
            self._service.repository.unrouted[refusal.outcome] += 1
        self._give_up(error_reply(refusal.http_status, str(refusal)))

    def _give_up(self, reply: Reply) -> None:
        """Send one last reply, and drop whatever else the client sends."""
        self._closing = self._deaf = self._lingering = True
        self._chunks.clear()
        self._replies[reply] = None
        self.answer(reply, reply)

    # Replies

    def answer(self, source: object, reply: Reply) -> None:
        replies = self._replies
        if source not in replies:
            return None
        if len(replies) == 1 and not (self._closing or self._headless or self._reading_paused):
            replies.clear()
            status, headers, body = reply
            return self._write(_HEAD[status] % (headers, len(body)), body)
        replies[source] = reply
        while replies and (ready := replies[source := next(iter(replies))]):
            del replies[source]
            last = self._closing and not replies and (self._deaf or not self._received)
            head = _HEAD[ready.status] % (ready.headers + b"connection: close\r\n" * last, len(ready.body))
            self._write(head, b"" if source in self._headless else ready.body)
            self._headless.discard(source)
            if last:
                self._close()
        return self._regulate()

    def _write(self, head: bytes, body: bytes) -> None:
        if self._transport.is_closing():
            return
        if len(body) < 1 << 14:
            self._transport.write(head + body)
        else:
            self._transport.writelines((head, body))

    def _close(self) -> None:
        if self._lingering:
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._transport.close)
            if self._transport.can_write_eof() and not self._transport.is_closing():
                self._transport.write_eof()
        else:
            self._transport.close()

    def _regulate(self) -> None:
        """Stop reading from a client that does not read its replies, or that has many requests under way."""
        pause = self._writing_paused or len(self._replies) > _MOST_PIPELINED
        if pause != self._reading_paused and not self._transport.is_closing():
            self._reading_paused = pause
            (self._transport.pause_reading if pause else self._transport.resume_reading)()
