"""TFLite's ops that make, cut, join or rearrange tensors."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np

from opweave.dialects.tflite.options import Fused, tflite
from opweave.families import shapes, sizes
from opweave.families.sizes import Size, entries, single
from opweave.families.window import channels_first, channels_last
from opweave.graph.binding import Group, Site
from opweave.graph.ir import Value
from opweave.graph.op import cast, multi_op, op
from opweave.graph.registry import Kernel
from opweave.graph.types import refined_shape

moving = tflite.lowering(quantized="kept")


def _longs(x: Value) -> Value:
    return op.Reshape(cast(x, np.int64), [-1])


def _pairs(paddings: Value) -> tuple[list[Size], list[Size]]:
    amounts = [sizes.checked(n, sizes.less(n, 0), "a padding is negative") for n in entries(paddings)]
    return amounts[::2], amounts[1::2]


@tflite.lowering(quantized="stored")
def SHAPE(x: Value, *, site: Site) -> Value:
    return cast(op.Shape(x), site.result.dtype)


@tflite.lowering(quantized="stored")
def RANK(x: Value) -> Value:
    return cast(sizes.scalar(x, sizes.extent(op.Shape(x), 0)), np.int32)


@tflite.lowering
def BROADCAST_ARGS(a: Value, b: Value) -> Value:
    first, second = entries(a), entries(b)
    rank, result = max(len(first), len(second)), []
    for m, n in zip([1] * (rank - len(first)) + first, [1] * (rank - len(second)) + second, strict=True):
        size = sizes.choose(sizes.less(0, (m - 1) * (m - 1)), m, n)
        misfit = (n - 1) * (n - size)
        result.append(sizes.checked(size, sizes.less(0, misfit * misfit), "its shapes do not broadcast"))
    return cast(sizes.vector(a, result), a.dtype)


@moving
def BROADCAST_TO(x: Value, shape: Value) -> Value:
    return op.Expand(x, _longs(shape))


@moving
def FILL(shape: Value, value: Value) -> Value:
    return op.Expand(value, _longs(shape))


@moving
def ZEROS_LIKE(x: Value) -> Value:
    return op.Expand(np.zeros((), x.dtype), op.Shape(x))


@tflite.lowering
def RANGE(start: Value, limit: Value, delta: Value) -> Value:
    start, limit, delta = (sizes.reshape(value, []) for value in (start, limit, delta))
    if start.dtype is not None and start.dtype.kind != "f":
        return op.Range(start, limit, delta)
    # The count is worked out in the tensor's own precision, where ONNX would use doubles.
    delta = sizes.require(delta, op.Equal(delta, 0), "its step is 0")
    count = cast(op.Ceil((limit - start) / delta), np.int64)
    return start + cast(sizes.count_to(start, count), start.dtype) * delta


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
    return op.Unsqueeze(x, _longs(axis))


@moving
def TRANSPOSE(x: Value, perm: Value) -> Value:
    if perm.const is not None:
        order = np.where(perm.const < 0, perm.const + perm.const.size, perm.const).tolist()
        return op.Transpose(x, perm=order) if order else x
    # ONNX has no transpose whose order arrives at run time.
    return x.builder.call(Kernel(np.transpose), [x, perm], {}, [Value(x.dtype, (None,) * x.rank)])[0]


@moving
def CONCATENATION(first: Value, *others: Value, axis: int, activate: Fused) -> Value:
    return activate(op.Concat(first, *others, axis=axis))


@moving
def PACK(first: Value, *others: Value, axis: int) -> Value:
    return shapes.stack([first, *others], axis)


@moving
def UNPACK(x: Value, *, axis: int, site: Site) -> list[Value]:
    count = len(site.results)
    return [op.Squeeze(part, [axis]) for part in multi_op(count).Split(x, [1] * count, axis=axis)]


@moving
def SPLIT(axis: Value, x: Value, *, num_splits: int, site: Site) -> Sequence[Value]:
    def along(x: Value, axis: int) -> list[Value]:
        return shapes.split(x, [sizes.quotient(sizes.extent(x, axis), num_splits)] * num_splits, axis)

    if num_splits != len(site.results):
        raise ValueError(f"it makes {num_splits} parts, and has {len(site.results)} outputs")
    return shapes.for_axis(x, single(axis), along)


@moving
def SPLIT_V(x: Value, lengths: Value, axis: Value, *, num_splits: int) -> Sequence[Value]:
    given = entries(lengths)

    def along(x: Value, axis: int) -> list[Value]:
        # One length may be -1, for whatever the others leave.
        rest = sizes.extent(x, axis) - 1 - sum(given)
        return shapes.split(x, [sizes.choose(sizes.less(n, 0), rest, n) for n in given], axis)

    if num_splits != len(given):
        raise ValueError(f"it makes {num_splits} parts, and has {len(given)} sizes")
    return shapes.for_axis(x, single(axis), along)


@moving
def TILE(x: Value, multiples: Value) -> Value:
    return op.Tile(x, _longs(multiples))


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


@tflite.lowering(name="PADV2", quantized="kept")
@moving
def PAD(x: Value, paddings: Value, value: Value | None = None) -> Value:
    return shapes.pad(x, *_pairs(paddings), value and sizes.reshape(value, []))


@moving
def MIRROR_PAD(x: Value, paddings: Value, *, mode: str) -> Value:
    return shapes.mirror_pad(x, *_pairs(paddings), repeat_edge=mode == "SYMMETRIC")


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
    return shapes.space_to_batch(x, entries(blocks), *_pairs(paddings))


@moving
def BATCH_TO_SPACE_ND(x: Value, blocks: Value, crops: Value) -> Value:
    return shapes.batch_to_space(x, entries(blocks), *_pairs(crops))
