"""The gRPC port: inference, health and reflection."""

import asyncio
import math
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from opweave_server.api.service import Service
from opweave_server.protocol.access import Tls
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.messages import POOL, Message, message_class
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.grpc.guard import Guard
from opweave_server.transport.grpc.infer import infer, stream_infer
from opweave_server.transport.grpc.methods import METHODS
from opweave_server.transport.grpc.unary import unary_handler
from opweave_server.transport.timeouts import Timeouts

SERVICE_NAME = "inference.GRPCInferenceService"
_WATCH_SECONDS = 0.2
_MOST_MESSAGE_BYTES = 2**31 - 1
# grpcio refuses a larger message in its own words. One that is only this far over the limit is ours to refuse.
_SLACK_BYTES = 16 << 20


@dataclass(frozen=True)
class GrpcSettings:
    options: Mapping[str, int] = field(default_factory=dict)
    tls: Tls | None = None
    """For this port alone."""


class _Health:
    """The standard health service. Readiness is worked out for each call, so it cannot go stale."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def _status(self, name: str) -> health_pb2.HealthCheckResponse:
        status = "SERVING" if self._service.ready else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status if name in ("", SERVICE_NAME) else "SERVICE_UNKNOWN")

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Any) -> health_pb2.HealthCheckResponse:
        if request.service not in ("", SERVICE_NAME):
            await context.abort(grpc.StatusCode.NOT_FOUND)
        return self._status(request.service)

    async def Watch(self, request: health_pb2.HealthCheckRequest, _: Any) -> AsyncIterator[Message]:
        last = None
        while True:
            if (status := self._status(request.service)) != last:
                yield (last := status)
            await asyncio.sleep(_WATCH_SECONDS)


class GrpcListener:
    def __init__(
        self, service: Service, address: str, tls: Tls | None, timeouts: Timeouts, settings: GrpcSettings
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
        guards = [Guard(service, keys)] if (keys := service.access.keys) else None
        with _threads_that_wait_their_turn():
            self._server = grpc.aio.server(interceptors=guards, options=list({**options, **settings.options}.items()))
        calls = {name: partial(_call, service, name) for name in METHODS} | {"ModelInfer": partial(infer, service)}
        handlers = {name: unary_handler(service, timeouts.idle, call) for name, call in calls.items()}
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(partial(stream_infer, service))
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE_NAME, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(cast(Any, _Health(service)), self._server)
        for file in health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR:
            POOL.AddSerializedFile(file.serialized_pb)
        reflection.enable_server_reflection(
            [SERVICE_NAME, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server, POOL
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


async def _call(service: Service, name: str, data: bytes, _: Any) -> Message:
    try:
        request = message_class(f"{name}Request").FromString(data)
    except DecodeError:
        raise BadRequest(f"the request is not a valid {name}Request") from None
    return message_class(f"{name}Response")(**await METHODS[name](service, request))
