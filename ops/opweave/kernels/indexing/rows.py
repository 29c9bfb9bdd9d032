"""Moves rows to where their ids say: in C for the common types, and otherwise in NumPy. No id wraps around."""

from typing import Any, Literal, get_args

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C

if HAS_C:
    from opweave.kernels import _native

Combiner = Literal["assign", "add", "subtract", "multiply", "maximum", "minimum", "divide"]
"""How an update is combined with its row. The names are in the order of the enum in rows.h."""

_SLOTS_PER_KEY = 4
_C_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int32, np.int64)))


def as_ids(ids: Array) -> Array:
    """A flat int32 or int64 vector."""
    return _dense(ids, ids.dtype if ids.dtype == np.int32 else np.int64).reshape(-1)


def check_range(ids: Array, count: int) -> None:
    if ids.size and not 0 <= ids.min() <= ids.max() < count:
        raise ValueError(f"the index {ids[(ids < 0) | (ids >= count)].flat[0]} is outside [0, {count})")


def combine_rows(target: Array, ids: Array, updates: Array, combiner: Combiner) -> None:
    """Fold the rows of the matrix `updates`, in order, into those rows of the contiguous matrix `target`."""
    if HAS_C and target.dtype in _C_TYPES and (combiner != "divide" or target.dtype.kind == "f"):
        # int64 has two buffer formats, and the view gives the updates that of the target.
        updates = _dense(updates, target.dtype).view(target.dtype)
        check_range(ids[_native.combine_rows(target, ids, updates, get_args(Combiner).index(combiner)) :], len(target))
        return
    check_range(ids, len(target))
    updates = updates.astype(target.dtype, copy=False)
    if combiner == "assign":
        # NumPy does not say which of a repeated index's values stays.
        rows, from_end = np.unique(ids[::-1], return_index=True)
        target[rows] = updates[len(ids) - 1 - from_end]
    elif combiner == "divide" and target.dtype.kind != "f":
        if not updates.all():
            raise ValueError("an integer is divided by zero")
        signs = np.sign(target)
        np.multiply.at(signs, ids, np.sign(updates))
        # The size of the lowest integer only fits the unsigned type.
        unsigned = f"u{target.itemsize}"
        np.floor_divide.at(np.abs(target, out=target).view(unsigned), ids, np.abs(updates).view(unsigned))
        target *= signs
    else:
        getattr(np, combiner).at(target, ids, updates)


def count_ids(ids: Array, count: int) -> Array:
    """How often each of 0, 1... occurs, as int64."""
    if not HAS_C:
        check_range(ids, count)
        return np.bincount(ids, minlength=count)
    counts = np.zeros(count, np.int64)
    check_range(ids[_native.count_ids(ids, counts) :], count)
    return counts


def group_rows(rows: Array, ids: Array, count: int) -> list[Array]:
    """For each of 0, 1... the rows of the matrix that have that id, in order."""
    counts = count_ids(ids, count)
    ends = counts.cumsum()
    if HAS_C and rows.size and not rows.dtype.hasobject:
        grouped = np.empty(rows.shape, rows.dtype)
        _native.group_rows(ids, _dense(rows, rows.dtype).view(np.uint8), ends - counts, grouped.view(np.uint8))
    else:
        grouped = rows[np.argsort(ids, kind="stable")]
    return np.split(grouped, ends[:-1])


def number_values(x: Array) -> tuple[Array, Array]:
    """A vector's distinct values in order of first appearance, and each element's int64 place among them.

    The two zeros are one value, and each NaN is its own.
    """
    if HAS_C and x.dtype in _C_TYPES and not (x.dtype.kind == "f" and np.isnan(x).any()):
        # Adding zero turns minus zero into zero, so that equal floats have equal bits.
        keys = _dense(x + 0 if x.dtype.kind == "f" else x, x.dtype).view(f"i{x.itemsize}")
        places, distinct = np.empty(len(x), np.int64), np.empty_like(keys)
        table = np.empty(_SLOTS_PER_KEY * len(x), np.uint32)
        return distinct[: _native.number_keys(keys, places, distinct, table)].view(x.dtype), places
    _, firsts, sorted_places = np.unique(x, return_index=True, return_inverse=True, equal_nan=False)
    order = np.argsort(firsts)
    return x[firsts[order]], np.argsort(order)[sorted_places]


def _dense(array: Array, dtype: Any) -> Array:
    return np.require(array, dtype, ["C", "A"])
