"""A listening socket on the event loop, with or without TLS."""

import asyncio
import socket
from collections.abc import Callable

from opweave_server.transport.access import Tls
from opweave_server.transport.timeouts import Timeouts

BACKLOG = 2048


class Port:
    """Accepts connections, and can change its certificates without closing."""

    def __init__(
        self, protocol: Callable[[], asyncio.Protocol], tls: Tls | None, timeouts: Timeouts, alpn: str | None = None
    ) -> None:
        self._protocol, self._tls, self._timeouts, self._alpn = protocol, tls, timeouts, alpn

    async def start(self, listening: socket.socket) -> None:
        self._listening = listening
        self._server = await self._serve()

    async def reload(self) -> None:
        """Read the TLS files again, for new connections. If they are not usable, it raises and keeps the old ones."""
        if self._tls:
            old, self._server = self._server, await self._serve()
            old.close()

    def close(self) -> None:
        """Stop accepting. Open connections go on."""
        self._server.close()
        self._listening.close()

    async def _serve(self) -> asyncio.Server:
        context = self._tls.server_context() if self._tls else None
        if context and self._alpn:
            context.set_alpn_protocols([self._alpn])
        return await asyncio.get_running_loop().create_server(
            self._protocol,
            sock=self._listening.dup(),
            backlog=BACKLOG,
            ssl=context,
            # Our own timeouts only see a connection once its handshake has finished.
            ssl_handshake_timeout=self._timeouts.handshake if context else None,
            ssl_shutdown_timeout=self._timeouts.idle if context else None,
        )
