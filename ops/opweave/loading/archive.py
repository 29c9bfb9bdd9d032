"""The file format of the cache of plans: dataclasses as a zip of one JSON text and raw arrays.

Nothing in such a file is run. It can only name the engine's own records, and the functions that are its kernels.
"""

import json
import zipfile
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from opweave.graph.types import DType

_TEXT = "records.json"
_KERNEL_PACKAGES = ("opweave.kernels.", "opweave.families.", "opweave.dialects.")
_COLLECTIONS: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "dict": dict,
    "Counter": lambda items: Counter(dict(items)),
}


class NotDataError(Exception):
    """Something that only exists as live code, such as a closure."""


def write(file: Path, record: Any) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(_TEXT, json.dumps(_encoded(record, archive)))


def read(file: Path) -> Any:
    """A damaged file raises, because zipfile verifies each member's checksum."""
    with zipfile.ZipFile(file) as archive:
        return _decoded(json.loads(archive.read(_TEXT)), archive)


def is_ours(function: Any) -> bool:
    """Whether the engine defines the function, and not a plugin."""
    if isinstance(function, partial):
        return is_ours(function.func)
    return str(getattr(function, "__module__", "")).startswith("opweave.")


def _encoded(item: Any, archive: zipfile.ZipFile) -> Any:
    """A JSON scalar, or a list of a tag and its parts."""
    kind = type(item)
    if item is None or kind in (bool, int, float, str):
        return item
    if kind in (list, tuple, dict, Counter):
        return [
            kind.__name__,
            *(_encoded(part, archive) for part in (item.items() if isinstance(item, dict) else item)),
        ]
    if kind is bytes:
        return ["bytes", _stored(item, archive)]
    if isinstance(item, np.dtype):
        return ["dtype", item.name if item.type.__module__ == "ml_dtypes" else item.str]
    if isinstance(item, np.generic):
        return ["scalar", _encoded(np.asarray(item), archive)]
    if kind is np.ndarray and item.dtype == object:
        return ["objects", _encoded(item.ravel().tolist(), archive), *item.shape]
    if kind is np.ndarray:
        return ["array", _encoded(item.dtype, archive), _encoded(item.tobytes(), archive), *item.shape]
    if kind is np.ufunc and vars(np).get(item.__name__) == item:
        return ["ufunc", item.__name__]
    if kind is partial:
        return ["partial", *(_encoded(part, archive) for part in (item.func, item.args, item.keywords))]
    if kind is FunctionType and _found(item.__module__, item.__name__) is item:
        return ["function", item.__module__, item.__name__]
    if _is_record(kind) and _found(kind.__module__, kind.__name__) is kind:
        names = [field.name for field in fields(kind) if field.init] if is_dataclass(kind) else kind._fields
        return ["record", kind.__module__, kind.__name__, _encoded({n: getattr(item, n) for n in names}, archive)]
    raise NotDataError(f"it holds {getattr(item, '__qualname__', kind.__name__)}, which cannot be stored")


def _stored(content: bytes, archive: zipfile.ZipFile) -> str:
    name = str(len(archive.filelist))
    archive.writestr(name, content)
    return name


def _decoded(item: Any, archive: zipfile.ZipFile) -> Any:
    if not isinstance(item, list):
        return item
    tag, *parts = (_decoded(part, archive) for part in item)
    match tag, *parts:
        case "bytes", name:
            return archive.read(name)
        case "dtype", name:
            return _dtype(name)
        case "scalar", array:
            return array[()]
        case "objects", items, *shape:
            array = np.array(items, object).reshape(shape)
            array.flags.writeable = False
            return array
        case "array", dtype, content, *shape:
            return np.frombuffer(content, dtype).reshape(shape)
        case "ufunc", name if isinstance(ufunc := getattr(np, name), np.ufunc):
            return ufunc
        case "partial", function, arguments, keywords:
            return partial(function, *arguments, **keywords)
        case "function", module, name if isinstance(function := _found(module, name), FunctionType):
            return function
        case "record", module, name, arguments if _is_record(kind := _found(module, name)):
            return kind(**arguments)
    return _COLLECTIONS[tag](parts)


def _dtype(name: str) -> DType:
    return np.dtype(getattr(import_module("ml_dtypes"), name) if name[0].isalpha() else name)


def _is_record(kind: Any) -> bool:
    return isinstance(kind, type) and (is_dataclass(kind) or hasattr(kind, "_fields"))


def _found(module: str, name: str) -> Any:
    """What one of our modules itself defines under that name, if an archive may name it."""
    found = getattr(import_module(module), name, None) if module.startswith("opweave.") else None
    allowed = _is_record(found) or module.startswith(_KERNEL_PACKAGES)
    return found if allowed and getattr(found, "__module__", None) == module else None
