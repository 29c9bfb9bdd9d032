"""Serves a row of the table of RPCs through grpcio.

To grpcio every request is a stream, which looks the same on the wire. It would hide a unary call from us until its
message was whole, so one that has no key, or is too slow or far too large, could be neither ended nor counted.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import grpc

from opweave_server.api.rpcs import GrpcInference, Rpc, parse_message
from opweave_server.api.service import Service
from opweave_server.protocol.errors import (
    BadRequest,
    Cancelled,
    RequestError,
    TooLarge,
    TooSlow,
    as_request_error,
    encodable,
)
from opweave_server.protocol.messages import Message
from opweave_server.transport.access import Keys

# Error texts travel in a header, of which clients take about 8 kB, with each byte past ASCII written as three.
_MOST_ERROR_BYTES = 2000
_NO_MESSAGE = "the call ended before its message"


class RpcHandler:
    def __init__(self, rpc: Rpc, service: Service, keys: Keys | None, message_seconds: float) -> None:
        """The message of a unary call has `message_seconds` to arrive."""
        self._rpc, self._service, self._keys, self._message_seconds = rpc, service, keys, message_seconds
        self._loop = asyncio.get_running_loop()
        self._late = set[Any]()
        self._aborts = set[asyncio.Task[None]]()

    def for_grpcio(self) -> "grpc.RpcMethodHandler[Any, Any]":
        if self._rpc.streaming:
            return grpc.stream_stream_rpc_method_handler(self._streaming)
        return grpc.stream_unary_rpc_method_handler(self._unary)

    def _admit(self, context: Any) -> Mapping[str, str] | RequestError:
        """The call's metadata without its key, or why the key is refused.

        This must run as the call begins: once it is cancelled, grpcio would read memory that it has freed.
        """
        if not (self._keys or self._service.repository.tracer.wants_all):
            return {}
        metadata = dict(context.invocation_metadata())
        authorization = str(metadata.pop("authorization", "")).encode()
        error = self._keys.role_of(authorization).denial(self._rpc.role) if self._keys else None
        return self._service.count(error) if error else metadata

    async def _unary(self, _: object, context: Any) -> Any:
        rpc, service = self._rpc, self._service
        if isinstance(metadata := self._admit(context), RequestError):
            return await _abort(context, metadata)
        # grpcio leaks what a cancelled read holds, so a slow one is left to end with its call.
        timer, data = self._loop.call_later(self._message_seconds, self._time_out, context), None
        try:
            data = await context.read()
        finally:
            timer.cancel()
            if not isinstance(data, bytes):
                # grpcio does not tell a client that left from one that sent nothing, or far too much.
                service.count(TooSlow() if context in self._late else Cancelled(_NO_MESSAGE))
            self._late.discard(context)
        if not isinstance(data, bytes):
            return await _abort(context, BadRequest(_NO_MESSAGE))
        try:
            if len(data) > service.max_request_bytes:
                raise service.count(TooLarge(service.max_request_bytes))
            if rpc.codec:
                outcome = await self._infer(rpc.codec, data, metadata)
            elif rpc.unary:
                outcome = rpc.response_class(**await rpc.unary(service, parse_message(rpc.request_class, data)))
            if not isinstance(outcome, RequestError):
                return outcome.SerializeToString()
        except Exception as cause:
            outcome = self._failure(cause)
        # An abort leaves this frame to the garbage collector.
        del data
        return await _abort(context, outcome)

    async def _infer(
        self, codec: type[GrpcInference], data: bytes, metadata: Mapping[str, str]
    ) -> Message | RequestError:
        try:
            message = parse_message(self._rpc.request_class, data)
        except RequestError as error:
            raise self._service.count(error) from None
        outcome = self._loop.create_future()

        def end(_: GrpcInference, result: Message | RequestError) -> None:
            _resolve(outcome, result)

        request = codec(message, len(data), metadata, end)
        self._service.submit(request)
        try:
            return await outcome
        except asyncio.CancelledError:
            request.abandon()
            raise

    async def _streaming(self, _: object, context: Any) -> None:
        if isinstance(metadata := self._admit(context), RequestError):
            return await _abort(context, metadata)
        stream = _Stream(context, metadata)
        try:
            return await self._rpc.streaming(self._service, stream) if self._rpc.streaming else None
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            # A write to a client that has just gone.
            return None
        except Exception as cause:
            return await _abort(context, self._failure(cause))
        finally:
            stream.ended = True

    def _failure(self, cause: Exception) -> RequestError:
        """A fault of ours is counted, so that alerts see it."""
        error = as_request_error(cause).with_traceback(None)
        return self._service.count(error) if error is not cause and error.outcome == "error" else error

    def _time_out(self, context: Any) -> None:
        async def abort() -> None:
            with suppress(grpc.aio.AbortError):
                await _abort(context, TooSlow())

        self._late.add(context)
        self._aborts.add(task := self._loop.create_task(abort()))
        task.add_done_callback(self._aborts.discard)


class _Stream:
    def __init__(self, context: Any, metadata: Mapping[str, str]) -> None:
        self._context, self.metadata = context, metadata
        self.ended = False

    async def read(self) -> bytes | None:
        # No read may start once the call has ended, since grpcio has freed it.
        with suppress(grpc.aio.BaseError):
            if not self.ended and isinstance(data := await self._context.read(), bytes):
                return data
        return None

    async def write(self, message: Message) -> None:
        await self._context.write(message.SerializeToString())


def _resolve(outcome: asyncio.Future[Any], result: Message | RequestError) -> None:
    if not outcome.done():
        outcome.set_result(result)


async def _abort(context: "grpc.aio.ServicerContext[bytes, bytes]", error: RequestError) -> None:
    details = encodable(str(error)).encode()[:_MOST_ERROR_BYTES].decode(errors="ignore")
    hint = (("grpc-retry-pushback-ms", str(error.retry_seconds * 1000)),) if error.retry_seconds else ()
    # grpcio fails to send to a client that has just gone, and would log that as an error of ours.
    with suppress(grpc.aio.InternalError):
        await context.abort(grpc.StatusCode[error.grpc_code], details, hint)
