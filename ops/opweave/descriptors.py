"""Protobuf: message classes from the descriptor sets that `make proto` compiles, and the wire format's numbers."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

LONGEST_VARINT = 10


class _Bytes(Protocol):
    def __getitem__(self, place: slice, /) -> Iterable[int]: ...


def private_pool(package: str, resource: str) -> DescriptorPool:
    """A pool of its own: in the default one, our `inference` package would clash with tritonclient's."""
    pool = DescriptorPool()
    for file in FileDescriptorSet.FromString(pkgutil.get_data(package, resource) or b"").file:
        pool.Add(file)
    return pool


def message_classes(package: str, resource: str, proto_package: str) -> Callable[[str], Any]:
    """A function from a message's name to its class, for the descriptor set `resource` of a Python package."""
    pool = private_pool(package, resource)
    return lambda name: GetMessageClass(pool.FindMessageTypeByName(f"{proto_package}.{name}"))


def read_varint(content: _Bytes, position: int) -> tuple[int, int]:
    """A variable-length number, and the position after it."""
    number = 0
    for index, byte in enumerate(content[position : position + LONGEST_VARINT]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, position + index + 1
    raise DecodeError("a number does not end")
