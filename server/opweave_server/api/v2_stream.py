"""ModelStreamInfer: many inferences on one gRPC call, which is also how decoupled models answer."""

import asyncio

from opweave_server.api.routes import Role
from opweave_server.api.rpcs import RpcGroup, Stream
from opweave_server.api.service import Service
from opweave_server.api.v2 import GRPC_SERVICE, InferRpc
from opweave_server.protocol.errors import RequestError, encodable
from opweave_server.protocol.messages import message_class
from opweave_server.protocol.signature import Signature
from opweave_server.protocol.wire_format import delimited_start

RPCS = RpcGroup(GRPC_SERVICE, Role.INFER)
_InferRequest = message_class("ModelInferRequest")
_StreamResponse = message_class("ModelStreamInferResponse")
_Response = message_class("ModelInferResponse")
_INFER_RESPONSE = _StreamResponse.DESCRIPTOR.fields_by_name["infer_response"].number
_FINAL_MARKS = [
    _Response(parameters={"triton_final_response": {"bool_param": final}}).SerializeToString()
    for final in (False, True)
]
# Past either of these, a stream's client is not read from until it has read some replies.
_MOST_UNANSWERED, _MOST_UNSENT_BYTES = 512, 1 << 22


@RPCS.add("ModelStreamInfer")
async def stream_infer(service: Service, stream: Stream) -> None:
    exchange = _Exchange(service, stream)
    try:
        while (response := await exchange.next_response()) is not None:
            await stream.write(response)
    finally:
        exchange.end()


class _StreamedRequest(InferRpc):
    """One request of a stream. Its replies are wrapped in ModelStreamInferResponse."""

    streams = True
    is_decoupled = False
    exchange: "_Exchange"

    def decode(self, signature: Signature) -> None:
        self.is_decoupled = signature.decoupled
        super().decode(signature)

    def send_more(self, reply: bytes | RequestError) -> None:
        self.exchange.send_more(self._response(reply, final=False))

    def last_response(self, reply: bytes | RequestError | None) -> bytes | None:
        if reply is None and self.parameters.get("triton_enable_empty_final_response") is not True:
            return None
        return self._response(reply, final=True)

    def _response(self, reply: bytes | RequestError | None, final: bool) -> bytes:
        error = _error_response(reply) if isinstance(reply, RequestError) else b""
        if not isinstance(reply, bytes):
            name, version = self.message.model
            reply = bytes(_Response(id=self.message.id, model_name=name, model_version=version).SerializeToString())
        mark = _FINAL_MARKS[final]
        return b"".join((error, delimited_start(_INFER_RESPONSE, len(reply) + len(mark)), reply, mark))


def _error_response(error: RequestError) -> bytes:
    return bytes(_StreamResponse(error_message=encodable(str(error)) or error.grpc_code).SerializeToString())


class _Exchange:
    """The requests of one call. As in Triton, replies keep the order of their requests, except decoupled ones."""

    def __init__(self, service: Service, stream: Stream) -> None:
        self._service, self._stream = service, stream
        self._outbox = asyncio.Queue[bytes | Exception | None]()
        """None or an exception ends the call."""
        self._unsent = 0
        """The bytes of the replies that wait here, which count against --max-memory."""
        self._has_room = asyncio.Event()
        self._open: set[_StreamedRequest] = set()
        self._in_order: dict[_StreamedRequest, bytes | None] = {}
        """Each request whose reply must wait for earlier ones, with that reply once it is ready."""
        self._all_read = self._ended = False
        self._reading = asyncio.ensure_future(self._read())

    async def next_response(self) -> bytes | None:
        if isinstance(response := await self._outbox.get(), Exception):
            raise response
        self._count(-len(response or b""))
        self._has_room.set()
        return response

    def end(self) -> None:
        self._count(-self._unsent)
        self._ended = True
        self._reading.cancel()
        for request in list(self._open):
            request.abandon()

    def send_more(self, response: bytes) -> None:
        """Flow control cannot slow a decoupled model down, so a client that falls too far behind loses its stream."""
        if self._ended:
            return
        if self._service.memory.has_room(len(response)):
            self._post(response)
            self._flush()
            return
        self._outbox.put_nowait(self._service.memory.refusal(self._unsent + len(response), "the unread replies"))
        self._count(-self._unsent)
        self._ended = True
        while self._outbox.qsize() > 1:
            self._outbox.get_nowait()
        # The model is in the middle of giving this reply.
        asyncio.get_running_loop().call_soon(self.end)

    async def _read(self) -> None:
        try:
            while await self._read_one():
                while self._unanswered() > _MOST_UNANSWERED or self._unsent > _MOST_UNSENT_BYTES:
                    self._has_room.clear()
                    await self._has_room.wait()
        except Exception as error:
            self._outbox.put_nowait(error)
        self._all_read = True
        self._flush()

    def _unanswered(self) -> int:
        return len(self._open) + len(self._in_order) + self._outbox.qsize()

    async def _read_one(self) -> bool:
        """Submit the next request. Returns False if there is none."""
        service = self._service
        try:
            if (data := await self._stream.read()) is None:
                return False
            message = InferRpc.parse(_InferRequest, data, service)
        except RequestError as error:
            self._post(_error_response(service.count(error)))
            return True
        request = _StreamedRequest(message, len(data), self._stream.metadata, self._finish)
        request.exchange, request.deadline = self, self._stream.deadline
        self._open.add(request)
        self._in_order[request] = None
        service.submit(request)
        return True

    def _finish(self, request: _StreamedRequest, reply: bytes | RequestError | None) -> None:
        self._open.discard(request)
        if self._ended:
            return
        response = request.last_response(reply)
        if request.is_decoupled:
            self._in_order.pop(request, None)
            if response is not None:
                self._post(response)
        else:
            self._count(len(response or b""))
            self._in_order[request] = response
        self._flush()

    def _post(self, response: bytes) -> None:
        self._count(len(response))
        self._outbox.put_nowait(response)

    def _count(self, size: int) -> None:
        if not self._ended:
            self._unsent += size
            self._service.memory.held += size

    def _flush(self) -> None:
        while self._in_order:
            first = next(iter(self._in_order))
            if first in self._open and not first.is_decoupled:
                break
            if (response := self._in_order.pop(first)) is not None:
                self._outbox.put_nowait(response)
        self._has_room.set()
        if self._all_read and not self._open:
            self._outbox.put_nowait(None)
