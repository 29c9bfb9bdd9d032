"""Protobuf's wire format, for what its library does not do: sizing a parse, and cutting or joining encoded fields."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.descriptor import FieldDescriptor

_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5
_COPIED_AS_THEY_LIE = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("BYTES", "STRING", "FLOAT", "DOUBLE", "FIXED32", "FIXED64", "SFIXED32", "SFIXED64")
}
# One byte may be a number of eight, in a list that doubles as it grows and keeps its earlier copies. Two bytes may be
# a whole message.
_PER_BYTE_OF_VALUES, _PER_BYTE_OF_MESSAGES = 32, 128
_MOST_FIELDS_SIZED, _MOST_DEPTH = 2000, 16


def delimited_start(number: int, size: int) -> bytes:
    """What comes before the `size` bytes of a field that is text, bytes or a message. `number` is at most 15."""
    start = bytearray([number << 3 | _DELIMITED])
    while size > 0x7F:
        start.append(size & 0x7F | 0x80)
        size >>= 7
    start.append(size)
    return bytes(start)


class Field(NamedTuple):
    number: int
    whole: memoryview
    content: memoryview | None
    """What follows its length, if it has one."""


def fields_of(message: memoryview) -> Iterator[Field]:
    """Raises LookupError where the message is damaged."""
    start = 0
    while start < len(message):
        (tag, end), content = _varint(message, start), None
        if tag & 7 == _VARINT:
            end = _varint(message, end)[1]
        elif tag & 7 == _DELIMITED:
            size, end = _varint(message, end)
            content, end = message[end : end + size], end + size
        else:
            end += {_FIXED64: 8, _FIXED32: 4}[tag & 7]
        if end > len(message):
            raise IndexError
        yield Field(tag >> 3, message[start:end], content)
        start = end


def most_parsed_bytes(descriptor: Any, data: bytes) -> int:
    """A bound on the memory of a message once it is parsed. It reads only a few fields, however large the message."""
    return _parsed_bytes(descriptor, memoryview(data), iter(range(_MOST_FIELDS_SIZED)), _MOST_DEPTH)


def _parsed_bytes(descriptor: Any, data: memoryview, turns: Iterator[int], depth: int) -> int:
    has_messages = any(field.message_type for field in descriptor.fields)
    sized = total = 0
    try:
        for _, (number, _, content) in zip(turns, fields_of(data) if depth else (), strict=False):
            if content is None:
                continue
            field, sized = descriptor.fields_by_number.get(number), sized + len(content)
            if field is None or field.type in _COPIED_AS_THEY_LIE:
                total += len(content)
            elif field.message_type:
                total += _parsed_bytes(field.message_type, content, turns, depth - 1)
            else:
                total += len(content) * _PER_BYTE_OF_VALUES
    except LookupError:
        pass  # The message is damaged, which the parser will report.
    return total + (len(data) - sized) * (_PER_BYTE_OF_MESSAGES if has_messages else _PER_BYTE_OF_VALUES)


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The number, and where it ends."""
    number = 0
    for index in range(10):
        number |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return number, at + index + 1
    raise IndexError
