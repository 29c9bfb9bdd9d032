"""Calls of one message each way.

To grpcio they are streams, which look the same on the wire. It would hide a unary call from us until its message was
whole, so one that is too slow or far too large could be neither ended nor counted.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeAlias

import grpc

from opweave_server.api.service import Service
from opweave_server.protocol.errors import BadRequest, Cancelled, RequestError, TooLarge, as_request_error
from opweave_server.protocol.messages import Message
from opweave_server.transport.grpc.guard import abort

Call: TypeAlias = Callable[[bytes, Any], Awaitable[Message | RequestError]]
_NO_MESSAGE, _TOO_SLOW = "the call ended before its message", "the request took too long to arrive"


def unary_handler(service: Service, seconds: float, call: Call) -> "grpc.RpcMethodHandler[Any, Any]":
    """A message has `seconds` to arrive."""
    loop, late, ending = asyncio.get_running_loop(), set[Any](), set[asyncio.Task[None]]()

    def time_out(context: Any) -> None:
        late.add(context)
        ending.add(task := loop.create_task(_end_from_outside(context)))
        task.add_done_callback(ending.discard)

    async def handle(_: object, context: Any) -> Any:
        # grpcio leaks what a cancelled read holds, so a slow one is left to end with its call.
        timer, data = loop.call_later(seconds, time_out, context), None
        try:
            data = await context.read()
        finally:
            timer.cancel()
            if not isinstance(data, bytes):
                # grpcio does not tell a client that left from one that sent nothing, or far too much.
                service.count(BadRequest(_TOO_SLOW) if context in late else Cancelled(_NO_MESSAGE))
            late.discard(context)
        if not isinstance(data, bytes):
            return await abort(context, BadRequest(_NO_MESSAGE))
        try:
            if len(data) > service.max_request_bytes:
                raise service.count(TooLarge(service.max_request_bytes))
            if not isinstance(outcome := await call(data, context), RequestError):
                return outcome.SerializeToString()
        except Exception as error:
            outcome = as_request_error(error).with_traceback(None)
        # An abort leaves this frame to the garbage collector.
        del data
        return await abort(context, outcome)

    return grpc.stream_unary_rpc_method_handler(handle)


async def _end_from_outside(context: Any) -> None:
    with suppress(grpc.aio.AbortError):
        await abort(context, BadRequest(_TOO_SLOW))
