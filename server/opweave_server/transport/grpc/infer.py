"""Inference over gRPC."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from opweave.graph.types import Array
from opweave_server.api.service import Service
from opweave_server.protocol import grpc_codec
from opweave_server.protocol.errors import BadRequest, RequestError, TooLarge, encodable
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature

_InferRequest = message_class("ModelInferRequest")
_StreamResponse = message_class("ModelStreamInferResponse")
_FINAL = "triton_final_response"
_MOST_UNANSWERED = 512


class _GrpcRequest(Request):
    def __init__(self, service: Service, data: bytes, metadata: Mapping[str, str]) -> None:
        super().__init__(len(data))
        self._service, self._metadata = service, metadata
        try:
            self.message: Message = _InferRequest.FromString(data)
        except DecodeError:
            raise service.count(BadRequest("the request is not a valid ModelInferRequest")) from None

    @property
    def headers(self) -> Mapping[str, str]:
        return self._metadata

    def decode(self, signature: Signature) -> None:
        grpc_codec.decode(self, signature, self.message)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Message:
        return grpc_codec.encode(self, signature, answers)

    def submit(self) -> None:
        self._service.infer(self.message.model_name, self.message.model_version, self)


class _UnaryRequest(_GrpcRequest):
    outcome: asyncio.Future[Message | RequestError]

    def send(self, reply: Message) -> None:
        if not self.outcome.done():
            self.outcome.set_result(reply)

    def refuse(self, refusal: RequestError) -> None:
        # Its traceback would lead back to this request, and keep the message until the garbage collector comes.
        refusal.__traceback__ = None
        if refusal.pause_seconds:
            return self._service.pauses.call_within(refusal.pause_seconds, partial(self.send, refusal))
        return self.send(refusal)


def _metadata(service: Service, context: Any) -> Mapping[str, str]:
    """To be read as a call begins: once it is cancelled, grpcio would read them from memory that it has freed."""
    return dict(context.invocation_metadata()) if service.repository.tracer.wants_all else {}


async def infer(service: Service, data: bytes, context: Any) -> Message | RequestError:
    request = _UnaryRequest(service, data, _metadata(service, context))
    request.outcome = asyncio.get_running_loop().create_future()
    request.submit()
    try:
        return await request.outcome
    except asyncio.CancelledError:
        request.abandon()
        raise


class _StreamedRequest(_GrpcRequest):
    streams = True
    stream: "_Stream"
    decoupled = False

    def decode(self, signature: Signature) -> None:
        self.decoupled = signature.decoupled
        if self.decoupled:
            self.stream.stop_waiting_for(self)
        super().decode(signature)

    def send_more(self, reply: Message | RequestError) -> None:
        self.stream.outbox.put_nowait(self._response(reply, final=False))

    def send(self, reply: Message | None) -> None:
        if reply is None and self.parameters.get("triton_enable_empty_final_response") is not True:
            return self.stream.finish(self, None)
        return self.stream.finish(self, self._response(reply, final=True))

    def refuse(self, refusal: RequestError) -> None:
        self.stream.finish(self, self._response(refusal, final=True))

    def _response(self, reply: Message | RequestError | None, final: bool) -> Message:
        error = encodable(str(reply)) or reply.grpc_code if isinstance(reply, RequestError) else ""
        if error or reply is None:
            reply = {key: getattr(self.message, key) for key in ("id", "model_name", "model_version")}
        response = _StreamResponse(error_message=error, infer_response=reply)
        response.infer_response.parameters[_FINAL].bool_param = final
        return response


class _Stream:
    """One ModelStreamInfer call. As in Triton, replies keep the order of their requests, except decoupled ones."""

    reading: asyncio.Task[None]

    def __init__(self, metadata: Mapping[str, str]) -> None:
        self._metadata = metadata
        self.outbox = asyncio.Queue[Message | None]()
        """None ends the call."""
        self.open: set[Request] = set()
        self._turns: dict[Request, Message | None] = {}
        self._all_read = self._ended = False
        self.has_room = asyncio.Event()

    def end(self) -> None:
        """grpcio leaks the message of a cancelled read, so the reading is left to notice this by itself."""
        self._ended = True
        self.has_room.set()
        for request in list(self.open):
            request.abandon()

    async def read(self, service: Service, context: Any) -> None:
        try:
            # No read may start once the call has ended, since grpcio has freed it.
            while not self._ended and isinstance(data := await context.read(), bytes) and not self._ended:
                self._take(service, data)
                # A client that does not read its replies is not read from.
                while not self._ended and len(self.open) + len(self._turns) + self.outbox.qsize() > _MOST_UNANSWERED:
                    self.has_room.clear()
                    await self.has_room.wait()
        except grpc.aio.BaseError:
            pass
        finally:
            self._all_read = True
            self._flush()

    def _take(self, service: Service, data: bytes) -> None:
        try:
            if len(data) > service.max_request_bytes:
                raise service.count(TooLarge(service.max_request_bytes))
            request = _StreamedRequest(service, data, self._metadata)
        except RequestError as refusal:
            return self.outbox.put_nowait(_StreamResponse(error_message=str(refusal)))
        request.stream = self
        self.open.add(request)
        self._turns[request] = None
        return request.submit()

    def stop_waiting_for(self, request: Request) -> None:
        self._turns.pop(request, None)

    def finish(self, request: Request, response: Message | None) -> None:
        self.open.discard(request)
        if request in self._turns:
            self._turns[request] = response
        elif response is not None:
            self.outbox.put_nowait(response)
        self._flush()

    def _flush(self) -> None:
        while self._turns and (first := next(iter(self._turns))) not in self.open:
            self.outbox.put_nowait(self._turns.pop(first))
        self.has_room.set()
        if self._all_read and not self.open:
            self.outbox.put_nowait(None)


async def stream_infer(service: Service, _: object, context: Any) -> AsyncIterator[bytes]:
    stream = _Stream(_metadata(service, context))
    stream.reading = asyncio.ensure_future(stream.read(service, context))
    try:
        while (response := await stream.outbox.get()) is not None:
            yield response.SerializeToString()
            stream.has_room.set()
    finally:
        stream.end()
