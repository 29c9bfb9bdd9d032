"""An HTTP port."""

import asyncio
import socket
from functools import partial

from opweave_server.transport.access import Tls
from opweave_server.transport.http.connection import HttpConnection
from opweave_server.transport.http.idle_reaper import IdleReaper
from opweave_server.transport.http.site import Site
from opweave_server.transport.timeouts import Timeouts

BACKLOG = 2048
_STOP_CHECK_SECONDS = 0.05


class HttpListener:
    def __init__(self, site: Site, timeouts: Timeouts, tls: Tls | None) -> None:
        self._site, self._timeouts, self._tls = site, timeouts, tls
        self._connections = set[HttpConnection]()
        self._reaper = IdleReaper(self._connections, timeouts)

    async def start(self, listening: socket.socket) -> None:
        tls, timeouts = self._tls, self._timeouts
        self._server = await asyncio.get_running_loop().create_server(
            partial(HttpConnection, self._site, self._connections),
            sock=listening,
            backlog=BACKLOG,
            ssl=tls.server_context() if tls else None,
            # The idle reaper only sees a connection once its handshake has finished.
            ssl_handshake_timeout=timeouts.handshake if tls else None,
            ssl_shutdown_timeout=timeouts.idle if tls else None,
        )

    def turn_clients_away(self) -> None:
        """End each connection with its next reply, so that its client moves to another replica."""
        self._reaper.most_age = 0

    async def stop(self) -> None:
        """Stop accepting, and wait until every connection has had its replies."""
        self._server.close()
        while self._connections:
            for connection in list(self._connections):
                connection.shutdown()
            await asyncio.sleep(_STOP_CHECK_SECONDS)
