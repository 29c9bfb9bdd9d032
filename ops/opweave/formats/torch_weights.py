"""Reads the plain map of float tensors that `torch.save` writes for a small module, as `pytorch_model.bin`.

The file is a pickle, but it is only parsed. The names in it stay text, so nothing is imported or called.
"""

import io
import math
import pickletools
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import ml_dtypes
import numpy as np

from opweave.errors import ModelError, reading
from opweave.graph.types import Array

_DTYPES = {
    f"torch {name}Storage": np.dtype(dtype)
    for name, dtype in {"Float": "<f4", "Double": "<f8", "Half": "<f2", "BFloat16": ml_dtypes.bfloat16}.items()
}
_LITERALS = ("GLOBAL", "BINUNICODE", "BININT", "BININT1", "BININT2", "LONG1", "NONE")
_CONSTANTS = {"NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_MOST_OPCODES = 10_000


class _Tensor(NamedTuple):
    dtype: np.dtype[Any]
    storage: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def read_torch_weights(file: Path) -> dict[str, Array]:
    """The tensors by name, as float32."""
    with reading(file):
        content = file.read_bytes()
        described, storages = _from_zip(content) if content.startswith(b"PK") else _from_stream(io.BytesIO(content))
        if sum(math.prod(tensor.shape) for tensor in described.values()) > len(content):
            raise ValueError("its tensors have more values than it stores")
        return {name: _array(tensor, storages[tensor.storage]) for name, tensor in described.items()}


def _from_zip(content: bytes) -> tuple[Mapping[str, _Tensor], Mapping[str, bytes]]:
    try:
        archive = zipfile.ZipFile(io.BytesIO(content))
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if any(entry.compress_type for entry in entries.values()):
            raise ValueError("torch.save does not compress")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ModelError("it is big-endian, which opweave does not read")
        described = _parsed(io.BytesIO(archive.read(entries["data.pkl"])))
        return described, {each.storage: archive.read(entries[f"data/{each.storage}"]) for each in described.values()}
    except (zipfile.BadZipFile, EOFError, RuntimeError) as error:
        raise ValueError(str(error)) from None


def _from_stream(stream: IO[bytes]) -> tuple[Mapping[str, _Tensor], Mapping[str, bytes]]:
    """Before torch 1.6: three pickles of header, the tensors, their storages' order, then each one's count and data."""
    *_, described, order = (_parsed(stream) for _ in range(5))
    sizes = {tensor.storage: tensor.dtype.itemsize for tensor in described.values()}
    return described, {key: stream.read(int.from_bytes(stream.read(8), "little") * sizes[key]) for key in order}


def _array(tensor: _Tensor, storage: bytes) -> Array:
    size = tensor.dtype.itemsize
    if min(0, tensor.offset, *tensor.shape, *tensor.strides) < 0:
        raise ValueError("a tensor has a negative size")
    last = tensor.offset + sum((count - 1) * step for count, step in zip(tensor.shape, tensor.strides, strict=True))
    if (last + 1) * size > len(storage):
        raise ValueError("a tensor points outside its storage")
    strides = [step * size for step in tensor.strides]
    return np.ndarray(tensor.shape, tensor.dtype, storage, tensor.offset * size, strides).astype(np.float32, "C")


def _parsed(stream: IO[bytes]) -> Any:
    """The next pickle of protocol 2, as far as such files use it."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}

    def taken(start: int) -> tuple[Any, ...]:
        items, stack[start:] = tuple(stack[start:]), []
        return items

    for (opcode, argument, _), _ in zip(pickletools.genops(stream), range(_MOST_OPCODES), strict=False):
        match name := opcode.name:
            case "STOP":
                return stack.pop()
            case "MARK":
                marks.append(len(stack))
            case "BINPUT" | "LONG_BINPUT":
                memo[argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if name == "EMPTY_DICT" else [])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(taken(marks.pop() if name == "TUPLE" else -int(name[-1])))
            case "APPEND" | "APPENDS":
                items = taken(-1 if name == "APPEND" else marks.pop())
                stack[-1].extend(_texts(items))
            case "SETITEM" | "SETITEMS":
                items = taken(-2 if name == "SETITEM" else marks.pop())
                stack[-1].update(zip(_texts(items[::2]), items[1::2], strict=True))
            case "REDUCE":
                stack.append(_described(*taken(-2)))
            case "BUILD":
                # This is the state dict's `_metadata`, which only has the versions of modules.
                stack.pop()
            case _ if name in _LITERALS or name in _CONSTANTS:
                stack.append(_CONSTANTS.get(name, argument))
            case _ if name not in ("PROTO", "BINPERSID"):
                raise ModelError(f"it holds more than plain tensors (the pickle opcode {name})")
    raise ModelError("it holds more than a few tensors")


def _texts(items: tuple[Any, ...]) -> tuple[Any, ...]:
    """Hashing anything else could take without end, since tuples can share their parts."""
    if not all(isinstance(item, str) for item in items):
        raise ValueError("a name is not text")
    return items


def _described(function: Any, arguments: Any) -> Any:
    _texts((function,))
    if function == "collections OrderedDict":
        return {}
    if function != "torch._utils _rebuild_tensor_v2":
        raise ModelError(f"it holds more than plain tensors ({function[:100]})")
    (_, kind, storage, *_), offset, shape, strides, *_ = arguments
    _texts((kind, storage))
    if kind not in _DTYPES or len(shape) > 8 or any(type(each) is not int for each in (offset, *shape, *strides)):
        raise ModelError("it holds something other than tensors of floats")
    return _Tensor(_DTYPES[kind], storage, offset, shape, strides)
