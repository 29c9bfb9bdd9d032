"""The `contents` of a large gRPC request, read in pieces, since protobuf holds the interpreter's lock to parse."""

from collections.abc import Iterator
from itertools import islice

from google.protobuf.message import DecodeError

from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.wire_format import delimited_start, fields_of

_Contents = message_class("InferTensorContents")
_INPUTS = message_class("ModelInferRequest").DESCRIPTOR.fields_by_name["inputs"]
_CONTENTS = _INPUTS.message_type.fields_by_name["contents"].number
_NUMBERS = {field.number: field.name for field in _Contents.DESCRIPTOR.fields if field.name != "bytes_contents"}
# A multiple of every float's size.
_PIECE_BYTES = 1 << 16
_MOST_VARINT_BYTES, _MOST_FIELDS = 10, 2000


def cut_contents(data: bytes) -> tuple[bytes, list[memoryview]] | None:
    """A ModelInferRequest without its inputs' contents, and those of each input. None if it has none, or is unusual."""
    rest: list[bytes | memoryview] = []
    contents: list[memoryview] = []
    try:
        outer = list(islice(fields_of(memoryview(data)), _MOST_FIELDS))
        left = _MOST_FIELDS - len(outer)
        for field in outer:
            if field.number != _INPUTS.number or field.content is None:
                rest.append(field.whole)
                continue
            inner = list(islice(fields_of(field.content), left))
            left -= len(inner)
            found = [each.content for each in inner if each.number == _CONTENTS and each.content is not None]
            if len(found) > 1:
                return None
            contents.append(found[0] if found else memoryview(b""))
            tensor = b"".join(each.whole for each in inner if each.number != _CONTENTS)
            rest += delimited_start(_INPUTS.number, len(tensor)), tensor
    except LookupError:
        return None
    return (b"".join(rest), contents) if left and any(contents) else None


def parsed_pieces(contents: memoryview) -> Iterator[Message]:
    """Small InferTensorContents that together hold the same values."""
    try:
        yield from map(_Contents.FromString, _pieces(contents))
    except (LookupError, DecodeError):
        raise BadRequest("the request is not a valid ModelInferRequest") from None


def _pieces(contents: memoryview) -> Iterator[bytes]:
    start = end = 0
    for number, whole, content in fields_of(contents):
        if content is not None and len(content) > _PIECE_BYTES and number in _NUMBERS:
            yield bytes(contents[start:end])
            yield from _packed_pieces(number, content)
            start = end + len(whole)
        end += len(whole)
        if end - start > _PIECE_BYTES:
            yield bytes(contents[start:end])
            start = end
    yield bytes(contents[start:end])


def _packed_pieces(number: int, values: memoryview) -> Iterator[bytes]:
    has_varints = not _NUMBERS[number].startswith("fp")
    while values:
        size = min(_PIECE_BYTES, len(values))
        # A varint ends at its first byte under 128.
        while has_varints and values[size - 1] >= 0x80 and size < _PIECE_BYTES + _MOST_VARINT_BYTES:
            size += 1
        yield delimited_start(number, size) + values[:size]
        values = values[size:]
