"""Holds every call against its key, and ends a call with a refusal."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import grpc

from opweave_server.api.service import Service
from opweave_server.protocol.access import Keys, Role
from opweave_server.protocol.errors import RequestError, encodable

# Error texts travel in a header, of which clients take about 8 kB, with each byte past ASCII written as three.
_MOST_ERROR_BYTES = 2000
_INFERENCE = "/inference.GRPCInferenceService/"
_FOR_INFER = ("ServerMetadata", "ModelReady", "ModelMetadata", "ModelConfig", "ModelStatistics", "RepositoryIndex")
_NEEDED = {
    **dict.fromkeys([f"{_INFERENCE}ServerLive", f"{_INFERENCE}ServerReady"], Role.NONE),
    **dict.fromkeys(["/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"], Role.NONE),
    **{_INFERENCE + name: Role.INFER for name in ("ModelInfer", "ModelStreamInfer", *_FOR_INFER)},
    **{f"/grpc.reflection.{v}.ServerReflection/ServerReflectionInfo": Role.INFER for v in ("v1", "v1alpha")},
}
"""Any other method needs an admin."""


class Guard(grpc.aio.ServerInterceptor):
    def __init__(self, service: Service, keys: Keys) -> None:
        self._service, self._keys = service, keys

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], details: grpc.HandlerCallDetails
    ) -> Any:
        role = self._keys.role_of(str(dict(details.invocation_metadata).get("authorization", "")).encode())
        refusal = role.refusal(_NEEDED.get(details.method, Role.ADMIN))
        if refusal is None:
            return await continuation(details)

        async def refuse(_: object, context: Any) -> None:
            await abort(context, self._service.count(refusal))

        # A streaming handler answers any kind of call, and does so before its message is read.
        return grpc.stream_stream_rpc_method_handler(refuse)


async def abort(context: "grpc.aio.ServicerContext[bytes, bytes]", refusal: RequestError) -> None:
    details = encodable(str(refusal)).encode()[:_MOST_ERROR_BYTES].decode(errors="ignore")
    hint = (("grpc-retry-pushback-ms", str(refusal.retry_seconds * 1000)),) if refusal.retry_seconds else ()
    # grpcio fails to send to a client that has just gone, and would log that as an error of ours.
    with suppress(grpc.aio.InternalError):
        await context.abort(grpc.StatusCode[refusal.grpc_code], details, hint)
