"""TFLite's ops that make, cut, join or rearrange tensors."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from opweave.builder.binding import Group, Site
from opweave.builder.op import cast, op
from opweave.dialects.tflite.options import Fused, tflite
from opweave.families import generators, shapes, sizes
from opweave.families.sizes import entries, single
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value
from opweave.graph.types import refined_shape

moving = tflite.lowering(quantized="kept")


@tflite.lowering(quantized="stored")
def SHAPE(x: Value, *, site: Site) -> Value:
    return cast(op.Shape(x), site.result.dtype)


@tflite.lowering(quantized="stored")
def RANK(x: Value) -> Value:
    return shapes.rank_of(x)


@tflite.lowering
def BROADCAST_ARGS(a: Value, b: Value) -> Value:
    return shapes.broadcast_shape(a, b)


@moving
def BROADCAST_TO(x: Value, shape: Value) -> Value:
    return generators.broadcast_to(x, shape)


@moving
def FILL(shape: Value, value: Value) -> Value:
    return generators.fill(shape, value)


@moving
def ZEROS_LIKE(x: Value) -> Value:
    return generators.zeros_like(x)


@tflite.lowering
def RANGE(start: Value, limit: Value, delta: Value) -> Value:
    return generators.number_range(start, limit, delta)


@moving
def RESHAPE(x: Value, shape: Value | None = None, *, new_shape: Sequence[int], site: Site) -> Value:
    if shape is None or (shape.shape is not None and shape.rank != 1):
        # Old converters wrote [0] for a scalar.
        return sizes.reshape(x, [] if new_shape == [0] else new_shape)
    if shape.const is not None:
        return sizes.reshape(x, entries(shape))
    y = op.Reshape(x, cast(shape, np.int64), allowzero=1)
    y.shape = refined_shape(y.shape, site.result.shape)
    return y


@moving
def SQUEEZE(x: Value, *, squeeze_dims: Sequence[int]) -> Value:
    return op.Squeeze(x, sorted(set(map(x.axis, squeeze_dims)))) if squeeze_dims else shapes.squeeze_all(x)


@moving
def EXPAND_DIMS(x: Value, axis: Value) -> Value:
    return op.Unsqueeze(x, sizes.longs(axis))


@moving
def TRANSPOSE(x: Value, perm: Value) -> Value:
    return shapes.transpose(x, perm)


@moving
def CONCATENATION(first: Value, *others: Value, axis: int, activate: Fused) -> Value:
    return activate(op.Concat(first, *others, axis=axis))


@moving
def PACK(first: Value, *others: Value, axis: int) -> Value:
    return shapes.stack([first, *others], axis)


@moving
def UNPACK(x: Value, *, axis: int, site: Site) -> list[Value]:
    return shapes.unstack(x, len(site.results), axis)


@moving
def SPLIT(axis: Value, x: Value, *, num_splits: int, site: Site) -> Sequence[Value]:
    if num_splits != len(site.results):
        raise ValueError(f"it makes {num_splits} parts, and has {len(site.results)} outputs")
    return shapes.split_evenly(x, num_splits, single(axis))


@moving
def SPLIT_V(x: Value, lengths: Value, axis: Value, *, num_splits: int) -> Sequence[Value]:
    given = entries(lengths)
    if num_splits != len(given):
        raise ValueError(f"it makes {num_splits} parts, and has {len(given)} sizes")
    return shapes.split_by_lengths(x, given, single(axis))


@moving
def TILE(x: Value, multiples: Value) -> Value:
    return generators.tile(x, multiples)


@moving
def SLICE(x: Value, begin: Value, size: Value) -> Value:
    return shapes.slice_by_sizes(x, entries(begin), entries(size))


@moving
def STRIDED_SLICE(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    masks: Annotated[shapes.SliceMasks, Group(shapes.SliceMasks)],
    offset: bool,
) -> Value:
    return shapes.strided_slice(x, entries(begin), entries(begin + end if offset else end), entries(strides), masks)


@tflite.lowering(aliases=["PADV2"], quantized="kept")
def PAD(x: Value, paddings: Value, value: Value | None = None) -> Value:
    return shapes.pad(x, *shapes.amounts(paddings), value and sizes.reshape(value, []))


@moving
def MIRROR_PAD(x: Value, paddings: Value, *, mode: str) -> Value:
    return shapes.mirror_pad(x, *shapes.amounts(paddings), repeat_edge=mode == "SYMMETRIC")


@moving
def DILATE(x: Value, dilations: Value, value: Value) -> Value:
    return shapes.dilate(x, entries(dilations), sizes.reshape(value, []))


@moving
def REVERSE_V2(x: Value, axes: Value) -> Value:
    return shapes.flip(x, entries(axes))


@moving
def REVERSE_SEQUENCE(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int) -> Value:
    return shapes.reverse_sequences(x, lengths, seq_dim, batch_dim)


@moving
def SPACE_TO_DEPTH(x: Value, *, block_size: int) -> Value:
    return channels_last(op.SpaceToDepth(channels_first(x, 4), blocksize=block_size), 4)


@moving
def DEPTH_TO_SPACE(x: Value, *, block_size: int) -> Value:
    return channels_last(op.DepthToSpace(channels_first(x, 4), blocksize=block_size), 4)


@moving
def SPACE_TO_BATCH_ND(x: Value, blocks: Value, paddings: Value) -> Value:
    return shapes.space_to_batch(x, entries(blocks), *shapes.amounts(paddings))


@moving
def BATCH_TO_SPACE_ND(x: Value, blocks: Value, crops: Value) -> Value:
    return shapes.batch_to_space(x, entries(blocks), *shapes.amounts(crops))
