"""Sizes that are Python integers where they are known at load, and int64 scalars of the graph where they are not.

Both kinds take `+`, `-` and `*`, so one formula serves fixed and free shapes, and a fixed shape adds no node.
"""

import functools
import operator
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from opweave.builder.op import cast, op
from opweave.graph.ir import Value
from opweave.graph.limits import MOST_ELEMENTS, NEGATIVE_SIZE, TOO_LARGE
from opweave.kernels import limits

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


def longs(x: Value) -> Value:
    """The elements as an int64 vector."""
    return cast(x, np.int64) if x.shape is not None and x.rank == 1 else op.Reshape(cast(x, np.int64), [-1])


def listed(shape: Value) -> list[int | None] | None:
    """What is known at load of the sizes in a shape tensor."""
    if shape.const is not None:
        return list(map(int, shape.const.flat))
    if shape.entries:
        return list(shape.entries)
    count = extent(longs(shape), 0)
    return [None] * count if isinstance(count, int) else None


def single(x: Value) -> Size:
    """The one element of an integer tensor."""
    found = entries(x if x.const is not None else op.Reshape(x, [1]))
    if len(found) != 1:
        raise ValueError(f"it is given {x} where it needs one integer")
    return found[0]


def fixed(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise ValueError(f"its {what} must be a constant")
    return size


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
    """Record these sizes on a new value. ONNX's inference forgets all sizes once any is worked out at run time."""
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


@contextmanager
def failing_as(beside: Value, message: str) -> Iterator[None]:
    """If a node that is added meanwhile fails in a run, the message takes the place of onnxruntime's."""
    builder = beside.builder
    label, builder.label = builder.label, f"{builder.label}: {message}"
    yield
    builder.label = label


def require(x: Value, broken: Value, message: str) -> Value:
    """`x`, unless any of the booleans in `broken` is true: then the run fails with the message.

    ONNX has no assertion, so this gathers a zero from an index that is out of range, in a node named for the message.
    """
    with failing_as(x, message):
        zeros = op.Gather(np.zeros(1, x.dtype), cast(broken, np.int64))
    return x + zeros


def checked(size: Size, broken: Flag, message: str) -> Size:
    """`require` for a size. What is known to be broken fails the load."""
    if broken is True:
        raise ValueError(message)
    return size if isinstance(broken, bool) else require(scalar(broken, size), broken, message)


def within_limit(x: Value, shape: Value) -> Value:
    """`x`, unless a tensor of this shape would be too large. The shape is float64, whose product cannot wrap around."""
    x = require(x, op.Less(op.ReduceMin(op.Pad(op.Reshape(shape, [-1]), [0, 1]), keepdims=0), 0), NEGATIVE_SIZE)
    elements = op.ReduceProd(op.Where(op.Equal(shape, 0), 1, shape), keepdims=0)
    return require(x, op.Not(op.LessOrEqual(elements, MOST_ELEMENTS)), TOO_LARGE)


def allowed_shape(shape: Value) -> Value:
    if shape.const is None:
        return within_limit(shape, cast(shape, np.float64))
    limits.allowed_shape(shape.const.tolist())
    return shape


def allowed_count(count: Size, each: Size = 1) -> Size:
    """The count, unless that many times `each` elements are too many."""
    if isinstance(count, int) and isinstance(each, int):
        return limits.allowed_shape([count, each])[0]
    beside = count if isinstance(count, Value) else each
    assert isinstance(beside, Value)
    return within_limit(scalar(beside, count), cast(vector(beside, [count, each]), np.float64))


def bounded(shape: Sequence[Size]) -> list[Size]:
    """A result's sizes, held against the limit. Those that only follow other shapes need no check at run time."""
    if (numbers := known(shape)) is not None:
        return list(limits.allowed_shape(numbers))
    chosen = {size: axis for axis, size in enumerate(shape) if isinstance(size, Value) and _follows_values(size)}
    if not chosen:
        return list(shape)
    allowed = allowed_shape(vector(next(iter(chosen)), shape))
    return [op.Gather(allowed, np.int64(chosen[n])) if isinstance(n, Value) and n in chosen else n for n in shape]


def _follows_values(size: Value) -> bool:
    """Whether it depends on what an input holds, or on anything outside the current body."""
    unexplained = {size} if size.const is None else set()
    inputs = set(size.builder.graph.inputs)
    for node in reversed(size.builder.graph.nodes):
        # Stop once the answer is known: walking to the graph's start for each op would make a load quadratic.
        if not unexplained or not unexplained.isdisjoint(inputs):
            break
        if not unexplained.isdisjoint(node.results):
            unexplained.difference_update(node.results)
            if node.kernel or node.op not in ("Shape", "Size"):
                unexplained.update(value for value in node.reads() if value.const is None)
    return bool(unexplained)
