"""What a target is made of, and the damage that needs no coverage to guide it."""

import math
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

import opweave

_BYTES = (0, 1, 2, 3, 4, 7, 8, 0x20, 0x40, 0x7F, 0x80, 0xFE, 0xFF)
_WORDS = (b"0", b"-1", b"-7", b"1", b"3", b"65", b"99999", b"2147483647", b"4294967296", b"9" * 20, b"1e99", b"0.5")
_WORDS += (b"null", b"true", b"[]", b"{}", b'""', b"[[1]]", b'"\\ud800"', b"NaN")
_NUMBERS = [
    n.to_bytes(size, "little", signed=True)
    for size in (4, 8)
    for n in (0, -1, -9, 1 << 30, -(1 << 8 * size - 1), (1 << 8 * size - 1) - 1)
]
_NUMBERS += [struct.pack("<f", number) for number in (math.nan, math.inf, -math.inf, 3e38, -1e9, 1e9, 1e-40)]
_TOKEN = re.compile(rb'"[^"\n]*"|-?\d[\d.]*|\w+')


@dataclass(frozen=True)
class Sample:
    name: str
    content: bytes
    consume: Callable[[bytes], object]
    """Takes these bytes or damaged ones. It lets through whatever is not a clean refusal."""


@contextmanager
def clean_refusals() -> Iterator[None]:
    """Swallows our own errors, unless one says that a huge allocation was tried rather than refused."""
    try:
        yield
    except opweave.Error as error:
        if re.search("(Failed|Unable) to allocate|bad_alloc|MemoryError", str(error)):
            raise MemoryError(str(error)) from error


def damaged(content: bytes, random: Random) -> bytes:
    """The same bytes with one change that mostly leaves the rest readable."""
    if not content:
        return content
    if content.isascii() and b"\0" not in content and (tokens := list(_TOKEN.finditer(content))):
        start, end = random.choice(tokens).span()
        return content[:start] + random.choice([random.choice(_WORDS), random.choice(tokens)[0]]) + content[end:]
    at = random.randrange(len(content))
    if random.random() < 0.2 and len(number := random.choice(_NUMBERS)) <= len(content):
        at = min(at - at % len(number), len(content) - len(number))
        return content[:at] + number + content[at + len(number) :]
    patch = random.choice([bytes([random.choice(_BYTES)]), random.randbytes(1), bytes([content[at] ^ 1]), b"\xff" * 4])
    return content[:at] + patch + content[at + len(patch) :]
