"""Why a request fails, and how each transport and the metrics say so."""

from collections.abc import Set
from typing import ClassVar

import opweave
from opweave.errors import one_line
from opweave_server.observe.logs import log


class RequestError(Exception):
    """A failed request. This base class is a fault of the server or of a model, and not of the client."""

    http_status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"
    outcome: ClassVar[str] = "error"
    http_headers = b""
    """Further header lines of the HTTP reply, each with its CRLF."""
    retry_seconds: ClassVar[int | None] = None

    def within(self, context: str) -> "RequestError":
        """The same kind of error, with `context` before its message."""
        error = type(self).__new__(type(self))
        error.args = (f"{context}{self}",)
        return error


class BadRequest(RequestError):
    http_status, grpc_code, outcome = 400, "INVALID_ARGUMENT", "invalid"


class NotFound(RequestError):
    http_status, grpc_code, outcome = 404, "NOT_FOUND", "invalid"


class AlreadyExists(RequestError):
    http_status, grpc_code, outcome = 400, "ALREADY_EXISTS", "invalid"


class NoKey(RequestError):
    http_status, grpc_code, outcome = 401, "UNAUTHENTICATED", "denied"
    http_headers = b"www-authenticate: Bearer\r\n"

    def __init__(self) -> None:
        super().__init__("the request needs a valid key, as `Authorization: Bearer KEY`")


class Forbidden(RequestError):
    http_status, grpc_code, outcome = 403, "PERMISSION_DENIED", "denied"


class MethodNotAllowed(BadRequest):
    http_status = 405

    def __init__(self, allowed: Set[str]) -> None:
        super().__init__("Method Not Allowed")
        self.http_headers = b"allow: %s\r\n" % ", ".join(sorted(allowed)).replace("GET", "GET, HEAD").encode()


class TooSlow(BadRequest):
    http_status = 408

    def __init__(self) -> None:
        super().__init__("the request took too long to arrive")


class TooLarge(RequestError):
    http_status, grpc_code, outcome = 413, "RESOURCE_EXHAUSTED", "invalid"

    def __init__(self, limit: int) -> None:
        super().__init__(f"the request is larger than the limit of {limit} bytes (--max-request-bytes)")


class OutOfMemory(RequestError):
    """A request that needs more than `--max-memory` allows, however idle the server is."""

    http_status, grpc_code, outcome = 413, "RESOURCE_EXHAUSTED", "invalid"


class Unsupported(RequestError):
    http_status, grpc_code, outcome = 501, "UNIMPLEMENTED", "invalid"


class Unavailable(RequestError):
    http_status, grpc_code, outcome = 503, "UNAVAILABLE", "rejected"
    retry_seconds, http_headers = 1, b"retry-after: 1\r\n"


class Cancelled(RequestError):
    http_status, grpc_code, outcome = 400, "CANCELLED", "cancelled"


def request_error_class(grpc_code: str) -> type[RequestError]:
    kinds = (BadRequest, NotFound, AlreadyExists, OutOfMemory, Unsupported, Unavailable, Cancelled)
    return next((kind for kind in kinds if kind.grpc_code == grpc_code), RequestError)


def as_request_error(error: Exception) -> RequestError:
    """Wrong inputs and wrong model files are the client's fault. Anything else is ours, so it is logged as a 500."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, opweave.EngineError):
        log.error("a run failed: %s", error)
        return RequestError(str(error))
    if isinstance(error, opweave.Error):
        return BadRequest(str(error))
    log.error("internal error", exc_info=error)
    return RequestError(f"internal error: {one_line(error)}")


def encodable(message: str) -> str:
    """Escapes lone surrogates, which a client's text or a file's name may hold and UTF-8 cannot."""
    return message.encode(errors="backslashreplace").decode()


def shown(value: object) -> str:
    """A client's value, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
