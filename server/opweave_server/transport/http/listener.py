"""An HTTP port, served by uvicorn with our protocol class."""

import asyncio
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import uvicorn
from starlette.types import ASGIApp

from opweave_server.api.service import Service
from opweave_server.protocol.access import Tls
from opweave_server.transport.http.connection import HttpConnection, Intake
from opweave_server.transport.http.idle_reaper import IdleReaper
from opweave_server.transport.timeouts import Timeouts


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, timeouts: Timeouts) -> None:
        super().__init__(config)
        self._timeouts = timeouts

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn has no setting for the timeouts of TLS, and the watch only sees a finished handshake."""
        await super().startup([])
        config, timeouts = self.config, self._timeouts
        for listening in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                partial(cast(Any, config.http_protocol_class), server_state=self.server_state),
                sock=listening,
                backlog=config.backlog,
                ssl=config.ssl,
                ssl_handshake_timeout=timeouts.handshake if config.ssl else None,
                ssl_shutdown_timeout=timeouts.idle if config.ssl else None,
            )
            self.servers.append(server)

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are handled once, for all ports."""
        yield


class HttpListener:
    def __init__(
        self, app: ASGIApp, service: Service | None, listening: socket.socket, timeouts: Timeouts, tls: Tls | None
    ) -> None:
        config = uvicorn.Config(
            app,
            http=cast(Any, partial(HttpConnection, app, service, Intake(service.max_request_bytes if service else 0))),
            ws="none",
            lifespan="off",
            log_config=None,
            proxy_headers=False,
            # Otherwise it parses WEB_CONCURRENCY.
            workers=1,
            ssl_certfile=tls.certificate if tls else None,
            ssl_keyfile=tls.key if tls else None,
            ssl_ca_certs=tls.client_authority if tls else None,
            ssl_cert_reqs=ssl.CERT_REQUIRED if tls and tls.client_authority else ssl.CERT_NONE,
        )
        self._server = _Server(config, timeouts)
        self._watch = IdleReaper(cast(Any, self._server.server_state.connections), timeouts)
        self._serving = asyncio.ensure_future(self._server.serve([listening]))

    def turn_clients_away(self) -> None:
        """End each connection with its next reply, so that its client moves to another replica."""
        self._watch.most_age = 0

    async def stop(self) -> None:
        """Stop accepting, and wait until every connection has had its replies."""
        self._server.should_exit = True
        await self._serving
