"""What a row of the table of RPCs is, and what its codec or handler is given. The table itself is in table.py."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar, cast

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from opweave_server.api.routes import Role
from opweave_server.api.service import ClientRequest, Service
from opweave_server.protocol.errors import BadRequest, RequestError
from opweave_server.protocol.messages import POOL, Message
from opweave_server.protocol.wire_format import most_parsed_bytes

Fields: TypeAlias = dict[str, Any]
"""A message, as the arguments of its constructor."""
_Target = TypeVar("_Target", bound=Callable[..., Any])
_ALWAYS_PARSED_BYTES = 1 << 18


class Stream(Protocol):
    """A streaming call, as a transport hands it to its handler. The handler is cancelled if the client leaves."""

    metadata: Mapping[str, str]
    deadline: float
    """When the client stops waiting, by `perf_counter`."""

    async def read(self) -> bytes | None:
        """The client's next message, or None once it has no more or the call has ended.

        It raises TooLarge for a message over the limit, and the stream may be read on after that.
        """

    async def write(self, data: bytes) -> None:
        """Send a serialised message. It waits while the client is behind with its reading."""


class GrpcInference(ClientRequest):
    """The codec of an RPC that is exactly one inference.

    A subclass has `model` and `decode`, which read `message`, and `encode`, which returns the response message
    or its serialised bytes.
    """

    def __init__(
        self, message: Message, size: int, metadata: Mapping[str, str], on_end: Callable[[Any, Any], None]
    ) -> None:
        """`on_end` gets this request, and its serialised response or its RequestError."""
        ClientRequest.__init__(self, size)
        self.message, self._metadata, self._on_end = message, metadata, on_end

    @staticmethod
    def parse(message_class: Any, data: bytes, service: Service) -> Any:
        """Makes `message`. A subclass may have a quicker way."""
        return parse_message(message_class, data, service)

    @property
    def headers(self) -> Mapping[str, str]:
        return self._metadata

    def send(self, reply: Message | bytes | None) -> None:
        self._on_end(self, reply if type(reply) is bytes or reply is None else cast(Message, reply).SerializeToString())

    def refuse(self, error: RequestError) -> None:
        # Its traceback would lead back to this request, and keep the message until the garbage collector comes.
        self._on_end(self, error.with_traceback(None))


@dataclass(frozen=True)
class Rpc:
    """One gRPC method. It has exactly one of a codec, a unary handler and a streaming handler."""

    service: str
    method: str
    role: Role
    request_class: Any
    response_class: Any
    codec: type[GrpcInference] | None = None
    unary: Callable[[Service, Message], Awaitable[Fields]] | None = None
    streaming: Callable[[Service, Stream], Awaitable[None]] | None = None

    @property
    def path(self) -> str:
        return f"/{self.service}/{self.method}"


class RpcGroup:
    """Methods of one service of proto/, with a default role."""

    def __init__(self, service: str, role: Role) -> None:
        self._service, self._role = POOL.FindServiceByName(service), role
        self._rpcs: list[Rpc] = []

    def __iter__(self) -> Iterator[Rpc]:
        return iter(self._rpcs)

    def add(self, method: str, role: Role | None = None) -> Callable[[_Target], _Target]:
        """Decorates a subclass of GrpcInference, or a handler that is unary or streaming as the method is."""
        declared = self._service.methods_by_name[method]
        classes = GetMessageClass(declared.input_type), GetMessageClass(declared.output_type)

        def add(target: _Target) -> _Target:
            streams = declared.client_streaming or declared.server_streaming
            kind: dict[str, Any] = {
                "codec" if isinstance(target, type) else "streaming" if streams else "unary": target
            }
            needed = self._role if role is None else role
            self._rpcs.append(Rpc(self._service.full_name, method, needed, *classes, **kind))
            return target

        return add


def parse_message(message_class: Any, data: bytes, service: Service) -> Message:
    """A message of many small fields takes many times its size once parsed, so it must first fit in --max-memory."""
    if len(data) > _ALWAYS_PARSED_BYTES:
        needed = most_parsed_bytes(message_class.DESCRIPTOR, data)
        if not service.memory.has_room(needed):
            raise service.memory.refusal(needed, "parsing the request")
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise BadRequest(f"the request is not a valid {message_class.DESCRIPTOR.name}") from None
