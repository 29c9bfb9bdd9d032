"""Inference over gRPC."""

import asyncio
from collections.abc import Mapping

from google.protobuf.message import DecodeError

from opweave.graph.types import Array
from opweave_server.protocol import grpc_codec
from opweave_server.protocol.errors import BadRequest, Refusal
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.service import Service

_InferRequest = message_class("ModelInferRequest")


class _GrpcRequest(Request):
    def __init__(self, data: bytes) -> None:
        super().__init__(len(data))
        try:
            self.message: Message = _InferRequest.FromString(data)
        except DecodeError:
            raise BadRequest("the request is not a valid ModelInferRequest") from None

    def decode(self, signature: Signature) -> None:
        grpc_codec.decode(self, signature, self.message)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Message:
        return grpc_codec.encode(self, signature, answers)

    def submit_to(self, service: Service) -> None:
        service.infer(self.message.model_name, self.message.model_version, self)


class _UnaryRequest(_GrpcRequest):
    outcome: asyncio.Future[Message | Refusal]

    def send(self, reply: Message) -> None:
        if not self.outcome.done():
            self.outcome.set_result(reply)

    def refuse(self, refusal: Refusal) -> None:
        self.send(refusal)


async def infer(service: Service, data: bytes) -> Message:
    request = _UnaryRequest(data)
    request.outcome = asyncio.get_running_loop().create_future()
    request.submit_to(service)
    try:
        outcome = await request.outcome
    except asyncio.CancelledError:
        request.abandon()
        raise
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome
