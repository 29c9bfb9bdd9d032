"""Parses a binary ONNX file and leaves its weights where they are.

Protobuf copies whatever it parses. So the bytes of each large tensor are first cut out of the message, and their place
in the file is written there instead.
"""

import os
from typing import BinaryIO

from google.protobuf.message import DecodeError

from opweave.descriptors import LONGEST_VARINT, read_varint
from opweave.graph.protos import INLINE_BYTES, ModelProto, Proto, TensorProto

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# The fields that lead from each message to tensors, by number.
_PATHS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
# `raw_data`, and `float_data`, whose packed form is the same bytes.
_DATA_FIELDS = (9, 4)
_METADATA_FIELD = 14
# Protobuf's own limit.
_DEEPEST = 100


class FileBytes:
    """An open file that can be sliced like bytes. Only the slices are read."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __len__(self) -> int:
        return os.fstat(self._stream.fileno()).st_size

    def __getitem__(self, place: slice) -> bytes:
        self._stream.seek(place.start)
        return self._stream.read(place.stop - place.start)


def parse_without_weights(content: memoryview | FileBytes) -> Proto:
    return ModelProto.FromString(_without_weights(content, 0, len(content), "model", 0))


def parse_metadata(stream: BinaryIO) -> Proto:
    """A model that only has its `metadata_props`. The graph is skipped, not read."""
    kept, position = [], 0
    while head := memoryview(stream.read(2 * LONGEST_VARINT)):
        tag, end = _tag(head, 0)
        if tag & 7 in _FIXED_BYTES:
            end += _FIXED_BYTES[tag & 7]
        else:
            number, end = read_varint(head, end)
            end += 0 if tag & 7 == _VARINT else number
        if tag >> 3 == _METADATA_FIELD:
            stream.seek(position)
            kept.append(stream.read(end))
        position = stream.seek(position + end)
    return ModelProto.FromString(b"".join(kept))


def _without_weights(content: memoryview | FileBytes, start: int, end: int, message: str, depth: int) -> bytes:
    if depth > _DEEPEST:
        raise DecodeError
    parts: list[bytes | memoryview] = []
    copied = position = start
    cuts = 0
    while position < end:
        field_start = position
        tag, tag_end = _tag(content, position)
        if (wire_type := tag & 7) in _FIXED_BYTES:
            position = tag_end + _FIXED_BYTES[wire_type]
            continue
        length, position = read_varint(content, tag_end)
        if wire_type == _VARINT:
            continue
        if wire_type != _LENGTH_DELIMITED or position + length > end:
            raise DecodeError
        first, position = position, position + length
        if length <= INLINE_BYTES:
            continue
        if message == "tensor" and tag >> 3 in _DATA_FIELDS:
            place = TensorProto(data_start=first, data_end=position).SerializeToString()
            parts += [content[copied:field_start], place]
            copied, cuts = position, cuts + 1
        elif inner := _PATHS[message].get(tag >> 3):
            smaller = _without_weights(content, first, position, inner, depth + 1)
            parts += [content[copied:tag_end], _encoded(len(smaller)), smaller]
            copied = position
    # A list of floats may come in several pieces, which only protobuf joins.
    return bytes(content[start:end]) if cuts > 1 else b"".join([*parts, content[copied:end]])


def _tag(content: memoryview | FileBytes, position: int) -> tuple[int, int]:
    tag, end = read_varint(content, position)
    # No field has the number 0. An unfinished download may be all zeros, and would take minutes to walk through.
    if not tag >> 3:
        raise DecodeError
    return tag, end


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + _encoded(number >> 7)
