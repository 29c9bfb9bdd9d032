"""An HTTP port."""

import asyncio
from functools import partial

from opweave_server.transport.access import Tls
from opweave_server.transport.http.connection import HttpConnection
from opweave_server.transport.http.idle_reaper import IdleReaper
from opweave_server.transport.http.site import Site
from opweave_server.transport.port import Port
from opweave_server.transport.timeouts import Timeouts

_STOP_CHECK_SECONDS = 0.05


class HttpListener:
    def __init__(self, site: Site, timeouts: Timeouts, tls: Tls | None) -> None:
        self._connections = set[HttpConnection]()
        self.port = Port(partial(HttpConnection, site, self._connections), tls, timeouts)
        self._reaper = IdleReaper(self._connections, timeouts)

    def turn_clients_away(self) -> None:
        """End each connection with its next reply, so that its client moves to another replica."""
        self._reaper.most_age = 0

    async def stop(self) -> None:
        """Stop accepting, and wait until every connection has had its replies."""
        self.port.close()
        while self._connections:
            for connection in list(self._connections):
                connection.shutdown()
            await asyncio.sleep(_STOP_CHECK_SECONDS)
