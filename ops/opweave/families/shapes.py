"""Ops that move or pick values."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Value
from opweave.graph.op import cast, op

TO_THE_END = np.iinfo(np.int64).max


def size_of(x: Value, axis: int) -> Value:
    """The size of an axis as an int64 scalar, which is a constant if the size is fixed."""
    return op.Squeeze(op.Shape(x, start=axis, end=axis + 1 or None))


def require(x: Value, broken: Value, message: str) -> Value:
    """`x`, unless any of the booleans in `broken` is true: then the run fails with the message.

    ONNX has no assertion, so this gathers a zero from an index that is out of range, in a node named for the message.
    """
    builder = x.builder
    label, builder.label = builder.label, f"{builder.label}: {message}"
    zeros = op.Gather(np.zeros(1, x.dtype), cast(broken, np.int64))
    builder.label = label
    return x + zeros


def gather(data: Value, indices: Value, axis: int) -> Value:
    """Gather with indices that count from the front. ONNX would take a negative one from the back."""
    if indices.dtype is None or indices.dtype.kind not in "iu":
        raise TypeError(f"its indices are {indices}, not integers")
    indices = cast(indices, np.int64)
    return op.Gather(data, require(indices, op.Less(indices, 0), "an index is negative"), axis=axis)


def slice_by_sizes(x: Value, starts: Sequence[int], sizes: Sequence[int]) -> Value:
    """A size of -1 runs to the end. A slice that leaves the tensor is an error, where ONNX would shorten it."""
    if len(starts) != len(sizes) or (x.shape is not None and len(starts) != x.rank):
        raise ValueError(f"it needs one start and one size for each axis of {x}")
    if min(starts, default=0) < 0 or min(sizes, default=0) < -1:
        raise ValueError(f"its starts {list(starts)} or sizes {list(sizes)} are negative")
    first = x.builder.constant(np.array(starts, np.int64))
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        if reach := start + max(size, 0):
            first = require(first, op.Less(size_of(x, axis), reach), f"it reaches past the end of axis {axis}")
    y = op.Slice(x, first, [TO_THE_END if n == -1 else start + n for start, n in zip(starts, sizes, strict=True)])
    if y.const is None:
        # With a check on its starts, inference cannot see the sizes.
        rest = [
            d if not at else d - at if isinstance(d, int) else None
            for d, at in zip(_dims(x, starts), starts, strict=True)
        ]
        y.shape = tuple(left if n == -1 else n for left, n in zip(rest, sizes, strict=True))
    return y


def squeeze_all(x: Value) -> Value:
    """Drop every axis of size 1. Which those are may only show at run time."""
    if x.shape is not None and all(isinstance(dim, int) for dim in x.shape):
        return op.Reshape(x, [dim for dim in x.shape if dim != 1], allowzero=1)
    return op.Squeeze(x)


def at_least_1d(x: Value) -> Value:
    return x if x.shape else op.Expand(x, [1])


def _dims(x: Value, like: Sequence[int]) -> Sequence[int | str | None]:
    return [None] * len(like) if x.shape is None else x.shape
