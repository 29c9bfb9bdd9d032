"""An inference request over HTTP. The short path and the FastAPI route both use it."""

import asyncio
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import orjson

from opweave.graph.types import Array
from opweave_server.protocol import http_codec
from opweave_server.protocol.errors import BadRequest, NoKey, RequestError, encodable, shown
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.transport.http.compression import deflate, preferred_encoding

JSON_HEADERS = b"content-type: application/json\r\n"
_BINARY_HEADERS = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"
# Compressing more than this would hold up the event loop.
_MOST_COMPRESSED_INLINE = 1 << 16


class Reply(NamedTuple):
    status: int
    headers: bytes
    """Whole lines, without Content-Length."""
    body: bytes


class Options(NamedTuple):
    """What a request's headers say about inference."""

    json_length: str | None
    reply_encoding: str | None
    headers: Mapping[str, str]

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Options":
        encoding = preferred_encoding(headers.get("accept-encoding", ""))
        return cls(headers.get("inference-header-content-length"), encoding, headers)


class Client(Protocol):
    def answer(self, request: Request, reply: Reply) -> None: ...

    def hold_back(self, seconds: float) -> None:
        """Leave its next request unread for up to this long."""


class HttpRequest(Request):
    def __init__(self, body: bytes | memoryview, options: Options, client: Client) -> None:
        super().__init__(len(body))
        self._body: Any = body
        self._options, self._client = options, client

    @property
    def headers(self) -> Mapping[str, str]:
        return self._options.headers

    def decode(self, signature: Signature) -> None:
        length = self._options.json_length
        if length is not None and not (length.isascii() and length.isdigit() and len(length) < 20):
            raise BadRequest(f"Inference-Header-Content-Length is {shown(length)}, not a number of bytes")
        body, self._body = self._body, b""
        http_codec.decode(self, signature, body, None if length is None else int(length))

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        parts = http_codec.encode(self, signature, answers)
        if len(parts) == 1:
            return Reply(200, JSON_HEADERS, parts[0])
        return Reply(200, _BINARY_HEADERS % len(parts[0]), b"".join(parts))

    def send(self, reply: Reply) -> None:
        encoding = self._options.reply_encoding
        if encoding is None:
            self._client.answer(self, reply)
        elif len(reply.body) <= _MOST_COMPRESSED_INLINE:
            self._client.answer(self, _compressed(reply, encoding))
        else:
            compressing = asyncio.get_running_loop().run_in_executor(None, _compressed, reply, encoding)
            compressing.add_done_callback(lambda done: self._client.answer(self, done.result()))

    def refuse(self, refusal: RequestError) -> None:
        self._client.answer(self, refusal_reply(refusal))
        if refusal.pause_seconds:
            self._client.hold_back(refusal.pause_seconds)


def error_reply(status: int, message: str) -> Reply:
    return Reply(status, JSON_HEADERS, orjson.dumps({"error": encodable(message)}))


def refusal_reply(refusal: RequestError) -> Reply:
    reply = error_reply(refusal.http_status, str(refusal))
    if refusal.retry_seconds:
        return reply._replace(headers=reply.headers + b"retry-after: %d\r\n" % refusal.retry_seconds)
    return reply._replace(headers=reply.headers + b"www-authenticate: Bearer\r\n" * isinstance(refusal, NoKey))


def _compressed(reply: Reply, encoding: str) -> Reply:
    headers = reply.headers + b"content-encoding: %s\r\n" % encoding.encode()
    return Reply(reply.status, headers, deflate(reply.body, encoding))
