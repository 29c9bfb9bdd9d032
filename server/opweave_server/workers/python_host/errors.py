"""The errors that a model catches, and those that it puts in a response."""

from enum import IntEnum


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class ErrorCode(IntEnum):
    """Triton's numbers, under the names that gRPC has for the same errors."""

    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARGUMENT = 3
    UNAVAILABLE = 4
    UNIMPLEMENTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError:
    """Why one request failed. Its code decides the status that the client gets."""

    UNKNOWN, INTERNAL, NOT_FOUND, INVALID_ARG, UNAVAILABLE, UNSUPPORTED, ALREADY_EXISTS, CANCELLED = tuple(ErrorCode)

    def __init__(self, message: str, code: ErrorCode = ErrorCode.INTERNAL) -> None:
        self._message, self._code = str(message), ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code
