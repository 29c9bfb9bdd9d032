"""The gRPC port, served on our own event loop."""

import asyncio
from contextlib import suppress
from functools import partial

from opweave_server.transport.access import Tls
from opweave_server.transport.grpc.native.connection import GrpcConnection
from opweave_server.transport.grpc.settings import GrpcSettings
from opweave_server.transport.grpc.site import GrpcSite
from opweave_server.transport.port import Port
from opweave_server.transport.timeouts import Timeouts

_STOP_CHECK_SECONDS = 0.01


class NativeListener:
    """Accepts the connections of the gRPC port, and sees them off at shutdown."""

    def __init__(self, site: GrpcSite, tls: Tls | None, timeouts: Timeouts, settings: GrpcSettings) -> None:
        self._connections = set[GrpcConnection]()
        self._port = Port(partial(GrpcConnection, site, timeouts, settings, self._connections), tls, timeouts, "h2")
        self.start, self.reload = self._port.start, self._port.reload

    async def stop(self, grace: float) -> None:
        """Stop accepting, and give the open calls `grace` seconds to end."""
        self._port.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._connections:
                    for connection in list(self._connections):
                        connection.go_away()
                    await asyncio.sleep(_STOP_CHECK_SECONDS)
        for connection in list(self._connections):
            connection.abort()
