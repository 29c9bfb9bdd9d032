"""Ops that make, measure, rearrange, cut and join tensors."""

import math

import numpy as np

from opweave.analysis.effects import (
    Call,
    Effect,
    Link,
    NoRule,
    Ramp,
    Use,
    aligned,
    broadcast,
    from_front,
    kept,
    resized,
    rule,
)
from opweave.analysis.symbols import (
    Size,
    Sizes,
    Symbol,
    cancelled,
    capped,
    difference,
    is_natural,
    least,
    opaque,
    product,
    quotient,
    rows_turned,
    total,
)

# Exporters write the end of an axis as the largest int32 or int64, or as a round number near the first.
_ENDLESS = 10**9


@rule("Shape")
def shape_of(call: Call) -> Effect:
    sizes = call.shape()[call.get("start") : call.get("end")]
    call.account_for(0)
    return Effect([(len(sizes),)], contents=[np.array(sizes, object)])


@rule("Size")
def size_of(call: Call) -> Effect:
    size = product(call.shape())
    call.account_for(0)
    return Effect([()], contents=[np.array(size, object)])


def _dimension(size: Size) -> Size:
    """A size that is used as one, so that the run fails if it is negative."""
    return size if is_natural(size) else opaque("dimension", size)


@rule("ConstantOfShape")
def constant_of_shape(call: Call) -> Effect:
    shape = tuple(map(_dimension, call.sizes(0, natural=True) or ()))
    return Effect([shape], repeats=range(len(shape)))


@rule("Range")
def range_(call: Call) -> Effect:
    if not all(isinstance(call.content(index), np.ndarray) for index in range(3)):
        return Effect([(opaque("range", call.node),)])
    start, stop, step = ((call.sizes(index) or [])[0] for index in range(3))
    length: Size | None
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        length = max(0, -((start - stop) // step))
    elif (length := quotient(difference(stop, start), step)) is None or not is_natural(length):
        length = opaque("range", start, stop, step)
    settled = not any(isinstance(size, Symbol) and size.marks for size in (start, step))
    if not settled:
        # The numbers themselves change in a batch, which the result's shape does not show.
        call.facts.read.pop(call.node)
    return Effect([(length,)], counts=[0], contents=[Ramp(start, (step,))])


@rule("Reshape")
def reshape(call: Call) -> Effect:
    shape, sizes = call.shape(), call.sizes(1, "shape") or []
    for axis, size in enumerate(sizes):
        if size == 0 and not call.get("allowzero"):
            sizes[axis] = shape[axis]
    # An entry that may be -1 in a run is the size that the others leave, whether or not it is.
    open_ = [axis for axis, size in enumerate(sizes) if not is_natural(size)]
    whole = product(shape)
    rest = product(size for axis, size in enumerate(sizes) if axis not in open_)
    left = quotient(whole, rest)
    left = cancelled(whole, rest) if left is None else left
    for axis in open_:
        given = sizes[axis]
        sizes[axis] = left if len(open_) == 1 else opaque("reshaped", call.node, axis, left, given)
        if isinstance(given, Symbol) and given.marks:
            sizes[axis] = opaque("reshaped", call.node, axis, given)
    return Effect([tuple(sizes)], reshapes=True)


@rule("Flatten")
def flatten(call: Call) -> Effect:
    shape, axis = call.shape(), call.get("axis", 1)
    return Effect([(product(shape[:axis]), product(shape[axis:]))], reshapes=True)


@rule("Squeeze")
def squeeze(call: Call) -> Effect:
    shape = call.shape()
    axes = call.axes(1, len(shape))
    if not axes:
        if not all(isinstance(size, int) for size in shape):
            raise NoRule("drops whichever axes have the size 1")
        axes = [axis for axis, size in enumerate(shape) if size == 1]
    return Effect([tuple(size for axis, size in enumerate(shape) if axis not in axes)], reshapes=True)


@rule("Unsqueeze")
def unsqueeze(call: Call) -> Effect:
    sizes, axes = list(call.shape()), call.integers(1, "axes") or []
    for axis in sorted([from_front(axis, len(sizes) + len(axes)) for axis in axes]):
        sizes.insert(axis, 1)
    return Effect([tuple(sizes)], reshapes=True)


def permutation(call: Call) -> list[int]:
    rank = len(call.shape())
    return call.integers(1, "perm") or list(reversed(range(rank)))


@rule("Transpose")
def transpose(call: Call) -> Effect:
    shape, order = call.shape(), permutation(call)
    return Effect([tuple(shape[axis] for axis in order)], [(call.input(0), [*map(order.index, range(len(shape)))])])


@rule("Expand")
def expand(call: Call) -> Effect:
    shape = call.shape()
    sizes = tuple(map(_dimension, call.sizes(1, natural=True) or ()))
    result = broadcast(shape, sizes)
    for given, size in zip(reversed(sizes), reversed(result), strict=False):
        if isinstance(given, Symbol) and given.marks and isinstance(size, int):
            raise NoRule("expands a fixed size to one that changes in a batch")
    links = aligned(shape, len(result))
    return Effect([result], [(call.input(0), links)], repeats=[n for n in range(len(result)) if n not in links])


@rule("Tile")
def tile(call: Call) -> Effect:
    shape, times = call.shape(), call.sizes(1, natural=True) or []
    result = tuple(product([size, _dimension(n)]) for size, n in zip(shape, times, strict=True))
    tiled = [axis for axis, n in enumerate(times) if n != 1]
    return Effect([result], [(call.input(0), kept(len(shape), dict.fromkeys(tiled, Use.MOVED)))], repeats=tiled)


@rule("Concat")
def concat(call: Call) -> Effect:
    shapes = [call.shape(index) for index in range(len(call.node.inputs))]
    axis = call.axis(1)
    result = [
        total(sizes) if n == axis else next((size for size in sizes if isinstance(size, int)), sizes[0])
        for n, sizes in enumerate(zip(*shapes, strict=True))
    ]
    links = kept(len(result), {axis: Use.MOVED} if len(shapes) > 1 else None)
    return Effect([tuple(result)], [(value, links) for value in call.node.inputs])


@rule("Split")
def split(call: Call) -> Effect:
    shape, axis, parts = call.shape(), call.axis(0), len(call.node.outputs)
    whole, sizes = shape[axis], call.sizes(1, "split", natural=True)
    if not sizes and isinstance(whole, int):
        each = math.ceil(whole / parts)
        sizes = [*[each] * (parts - 1), whole - each * (parts - 1)]
    elif not sizes:
        even = quotient(whole, parts)
        sizes = [even or opaque("part", whole, parts, n == parts - 1) for n in range(parts)]
    shapes = [resized(shape, {axis: _dimension(size)}) for size in sizes]
    return Effect(shapes, [(call.input(0), kept(len(shape), {axis: Use.MOVED} if parts > 1 else None))])


def cuts(call: Call) -> dict[int, tuple[Size, Size, Size]]:
    """The start, end and step of a Slice on each of its axes."""
    starts, ends = call.sizes(1, "starts") or [], call.sizes(2, "ends") or []
    axes = call.axes(3, len(call.shape())) or range(len(starts))
    return dict(zip(axes, zip(starts, ends, call.sizes(4) or [1] * len(starts), strict=True), strict=True))


def as_slice(size: int, start: int, end: int, step: int) -> slice:
    """Going backwards from before the first element, ONNX takes that element, and Python none."""
    if step < 0 and end >= _ENDLESS:
        raise NoRule("slices backwards to an end that onnxruntime and ONNX read differently")
    return slice(max(start, -size) if step < 0 else start, end, step)


@rule("Slice")
def slice_(call: Call) -> Effect:
    shape = call.shape()
    sizes, uses, counts = dict[int, Size](), dict[int, Use](), []
    for axis, (start, end, step) in cuts(call).items():
        size = shape[axis]
        if (start, step) == (0, 1) and (end == size or (isinstance(end, int) and end >= _ENDLESS)):
            continue
        uses[axis], sizes[axis] = Use.MIXED, opaque("slice", size, start, end, step)
        if isinstance(size, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            sizes[axis] = len(range(size)[as_slice(size, start, end, step)])
        elif (start, end, step) in ((0, 1, 1), (-1, _endless(end), 1)) and least(size) >= 1:
            uses[axis], sizes[axis] = Use.MIXED if start else Use.FIRST, 1
        elif step == 1 and _is_own_row(size, start, difference(end, start)):
            uses[axis], sizes[axis] = Use.OWN, difference(end, start)
        elif isinstance(start, int) and (end, step) == (_endless(end), 1) and 0 <= start <= least(size):
            sizes[axis] = _dimension(difference(size, start))
        elif isinstance(size, int) and isinstance(start, int) and 0 <= start < size and step == 1:
            length = difference(end, start)
            if is_natural(length):
                sizes[axis] = capped(length, size - start)
                counts.append(axis)
    return Effect([resized(shape, sizes)], [(call.input(0), kept(len(shape), uses))], counts=counts)


def _is_own_row(size: Size, start: Size, length: Size) -> bool:
    rows = rows_turned(quotient(start, length))
    return rows is not None and size == product([rows, length])


def _endless(end: Size) -> Size:
    return end if isinstance(end, int) and end >= _ENDLESS else _ENDLESS


@rule("Pad")
def pad(call: Call) -> Effect:
    shape, pads = call.shape(), call.sizes(1, "pads") or []
    axes = call.axes(3, len(shape)) or range(len(shape))
    sizes: dict[int, Size] = {}
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if any(isinstance(size, Symbol) and size.marks for size in (before, after)):
            sizes[axis] = opaque("padded", shape[axis], before, after)
        elif (before, after) != (0, 0):
            sizes[axis] = _dimension(total([shape[axis], before, after]))
    return Effect([resized(shape, sizes)], [(call.input(0), kept(len(shape), dict.fromkeys(sizes, Use.MOVED)))])


def _divided(size: Size, divisor: int) -> Size:
    return quotient(size, divisor) or cancelled(size, divisor)


@rule("DepthToSpace SpaceToDepth")
def blocks(call: Call) -> Effect:
    (rows, channels, height, width), block = call.shape(), call.get("blocksize")
    shape: Sizes
    if call.node.op == "DepthToSpace":
        shape = rows, _divided(channels, block**2), product([height, block]), product([width, block])
    else:
        shape = rows, product([channels, block**2]), _divided(height, block), _divided(width, block)
    links: list[Link] = [0, *[Use.MOVED] * 3]
    return Effect([shape], [(call.input(0), links)])
