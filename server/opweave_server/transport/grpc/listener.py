"""The gRPC port, served by grpcio."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field

import grpc

from opweave_server.api.rpcs import Rpc
from opweave_server.api.service import Service
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.access import Keys, Tls
from opweave_server.transport.grpc.handlers import RpcHandler
from opweave_server.transport.timeouts import Timeouts

_MOST_MESSAGE_BYTES = 2**31 - 1
# grpcio refuses a larger message in its own words. One that is only this far over the limit is ours to refuse.
_SLACK_BYTES = 16 << 20


@dataclass(frozen=True)
class GrpcSettings:
    options: Mapping[str, int] = field(default_factory=dict)
    tls: Tls | None = None
    """For this port alone."""


class GrpcListener:
    def __init__(
        self,
        service: Service,
        rpcs: Iterable[Rpc],
        address: str,
        keys: Keys | None,
        tls: Tls | None,
        timeouts: Timeouts,
        settings: GrpcSettings,
    ) -> None:
        """Raises RuntimeError if the address cannot be bound."""
        options = {
            "grpc.max_receive_message_length": min(service.max_request_bytes + _SLACK_BYTES, _MOST_MESSAGE_BYTES),
            "grpc.max_send_message_length": _MOST_MESSAGE_BYTES,
            # Otherwise a second server binds the same port without a word, and takes half of the calls.
            "grpc.so_reuseport": 0,
            # grpcio cancels calls at random once a thousand wait to be picked up. Our queues refuse with a reason.
            "grpc.server.max_pending_requests": 1 << 16,
            "grpc.server.max_pending_requests_hard_limit": 1 << 16,
            # It also cancels those that wait for 30 s, and onnxruntime can hold the GIL that long for a large model.
            "grpc.server_max_unrequested_time_in_server": 3600,
            # Between the two, which are 8 and 16 kB by default, it refuses at random.
            "grpc.max_metadata_size": MOST_HEADER_BYTES,
            "grpc.absolute_max_metadata_size": MOST_HEADER_BYTES,
            "grpc.server_handshake_timeout_ms": _milliseconds(timeouts.handshake),
            "grpc.max_connection_idle_ms": _milliseconds(timeouts.idle),
            # A connection with an open call is never idle. Pings find out whether its client is still there.
            "grpc.keepalive_time_ms": _milliseconds(timeouts.idle),
            **({"grpc.max_connection_age_ms": _milliseconds(timeouts.age)} if timeouts.age else {}),
        }
        with _threads_that_wait_their_turn():
            self._server = grpc.aio.server(options=list({**options, **settings.options}.items()))
        for rpc in rpcs:
            handler = RpcHandler(rpc, service, keys, timeouts.idle).for_grpcio()
            self._server.add_generic_rpc_handlers(
                [grpc.method_handlers_generic_handler(rpc.service, {rpc.method: handler})]
            )
        if tls := settings.tls or tls:
            authority = tls.client_authority.read_bytes() if tls.client_authority else None
            pair = tls.key.read_bytes(), tls.certificate.read_bytes()
            self._server.add_secure_port(address, grpc.ssl_server_credentials([pair], authority, bool(authority)))
        else:
            self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)


@contextmanager
def _threads_that_wait_their_turn() -> Iterator[None]:
    """On a single core, the threads that start in this block do not interrupt a running thread when they wake.

    grpcio wakes one of its own four times a call, and each would switch away from the event loop and back.
    """
    with ExitStack() as undo:
        # Some sandboxes refuse these calls.
        with suppress(OSError):
            if (
                sys.platform == "linux"
                and len(os.sched_getaffinity(0)) == 1
                and os.sched_getscheduler(0) == os.SCHED_OTHER
            ):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                undo.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _milliseconds(seconds: float) -> int:
    return math.ceil(seconds * 1000)
