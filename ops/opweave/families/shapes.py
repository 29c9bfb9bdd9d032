"""Ops that cut, pad or rearrange a tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from opweave.builder import control
from opweave.builder.op import cast, multi_op, op
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.families.sizes import Size, checked, choose, extent, extents, less, reshape, sized, vector
from opweave.graph.ir import Value

TO_THE_END = np.iinfo(np.int64).max
TO_THE_START = np.iinfo(np.int64).min


def slice_axes(x: Value, ranges: Mapping[int, tuple[Size, Size, Size]]) -> Value:
    """ONNX's Slice, given the start, end and step on each axis that is cut."""
    if not ranges:
        return x
    starts, ends, steps = (vector(x, column) for column in zip(*ranges.values(), strict=True))
    y = op.Slice(x, starts, ends, list(ranges), steps)
    if x.shape is not None and y.const is None:
        inferred = y.shape or (None,) * x.rank
        y.shape = tuple(inferred[axis] if axis in ranges else size for axis, size in enumerate(x.shape))
    return y


def slice_by_sizes(x: Value, starts: Sequence[Size], lengths: Sequence[Size]) -> Value:
    """A slice by starts and lengths, where a length of -1 runs to the end.

    One that leaves the tensor is an error, where ONNX would shorten it.
    """
    if len(starts) != len(lengths) or (x.shape is not None and len(starts) != x.rank):
        raise ValueError(f"it needs one start and one size for each axis of {x}")
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    result: list[Size] = []
    for axis, (start, length) in enumerate(zip(starts, lengths, strict=True)):
        whole = extent(x, axis)
        result.append(choose(less(length, 0), whole - start, length))
        if (start, length) not in ((0, -1), (0, whole)):
            first = checked(start, less(sizes.smaller(start, length + 1), 0), "its starts or sizes are negative")
            end = start + sizes.larger(result[-1], 0)
            ranges[axis] = checked(first, less(whole, end), f"it reaches past the end of axis {axis}"), end, 1
    return sized(slice_axes(x, ranges), result) if ranges else x


@dataclass(frozen=True, kw_only=True)
class SliceMasks:
    """TensorFlow's masks. Bit i is about entry i of the begins, ends and strides."""

    begin_mask: int = 0
    end_mask: int = 0
    ellipsis_mask: int = 0
    new_axis_mask: int = 0
    shrink_axis_mask: int = 0


def strided_slice(
    x: Value, begins: Sequence[Size], ends: Sequence[Size], strides: Sequence[Size], masks: SliceMasks
) -> Value:
    """Indexing as in Python, where an entry is a range, an index, a new axis or the ellipsis."""
    ranges: dict[int, tuple[Size, Size, Size]] = {}
    dropped: list[int] = []
    added: list[int] = []
    axis = 0
    for entry, (begin, end, stride) in enumerate(zip(begins, ends, strides, strict=True)):
        if masks.ellipsis_mask >> entry & 1:
            later = sum(not masks.new_axis_mask >> other & 1 for other in range(entry + 1, len(begins)))
            axis = max(axis, x.rank - later)
        elif masks.new_axis_mask >> entry & 1:
            added.append(axis - len(dropped) + len(added))
        else:
            first = None if masks.begin_mask >> entry & 1 else begin
            if masks.shrink_axis_mask >> entry & 1:
                ranges[axis] = _index(first or 0, extent(x, axis), axis)
                dropped.append(axis)
            elif (first, (last := None if masks.end_mask >> entry & 1 else end), stride) != (None, None, 1):
                ranges[axis] = _range(first, last, stride, extent(x, axis))
            axis += 1
    y = slice_axes(x, ranges)
    y = op.Squeeze(y, dropped) if dropped else y
    return op.Unsqueeze(y, added) if added else y


def _index(index: Size, size: Size, axis: int) -> tuple[Size, Size, Size]:
    index = choose(less(index, 0), index + size, index)
    index = checked(index, less(sizes.smaller(index, size - 1 - index), 0), f"an index is outside axis {axis}")
    return index, index + 1, 1


def _range(begin: Size | None, end: Size | None, stride: Size, size: Size) -> tuple[Size, Size, Size]:
    if stride == 0:
        raise ValueError("a stride is 0")
    backwards = less(stride, 0)
    if end is None:
        end = choose(backwards, TO_THE_START, TO_THE_END)
    elif backwards is not False:
        # onnxruntime takes the largest integer to mean no end, whichever way it goes.
        end = sizes.smaller(end, size)
    if begin is None:
        return choose(backwards, -1, 0), end, stride
    if backwards is not False:
        # Going back from before the first element gives nothing, where ONNX would give that element.
        end = choose(backwards, choose(less(begin + size, 0), 0, end), end)
    return begin, end, stride


def flip(x: Value, axes: Sequence[Size]) -> Value:
    back = [-1] * len(axes)
    return sized(op.Slice(x, back, [TO_THE_START] * len(axes), vector(x, axes), back), extents(x)) if axes else x


def pad_widths(x: Value, before: Sequence[Size], after: Sequence[Size]) -> Value:
    """The operand of ONNX's Pad, unless the result would be too large."""
    widths = vector(x, [*before, *after])
    if widths.const is not None:
        return widths
    front, back = (cast(vector(x, side), np.float64) for side in (before, after))
    return sizes.within_limit(widths, cast(op.Shape(x), np.float64) + front + back)


def pad(x: Value, before: Sequence[Size], after: Sequence[Size], value: Any = None) -> Value:
    """Pad each axis before and after. A negative amount crops."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    y = op.Pad(x, pad_widths(x, before, after), value)
    if x.shape is None:
        return y
    added = (sizes.known(pair) for pair in zip(before, after, strict=True))
    return sized(
        y, [n + sum(more) if isinstance(n, int) and more else None for n, more in zip(x.shape, added, strict=True)]
    )


def mirror_pad(x: Value, before: Sequence[Size], after: Sequence[Size], repeat_edge: bool) -> Value:
    for axis, (front, back) in enumerate(zip(before, after, strict=True)):
        if (front, back) != (0, 0):
            size, gap = extent(x, axis), int(not repeat_edge)
            front = checked(front, less(size - gap, sizes.larger(front, back)), f"it mirrors more than axis {axis} has")
            at = sizes.count_to(x, front + size + back) - front
            at = op.Max(at, gap - 1 - at)
            x = op.Gather(x, op.Min(at, 2 * size - 1 - gap - at), axis=axis)
    return x


def squeeze_all(x: Value) -> Value:
    """Drop every axis of size 1. Which those are may only show at run time."""
    if x.shape is not None and all(isinstance(dim, int) for dim in x.shape):
        return op.Reshape(x, [dim for dim in x.shape if dim != 1], allowzero=1)
    return op.Squeeze(x)


def at_least_1d(x: Value) -> Value:
    return x if x.shape else op.Expand(x, [1])


def stack(values: Sequence[Value], axis: int) -> Value:
    return op.Concat(*(op.Unsqueeze(value, [axis]) for value in values), axis=axis)


def split(x: Value, lengths: Sequence[Size], axis: int) -> list[Value]:
    parts, shape = multi_op(len(lengths)).Split(x, vector(x, lengths), axis=axis), extents(x)
    return [sized(part, [*shape[:axis], n, *shape[axis + 1 :]]) for part, n in zip(parts, lengths, strict=True)]


def swap_last_axes(x: Value) -> Value:
    return op.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def for_axis(x: Value, axis: Size, build: Callable[[Value, int], Sequence[Value]]) -> Sequence[Value]:
    """Build an op that ONNX gives a fixed axis. For one that arrives at run time, there is a branch for each."""
    if isinstance(axis, int):
        return build(x, axis if x.shape is None else x.axis(axis))
    chosen = sizes.scalar(x, _index(axis, x.rank, 0)[0])
    # Hide the sizes from shape inference. Otherwise a branch that does not fit them would fail the load.
    x = reshape(x, [size + chosen * 0 for size in extents(x)])

    def from_axis(first: int) -> Sequence[Value]:
        if first == x.rank - 1:
            return build(x, first)
        return control.branch(op.Equal(chosen, first), partial(build, x, first), partial(from_axis, first + 1))

    return from_axis(0) if x.rank > 1 else build(x, 0)


def space_to_batch(x: Value, blocks: Sequence[Size], before: Sequence[Size], after: Sequence[Size]) -> Value:
    """TensorFlow's SpaceToBatchND, for channels last. The blocks divide the axes that follow the batch."""
    count, rest = len(blocks), [0] * (x.rank - len(blocks) - 1)
    x = pad(x, [0, *before, *rest], [0, *after, *rest])
    batch, *others = extents(x)
    cells = [_exactly_divided(size, block) for size, block in zip(others, blocks, strict=False)]
    tiles = reshape(x, [batch, *(n for pair in zip(cells, blocks, strict=True) for n in pair), *others[count:]])
    perm = [*range(2, 2 * count + 1, 2), 0, *range(1, 2 * count, 2), *range(2 * count + 1, tiles.rank)]
    return reshape(op.Transpose(tiles, perm=perm), [batch * sizes.product(blocks), *cells, *others[count:]])


def batch_to_space(x: Value, blocks: Sequence[Size], before: Sequence[Size], after: Sequence[Size]) -> Value:
    """The inverse of `space_to_batch`, which crops where that pads."""
    count, (total, *others) = len(blocks), extents(x)
    batch = _exactly_divided(total, sizes.product(blocks))
    tiles = reshape(x, [*blocks, batch, *others])
    perm = [count, *(n for i in range(count) for n in (count + 1 + i, i)), *range(2 * count + 1, tiles.rank)]
    grown = [size * block for size, block in zip(others, blocks, strict=False)]
    y = reshape(op.Transpose(tiles, perm=perm), [batch, *grown, *others[count:]])
    kept = [size - front - back for size, front, back in zip(grown, before, after, strict=True)]
    rest = len(others) - count
    return slice_by_sizes(y, [0, *before, *[0] * rest], [-1, *kept, *[-1] * rest])


def _exactly_divided(size: Size, block: Size) -> Size:
    block = checked(block, less(block, 1), "a block size is not positive")
    result = sizes.quotient(size, block) if isinstance(block, int) else size / block
    return checked(result, less(result * block, size), "a size is not a multiple of its block")


def dilate(x: Value, dilations: Sequence[Size], filler: Value) -> Value:
    """Put `dilation - 1` fillers between the neighbours on each axis."""
    if len(dilations) != x.rank:
        raise ValueError(f"it needs one dilation for each axis of {x}")
    for axis, dilation in enumerate(dilations):
        if dilation != 1:
            gap, shape = checked(dilation - 1, less(dilation, 1), "a dilation is not positive"), extents(x)
            after = [gap if index == axis + 1 else 0 for index in range(x.rank + 1)]
            spread = pad(op.Unsqueeze(x, [axis + 1]), [0] * len(after), after, filler)
            shape[axis] = shape[axis] * dilation
            x = slice_axes(reshape(spread, shape), {axis: (0, shape[axis] - gap, 1)})
    return x


def reverse_sequences(x: Value, lengths: Value, sequence_axis: int, batch_axis: int) -> Value:
    front = [x.axis(batch_axis), x.axis(sequence_axis)]
    perm = [*front, *(axis for axis in range(x.rank) if axis not in front)]
    y = op.ReverseSequence(op.Transpose(x, perm=perm), cast(lengths, np.int64), batch_axis=0, time_axis=1)
    return op.Transpose(y, perm=np.argsort(perm).tolist())


def unstack(x: Value, count: int, axis: int) -> list[Value]:
    return [op.Squeeze(part, [axis]) for part in multi_op(count).Split(x, [1] * count, axis=axis)]


def split_evenly(x: Value, count: int, axis: Size) -> Sequence[Value]:
    return for_axis(x, axis, lambda x, axis: split(x, [_exactly_divided(extent(x, axis), count)] * count, axis))


def split_by_lengths(x: Value, lengths: Sequence[Size], axis: Size) -> Sequence[Value]:
    """Split an axis into parts of these lengths. One length may be -1, for whatever the others leave."""

    def along(x: Value, axis: int) -> list[Value]:
        rest = extent(x, axis) - 1 - sum(lengths)
        return split(x, [choose(less(n, 0), rest, n) for n in lengths], axis)

    return for_axis(x, axis, along)


def amounts(paddings: Value) -> tuple[list[Size], list[Size]]:
    """A matrix with a row for each axis, as the amounts before and the amounts after."""
    listed = [checked(n, less(n, 0), "a padding is negative") for n in sizes.entries(paddings)]
    return listed[::2], listed[1::2]


def transpose(x: Value, perm: Value) -> Value:
    if perm.const is not None:
        order = np.where(perm.const < 0, perm.const + perm.const.size, perm.const).tolist()
        return op.Transpose(x, perm=order) if order else x
    # ONNX has no transpose whose order arrives at run time.
    return call(np.transpose, [x, perm], typed(x.dtype, [None] * x.rank))[0]


def roll(x: Value, shifts: Sequence[Size], axes: Sequence[Size]) -> Value:
    if len(shifts) != len(axes):
        raise ValueError(f"it has {len(shifts)} shifts for {len(axes)} axes")

    def along(shift: Size, x: Value, axis: int) -> list[Value]:
        cut = op.Mod(-sizes.scalar(x, shift), sizes.larger(extent(x, axis), 1))
        return [op.Concat(*(slice_axes(x, {axis: part}) for part in ((cut, TO_THE_END, 1), (0, cut, 1))), axis=axis)]

    for shift, axis in zip(shifts, axes, strict=True):
        x = sized(for_axis(x, axis, partial(along, shift))[0], extents(x))
    return x


def broadcast_shape(a: Value, b: Value) -> Value:
    first, second = sizes.entries(a), sizes.entries(b)
    rank, result = max(len(first), len(second)), []
    for m, n in zip([1] * (rank - len(first)) + first, [1] * (rank - len(second)) + second, strict=True):
        size = choose(less(0, (m - 1) * (m - 1)), m, n)
        misfit = (n - 1) * (n - size)
        result.append(checked(size, less(0, misfit * misfit), "its shapes do not broadcast"))
    return cast(vector(a, result), a.dtype)


def rank_of(x: Value) -> Value:
    return cast(sizes.scalar(x, extent(op.Shape(x), 0) if x.shape is None else x.rank), np.int32)


def reshape_to(x: Value, shape: Value) -> Value:
    """Reshape as NumPy does: -1 is whatever the other sizes leave, and 0 is 0, where ONNX would copy a size."""
    if shape.const is not None:
        return reshape(x, sizes.entries(shape))
    y, lengths = op.Reshape(x, sizes.longs(shape), allowzero=1), sizes.listed(shape)
    return y if lengths is None else sized(y, lengths)
