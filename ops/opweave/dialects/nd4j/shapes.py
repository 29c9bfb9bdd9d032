"""libnd4j's ops that cut, join or rearrange tensors."""

from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.registry import tensor
from opweave.dialects.nd4j.arguments import Args, Arguments, nd4j, unary, whole_numbers
from opweave.families import generators, shapes, sizes
from opweave.families.sizes import Size
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value
from opweave.graph.types import Array

nd4j.lowerings({"size": unary(op.Size), "rank": unary(shapes.rank_of), "shape_of": unary(op.Shape)})


def _columns(given: Sequence[Value], listed: Sequence[int], count: int) -> list[Sequence[Size]]:
    """So many lists of one length: an input each, or one after the other in an attribute."""
    length = len(listed) // count
    if len(given) not in (0, count) or (not given and len(listed) % count):
        raise TypeError(f"it needs {count} lists of one length, as further inputs or in its iargs")
    return [whole_numbers(given[i]) if given else listed[i * length : (i + 1) * length] for i in range(count)]


def _slice_gradient(x: Value, gradient: Value, cut: Callable[[Value], Value]) -> Value:
    positions = sizes.count_to(x, sizes.product(sizes.extents(x)))
    picked = cut(sizes.reshape(positions, sizes.extents(x)))
    zeros = generators.full_like(positions, x.builder.constant(np.zeros((), gradient.dtype)))
    return sizes.reshape(
        op.ScatterElements(zeros, *(op.Reshape(v, [-1]) for v in (picked, gradient))), sizes.extents(x)
    )


@nd4j.lowering
def strided_slice(x: Value, *bounds: Value, args: Args) -> Value:
    begin, ellipsis, end, new_axis, shrink = args.integers(5)
    masks = shapes.SliceMasks(
        begin_mask=begin, end_mask=end, ellipsis_mask=ellipsis, new_axis_mask=new_axis, shrink_axis_mask=shrink
    )
    begins, ends, strides = _columns(bounds, args.iargs[5:], 3)
    return shapes.strided_slice(x, begins, ends, strides, masks)


@nd4j.lowering
def strided_slice_bp(x: Value, gradient: Value, *bounds: Value, args: Args) -> Value:
    return _slice_gradient(x, gradient, lambda positions: strided_slice(positions, *bounds, args=args))


@nd4j.lowering(name="slice")
def slice_(x: Value, *bounds: Value, args: Args) -> Value:
    return shapes.slice_by_sizes(x, *_columns(bounds, args.iargs, 2))


@nd4j.lowering
def slice_bp(x: Value, second: Value, *others: Value, args: Args) -> Value:
    *bounds, gradient = second, *others
    return _slice_gradient(x, gradient, lambda positions: slice_(positions, *bounds, args=args))


@nd4j.lowering
def split(x: Value, axis: Value | None = None, *, args: Args) -> Sequence[Value]:
    if axis and x.shape is not None and all(size == 1 for size in x.shape) and axis.shape not in ((), x.shape):
        x, axis = axis, x
    if not 0 < args.integer(0) == len(args.site.results):
        raise ValueError(f"it makes {args.integer(0)} parts, and has {len(args.site.results)} outputs")
    return shapes.split_evenly(x, args.integer(0), args.size(axis, 1, 0))


@nd4j.lowering
def split_v(x: Value, lengths: Value, axis: Value | None = None, *, args: Args) -> Sequence[Value]:
    return shapes.split_by_lengths(x, whole_numbers(lengths), args.size(axis, 0, 0))


@nd4j.lowering
def unstack(x: Value, *, args: Args) -> list[Value]:
    return shapes.unstack(x, len(args.site.results), args.integer(0, 0))


@nd4j.lowering
def tear(x: Value, *, args: Args) -> list[Value]:
    kept = sorted(set(map(x.axis, args.iargs)))
    torn, shape = [axis for axis in range(x.rank) if axis not in kept], sizes.extents(x)
    pieces = [sizes.product(shape[axis] for axis in torn), *(shape[axis] for axis in kept)]
    return shapes.unstack(sizes.reshape(op.Transpose(x, perm=torn + kept), pieces), len(args.site.results), 0)


@nd4j.lowering
def stack(first: Value, *others: Value, args: Args) -> Value:
    return shapes.stack([first, *others], args.integer(0, 0))


@nd4j.lowering
def parallel_stack(first: Value, *others: Value, args: Args) -> Value:
    return shapes.stack([first, *others], 0)


@nd4j.lowering
def roll(x: Value, shifts: Value | None = None, axes: Value | None = None, *, args: Args) -> Value:
    amounts = whole_numbers(shifts) if shifts else args.integers(1)
    along = whole_numbers(axes) if axes else [] if shifts else args.iargs[1:]
    if not along:
        return sizes.reshape(shapes.roll(op.Reshape(x, [-1]), amounts, [0]), sizes.extents(x))
    return shapes.roll(x, list(amounts) * len(along) if len(amounts) == 1 else amounts, along)


def _in_blocks(rearrange: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, *, args: Args) -> Value:
        if args.integer(1) != 1:
            return rearrange(x, blocksize=args.integer(0))
        return channels_last(rearrange(channels_first(x, 4), blocksize=args.integer(0)), 4)

    return lowering


nd4j.lowerings({"depth_to_space": _in_blocks(op.DepthToSpace), "space_to_depth": _in_blocks(op.SpaceToDepth)})


def _amounts(paddings: Value) -> tuple[list[Size], list[Size]]:
    return shapes.amounts(cast(paddings, np.int64))


@nd4j.lowering
def space_to_batch(x: Value, paddings: Value, *, args: Args) -> Value:
    return shapes.space_to_batch(x, args.integers(1) * 2, *_amounts(paddings))


@nd4j.lowering
def batch_to_space(x: Value, crops: Value, *, args: Args) -> Value:
    return shapes.batch_to_space(x, args.integers(1) * 2, *_amounts(crops))


@nd4j.lowering
def space_to_batch_nd(x: Value, blocks: Value, paddings: Value, *, args: Args) -> Value:
    return shapes.space_to_batch(x, whole_numbers(blocks), *_amounts(paddings))


@nd4j.lowering
def batch_to_space_nd(x: Value, blocks: Value, crops: Value, *, args: Args) -> Value:
    return shapes.batch_to_space(x, whole_numbers(blocks), *_amounts(crops))


@nd4j.lowering
def broadcast_dynamic_shape(a: Value, b: Value, *, args: Args) -> Value:
    return shapes.broadcast_shape(a, b)


@nd4j.kernel(returns=[tensor(np.int32, rank=1)] * 2, mixes_rows=True)
def broadcastgradientargs(a: Array, b: Array, *, args: Args) -> list[Array]:
    """For each shape, the axes that its gradient is summed over."""
    first, second = a.tolist(), b.tolist()
    rank = len(np.broadcast_shapes(first, second))
    padded = (np.array([1] * (rank - len(shape)) + shape) for shape in (first, second))
    return [np.flatnonzero((shape == 1) & (first != second)).astype(np.int32) for shape in padded]


@nd4j.lowering
def concat(first: Value, *others: Value, args: Args) -> Value:
    parts = [first, *others]
    axis = args.size(parts.pop() if args.flag(0) else None, 0)
    filled = [shapes.at_least_1d(part) if part.shape == () else part for part in parts if part.shape != (0,)]
    return op.Concat(*(filled or parts), axis=sizes.fixed(axis, "axis"))


@nd4j.lowering
def expand_dims(x: Value, axis: Value | None = None, *, args: Args) -> Value:
    return op.Unsqueeze(x, sizes.vector(x, [args.size(axis, 0)]))


def _vector(given: Value | None, args: Arguments) -> Value:
    return sizes.longs(given) if given else args.constant(args.iargs, np.int64)


@nd4j.lowering
def squeeze(x: Value, axes: Value | None = None, *, args: Args) -> Value:
    return op.Squeeze(x, _vector(axes, args)) if axes or args.iargs else shapes.squeeze_all(x)


@nd4j.lowering
def reshape(x: Value, shape: Value | None = None, *, args: Args) -> Value:
    # The iargs may start with the order, as minus its letter.
    order = args.integer(0, 0)
    lengths = sizes.longs(shape) if shape else args.constant(args.iargs[order in (-99, -102) :], np.int64)
    if order != -ord("f"):
        return shapes.reshape_to(x, lengths)
    return op.Transpose(shapes.reshape_to(op.Transpose(x), shapes.flip(lengths, [0])))


@nd4j.lowering(name="permute")
@nd4j.lowering
def transpose(x: Value, perm: Value | None = None, *, args: Args) -> Value:
    return shapes.transpose(x, _vector(perm, args)) if perm or args.iargs else op.Transpose(x)


@nd4j.lowering
def tile(x: Value, multiples: Value | None = None, *, args: Args) -> Value:
    return generators.tile(x, _vector(multiples, args))


@nd4j.lowering
def pad(x: Value, paddings: Value, value: Value | None = None, *, args: Args) -> Value:
    mode = args.integer(0, 0)
    if mode not in (0, 1, 2):
        raise ValueError(f"its mode is {mode}, not 0, 1 or 2")
    if mode:
        return shapes.mirror_pad(x, *_amounts(paddings), repeat_edge=mode == 2)
    return shapes.pad(x, *_amounts(paddings), args.number(value, 0, 0, x.dtype))
