"""The life of the process: listen, load, serve, and drain on a signal."""

import asyncio
import gc
import ipaddress
import signal
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from opweave import Error
from opweave_server.api.metrics import metrics_routes
from opweave_server.api.service import Service
from opweave_server.api.table import ROUTES, RPCS
from opweave_server.observe.logs import log
from opweave_server.observe.metrics import Metrics
from opweave_server.observe.nv_metrics import NvMetrics, OptIn
from opweave_server.transport.access import Access, Tls
from opweave_server.transport.grpc.native.listener import NativeListener
from opweave_server.transport.grpc.settings import GrpcSettings
from opweave_server.transport.grpc.site import GrpcSite
from opweave_server.transport.http.listener import HttpListener
from opweave_server.transport.http.router import Router
from opweave_server.transport.http.site import Site
from opweave_server.transport.port import BACKLOG
from opweave_server.transport.timeouts import Timeouts
from opweave_server.workers.heap import suit_heap_to_serving

if TYPE_CHECKING:
    from opweave_server.transport.grpc.grpcio_listener import GrpcioListener

# How long gRPC gets to send the replies that are ready, once no work is left. Idle streams never end by themselves.
_LAST_REPLIES_SECONDS = 5


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Network:
    addresses: Mapping[str, Address]
    """Under any of the keys HTTP, gRPC and metrics. Port 0 takes a free one."""
    tls: Tls | None
    timeouts: Timeouts
    grpc: GrpcSettings = field(default_factory=GrpcSettings)
    metrics: OptIn = field(default_factory=OptIn)


class Server:
    """Owns the ports, and takes the service through its start and its drain."""

    def __init__(
        self, service: Service, network: Network, access: Access, drain_delay: float, drain_seconds: float
    ) -> None:
        self._service, self._network, self._access = service, network, access
        self._drain_delay, self._drain_seconds = drain_delay, drain_seconds
        self.addresses = dict(network.addresses)
        self._http: list[HttpListener] = []
        self._grpc: NativeListener | GrpcioListener | None = None

    async def run(self, on_loaded: Callable[[], None]) -> None:
        """Serve until SIGTERM or SIGINT. The ports open first, so that health checks work during a slow load."""
        stop = asyncio.Event()
        for number in signal.SIGTERM, signal.SIGINT:
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        hangup = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, hangup.set)
        await self._listen()
        reloading = asyncio.ensure_future(self._reload_on(hangup))
        starting, stopping = asyncio.ensure_future(self._start(on_loaded)), asyncio.ensure_future(stop.wait())
        await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
        await stopping
        starting.cancel()
        reloading.cancel()
        stop.clear()
        # A second signal does not wait.
        ends = [asyncio.ensure_future(self._drain()), asyncio.ensure_future(stop.wait())]
        await asyncio.wait(ends, timeout=self._drain_delay + self._drain_seconds, return_when=asyncio.FIRST_COMPLETED)
        if not ends[0].done():
            log.warning("stopping without waiting any longer for work in flight")

    async def _reload_on(self, hangup: asyncio.Event) -> None:
        """SIGHUP reads the keys and the certificates again."""
        while await hangup.wait():
            hangup.clear()
            try:
                if self._access.keys:
                    self._access.keys.reload()
                for port in (*(listener.port for listener in self._http), *([self._grpc] if self._grpc else [])):
                    await port.reload()
            except (Error, OSError) as error:
                log.error("SIGHUP: %s; the server goes on with what it had read before", error)
            else:
                log.info("SIGHUP: any keys and certificates have been read again")

    async def _listen(self) -> None:
        service, network = self._service, self._network
        sockets = {name: self._bind(name) for name in self.addresses}
        self._warn_if_open(sockets)
        if "gRPC" in sockets:
            self._grpc = self._grpc_listener()
            await self._grpc.start(sockets["gRPC"])
        if "HTTP" in sockets:
            site = Site(service, Router(ROUTES), self._access, service.max_request_bytes)
            await self._serve_http(sockets["HTTP"], site, network.tls)
        if "metrics" in sockets:
            ours = Metrics(service.repository.all_stats, service.repository.unrouted, service.memory)
            tritons = NvMetrics(service.repository.all_stats, self._network.metrics)
            routes = metrics_routes(ours.text, tritons.text, service.repository.resources.custom_metrics.text)
            site = Site(service, Router(routes), Access(), limit=0)
            await self._serve_http(sockets["metrics"], site, None)

    def _grpc_listener(self) -> "NativeListener | GrpcioListener":
        site, settings = GrpcSite(self._service, RPCS, self._access), self._network.grpc
        arguments = site, settings.tls or self._network.tls, self._network.timeouts, settings
        if settings.transport == "native":
            return NativeListener(*arguments)
        # Importing grpcio takes time and memory, and starts threads.
        from opweave_server.transport.grpc.grpcio_listener import GrpcioListener

        return GrpcioListener(*arguments)

    async def _serve_http(self, listening: socket.socket, site: Site, tls: Tls | None) -> None:
        self._http.append(HttpListener(site, self._network.timeouts, tls))
        await self._http[-1].port.start(listening)

    def _warn_if_open(self, sockets: Mapping[str, socket.socket]) -> None:
        tls = {"HTTP": self._network.tls, "gRPC": self._network.grpc.tls or self._network.tls}
        exposed = [
            f"{name} on {self.addresses[name]}"
            for name, secured in tls.items()
            if name in sockets and not ipaddress.ip_address(sockets[name].getsockname()[0]).is_loopback
            if not (secured and secured.client_authority)
        ]
        if exposed and not self._access.keys:
            log.warning("anyone who can reach %s may use and change this server; see --api-keys", " or ".join(exposed))

    def _bind(self, name: str) -> socket.socket:
        address = self.addresses[name]
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            listening = socket.create_server((address.host, address.port), family=family, backlog=BACKLOG)
        except OSError as error:
            reason = str(error.strerror).partition(" (while")[0]
            raise Error(f"cannot listen for {name} on {address}: {reason}") from error
        self.addresses[name] = Address(address.host, listening.getsockname()[1])
        return listening

    async def _start(self, on_loaded: Callable[[], None]) -> None:
        await self._service.control.start()
        # What exists by now lives as long as the process, so the collector need not walk it again.
        gc.freeze()
        # Python 3.13's default. With 3.11's, the objects of a single batch set off a collection.
        gc.set_threshold(2000)
        suit_heap_to_serving()
        self._service.started = True
        on_loaded()

    async def _drain(self) -> None:
        self._service.leaving = True
        if self._drain_delay:
            for listener in self._http:
                listener.turn_clients_away()
            await asyncio.sleep(self._drain_delay)
        self._service.close()
        self._service.control.stop()
        await self._service.repository.drain()
        stops = [listener.stop() for listener in self._http]
        await asyncio.gather(*stops, *([self._grpc.stop(_LAST_REPLIES_SECONDS)] if self._grpc else []))
        await self._service.repository.close()
