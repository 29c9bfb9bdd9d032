"""What the routes share: paths with and without a version, request bodies, and the way to the pipeline."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter, Request, Response

from opweave_server.api.service import Service
from opweave_server.protocol.errors import BadRequest, RequestError
from opweave_server.protocol.json_tensors import parse
from opweave_server.protocol.request import Request as InferRequest
from opweave_server.transport.http.compression import inflate
from opweave_server.transport.http.infer import Client, Reply

Handler = TypeVar("Handler", bound=Callable[..., Any])


def model_route(router: APIRouter, method: str, tail: str, **options: Any) -> Callable[[Handler], Handler]:
    """A route under /models/{name} and under /models/{name}/versions/{version}."""

    def register(handler: Handler) -> Handler:
        for path in f"/models/{{name}}/versions/{{version}}{tail}", f"/models/{{name}}{tail}":
            router.add_api_route(path, handler, methods=[method], **options)
        return handler

    return register


async def body_of(request: Request, service: Service) -> bytes:
    body = await request.body()
    if encoding := request.headers.get("content-encoding"):
        try:
            return await asyncio.to_thread(inflate, body, encoding, service.max_request_bytes)
        except RequestError as refusal:
            raise service.count(refusal) from None
    return body


async def json_object(request: Request, service: Service) -> dict[str, Any]:
    """An empty body is an empty object."""
    document = parse(await body_of(request, service) or b"{}")
    if not isinstance(document, dict):
        raise BadRequest("the request must be a JSON object")
    return document


class Waiter:
    """The client of an inference request that a route awaits."""

    def __init__(self, request: Request) -> None:
        self._began: float = request.state.began
        self._client: Client = request.state.client
        self._reply = asyncio.Future[Reply]()

    def answer(self, request: InferRequest, reply: Reply) -> None:
        if not self._reply.done():
            self._reply.set_result(reply)

    def hold_back(self, seconds: float) -> None:
        self._client.hold_back(seconds)

    async def infer(self, service: Service, name: str, version: str, request: InferRequest) -> Response:
        service.infer(name, version, request, self._began)
        try:
            return as_response(await self._reply)
        except asyncio.CancelledError:
            request.abandon()
            raise


def as_response(reply: Reply) -> Response:
    headers = dict(line.split(": ", 1) for line in reply.headers.decode().splitlines())
    return Response(reply.body, reply.status, headers)
