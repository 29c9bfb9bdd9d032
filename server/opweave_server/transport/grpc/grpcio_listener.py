"""The gRPC port served by grpcio, for `--grpc-transport grpcio`. The native transport is tested against it.

To grpcio every request is a stream, which looks the same on the wire. It would hide a unary call from us until its
message was whole, so one that has no key or is too slow could be neither ended nor counted.
"""

import asyncio
import math
import socket
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import perf_counter
from typing import Any

import grpc

from opweave import Error
from opweave_server.api.service import Service
from opweave_server.observe.traces import KEY_LABEL
from opweave_server.protocol.errors import BadRequest, Cancelled, RequestError, TooLarge, TooSlow
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.access import Tls
from opweave_server.transport.grpc.settings import MOST_OPEN_CALLS, GrpcSettings
from opweave_server.transport.grpc.site import NO_MESSAGE, GrpcSite, error_details
from opweave_server.transport.timeouts import Timeouts

_MOST_MESSAGE_BYTES = 2**31 - 1
# grpcio refuses a larger message in its own words. One that is only this far over the limit is ours to refuse.
_SLACK_BYTES = 16 << 20


class GrpcioListener(grpc.GenericRpcHandler):
    """A grpcio server, and the handler of all its calls."""

    def __init__(self, site: GrpcSite, tls: Tls | None, timeouts: Timeouts, settings: GrpcSettings) -> None:
        self._site, self._tls, self._timeouts = site, tls, timeouts
        options = _options(site.service.max_request_bytes, timeouts, settings)
        self._server = grpc.aio.server(handlers=[self], options=list(options.items()))

    async def start(self, listening: socket.socket) -> None:
        # grpcio binds for itself, and says little when it cannot. This socket has shown that it can.
        host, port = listening.getsockname()[:2]
        listening.close()
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if tls := self._tls:
                await self.reload()
                credentials = grpc.dynamic_ssl_server_credentials(
                    self._certificates, lambda: self._certificates, bool(tls.client_authority)
                )
                self._server.add_secure_port(address, credentials)
            else:
                self._server.add_insecure_port(address)
        except RuntimeError as error:
            raise Error(f"cannot listen for gRPC on {address}") from error
        await self._server.start()

    async def reload(self) -> None:
        """Read the TLS files again. grpcio asks for them at each handshake."""
        if tls := self._tls:
            tls.server_context()
            authority = tls.client_authority.read_bytes() if tls.client_authority else None
            pair = tls.key.read_bytes(), tls.certificate.read_bytes()
            self._certificates = grpc.ssl_server_certificate_configuration([pair], authority)

    async def stop(self, grace: float) -> None:
        await self._server.stop(grace)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        metadata = {name: value for name, value in handler_call_details.invocation_metadata if isinstance(value, str)}
        return grpc.stream_stream_rpc_method_handler(partial(self._serve, handler_call_details.method, metadata))

    async def _serve(self, path: str, metadata: dict[str, str], _: object, context: Any) -> None:
        site, stream = self._site, _Stream(context, metadata, self._site.service)
        rpc, metadata[KEY_LABEL] = site.admit(path, metadata.pop("authorization", "").encode())
        try:
            if isinstance(rpc, RequestError):
                error: RequestError | None = rpc
            elif rpc.streaming:
                error = await site.stream(rpc, stream)
            else:
                data = await self._only_message(stream)
                outcome = (
                    data if isinstance(data, RequestError) else await site.answer(rpc, data, metadata, stream.deadline)
                )
                error = outcome if isinstance(outcome, RequestError) else None
                if isinstance(outcome, bytes):
                    await stream.write(outcome)
        finally:
            stream.ended = True
        if error:
            text, trailers = error_details(error)
            context.set_code(grpc.StatusCode[error.grpc_code])
            context.set_details(text)
            context.set_trailing_metadata(trailers)

    async def _only_message(self, stream: "_Stream") -> bytes | RequestError:
        count = self._site.service.count
        try:
            async with asyncio.timeout(self._timeouts.idle):
                data = await stream.read()
        except TimeoutError:
            return count(TooSlow())
        except TooLarge as error:
            return count(error)
        except asyncio.CancelledError:
            count(Cancelled(NO_MESSAGE))
            raise
        if data is None:
            # grpcio does not tell a client that left from one that sent nothing, or far too much.
            count(Cancelled(NO_MESSAGE))
            return BadRequest(NO_MESSAGE)
        return data


class _Stream:
    """grpcio's context as a Stream."""

    def __init__(self, context: Any, metadata: Mapping[str, str], service: Service) -> None:
        self._context, self.metadata = context, metadata
        self._limit, self._memory = service.max_request_bytes, service.memory
        remaining = context.time_remaining()
        self.deadline = math.inf if remaining is None else perf_counter() + remaining
        self.ended = False

    async def read(self) -> bytes | None:
        # grpcio leaks the message of a cancelled read, so a read is left to end with its call.
        data = await asyncio.shield(self._read())
        if data and len(data) > self._limit:
            raise TooLarge(self._limit)
        return data

    async def _read(self) -> bytes | None:
        # No read may start once the call has ended, since grpcio has freed it.
        with suppress(grpc.aio.BaseError):
            if not self.ended and isinstance(data := await self._context.read(), bytes):
                return data
        return None

    async def write(self, data: bytes) -> None:
        # grpcio keeps a copy of its own until the client has read it.
        self._memory.held += 2 * len(data)
        try:
            # A write to a client that has just gone fails. grpcio then cancels the handler.
            with suppress(grpc.aio.BaseError, grpc.aio.InternalError):
                await self._context.write(data)
        finally:
            self._memory.held -= 2 * len(data)


def _options(max_request_bytes: int, timeouts: Timeouts, settings: GrpcSettings) -> dict[str, int]:
    times = {
        "grpc.server_handshake_timeout_ms": timeouts.handshake,
        "grpc.max_connection_idle_ms": timeouts.idle,
        "grpc.keepalive_time_ms": settings.keepalive_time or timeouts.idle,
        "grpc.keepalive_timeout_ms": settings.keepalive_timeout,
        "grpc.http2.ping_timeout_ms": settings.keepalive_timeout,
        "grpc.http2.min_ping_interval_without_data_ms": settings.min_ping_interval,
        "grpc.max_connection_age_ms": settings.max_age or timeouts.age,
        "grpc.max_connection_age_grace_ms": settings.max_age_grace or None,
    }
    return {name: math.ceil(seconds * 1000) for name, seconds in times.items() if seconds is not None} | {
        "grpc.keepalive_permit_without_calls": int(settings.permit_without_calls),
        "grpc.http2.max_pings_without_data": settings.max_pings_without_data,
        "grpc.http2.max_ping_strikes": settings.max_ping_strikes,
        "grpc.max_concurrent_streams": MOST_OPEN_CALLS,
        "grpc.max_receive_message_length": min(max_request_bytes + _SLACK_BYTES, _MOST_MESSAGE_BYTES),
        "grpc.max_send_message_length": _MOST_MESSAGE_BYTES,
        # Otherwise a second server binds the same port without a word, and takes half of the calls.
        "grpc.so_reuseport": 0,
        # Between the two, which are 8 and 16 kB by default, it refuses at random.
        "grpc.max_metadata_size": MOST_HEADER_BYTES,
        "grpc.absolute_max_metadata_size": MOST_HEADER_BYTES,
    }
