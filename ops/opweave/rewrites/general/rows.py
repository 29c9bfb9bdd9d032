"""What freeing the batch axis means for tensors and for a Reshape, in a lowered graph or in a plain file."""

from collections.abc import Sequence
from dataclasses import replace

from opweave.graph.types import TensorSpec

BATCH = "batch"


def for_any_rows(specs: Sequence[TensorSpec]) -> list[TensorSpec]:
    return [replace(s, dims=(BATCH, *s.dims[1:])) if s.dims and s.dims[0] == 1 else s for s in specs]


def target_for_any_rows(sizes: Sequence[int]) -> list[int] | None:
    """A Reshape's sizes for one row, as sizes that put further rows on the first axis. None if they need no change."""
    if not sizes or sizes[0] < 1:
        return None
    # A 0 copies the input's size.
    return [-1, *sizes[1:]] if -1 not in sizes else [0, *sizes[1:]] if sizes[0] == 1 else None
