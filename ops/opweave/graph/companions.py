"""The names of the tensors that carry the offsets of an input's or output's sequences: its LoD companions."""

from collections.abc import Sequence
from itertools import takewhile


def companion_name(tensor: str, level: int) -> str:
    return f"{tensor}.lod{level or ''}"


def companions(names: Sequence[str]) -> dict[str, list[str]]:
    """Each tensor that is not itself a companion, with the names of its levels."""
    known = set(names)
    found = {
        name: list(takewhile(known.__contains__, (companion_name(name, n) for n in range(len(names)))))
        for name in names
    }
    levels = {level for each in found.values() for level in each}
    return {name: each for name, each in found.items() if name not in levels}
