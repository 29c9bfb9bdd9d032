"""TensorFlow's ops that make, cut, join or rearrange tensors."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT32, table, tf
from opweave.families import generators, shapes, sizes
from opweave.families.shapes import amounts
from opweave.families.sizes import entries, single
from opweave.families.window import channels_first, channels_last
from opweave.graph.ir import Value


def _in_blocks(rearrange: Callable[..., Value]) -> Callable[..., Value]:
    def lowering(x: Value, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Value:
        if data_format == "NCHW":
            return rearrange(x, blocksize=block_size)
        return channels_last(rearrange(channels_first(x, 4), blocksize=block_size), 4)

    return lowering


table(
    {
        "Shape": lambda x, *, out_type=INT32: cast(op.Shape(x), out_type),
        "ShapeN": lambda *values, out_type=INT32: [cast(op.Shape(x), out_type) for x in values],
        "Size": lambda x, *, out_type=INT32: cast(op.Size(x), out_type),
        "Rank": shapes.rank_of,
        "BroadcastArgs": shapes.broadcast_shape,
        "BroadcastTo": generators.broadcast_to,
        "Fill": generators.fill,
        "ZerosLike": generators.zeros_like,
        "OnesLike": lambda x: generators.full_like(x, x.builder.constant(np.ones((), x.dtype))),
        "Range": generators.number_range,
        "LinSpace": lambda start, stop, count: generators.linear_space(start, stop, single(count)),
        "Tile": generators.tile,
        "Reshape": shapes.reshape_to,
        "ExpandDims": lambda x, axis: op.Unsqueeze(x, sizes.longs(axis)),
        "InvertPermutation": lambda x: op.ScatterElements(x, x, cast(sizes.count_to(x, sizes.extent(x, 0)), x.dtype)),
        "Transpose": shapes.transpose,
        "Pack": lambda *values, axis=0: shapes.stack(values, axis),
        "Unpack": lambda x, *, num, axis=0: shapes.unstack(x, num, axis),
        "Split": lambda axis, x, *, num_split: shapes.split_evenly(x, num_split, single(axis)),
        "SplitV": lambda x, lengths, axis: shapes.split_by_lengths(x, entries(lengths), single(axis)),
        "Slice": lambda x, begin, size: shapes.slice_by_sizes(x, entries(begin), entries(size)),
        "Pad PadV2": lambda x, paddings, value=None: shapes.pad(x, *amounts(paddings), value),
        "MirrorPad": lambda x, paddings, *, mode: shapes.mirror_pad(x, *amounts(paddings), mode == "SYMMETRIC"),
        "ReverseV2": lambda x, axes: shapes.flip(x, entries(axes)),
        "Roll": lambda x, shifts, axes: shapes.roll(x, entries(shifts), entries(axes)),
        "SpaceToBatchND": lambda x, blocks, paddings: shapes.space_to_batch(x, entries(blocks), *amounts(paddings)),
        "BatchToSpaceND": lambda x, blocks, crops: shapes.batch_to_space(x, entries(blocks), *amounts(crops)),
        "DepthToSpace": _in_blocks(op.DepthToSpace),
        "SpaceToDepth": _in_blocks(op.SpaceToDepth),
    }
)


@tf()
def Concat(axis: Value, *parts: Value) -> Value:
    return op.Concat(*parts, axis=sizes.fixed(single(axis), "axis"))


@tf()
def ConcatV2(*inputs: Value) -> Value:
    return Concat(inputs[-1], *inputs[:-1])


@tf()
def Squeeze(x: Value, *, squeeze_dims: Sequence[int] = ()) -> Value:
    return op.Squeeze(x, sorted(set(squeeze_dims))) if squeeze_dims else shapes.squeeze_all(x)


@tf()
def StridedSlice(
    x: Value, begin: Value, end: Value, strides: Value, *, masks: Annotated[shapes.SliceMasks, Group(shapes.SliceMasks)]
) -> Value:
    return shapes.strided_slice(x, entries(begin), entries(end), entries(strides), masks)


@tf()
def ReverseSequence(x: Value, lengths: Value, *, seq_dim: int, batch_dim: int = 0) -> Value:
    return shapes.reverse_sequences(x, lengths, seq_dim, batch_dim)


def _drawing(draw: Callable[..., Value]) -> Callable[..., Value]:
    """The numbers have TensorFlow's distribution, and are not those that its seeds would give."""
    return lambda shape, *, dtype: cast(draw(generators.fill(shape, shape.builder.constant(np.float32(0)))), dtype)


table({"RandomUniform": _drawing(op.RandomUniformLike), "RandomStandardNormal": _drawing(op.RandomNormalLike)})
