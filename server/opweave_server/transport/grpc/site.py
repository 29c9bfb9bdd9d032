"""Serves the rows of the table of RPCs. Both transports come here, so their statuses and messages agree."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from opweave_server.api.routes import Role
from opweave_server.api.rpcs import GrpcInference, Rpc, Stream, parse_message
from opweave_server.api.service import Service
from opweave_server.observe.traces import log_admin_call
from opweave_server.protocol.errors import RequestError, Unsupported, as_request_error, encodable, shown
from opweave_server.transport.access import Access

Outcome: TypeAlias = bytes | RequestError
"""The end of a unary call: its serialised reply, or its error."""
NO_MESSAGE = "the call ended before its message"
# An error's text travels in a header, of which clients take about 8 kB, with each byte past ASCII written as three.
_MOST_ERROR_BYTES = 2000


class GrpcSite:
    """What the calls of the gRPC port share. It counts in the metrics the failures that no model has counted."""

    def __init__(self, service: Service, rpcs: Iterable[Rpc], access: Access) -> None:
        self.service, self.access = service, access
        self.rpcs = {rpc.path: rpc for rpc in rpcs}
        self.reads_metadata = service.repository.tracer.wants_all or bool(access.keys)
        """Whether logs or traces may use a call's metadata. If not, a transport need not decode it."""

    def admit(self, path: str, authorization: bytes) -> tuple[Rpc | RequestError, str]:
        """The row that serves a call, or the reason why the call is refused; and the label of its key."""
        if (rpc := self.rpcs.get(path)) is None:
            return Unsupported(f"there is no method {shown(path)}"), ""
        if not self.access.keys:
            return rpc, ""
        role, label = self.access.keys.caller(authorization)
        error = role.denial(rpc.role)
        return self.service.count(error) if error else rpc, label

    def infer(
        self, rpc: Rpc, data: bytes, metadata: Mapping[str, str], deadline: float, end: Callable[[Any, Outcome], None]
    ) -> GrpcInference | None:
        """Submit the message of a row with a codec. `end` is called once, perhaps before this returns."""
        assert rpc.codec
        try:
            request = rpc.codec(rpc.codec.parse(rpc.request_class, data, self.service), len(data), metadata, end)
        except Exception as error:
            end(None, self.service.count(as_request_error(error).with_traceback(None)))
            return None
        request.deadline = deadline
        self.service.submit(request)
        return request

    async def answer(self, rpc: Rpc, data: bytes, metadata: Mapping[str, str], deadline: float) -> Outcome:
        """Serve any unary call. Cancelling this abandons the call's inference."""
        if rpc.unary:
            try:
                if rpc.role is Role.ADMIN:
                    log_admin_call(rpc.path, metadata)
                fields = await rpc.unary(self.service, parse_message(rpc.request_class, data, self.service))
                reply: bytes = rpc.response_class(**fields).SerializeToString()
            except Exception as cause:
                return self._failure(cause)
            return reply
        outcome: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
        request = self.infer(
            rpc, data, metadata, deadline, lambda _, end: None if outcome.done() else outcome.set_result(end)
        )
        try:
            return await outcome
        except asyncio.CancelledError:
            if request:
                request.abandon()
            raise

    async def stream(self, rpc: Rpc, stream: Stream) -> RequestError | None:
        """Serve a streaming call to its end, and return its error if it has one."""
        assert rpc.streaming
        try:
            await rpc.streaming(self.service, stream)
        except Exception as cause:
            return self._failure(cause)
        return None

    def _failure(self, cause: Exception) -> RequestError:
        """A fault of ours is counted, so that alerts see it."""
        error = as_request_error(cause).with_traceback(None)
        return self.service.count(error) if error is not cause and error.outcome == "error" else error


def error_details(error: RequestError) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The status message of an error, and its further trailers."""
    text = encodable(str(error)).encode()[:_MOST_ERROR_BYTES].decode(errors="ignore")
    return text, (("grpc-retry-pushback-ms", str(error.retry_seconds * 1000)),) if error.retry_seconds else ()
