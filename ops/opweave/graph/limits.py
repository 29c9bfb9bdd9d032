"""Limits on what a model file may ask for beyond its own size. docs/limits.md states them."""

import math
from collections.abc import Sequence

from opweave.errors import ModelError

MOST_NESTING = 30
MOST_RESHAPING_LOOPS = 8
"""Such a loop's body is built twice, and with it every loop inside."""
MOST_REPEATED_OPS = 200_000
MOST_UNSTORED_ELEMENTS = 1 << 28


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ModelError(f"its loops, branches and functions nest deeper than the limit of {MOST_NESTING}")


class Claims:
    """What one file has asked for so far. They are summed, since a small file can make the same claim many times."""

    def __init__(self) -> None:
        self._ops = self._elements = 0

    def ops(self, count: int) -> None:
        """Ops of a body, each time that it is used, and the results of an op beyond its first."""
        self._ops += count
        if self._ops > MOST_REPEATED_OPS:
            raise ModelError(f"its bodies, functions and lists of results pass the limit of {MOST_REPEATED_OPS} ops")

    def unstored(self, name: str, shape: Sequence[int]) -> None:
        """A tensor whose elements the file does not hold: a sparse one, a filled one, or a state."""
        # NumPy refuses huge sizes even beside a 0.
        self._elements += math.prod(max(size, 1) for size in shape)
        if self._elements > MOST_UNSTORED_ELEMENTS:
            raise ModelError(
                f"with '{name}' of shape {list(shape)}, the tensors that it does not store in full"
                f" pass the limit of {MOST_UNSTORED_ELEMENTS} elements"
            )
