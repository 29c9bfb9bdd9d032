"""ovxlib's ops that cut, pad or rearrange a tensor."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import op
from opweave.dialects.ovx.conventions import (
    Enum,
    alike,
    choice,
    converted,
    fixed_shape,
    moving,
    numpy_axis,
    older,
    outermost_first,
    whole,
)
from opweave.dialects.ovx.windows import padded
from opweave.families import shapes, sizes
from opweave.families.sizes import Size
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value


@moving.named("RESHAPE", "RESHAPE2")
def reshape(x: Value, *, size: Sequence[int]) -> Value:
    shape: list[Size] = [n or sizes.extent(x, numpy_axis(x.rank, axis)) for axis, n in enumerate(size)]
    return sizes.reshape(x, shape[::-1])


@moving.named("PERMUTE", "PRE_PROCESS_TENSOR", "POST_PROCESS")
def permute(x: Value, *, perm: Sequence[int] = ()) -> Value:
    if perm and sorted(perm) != list(range(x.rank)):
        raise ValueError(f"its perm {list(perm)} does not name each axis of {x} once")
    return op.Transpose(x, perm=[numpy_axis(x.rank, axis) for axis in perm][::-1]) if perm else op.Identity(x)


@moving
def SQUEEZE(x: Value, *, axis: Sequence[int] = ()) -> Value:
    return op.Squeeze(x, sorted({numpy_axis(x.rank, each) for each in axis})) if axis else shapes.squeeze_all(x)


@moving
def CONCAT(first: Value, *others: Value | None, axis: int = 0) -> Value:
    return op.Concat(*alike(first, *filter(None, others)), axis=numpy_axis(first.rank, axis))


@moving
def CONCATSHIFT(first: Value, *others: Value, axis: int = 0, keep_size: int = 0) -> list[Value]:
    y, at = CONCAT(first, *others, axis=axis), numpy_axis(first.rank, axis)
    starts = [sizes.extent(y, at) - keep_size if each == at else 0 for each in range(y.rank)]
    return [y, shapes.slice_by_sizes(y, starts, [-1] * y.rank)]


@moving
def STACK(first: Value, *others: Value, axis: int = 0) -> Value:
    return shapes.stack(alike(first, *others), numpy_axis(first.rank + 1, axis))


@moving
def SPLIT(x: Value, *, axis: int = 0, slices: Sequence[int] = (), site: Site) -> list[Value]:
    at, count = numpy_axis(x.rank, axis), len(site.results)
    length = sizes.extent(x, at)
    part = sizes.quotient(length, count)
    lengths: Sequence[Size] = slices or [part] * count
    # Upstream drops what is left over.
    spare = length - sum(lengths)
    return shapes.split(x, [*lengths, spare] if spare != 0 else lengths, at)[: len(lengths)]


@moving
def UNSTACK(x: Value, *, axis: int = 0, site: Site) -> list[Value]:
    return shapes.unstack(x, len(site.results), numpy_axis(x.rank, axis))


@moving
def SLICE(x: Value, *, start: Sequence[int] = (), length: Sequence[int] = ()) -> Value:
    return shapes.slice_by_sizes(x, outermost_first(start, x.rank), outermost_first(length, x.rank, -1))


@moving
def STRIDED_SLICE(
    x: Value,
    *,
    begin_dims: Sequence[int] = (),
    end_dims: Sequence[int] = (),
    stride_dims: Sequence[int] = (),
    begin_mask: int = 0,
    end_mask: int = 0,
    shrink_axis_mask: int = 0,
    new_axis_mask: int = 0,
) -> Value:
    count = len(begin_dims)

    def mirrored(mask: int) -> int:
        return sum(1 << (count - bit) for bit in range(count) if mask >> bit & 1)

    # Outer axes that it does not list stay whole, as under a leading ellipsis.
    masks = shapes.SliceMasks(
        begin_mask=mirrored(begin_mask),
        end_mask=mirrored(end_mask),
        shrink_axis_mask=mirrored(shrink_axis_mask),
        new_axis_mask=mirrored(new_axis_mask),
        ellipsis_mask=1,
    )
    begins, ends = ([0, *outermost_first(each, count)] for each in (begin_dims, end_dims))
    return shapes.strided_slice(x, begins, ends, [1, *outermost_first(stride_dims, count, 1)], masks)


@moving
def CROP(
    x: Value, like: Value | None = None, *, axis: int = 0, dims: int = 0, offset: Sequence[int] = (), site: Site
) -> Value:
    lengths: Sequence[Size] | None = fixed_shape(site.result)
    if lengths is None:
        if like is None or (dims + axis != x.rank and dims != 1):
            raise ValueError("it needs its output's shape, or a second input and `dims` of 1 or of all outer axes")
        cut = range(axis, x.rank) if dims + axis == x.rank else range(axis + 1)
        lengths = [sizes.extent(like if each in cut else x, -1 - each) for each in range(x.rank)][::-1]
    return shapes.slice_by_sizes(x, outermost_first(offset[:dims], x.rank), lengths)


@moving.named("PAD", "PAD2")
def pad(
    x: Value, *, front_size: Sequence[int] = (), back_size: Sequence[int] = (), const_val: float = 0, mode: Enum = 0
) -> Value:
    filler = converted(x.builder.constant(np.float32(const_val)), x.dtype)
    return padded(x, outermost_first(front_size, x.rank), outermost_first(back_size, x.rank), mode, filler)


@moving
def REVERSE(x: Value, *, axis: Sequence[int] = ()) -> Value:
    return shapes.flip(x, sorted({numpy_axis(x.rank, each) for each in axis}))


@moving
def REVERSESEQUENCE(x: Value, lengths: Value, *, batch_axis: int = 0, time_axis: int = 0) -> Value:
    return shapes.reverse_sequences(x, whole(lengths), numpy_axis(x.rank, time_axis), numpy_axis(x.rank, batch_axis))


@moving
def TILE(x: Value, *, multiples: Sequence[int]) -> Value:
    return op.Tile(x, outermost_first(multiples, x.rank, 1))


@moving
def EXPAND_BROADCAST(x: Value, *, shape: Sequence[int], dimensions: Sequence[int] = ()) -> Value:
    if dimensions:
        lengths = dict(zip(sorted(dimensions), sizes.extents(x)[::-1], strict=True))
        x = sizes.reshape(x, [lengths.get(axis, 1) for axis in range(len(shape))][::-1])
    return op.Expand(x, list(shape[::-1]))


@moving
def SHUFFLECHANNEL(x: Value, *, group_number: int, axis: int = 2) -> Value:
    at, shape = numpy_axis(x.rank, axis), sizes.extents(x)
    groups = sizes.reshape(x, [*shape[:at], group_number, sizes.quotient(shape[at], group_number), *shape[at + 1 :]])
    return sizes.reshape(op.Transpose(groups, perm=[*range(at), at + 1, at, *range(at + 2, x.rank + 1)]), shape)


@moving
def DEPTH2SPACE(x: Value, *, block_size: int, mode: Enum = 0) -> Value:
    return op.DepthToSpace(x, blocksize=block_size, mode=choice(mode, "VSI_NN_DEPTH2SPACE_", "DCR CRD"))


@moving
def SPACE2DEPTH(x: Value, *, block_size: Sequence[int]) -> Value:
    (tall, wide), (batch, channels, height, width) = outermost_first(block_size, 2, 1), sizes.extents(x)
    height, width = sizes.quotient(height, tall), sizes.quotient(width, wide)
    blocks = op.Transpose(sizes.reshape(x, [batch, channels, height, tall, width, wide]), perm=[0, 3, 5, 1, 2, 4])
    return sizes.reshape(blocks, [batch, channels * tall * wide, height, width])


@moving
def REORG(x: Value, *, stride: int) -> Value:
    """Darknet reads its input as if it had fewer channels and a larger image."""
    batch, channels, height, width = sizes.extents(x)
    larger = sizes.reshape(x, [batch, sizes.quotient(channels, stride**2), height * stride, width * stride])
    shape = [batch, channels * stride**2, sizes.quotient(height, stride), sizes.quotient(width, stride)]
    return sizes.reshape(SPACE2DEPTH(larger, block_size=[stride, stride]), shape)


@moving
def SPACE2BATCH(x: Value, *, block_size: Sequence[int], pad: Sequence[int] = ()) -> Value:
    blocks, pads = outermost_first(block_size, x.rank - 2, 1), outermost_first(pad, 2 * x.rank - 4)
    return channels_first(shapes.space_to_batch(channels_last(x, x.rank), blocks, pads[1::2], pads[::2]), x.rank)


@moving
def BATCH2SPACE(x: Value, *, block_size: Sequence[int], crop: Sequence[int] = ()) -> Value:
    blocks, crops = outermost_first(block_size, x.rank - 2, 1), outermost_first(crop, 2 * x.rank - 4)
    return channels_first(shapes.batch_to_space(channels_last(x, x.rank), blocks, crops[1::2], crops[::2]), x.rank)


@moving
def SIGNAL_FRAME(
    x: Value,
    *,
    window_length: int,
    step: int,
    pad_end: bool = False,
    pad: int = 0,
    pad_value: float = 0,
    axis: int = 0,
    graph_version: Sequence[int] = (),
) -> Value:
    pad_value = pad if older(graph_version, 1, 1, 33) else pad_value
    if min(window_length, step) < 1:
        raise ValueError("its window_length and step must be positive")
    at = numpy_axis(x.rank, axis)
    length = sizes.extent(x, at)
    frames = sizes.quotient_up(length if pad_end else sizes.larger(length - window_length + 1, 0), step)
    if pad_end:
        after = [window_length if each == at else 0 for each in range(x.rank)]
        x = shapes.pad(x, [0] * x.rank, after, converted(x.builder.constant(np.float32(pad_value)), x.dtype))
    return op.Gather(x, op.Unsqueeze(sizes.count_to(x, frames) * step, [1]) + np.arange(window_length), axis=at)
