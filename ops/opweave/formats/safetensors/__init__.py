"""Checkpoints of the transformers library: `config.json`, and the weights in one or more safetensors files.

A safetensors file is the length of its header (8 bytes, little-endian), the header as JSON, and the tensors' bytes.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from opweave.errors import ModelError, reading
from opweave.formats import folders
from opweave.formats.json_file import read_json
from opweave.graph.types import Array

CONFIG_FILE = "config.json"
# The same limit as in the format's own library.
MOST_HEADER_BYTES = 100_000_000
_DTYPES: dict[str, Any] = {
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)},
    "F16": "<f2",
    "F32": "<f4",
    "F64": "<f8",
    "BF16": ml_dtypes.bfloat16,
    "BOOL": np.bool_,
}


def read_tensors(file: Path) -> dict[str, Array]:
    """The tensors of one safetensors file, as arrays that no longer depend on it. Narrow floats become float32."""
    with reading(file):
        # The server's front calls this, and a mapped file that someone shortens would end it with SIGBUS.
        return {name: np.array(widened(array)) for name, array in map_tensors(file, copied=True).items()}


def widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype in (np.float16, ml_dtypes.bfloat16) else array


def map_tensors(file: Path, copied: bool = False) -> dict[str, Array]:
    """The tensors of one safetensors file, as views of its bytes on disk, or of a copy of them."""
    with file.open("rb") as stream:
        length, size = int.from_bytes(stream.read(8), "little"), file.stat().st_size
        if stream.peek(1)[:1] != b"{" or length > min(MOST_HEADER_BYTES, size - 8):
            raise ModelError(f"{file} is truncated, or is not a safetensors file")
        header = json.loads(stream.read(length))
        data = (
            np.frombuffer(stream.read(), np.uint8) if copied else np.asarray(np.memmap(stream, mode="r"))[8 + length :]
        )
    header.pop("__metadata__", None)
    return {name: _tensor(file, name, entry, data) for name, entry in header.items()}


def _tensor(file: Path, name: str, entry: dict[str, Any], data: Array) -> Array:
    if entry["dtype"] not in _DTYPES:
        raise ModelError(f"{file} holds '{name}' as {entry['dtype']}, a type that opweave does not read")
    dtype, shape, (start, end) = np.dtype(_DTYPES[entry["dtype"]]), entry["shape"], entry["data_offsets"]
    if min(start, *shape, 0) < 0 or end - start != math.prod(shape) * dtype.itemsize:
        raise ModelError(f"{file} is damaged: the bytes of '{name}' do not fit its shape {shape}")
    if end > len(data):
        raise ModelError(f"{file} is truncated: it ends before '{name}' does")
    return np.frombuffer(data[start:end].data, dtype).reshape(shape)


def shard_names(file: Path) -> list[str]:
    """The files that hold the weights: those that an index names, or else the file itself."""
    return sorted(set(read_json(file, {})["weight_map"].values())) if file.suffix.lower() == ".json" else [file.name]


def map_checkpoint(file: Path) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    for name in shard_names(file):
        if not folders.is_plain_relative(name):
            raise ModelError(f"{file} keeps weights in '{name}', which is outside its folder")
        if not (shard := folders.inside(file.parent / name, file)).is_file():
            raise ModelError(f"{file} keeps weights in '{name}', which is missing")
        tensors |= map_tensors(shard)
    return tensors


def companions(file: Path) -> Iterator[str]:
    yield CONFIG_FILE
    yield from shard_names(file)
