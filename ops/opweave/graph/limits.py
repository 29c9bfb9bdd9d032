"""Limits on what a model file may ask for beyond its own size. docs/reference/limits.md states them."""

import math
from collections.abc import Sequence

from opweave.errors import ModelError

MOST_NESTING = 30
MOST_RESHAPING_LOOPS = 8
"""How deeply loops that change a shape may nest. Each is built twice, so the work doubles with every level."""
MOST_REPEATED_OPS = 200_000
MOST_UNSTORED_ELEMENTS = 1 << 28
MOST_ELEMENTS = 1 << 28
"""Of a tensor whose size is set by values. A run that passes it fails with one of these two messages."""
TOO_LARGE = f"its result would pass the limit of {MOST_ELEMENTS} elements"
NEGATIVE_SIZE = "a size is negative"


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ModelError(f"its loops, branches and functions nest deeper than the limit of {MOST_NESTING}")


class Claims:
    """Running totals of the ops and elements that one file expands to. A small file can repeat a claim many times."""

    def __init__(self) -> None:
        self._ops = self._elements = 0

    def ops(self, count: int) -> None:
        """Count the ops of a body for one use of it, or the results of an op beyond its first."""
        self._ops += count
        if self._ops > MOST_REPEATED_OPS:
            raise ModelError(f"its bodies, functions and lists of results pass the limit of {MOST_REPEATED_OPS} ops")

    def unstored(self, name: str, shape: Sequence[int]) -> None:
        """Count a tensor whose elements the file does not hold: a sparse one, a filled one, or a state."""
        # NumPy refuses huge sizes even beside a 0.
        self._elements += math.prod(max(size, 1) for size in shape)
        if self._elements > MOST_UNSTORED_ELEMENTS:
            raise ModelError(
                f"with '{name}' of shape {list(shape)}, the tensors that it does not store in full"
                f" pass the limit of {MOST_UNSTORED_ELEMENTS} elements"
            )
