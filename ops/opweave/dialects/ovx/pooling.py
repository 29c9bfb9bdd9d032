"""ovxlib's pools, and the ops that undo them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.dialects.ovx.conventions import Definer, Enum, choice, in_floats, moving, outermost_first, real, whole
from opweave.dialects.ovx.windows import Geometry, Sliding, rounded
from opweave.families import indexing, sizes
from opweave.families.pooling import average_pool, max_pool
from opweave.families.shapes import slice_axes
from opweave.families.window import Window, pad_spatial
from opweave.graph.ir import Value

_pooling = Definer(floats=True, quantized="kept")


def _placed(x: Value, sliding: Geometry, round_type: Enum) -> tuple[list[int], Window]:
    size = sliding.size(x.rank - 2)
    return size, rounded(sliding.window(x, size), x, size, round_type)


@_pooling
def POOL(x: Value, *, sliding: Sliding, type: Enum = 0, round_type: Enum = 0) -> Value:
    if x.rank == 3 and all(outermost_first(sliding.ksize, 2)):
        return op.Squeeze(POOL(op.Unsqueeze(x, [0]), sliding=sliding, type=type, round_type=round_type), [0])
    name = str(type).replace("VX_CONVOLUTIONAL_NETWORK_", "VX_NN_") if type else 0
    kind = choice(name, "VX_NN_POOLING_", "MAX AVG L2 AVG_ANDROID")
    size, window = _placed(x, sliding, round_type)
    if kind == "MAX":
        return max_pool(x, size, window)
    if kind == "L2":
        return op.Sqrt(average_pool(x * x, size, window, count_padding=True))
    if size == window.lengths(x) and window.pads == [0] * 2 * len(size):
        return op.GlobalAveragePool(x)
    return average_pool(x, size, window, count_padding=kind == "AVG")


@_pooling
def MAX_POOL3D(x: Value, *, sliding: Sliding, round_type: Enum = 0) -> Value:
    return max_pool(x, *_placed(x, sliding, round_type))


@_pooling
def AVG_POOL3D(x: Value, *, sliding: Sliding, round_type: Enum = 0, count_include_pad: bool = False) -> Value:
    size = sliding.size(3)
    window = sliding.window(x, size)
    if count_include_pad:
        # What a partial window reaches beyond the padding never counts.
        x, window = pad_spatial(x, window.before, window.after), window.unpadded()
    return average_pool(x, size, rounded(window, x, size, round_type), count_padding=False)


@in_floats
def LPPOOL(x: Value, *, sliding: Sliding, p: int = 2) -> Value:
    size = sliding.size(x.rank - 2)
    window = sliding.window(x, size)
    return op.LpPool(pad_spatial(x, window.before, window.after), kernel_shape=size, strides=window.strides, p=p)


@in_floats
def GLOBALLPPOOL(x: Value, *, p: int = 2) -> Value:
    return op.Pow(op.ReduceSum(op.Pow(op.Abs(x), np.float32(p)), [-2, -1]), np.float32(1 / p))


def _maxima(x: Value, sliding: Geometry, round_type: Enum) -> tuple[Value, Value, Value, Window]:
    """The maxima, and the row and column of each in the padded image."""
    size, window = _placed(x, sliding, round_type)
    x = pad_spatial(x, window.before, window.after, np.array(-np.inf, np.float32))
    y, flat = multi_op(2).MaxPool(x, kernel_shape=size, **window.unpadded().attributes)
    height, width = (sizes.size_of(x, axis) for axis in (2, 3))
    return y, op.Mod(flat / width, height), op.Mod(flat, width), window


@_pooling
def POOLWITHARGMAX(x: Value, *, sliding: Sliding, type: Enum = 0, round_type: Enum = 0) -> list[Value]:
    y, row, column, window = _maxima(x, sliding, round_type)
    top, left = (sizes.count_to(y, sizes.extent(y, 2 + i)) * window.strides[i] for i in range(2))
    return [y, cast((row - op.Unsqueeze(top, [1])) * sliding.size(2)[1] + column - left, np.uint8)]


@_pooling
def MAXPOOLWITHARGMAX(x: Value, *, sliding: Sliding, type: Enum = 0, round_type: Enum = 0) -> list[Value]:
    y, row, column, window = _maxima(x, sliding, round_type)
    batch, channels, height, width = sizes.extents(x)
    plane = sizes.reshape(sizes.count_to(x, batch * channels), [batch, channels, 1, 1])
    return [y, cast((plane * height + row - window.before[0]) * width + column - window.before[1], np.int32)]


@moving
def UPSAMPLE(x: Value, index: Value, *, scale: Sequence[int] = (), size: Sequence[int] = ()) -> Value:
    """Each value goes to the cell of its block that `index` names."""
    batch, channels, height, width = sizes.extents(x)
    wanted = outermost_first(size, 2)
    tall, wide = (n or -(-wanted[i] // x.size(2 + i)) for i, n in enumerate(outermost_first(scale, 2)))
    chosen = op.Equal(op.Unsqueeze(whole(index), [3, 5]), np.arange(tall * wide).reshape(tall, 1, wide))
    y = op.Where(chosen, op.Unsqueeze(real(x), [3, 5]), 0)
    y = sizes.reshape(y, [batch, channels, height * tall, width * wide])
    return pad_spatial(y, [0, 0], [n and n - sizes.extent(y, 2 + i) for i, n in enumerate(wanted)])


@moving
def MAXUNPOOL(x: Value, index: Value, *, sliding: Sliding, output_size: Sequence[int] = ()) -> Value:
    """The indices count in the image without its padding, which is added afterwards."""
    size = sliding.size(2)
    window = replace(sliding, pad_type=0).window(x, size)
    lengths = [(n - 1) * stride + k for n, stride, k in zip(window.lengths(x), window.strides, size, strict=True)]
    shape = [*sizes.extents(x)[:2], *lengths]
    flat = indexing.scatter_nd(op.Reshape(whole(index), [-1, 1]), x, [sizes.product(shape)], 0, "none")
    y = sizes.reshape(flat, shape)
    if not output_size:
        return pad_spatial(y, window.before, window.after)
    wanted = outermost_first(output_size, 2)
    spare = [sizes.larger(n - length, 0) for n, length in zip(wanted, lengths, strict=True)]
    y = pad_spatial(y, [sizes.quotient(n, 2) for n in spare], [sizes.quotient_up(n, 2) for n in spare])
    return slice_axes(y, {2 + i: (0, n, 1) for i, n in enumerate(wanted)})
