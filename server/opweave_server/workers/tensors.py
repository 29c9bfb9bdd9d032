"""Tensors as plain tuples, which cross a channel in a fraction of the time that NumPy's own pickles take."""

import pickle
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]
"""For each tensor: its name, type code, shape and bytes. With no type code, the last is the value itself."""

# Pickle holds the interpreter's lock throughout. So many strings take a few milliseconds, and more go in slices.
_STRINGS_A_SLICE = 20_000
_SLICED = "O"


def pack(tensors: Mapping[str, Any]) -> Packed:
    return [
        (name, value.dtype.str, value.shape, pickle.PickleBuffer(np.ascontiguousarray(value).data))
        if type(value) is np.ndarray and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf" and value.size
        else (name, _SLICED, value.shape, _sliced(value.ravel()))
        if has_many_strings(value)
        else (name, "", (), value)
        for name, value in tensors.items()
    ]


def unpack(packed: Packed) -> dict[str, Any]:
    return {
        name: _joined(data).reshape(shape) if code == _SLICED else np.ndarray(shape, code, data) if code else data
        for name, code, shape, data in packed
    }


def has_many_strings(value: Any) -> bool:
    """Whether packing it is too slow for the event loop."""
    return type(value) is np.ndarray and value.size > _STRINGS_A_SLICE and value.dtype.hasobject


def is_slow_to_unpack(packed: Packed) -> bool:
    return _SLICED in [code for _, code, _, _ in packed]


def _sliced(strings: Any) -> tuple[int, list[pickle.PickleBuffer]]:
    starts = range(0, len(strings), _STRINGS_A_SLICE)
    return len(strings), [pickle.PickleBuffer(pickle.dumps(strings[at : at + _STRINGS_A_SLICE])) for at in starts]


def _joined(sliced: tuple[int, list[Any]]) -> Any:
    count, slices = sliced
    strings = np.empty(count, object)
    for index, each in enumerate(slices):
        strings[index * _STRINGS_A_SLICE :][:_STRINGS_A_SLICE] = pickle.loads(each)
    return strings
