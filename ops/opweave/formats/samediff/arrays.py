"""SameDiff's stored arrays."""

import itertools
import math

import numpy as np

from opweave.dialects.nd4j.arguments import DTYPES
from opweave.formats.flatbuffer import DamageError, Table
from opweave.graph.types import Array, text_array

_EMPTY_FLAG = 8
_ENCODINGS = {50: "utf-8", 51: "utf-16", 52: "utf-32"}


def array_of(table: Table) -> Array:
    """A stored array. Its shape field holds the rank, the sizes, the strides, flags, one more stride and the order."""
    code, layout = table.number(2, "b"), table.array(0, np.int64).tolist()
    rank = layout[0] if layout else -1
    if code not in DTYPES or rank < 0 or len(layout) < 2 * rank + 4 or min(layout[: rank + 1]) < 0:
        raise DamageError(f"an array has the unknown type {code}, or a broken shape")
    shape, strides = layout[1 : rank + 1], layout[rank + 1 : 2 * rank + 1]
    dtype, order, content = DTYPES[code], "<>"[table.number(3, "b") == 1], table.array(1, np.uint8)
    if layout[-3] & _EMPTY_FLAG or 0 in shape:
        return np.zeros(shape if 0 in shape else [0], dtype)
    if code in _ENCODINGS:
        flat = _texts(content, math.prod(shape), _ENCODINGS[code])
    else:
        words = content[: len(content) - len(content) % dtype.itemsize].view(f"{order}u{dtype.itemsize}")
        flat = words.astype(f"u{dtype.itemsize}").view(dtype)
    if math.prod(shape) > len(flat):
        raise DamageError(f"an array of shape {shape} has {len(flat)} elements")
    if math.prod(shape) == len(flat):
        # A view is copied before it is saved, and then only its order is sure to be right.
        return flat.reshape(shape, order="F" if layout[-1] == ord("f") else "C").copy()
    if min(strides, default=0) < 0 or sum((n - 1) * step for n, step in zip(shape, strides, strict=True)) >= len(flat):
        raise DamageError(f"an array's strides {strides} leave its {len(flat)} elements")
    return np.lib.stride_tricks.as_strided(flat, shape, [step * flat.itemsize for step in strides]).copy()


def _texts(content: Array, count: int, encoding: str) -> Array:
    """The strings of a text array, which is offsets from 0 to the end and then the bytes.

    Writers differ in byte order, and some put a count first.
    """
    for start, order in itertools.product((0, 8), "<>"):
        end = start + 8 * (count + 1)
        offsets = content[start:end].view(f"{order}i8").tolist() if end <= len(content) else []
        if offsets and offsets[0] == 0 and offsets == sorted(offsets) and end + offsets[-1] <= len(content):
            text = content[end:].tobytes()
            items = [text[a:b] for a, b in itertools.pairwise(offsets)]
            return text_array(items if encoding == "utf-8" else [item.decode(encoding).encode() for item in items])
    raise DamageError("an array of strings has broken offsets")
