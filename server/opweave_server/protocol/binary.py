"""Tensors as raw bytes: little-endian and row-major, with a uint32 length before each BYTES element."""

import struct

import numpy as np

from opweave import Array
from opweave_server.protocol.json_text import ELEMENTS_A_PIECE
from opweave_server.protocol.signature import Incoming

_LENGTH = struct.Struct("<I")


def read_binary(incoming: Incoming, data: bytes | memoryview) -> Array:
    if incoming.datatype == "BYTES":
        return _read_strings(incoming, data)
    needed = incoming.size * incoming.dtype.itemsize
    if len(data) != needed:
        raise incoming.error(f"has {len(data)} bytes, and {incoming.datatype} {list(incoming.shape)} needs {needed}")
    if incoming.datatype == "BOOL":
        # A byte other than 0 or 1 is not a valid bool to the code that would read it.
        return np.frombuffer(data, np.uint8).astype(bool).reshape(incoming.shape)
    array = np.ndarray(incoming.shape, incoming.dtype, data)
    return array if type(data) is bytes or array.flags.aligned else array.copy()


def _read_strings(incoming: Incoming, data: bytes | memoryview) -> Array:
    # The array is filled one element at a time, because converting a long list would hold the interpreter's lock.
    size = incoming.size
    items = np.empty(min(size, len(data) // _LENGTH.size), object)
    at = count = 0
    while at < len(data):
        if count == size:
            raise incoming.error(f"has more than the {size} elements of its shape {list(incoming.shape)}")
        start = at + _LENGTH.size
        if start > len(data) or (at := start + _LENGTH.unpack_from(data, at)[0]) > len(data):
            raise incoming.error(f"ends inside its element {count}")
        items[count] = bytes(data[start:at])
        count += 1
    incoming.check_count(count)
    return items.reshape(incoming.shape)


def write_binary(array: Array) -> bytes:
    if array.dtype.kind != "O":
        return array.tobytes()
    starts = range(0, array.size, ELEMENTS_A_PIECE)
    return b"".join([_written_strings(array.flat[start : start + ELEMENTS_A_PIECE]) for start in starts])


def _written_strings(strings: Array) -> bytes:
    return b"".join([part for item in map(as_bytes, strings) for part in (_LENGTH.pack(len(item)), item)])


def as_bytes(item: bytes | str) -> bytes:
    """An element of a BYTES tensor as bytes. onnxruntime gives such elements as str."""
    return item if isinstance(item, bytes) else item.encode()
