"""TensorFlow's lookup tables, once they are filled."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.indexing.lookup import Index


@dataclass(frozen=True, eq=False)
class Table:
    """A vector of keys, and a row of values for each. In a graph, its handle is a constant scalar that holds it."""

    keys: Array
    values: Array

    @classmethod
    def of(cls, keys: Array, values: Array) -> "Table":
        if keys.ndim != 1 or values.shape[:1] != keys.shape:
            raise ValueError(f"it has keys of shape {list(keys.shape)} and values of shape {list(values.shape)}")
        table = cls(keys, values)
        if len(table) < len(keys) and (clashes := np.nonzero(values[table.positions(keys)] != values)[0]).size:
            raise ValueError(f"the key {keys[clashes[0]]!r} has two values")
        return table

    @cached_property
    def _index(self) -> Index:
        return Index(self.keys)

    def __len__(self) -> int:
        return len(self._index)

    def handle(self) -> Array:
        scalar = np.empty((), object)
        scalar[()] = self
        return scalar

    def positions(self, keys: Array) -> Array:
        """Where each key is in the table, or -1."""
        return self._index.find(keys)

    def updated(self, keys: Array, values: Array) -> "Table":
        # The first of two equal keys counts.
        rows = values.reshape(-1, *self.values.shape[1:])
        return Table(np.concatenate([keys.ravel()[::-1], self.keys]), np.concatenate([rows[::-1], self.values]))


def find(handle: Array, keys: Array, default: Array) -> Array:
    table: Table = handle.item()
    positions = table.positions(keys)
    rows = np.empty(keys.shape + table.values.shape[1:], table.values.dtype)
    rows[...] = default
    rows[positions >= 0] = table.values[positions[positions >= 0]]
    return rows


def size(handle: Array) -> Array:
    return np.array(len(handle.item()), np.int64)


def export(handle: Array) -> list[Array]:
    table: Table = handle.item()
    distinct = np.unique(table.positions(table.keys))
    return [table.keys[distinct], table.values[distinct]]
