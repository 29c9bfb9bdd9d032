"""libnd4j takes most arguments either as an input or as an entry of an attribute list."""

from collections.abc import Sequence

from opweave.graph.types import Array


def scalar(what: str, given: Array | None, listed: Sequence[float], index: int, default: float | None = None) -> float:
    if given is not None:
        if given.size != 1:
            raise ValueError(f"{what} must be one number, and has {given.size}")
        value: float = given.item()
        return value
    if index < len(listed):
        return listed[index]
    if default is None:
        raise ValueError(f"{what} is neither an input nor an attribute")
    return default
