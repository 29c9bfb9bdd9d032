"""Takes strings out of a tensor as bytes, and puts them back."""

from collections.abc import Sequence

from opweave.graph.types import Array, text_array

MOST_BYTES = 1 << 30


def utf8(x: Array) -> list[bytes]:
    return [item.encode() if isinstance(item, str) else item for item in x.ravel().tolist()]


def single(x: Array) -> bytes:
    if x.size != 1:
        raise ValueError(f"it takes one string, and is given {x.size}")
    return utf8(x)[0]


def strings(items: Sequence[bytes], shape: Sequence[int] = (-1,)) -> Array:
    return text_array(items).reshape(shape)


def check_bytes(count: int) -> None:
    """For an op whose strings can be many times longer than its inputs."""
    if count > MOST_BYTES:
        raise ValueError(f"its result would pass the limit of {MOST_BYTES} bytes of text")
