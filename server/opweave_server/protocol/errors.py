"""Why a request fails, and how each transport and the metrics say so."""

import logging
from typing import ClassVar

import opweave
from opweave.errors import one_line

log = logging.getLogger("opweave")


class Refusal(Exception):
    http_status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"
    outcome: ClassVar[str] = "error"


class BadRequest(Refusal):
    http_status, grpc_code, outcome = 400, "INVALID_ARGUMENT", "invalid"


class NotFound(Refusal):
    http_status, grpc_code, outcome = 404, "NOT_FOUND", "invalid"


class TooLarge(Refusal):
    http_status, grpc_code, outcome = 413, "RESOURCE_EXHAUSTED", "invalid"

    def __init__(self, limit: int) -> None:
        super().__init__(f"the request is larger than the limit of {limit} bytes (--max-request-bytes)")


class Unsupported(Refusal):
    http_status, grpc_code, outcome = 501, "UNIMPLEMENTED", "invalid"


class Unavailable(Refusal):
    http_status, grpc_code, outcome = 503, "UNAVAILABLE", "rejected"


class Cancelled(Refusal):
    http_status, grpc_code, outcome = 400, "CANCELLED", "cancelled"


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, opweave.Error):
        return BadRequest(str(error))
    log.error("internal error", exc_info=error)
    return Refusal(f"internal error: {one_line(error)}")


def shown(value: object) -> str:
    """A client's value, short enough for an error message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
