"""Sizes that are Python integers where they are known at load, and int64 scalars of the graph where they are not.

Both kinds take `+`, `-` and `*`, so one formula serves fixed and free shapes, and a fixed shape adds no node.
"""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

from opweave.graph.ir import Value
from opweave.graph.op import cast, op

Size: TypeAlias = int | Value
Flag: TypeAlias = bool | Value


def size_of(x: Value, axis: int) -> Value:
    """The size of an axis as an int64 scalar, which is a constant if the size is fixed."""
    return op.Squeeze(op.Shape(x, start=axis, end=axis + 1 or None))


def extent(x: Value, axis: int) -> Size:
    size = None if x.shape is None else x.shape[x.axis(axis)]
    return size if isinstance(size, int) else size_of(x, axis)


def extents(x: Value) -> list[Size]:
    return [extent(x, axis) for axis in range(x.rank)]


def entries(x: Value) -> list[Size]:
    """The elements of a small integer tensor, whose shape must be known at load."""
    if x.dtype is None or x.dtype.kind not in "iu":
        raise TypeError(f"it is given {x} where it needs integers")
    if x.const is not None:
        return list(x.const.ravel().tolist())
    flat = op.Reshape(cast(x, np.int64), [-1])
    return [op.Gather(flat, np.int64(index)) for index in range(flat.size(0))]


def single(x: Value) -> Size:
    """The one element of an integer tensor."""
    found = entries(x if x.const is not None else op.Reshape(x, [1]))
    if len(found) != 1:
        raise ValueError(f"it is given {x} where it needs one integer")
    return found[0]


def known(sizes: Iterable[Size]) -> list[int] | None:
    """The sizes, if all are known at load."""
    given = list(sizes)
    numbers = [size for size in given if isinstance(size, int)]
    return numbers if len(numbers) == len(given) else None


def scalar(beside: Value, size: Size) -> Value:
    """The size as a value in the graph of `beside`."""
    return size if isinstance(size, Value) else beside.builder.constant(np.int64(size))


def vector(beside: Value, sizes: Sequence[Size]) -> Value:
    if (numbers := known(sizes)) is not None:
        return beside.builder.constant(np.array(numbers, np.int64))
    return op.Concat(*(op.Unsqueeze(scalar(beside, size), [0]) for size in sizes), axis=0)


def sized(x: Value, sizes: Sequence[Size | None]) -> Value:
    """A new value, told the sizes that ONNX's inference loses once any of them is worked out at run time."""
    if x.const is None and (x.shape is None or not all(isinstance(size, int) for size in x.shape)):
        x.shape = tuple(size if isinstance(size, int) and size >= 0 else None for size in sizes)
    return x


def reshape(x: Value, sizes: Sequence[Size]) -> Value:
    return sized(op.Reshape(x, vector(x, sizes), allowzero=int(-1 not in sizes)), sizes)


def expand(x: Value, sizes: Sequence[Size]) -> Value:
    return sized(op.Expand(x, vector(x, sizes)), sizes)


def count_to(beside: Value, size: Size) -> Value:
    """0, 1... up to the size, as int64."""
    return op.Range(0, scalar(beside, size), 1)


def product(sizes: Iterable[Size]) -> Size:
    result: Size = functools.reduce(operator.mul, sizes, 1)
    return result


def quotient(size: Size, divisor: int) -> Size:
    """A size that is not negative, divided and rounded down."""
    return size // divisor if isinstance(size, int) else size / divisor


def quotient_up(size: Size, divisor: int) -> Size:
    return quotient(size + (divisor - 1), divisor)


def larger(a: Size, b: Size) -> Size:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else op.Max(a, b)


def smaller(a: Size, b: Size) -> Size:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else op.Min(a, b)


def less(a: Size, b: Size) -> Flag:
    return a < b if isinstance(a, int) and isinstance(b, int) else op.Less(a, b)


def choose(flag: Flag, yes: Size, no: Size) -> Size:
    return (yes if flag else no) if isinstance(flag, bool) else op.Where(flag, scalar(flag, yes), scalar(flag, no))


def require(x: Value, broken: Value, message: str) -> Value:
    """`x`, unless any of the booleans in `broken` is true: then the run fails with the message.

    ONNX has no assertion, so this gathers a zero from an index that is out of range, in a node named for the message.
    """
    builder = x.builder
    label, builder.label = builder.label, f"{builder.label}: {message}"
    zeros = op.Gather(np.zeros(1, x.dtype), cast(broken, np.int64))
    builder.label = label
    return x + zeros


def checked(size: Size, broken: Flag, message: str) -> Size:
    """`require` for a size. What is known to be broken fails the load."""
    if broken is True:
        raise ValueError(message)
    return size if isinstance(broken, bool) else require(scalar(broken, size), broken, message)
