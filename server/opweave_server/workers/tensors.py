"""Tensors as plain tuples, which cross a channel in a fraction of the time that NumPy's own pickles take."""

from collections.abc import Mapping
from pickle import PickleBuffer
from typing import Any, TypeAlias

import numpy as np

Packed: TypeAlias = list[tuple[str, str, tuple[int, ...], Any]]
"""For each tensor: its name, type code, shape and bytes. With no type code, the last is the value itself."""


def pack(tensors: Mapping[str, Any]) -> Packed:
    return [
        (name, value.dtype.str, value.shape, PickleBuffer(np.ascontiguousarray(value).data))
        if type(value) is np.ndarray and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf" and value.size
        else (name, "", (), value)
        for name, value in tensors.items()
    ]


def unpack(packed: Packed) -> dict[str, Any]:
    return {name: np.ndarray(shape, code, data) if code else data for name, code, shape, data in packed}
