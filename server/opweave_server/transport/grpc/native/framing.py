"""gRPC's own layer on HTTP/2, after its document PROTOCOL-HTTP2.md: headers, length-prefixed messages and trailers."""

import math
import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

from opweave_server.api.rpcs import Rpc
from opweave_server.observe.traces import KEY_LABEL
from opweave_server.protocol.errors import BadRequest, RequestError, TooLarge, Unsupported, shown
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.grpc.site import GrpcSite, error_details

Headers: TypeAlias = Sequence[tuple[bytes, bytes]]

PREFIX = struct.Struct(">BI")
"""What comes before each message: whether it is compressed, and its length."""
_GRPC = b"application/grpc"
REPLY_HEADERS = ((b":status", b"200"), (b"content-type", _GRPC))
# gRPC's document on compression asks for this only in the reply to a compressed call, or to one that is refused for it.
HEADERS_WITH_ENCODINGS = (*REPLY_HEADERS, (b"grpc-accept-encoding", b"identity,deflate,gzip"))
OK_TRAILERS = ((b"grpc-status", b"0"),)

# In the order of their numbers.
_CODES = (
    *("OK", "CANCELLED", "UNKNOWN", "INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "NOT_FOUND", "ALREADY_EXISTS"),
    *("PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "ABORTED", "OUT_OF_RANGE", "UNIMPLEMENTED"),
    *("INTERNAL", "UNAVAILABLE", "DATA_LOSS", "UNAUTHENTICATED"),
)
_STATUSES = {name: (b"grpc-status", b"%d" % number) for number, name in enumerate(_CODES)}
# What a status message escapes: all but printable ASCII, the % itself, and a space at either end, which HTTP/2 forbids.
_ESCAPED = re.compile(rb"[^ -$&-~]|\A | \Z")
# The protocol allows eight digits, and some clients send more.
_TIMEOUT = re.compile(rb"(\d{1,19})([HMSmun])")
_UNIT_SECONDS = {b"H": 3600, b"M": 60, b"S": 1, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}
_FIELD_OVERHEAD = 32
_ALIGNMENT, _LEAST_ALIGNED_BYTES = 16, 1 << 15
_NO_METADATA: Mapping[str, str] = {}


class Malformed(BadRequest):
    """A client has broken gRPC's framing. The protocol calls that INTERNAL, though it is no fault of ours."""

    grpc_code = "INTERNAL"


class NotGrpc(Malformed):
    """Gets an HTTP status, so that a plain HTTP/2 client does not take gRPC's 200 for a success."""

    http_status = 415


class MetadataTooLarge(BadRequest):
    grpc_code = "RESOURCE_EXHAUSTED"


class DeadlineExceeded(RequestError):
    grpc_code, outcome = "DEADLINE_EXCEEDED", "cancelled"


@dataclass(frozen=True, slots=True)
class Head:
    """What the headers of an admitted call say."""

    rpc: Rpc
    timeout: float
    encoding: str
    """How its compressed messages are compressed."""
    metadata: Mapping[str, str]
    reply_headers: Headers


def read_head(headers: Headers, site: GrpcSite) -> Head | RequestError:
    fields, count = dict(headers), site.service.count
    if len(b"".join([*fields, *fields.values()])) + _FIELD_OVERHEAD * len(headers) > MOST_HEADER_BYTES:
        return count(MetadataTooLarge(f"the metadata size is over the limit of {MOST_HEADER_BYTES} bytes"))
    content_type = fields.get(b"content-type", b"")
    if fields[b":method"] != b"POST" or (
        content_type != _GRPC and not content_type.startswith((_GRPC + b"+proto", _GRPC + b";"))
    ):
        return count(NotGrpc("this port serves gRPC, which is POST with the content type application/grpc"))
    rpc, label = site.admit(fields[b":path"].decode("latin-1"), fields.pop(b"authorization", b""))
    if isinstance(rpc, RequestError):
        return rpc
    timeout = math.inf
    if (given := fields.get(b"grpc-timeout")) is not None:
        if not (parts := _TIMEOUT.fullmatch(given)):
            return count(Malformed(f"grpc-timeout is {shown(given.decode('latin-1'))}, not a number and a unit"))
        timeout = int(parts[1]) * _UNIT_SECONDS[parts[2]]
    encoding = fields.get(b"grpc-encoding", b"identity").decode("latin-1")
    if encoding not in ("identity", "gzip", "deflate"):
        return count(Unsupported(f"grpc-encoding {shown(encoding)} is not supported; use gzip or deflate"))
    metadata = _NO_METADATA
    if site.reads_metadata:
        metadata = {name.decode("latin-1"): value.decode("latin-1") for name, value in fields.items()}
        metadata[KEY_LABEL] = label
    return Head(rpc, timeout, encoding, metadata, REPLY_HEADERS if encoding == "identity" else HEADERS_WITH_ENCODINGS)


def trailers_of(error: RequestError | None) -> Headers:
    if error is None:
        return OK_TRAILERS
    text, further = error_details(error)
    message = _ESCAPED.sub(_percent_encoded, text.encode())
    trailers = [_STATUSES[error.grpc_code], (b"grpc-message", message)]
    for name, value in further:
        trailers.append((name.encode(), value.encode()))
    return trailers


def _percent_encoded(byte: re.Match[bytes]) -> bytes:
    return b"%%%02X" % byte[0][0]


def trailers_only(error: RequestError | None) -> Headers:
    """The one block of headers that answers a call with no reply message."""
    start = ((b":status", b"%d" % error.http_status),) if isinstance(error, NotGrpc) else HEADERS_WITH_ENCODINGS
    return (*start, *trailers_of(error))


class MessageReader:
    """Cuts the bytes of one call into its messages, wherever HTTP/2 has divided them."""

    def __init__(self, limit: int, encoding: str) -> None:
        self._limit, self._encoding = limit, encoding
        self.buffer = bytearray()
        self._skipping = 0
        """The bytes still to come of a message that was too large."""
        self._padding = 0
        """The bytes in `buffer` before the first message."""
        self.whole_at = 0
        """How long `buffer` must be for the message that `take` last found unfinished."""

    def feed(self, data: bytes) -> None:
        if self._skipping:
            data, self._skipping = data[self._skipping :], max(0, self._skipping - len(data))
        if not self.buffer and len(data) >= PREFIX.size:
            # A request ends with its raw tensors. If its end is aligned, the last of them can be used where it lies.
            length = PREFIX.unpack_from(data)[1]
            if length >= _LEAST_ALIGNED_BYTES:
                self._padding = -(PREFIX.size + length) % _ALIGNMENT
                self.buffer += bytes(self._padding)
        self.buffer += data

    @property
    def is_inside_message(self) -> bool:
        return bool(self.buffer or self._skipping)

    def take(self) -> tuple[bytes, bool] | None:
        """The next message and whether it is compressed, or None if it is not whole yet.

        After TooLarge, reading goes on with the message that follows. Nothing can follow Malformed.
        """
        buffer, start = self.buffer, self._padding + PREFIX.size
        if len(buffer) < start:
            return None
        flag, length = PREFIX.unpack_from(buffer, self._padding)
        if flag > (self._encoding != "identity"):
            raise Malformed(f"a message has the compressed flag {flag}, and grpc-encoding is {self._encoding}")
        end = start + length
        if length > self._limit:
            self._skipping, self._padding = max(0, end - len(buffer)), 0
            del buffer[:end]
            raise TooLarge(self._limit)
        if len(buffer) < end:
            self.whole_at = end
            return None
        self._padding = 0
        # Only the smaller part is copied, so a large message is handed on in place.
        if length > len(buffer) - end:
            self.buffer = buffer[end:]
            del buffer[end:], buffer[:start]
            message = buffer
        else:
            message = buffer[start:end]
            del buffer[:end]
        return cast(bytes, message), bool(flag)
