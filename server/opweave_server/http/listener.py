"""An HTTP port, served by uvicorn with our protocol class."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from opweave_server.http.connection import HttpConnection
from opweave_server.service import Service


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled once, for all ports."""
        yield


class HttpListener:
    def __init__(self, app: ASGIApp, service: Service | None, listening: socket.socket) -> None:
        protocol = partial(HttpConnection, app, service, service.max_request_bytes if service else 0)
        config = uvicorn.Config(
            app, http=cast(Any, protocol), ws="none", lifespan="off", log_config=None, proxy_headers=False
        )
        self._server = _Server(config)
        self._serving = asyncio.ensure_future(self._server.serve([listening]))

    async def stop(self) -> None:
        """Stop accepting, and wait until every connection has had its replies."""
        self._server.should_exit = True
        await self._serving


def metrics_app(*sources: Callable[[], bytes]) -> ASGIApp:
    # Asynchronous, so that it reads the counters on the event loop, which owns them.
    async def metrics(_: Request) -> Response:
        return Response(b"".join(source() for source in sources), media_type="text/plain; version=0.0.4")

    return Starlette(routes=[Route("/metrics", metrics), Route("/metrics/", metrics)])
