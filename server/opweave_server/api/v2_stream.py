"""ModelStreamInfer: many inferences on one gRPC call, which is also how decoupled models answer."""

import asyncio

from opweave_server.api.routes import Role
from opweave_server.api.rpcs import RpcGroup, Stream, parse_message
from opweave_server.api.service import Service
from opweave_server.api.v2 import GRPC_SERVICE, InferRpc
from opweave_server.protocol.errors import RequestError, TooLarge, encodable
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature

RPCS = RpcGroup(GRPC_SERVICE, Role.INFER)
_InferRequest = message_class("ModelInferRequest")
_StreamResponse = message_class("ModelStreamInferResponse")
_FINAL = "triton_final_response"
_MOST_UNANSWERED = 512


@RPCS.add("ModelStreamInfer")
async def stream_infer(service: Service, stream: Stream) -> None:
    exchange = _Exchange(service, stream)
    try:
        while (response := await exchange.outbox.get()) is not None:
            await stream.write(response)
            exchange.has_room.set()
    finally:
        exchange.end()


class _StreamedRequest(InferRpc):
    streams = True
    exchange: "_Exchange"

    def decode(self, signature: Signature) -> None:
        if signature.decoupled:
            self.exchange.answer_out_of_order(self)
        super().decode(signature)

    def send_more(self, reply: Message | RequestError) -> None:
        self.exchange.outbox.put_nowait(self._response(reply, final=False))

    def last_response(self, reply: Message | RequestError | None) -> Message | None:
        if reply is None and self.parameters.get("triton_enable_empty_final_response") is not True:
            return None
        return self._response(reply, final=True)

    def _response(self, reply: Message | RequestError | None, final: bool) -> Message:
        error = encodable(str(reply)) or reply.grpc_code if isinstance(reply, RequestError) else ""
        if error or reply is None:
            reply = {key: getattr(self.message, key) for key in ("id", "model_name", "model_version")}
        response = _StreamResponse(error_message=error, infer_response=reply)
        response.infer_response.parameters[_FINAL].bool_param = final
        return response


class _Exchange:
    """The requests of one call. As in Triton, replies keep the order of their requests, except decoupled ones."""

    def __init__(self, service: Service, stream: Stream) -> None:
        self._service, self._stream = service, stream
        self.outbox = asyncio.Queue[Message | None]()
        """None ends the call."""
        self.has_room = asyncio.Event()
        self._open: set[Request] = set()
        self._in_order: dict[Request, Message | None] = {}
        """Each request whose reply must wait for earlier ones, with that reply once it is ready."""
        self._all_read = self._ended = False
        self._reading = asyncio.ensure_future(self._read())

    def end(self) -> None:
        """The reading task is not cancelled, because grpcio leaks the message of a cancelled read."""
        self._ended = True
        self.has_room.set()
        for request in list(self._open):
            request.abandon()

    def answer_out_of_order(self, request: Request) -> None:
        self._in_order.pop(request, None)

    async def _read(self) -> None:
        try:
            while (data := await self._stream.read()) is not None and not self._ended:
                self._submit(data)
                # A client that does not read its replies is not read from.
                while not self._ended and self._unanswered() > _MOST_UNANSWERED:
                    self.has_room.clear()
                    await self.has_room.wait()
        finally:
            self._all_read = True
            self._flush()

    def _unanswered(self) -> int:
        return len(self._open) + len(self._in_order) + self.outbox.qsize()

    def _submit(self, data: bytes) -> None:
        service = self._service
        try:
            if len(data) > service.max_request_bytes:
                raise TooLarge(service.max_request_bytes)
            message = parse_message(_InferRequest, data)
        except RequestError as error:
            return self.outbox.put_nowait(_StreamResponse(error_message=str(service.count(error))))
        request = _StreamedRequest(message, len(data), self._stream.metadata, self._finish)
        request.exchange = self
        self._open.add(request)
        self._in_order[request] = None
        return service.submit(request)

    def _finish(self, request: _StreamedRequest, reply: Message | RequestError | None) -> None:
        response = request.last_response(reply)
        self._open.discard(request)
        if request in self._in_order:
            self._in_order[request] = response
        elif response is not None:
            self.outbox.put_nowait(response)
        self._flush()

    def _flush(self) -> None:
        while self._in_order and (first := next(iter(self._in_order))) not in self._open:
            self.outbox.put_nowait(self._in_order.pop(first))
        self.has_room.set()
        if self._all_read and not self._open:
            self.outbox.put_nowait(None)
