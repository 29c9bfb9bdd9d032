"""System shared memory: regions that a client on the same machine registers, and tensors that lie in them."""

import ctypes
import ctypes.util
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from io import FileIO
from typing import Any

from opweave_server.protocol.errors import AlreadyExists, BadRequest, NotFound, shown


@dataclass(frozen=True)
class Span:
    """Some bytes of a shared memory object. It keeps the object open, even if its region is unregistered meanwhile.

    It is read and written rather than mapped: a client that shrank a mapped object would crash the server.
    """

    region: str
    file: FileIO
    offset: int
    size: int

    def read(self) -> bytes:
        return os.pread(self.file.fileno(), self.size, self.offset)

    def write(self, name: str, data: bytes) -> dict[str, Any]:
        """Returns the parameters that tell the client where its output is."""
        if len(data) > self.size:
            raise BadRequest(f"output '{name}' has {len(data)} bytes, and its shared_memory_byte_size is {self.size}")
        os.pwrite(self.file.fileno(), data, self.offset)
        return {"shared_memory_region": self.region, "shared_memory_byte_size": len(data)}


class Regions:
    """The shared memory regions that clients have registered, by name."""

    def __init__(self, allowed: bool) -> None:
        self.allowed = allowed
        self._regions: dict[str, tuple[str, Span]] = {}

    def register(self, name: str, key: Any, offset: Any, size: Any) -> None:
        self._check_allowed()
        if name in self._regions:
            raise AlreadyExists(f"the shared memory region {shown(name)} is already registered")
        if not (name and isinstance(key, str) and _is_count(offset) and _is_count(size)):
            raise BadRequest("a shared memory region needs a name, a key, and whole numbers for offset and byte_size")
        try:
            file = _open_object("/" + key.removeprefix("/"))
        except (OSError, ValueError) as error:
            raise BadRequest(f"cannot open the shared memory object {shown(key)}: {error}") from None
        if offset + size > (whole := os.fstat(file.fileno()).st_size):
            raise BadRequest(f"offset {offset} and byte_size {size} reach past {shown(key)}, which has {whole} bytes")
        self._regions[name] = key, Span(name, file, offset, size)

    def unregister(self, name: str) -> None:
        """With no name, all of them."""
        self._regions = {other: region for other, region in self._regions.items() if name not in ("", other)}

    def status(self, name: str) -> list[dict[str, Any]]:
        if name and name not in self._regions:
            raise NotFound(f"Unable to find system shared memory region: {shown(name)}")
        return [
            {"name": other, "key": key, "offset": span.offset, "byte_size": span.size}
            for other, (key, span) in self._regions.items()
            if name in ("", other)
        ]

    def span(self, tensor: str, parameters: Mapping[str, Any]) -> Span | None:
        """Where a tensor's parameters say that it lies, if they name a region."""
        if (name := parameters.get("shared_memory_region")) is None:
            return None
        self._check_allowed()
        if not isinstance(name, str) or name not in self._regions:
            raise BadRequest(f"'{tensor}' is in the shared memory region {shown(name)}, which is not registered")
        region = self._regions[name][1]
        offset, size = parameters.get("shared_memory_offset", 0), parameters.get("shared_memory_byte_size")
        if not (_is_count(offset) and _is_count(size)) or offset + size > region.size:
            where = f"offset {shown(offset)} and byte size {shown(size)}"
            raise BadRequest(f"'{tensor}' has {where}, which is outside the {region.size} bytes of region '{name}'")
        return Span(name, region.file, region.offset + offset, int(size or 0))

    def _check_allowed(self) -> None:
        if not self.allowed:
            raise BadRequest("shared memory is off; start with --allow-shared-memory, or --allow-client-shm=true")


def _open_object(key: str) -> FileIO:
    """`multiprocessing.shared_memory` would map the object, and also unlink it when this process ends."""
    if "\0" in key:
        raise ValueError("it holds a NUL")
    if (descriptor := _librt().shm_open(key.encode(), os.O_RDWR, 0)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return FileIO(descriptor, "r+")


@cache
def _librt() -> ctypes.CDLL:
    """On systems with no librt the name is None, which stands for the C library."""
    return ctypes.CDLL(ctypes.util.find_library("rt"), use_errno=True)


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0
