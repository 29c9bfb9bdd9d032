"""Reads the tensors in a SavedModel's `variables` folder: an index, and the shards that it points into."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opweave.errors import ModelError, one_line
from opweave.formats.folders import inside
from opweave.formats.graphdef.schema import dtype_of
from opweave.formats.savedmodel import schema
from opweave.formats.savedmodel.leveldb import masked_checksum, read_table, read_varints
from opweave.graph.types import Array, DType, text_array

INDEX = "variables/variables.index"
_WHOLE_AXIS = -1
# Entries never overlap, but a graph may restore a part of one and the whole of it too.
_MOST_READS = 4


class Checkpoint:
    """A TensorFlow tensor bundle. Each tensor is read when it is first asked for, and held against its checksum."""

    def __init__(self, model_file: Path) -> None:
        self._owner, self._index = model_file, inside(model_file.parent / INDEX, model_file)
        try:
            table = read_table(self._index.read_bytes())
            header = schema.BundleHeader.FromString(table.pop(b"", b""))
            self._entries = {key: schema.BundleEntry.FromString(value) for key, value in table.items()}
        except (ValueError, DecodeError) as error:
            raise self._damaged(one_line(error)) from error
        if header.endianness:
            raise ModelError(f"{self._index} was written by a big-endian machine; save it again on another")
        self._shard_count = header.num_shards
        self._tensors: dict[str, Array] = {}
        self._shard_sizes: dict[Path, int] = {}
        self._bytes_read = 0

    def shards(self) -> list[str]:
        """The paths of the data files in the model's folder."""
        return sorted({self._shard(entry) for entry in self._entries.values()})

    def _shard(self, entry: Any) -> str:
        return f"variables/variables.data-{entry.shard_id:05d}-of-{self._shard_count:05d}"

    def tensor(self, name: str, part: str) -> Array | None:
        """A tensor, or None if it has a type that no op here takes.

        `part` is empty, or the whole tensor's shape and a start and length on each axis, as in `11 4 4,4:-`.
        """
        if (entry := self._entries.get(name.encode())) is None:
            raise ModelError(f"{self._index} has no tensor '{name}', so it is not this model's")
        if (dtype := dtype_of(entry.dtype)) is None:
            return None
        if name not in self._tensors:
            self._tensors[name] = self._joined(name, entry, dtype) if entry.slices else self._read(name, entry, dtype)
        whole = self._tensors[name]
        if not part:
            return whole
        *shape, extents = part.split(" ")
        if tuple(map(int, shape)) != whole.shape:
            raise ModelError(f"{self._index} has '{name}' with shape {list(whole.shape)}, so it is not this model's")
        pairs = [(0, _WHOLE_AXIS) if each == "-" else tuple(map(int, each.split(","))) for each in extents.split(":")]
        return whole[_region(pairs)]

    def _joined(self, name: str, entry: Any, dtype: DType) -> Array:
        pieces = []
        for piece in entry.slices:
            pairs = [(each.start, each.length if each.HasField("length") else _WHOLE_AXIS) for each in piece.extent]
            if (stored := self._entries.get(_slice_key(name, pairs))) is None:
                raise self._damaged(f"a slice of '{name}' is missing")
            pieces.append((_region(pairs), self._read(name, stored, dtype)))
        if sum(values.size for _, values in pieces) != math.prod(_shape(entry)):
            raise self._damaged(f"the slices of '{name}' do not make up the whole")
        whole = np.full(_shape(entry), "", object) if dtype.hasobject else np.zeros(_shape(entry), dtype)
        while pieces:
            region, values = pieces.pop()
            whole[region] = values
        return whole

    def _read(self, name: str, entry: Any, dtype: DType) -> Array:
        file = self._owner.parent / self._shard(entry)
        if file not in self._shard_sizes:
            self._shard_sizes[file] = inside(file, self._owner).stat().st_size
        shape, end, size = _shape(entry), entry.offset + entry.size, self._shard_sizes[file]
        count = math.prod(shape)
        fits = count <= entry.size if dtype.hasobject else count * dtype.itemsize == entry.size
        if min(entry.offset, entry.size, *shape) < 0 or not fits:
            raise self._damaged(f"'{name}' has {entry.size} bytes for the shape {shape}")
        if end > size:
            raise ModelError(f"{file} is truncated: it has {size} bytes, and '{name}' ends at {end}")
        self._bytes_read += entry.size
        if self._bytes_read > _MOST_READS * sum(self._shard_sizes.values()):
            raise self._damaged("its tensors overlap")
        with file.open("rb") as stream:
            stream.seek(entry.offset)
            content = stream.read(entry.size)
        try:
            return (
                _strings(content, count, entry.crc32c) if dtype.hasobject else _numbers(content, dtype, entry.crc32c)
            ).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise ModelError(f"{file} is damaged: '{name}' has a wrong checksum") from error

    def _damaged(self, cause: str) -> ModelError:
        return ModelError(f"{self._index} is truncated or damaged: {cause}")


def _shape(entry: Any) -> list[int]:
    return [dim.size for dim in entry.shape.dim]


def _region(pairs: Sequence[Sequence[int]]) -> tuple[slice, ...]:
    return tuple(slice(None) if length == _WHOLE_AXIS else slice(start, start + length) for start, length in pairs)


def _check(checksum: int, *parts: bytes) -> None:
    if masked_checksum(*parts) != checksum:
        raise ValueError("a wrong checksum")


def _numbers(content: bytes, dtype: DType, checksum: int) -> Array:
    _check(checksum, content)
    return np.frombuffer(content, dtype)


def _strings(content: bytes, count: int, checksum: int) -> Array:
    """All the lengths as varints, four bytes of their own checksum, and then all the strings."""
    lengths, start = read_varints(content, 0, count)
    # The checksum takes the lengths as uint32, not as they are stored.
    _check(checksum, np.array(lengths, "<u4").tobytes(), content[start:])
    ends = itertools.accumulate(lengths, initial=start + 4)
    return text_array([content[begin:end] for begin, end in itertools.pairwise(ends)])


def _slice_key(name: str, pairs: Sequence[tuple[int, int]]) -> bytes:
    """The key of a slice, in TensorFlow's OrderedCode: 0, the name, the rank, and each start and length."""
    escaped = name.encode().replace(b"\0", b"\0\xff")
    return b"\0" + escaped + b"\0\x01" + bytes([1, len(pairs)]) + b"".join(map(_signed, itertools.chain(*pairs)))


def _signed(number: int) -> bytes:
    """Big-endian, with as many of the leading bits flipped as it has bytes."""
    size = max(number, ~number).bit_length() // 7 + 1
    return ((number % (1 << 8 * size)) ^ (((1 << size) - 1) << 7 * size)).to_bytes(size)
