"""MIR's ops that move, pick or reduce values."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.quantization import round_half_away
from opweave.builder.registry import Dialect
from opweave.families import indexing, shapes
from opweave.families.resize import nearest_along
from opweave.families.sizes import size_of
from opweave.graph.ir import Value

mir = Dialect("mir")


@mir.lowering(quantized="kept")
def broadcast(x: Value, *, target_shape: Sequence[int]) -> Value:
    return op.Expand(x, target_shape)


@mir.lowering(quantized="kept")
def concat(first: Value, *others: Value, axis: int) -> Value:
    return op.Concat(first, *others, axis=axis)


@mir.lowering(quantized="kept")
def gather(data: Value, indices: Value, *, axis: int) -> Value:
    return indexing.gather(data, indices, axis)


@mir.lowering(quantized="stored")
def pad(x: Value, *, padding_before: Sequence[int], padding_after: Sequence[int], padding_value: float = 0.0) -> Value:
    # MIR casts the value to the element type, so in a quantised tensor it is a stored integer.
    y = op.Pad(x, [*padding_before, *padding_after], np.array(padding_value).astype(x.dtype))
    y.quantization = x.quantization
    return y


@mir.lowering
def reduceMean(x: Value, *, reduction_dims: Sequence[int] = (), keep_dims: bool = False) -> Value:
    return op.ReduceMean(x, reduction_dims, keepdims=keep_dims) if reduction_dims else x


@mir.lowering(quantized="kept")
def reshape(x: Value, *, shape: Sequence[int]) -> Value:
    return op.Reshape(x, shape, allowzero=1)


@mir.lowering(quantized="kept")
def resizeIm(
    x: Value,
    *,
    mode: Literal["nearestNeighbor"] = "nearestNeighbor",
    scales: Sequence[float] = (),
    output_shape: Sequence[int] = (),
) -> Value:
    if x.rank != 4 or sorted([len(scales), len(output_shape)]) != [0, 4] or min([*scales, *output_shape]) <= 0:
        raise ValueError("it needs an input of rank 4, and either four positive scales or an output_shape")
    for axis in [axis for axis, scale in enumerate(scales) if scale != 1] if scales else (1, 2):
        old = cast(size_of(x, axis), np.float32)
        new = round_half_away(old * scales[axis]) if scales else x.builder.constant(np.float32(output_shape[axis]))
        x = nearest_along(
            x, axis, cast(new, np.int64), x.builder.constant(np.float32(scales[axis])) if scales else new / old
        )
    return x


@mir.lowering(name="slice", quantized="kept")
def slice_(x: Value, *, starts: Sequence[int], sizes: Sequence[int]) -> Value:
    return shapes.slice_by_sizes(x, starts, sizes)


@mir.lowering(quantized="kept")
def squeeze(x: Value, *, dims_to_squeeze: Sequence[int] = ()) -> Value:
    # MIR has no scalars here: with every axis gone, the shape is [1].
    return shapes.at_least_1d(op.Squeeze(x, sorted({*dims_to_squeeze})) if dims_to_squeeze else shapes.squeeze_all(x))


@mir.lowering(quantized="kept")
def transpose(x: Value, *, axis_order: Sequence[int]) -> Value:
    return op.Transpose(x, perm=axis_order)
