"""Levels of detail: the offsets that divide a tensor's rows into sequences, and those into groups.

Inside a graph all levels travel as one int64 vector: the number of finest sequences, the number of levels, the length
of each level, and then the levels. An empty vector, or None, is a tensor that has no LoD, and so is one sequence.
"""

from collections.abc import Sequence

import numpy as np

from opweave.graph.companions import companion_name
from opweave.graph.types import Array

SEQUENCE_COUNT_AT = 0


def pack(*levels: Array) -> Array:
    header = [len(levels[-1]) - 1, len(levels), *map(len, levels)] if levels else []
    return np.concatenate([np.array(header, np.int64), *levels], dtype=np.int64)


def unpack(packed: Array | None) -> list[Array]:
    if packed is None or not packed.size:
        return []
    count = packed[1]
    return np.split(packed[2 + count :], packed[2 : 1 + count].cumsum())


def from_lengths(lengths: Array | Sequence[int]) -> Array:
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])


def check(offsets: Array, count: int, name: str, counted: str = "rows") -> Array:
    if offsets.ndim != 1 or not offsets.size or offsets[0] != 0:
        raise ValueError(f"the offsets in {name} must be a vector that starts at 0")
    if (offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"the offsets in {name} fall")
    if offsets[-1] != count:
        raise ValueError(f"the offsets in {name} end at {offsets[-1]}, and there are {count} {counted}")
    return offsets


def offsets_of(x: Array, packed: Array | None, level: int = -1) -> Array:
    """The offsets of the sequences in the rows of `x`."""
    levels = unpack(packed)
    return check(levels[level], len(x), "its LoD") if levels else np.array([0, len(x)])


def owners(offsets: Array) -> Array:
    """The sequence that each row is in."""
    return np.arange(len(offsets) - 1).repeat(np.diff(offsets))


def ranges(starts: Array, lengths: Array) -> Array:
    """The numbers of several ranges, one range after another."""
    rows: Array = np.arange(lengths.sum()) + (starts - from_lengths(lengths)[:-1]).repeat(lengths)
    return rows


def from_companions(x: Array, *given: Array | None, name: str, declared: bool) -> Array:
    """Checks and packs a request's offsets. If the file has `declared` the levels, a missing one spans all below it."""
    while not declared and given and given[-1] is None:
        given = given[:-1]
    levels: list[Array] = []
    for level, offsets in reversed(list(enumerate(given))):
        count, counted = (len(levels[0]) - 1, "sequences") if levels else (len(x), f"rows in '{name}'")
        if offsets is None and any(above is not None for above in given[:level]):
            raise ValueError(f"'{companion_name(name, level)}' is missing, and a level above it is given")
        offsets = np.array([0, count]) if offsets is None else offsets
        levels.insert(0, check(offsets, count, f"'{companion_name(name, level)}'", counted))
    return pack(*levels)


def to_companions(x: Array, packed: Array, *, count: int) -> list[Array]:
    """The finest `count` levels. An op that changed the number of rows has left one sequence."""
    rows, levels = len(x) if x.ndim else 1, unpack(packed)
    levels = levels if any(level[-1] == rows or len(level) == 1 for level in levels) else [np.array([0, rows])]
    while len(levels) < count:
        levels.insert(0, np.array([0, len(levels[0]) - 1]))
    return [level.copy() for level in levels[-count:]]


def join(parts: Sequence[Array]) -> Array:
    """One level of several tensors whose rows follow each other."""
    return from_lengths(np.concatenate([np.diff(part) for part in parts]))


def chained(*packed: Array) -> Array:
    each = list(map(unpack, packed))
    return pack(*map(join, zip(*each, strict=True))) if len(set(map(len, each))) == 1 else pack()
