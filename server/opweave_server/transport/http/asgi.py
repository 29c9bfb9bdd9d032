"""Calls an ASGI application with a whole request, and gathers its whole reply."""

import asyncio
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from starlette.types import ASGIApp, Message

from opweave_server.observe.logs import log
from opweave_server.transport.http.infer import Reply, error_reply


async def call_app(
    app: ASGIApp, method: str, url: bytes, headers: Mapping[str, str], body: bytes, state: dict[str, Any]
) -> Reply:
    path, _, query = url.partition(b"?")
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.3"},
        "http_version": "1.1",
        "method": method,
        "scheme": "http",
        "state": state,
        "path": unquote(path),
        "raw_path": path,
        "root_path": "",
        "query_string": query,
        "headers": [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers.items()],
    }
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": body})
    sent: list[Message] = []

    async def send(message: Message) -> None:
        sent.append(message)

    try:
        await app(scope, incoming.get, send)
    except Exception:
        log.exception("internal error in %s %r", method, url)
        return error_reply(500, "internal error")
    start, *rest = sent
    lines = [b"%s: %s\r\n" % (name, value) for name, value in start["headers"] if name.lower() != b"content-length"]
    return Reply(start["status"], b"".join(lines), b"".join(message.get("body", b"") for message in rest))
