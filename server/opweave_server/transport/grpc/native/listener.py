"""The gRPC port, served on our own event loop."""

import asyncio
import socket
from contextlib import suppress
from functools import partial

from opweave_server.transport.access import Tls
from opweave_server.transport.grpc.native.connection import GrpcConnection
from opweave_server.transport.grpc.settings import GrpcSettings
from opweave_server.transport.grpc.site import GrpcSite
from opweave_server.transport.http.listener import BACKLOG
from opweave_server.transport.timeouts import Timeouts

_STOP_CHECK_SECONDS = 0.01


class NativeListener:
    """Accepts the connections of the gRPC port, and sees them off at shutdown."""

    def __init__(self, site: GrpcSite, tls: Tls | None, timeouts: Timeouts, settings: GrpcSettings) -> None:
        self._tls, self._timeouts, self._connections = tls, timeouts, set[GrpcConnection]()
        self._new_connection = partial(GrpcConnection, site, timeouts, settings, self._connections)

    async def start(self, listening: socket.socket) -> None:
        context = self._tls.server_context() if self._tls else None
        if context:
            context.set_alpn_protocols(["h2"])
        self._server = await asyncio.get_running_loop().create_server(
            self._new_connection,
            sock=listening,
            backlog=BACKLOG,
            ssl=context,
            ssl_handshake_timeout=self._timeouts.handshake if context else None,
        )

    async def stop(self, grace: float) -> None:
        """Stop accepting, and give the open calls `grace` seconds to end."""
        self._server.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._connections:
                    for connection in list(self._connections):
                        connection.go_away()
                    await asyncio.sleep(_STOP_CHECK_SECONDS)
        for connection in list(self._connections):
            connection.abort()
