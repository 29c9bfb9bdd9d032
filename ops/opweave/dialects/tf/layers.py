"""TensorFlow's convolutions, pooling and normalisations. Kernels are [*size, in, out]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np

from opweave.builder.binding import Group
from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import tf
from opweave.families import arithmetic, indexing, normalization, sizes
from opweave.families.convolution import convolve, convolve_transposed, transposed_to
from opweave.families.pooling import average_pool, max_pool
from opweave.families.sizes import Size
from opweave.families.window import Window
from opweave.graph.ir import Value

Layout = Literal["NHWC", "NCHW", "NDHWC", "NCDHW"]


@dataclass(frozen=True, kw_only=True)
class _Sliding:
    """Its lists have an entry for the batch and for the channels too."""

    strides: Sequence[int]
    padding: Literal["SAME", "VALID", "EXPLICIT"]
    explicit_paddings: Sequence[int] = ()
    dilations: Sequence[int] = ()
    data_format: Layout = "NHWC"

    def spatial(self, listed: Sequence[int], neutral: int = 1) -> list[int]:
        batch, *others = listed
        if {batch, others.pop(-1 if self.data_format.endswith("C") else 0)} != {neutral}:
            raise ValueError("its window may only move along the spatial axes")
        return others

    def window(self, size: Sequence[int], lengths: Sequence[Size] | Value) -> Window:
        """Over an image, or over one of these lengths."""
        pads = self.explicit_paddings if self.padding == "EXPLICIT" else [0, 0] * len(self.strides)
        dilations = self.spatial(self.dilations) if set(self.dilations) - {1} else None
        before, after = self.spatial(pads[::2], 0), self.spatial(pads[1::2], 0)
        window = Window(self.spatial(self.strides), before, after, self.data_format.endswith("C"), dilations)
        if self.padding != "SAME":
            return window
        return window.same(window.lengths(lengths) if isinstance(lengths, Value) else lengths, size)


Sliding = Annotated[_Sliding, Group(_Sliding)]


def _weights(kernel: Value) -> tuple[Value, list[int]]:
    count = kernel.rank - 2
    return op.Transpose(kernel, perm=[count + 1, count, *range(count)]), [kernel.size(axis) for axis in range(count)]


@tf("Conv3D")
def Conv2D(x: Value, kernel: Value, *, sliding: Sliding) -> Value:
    weights, size = _weights(kernel)
    channels, taken = sizes.extent(x, -1 if sliding.data_format.endswith("C") else 1), sizes.extent(weights, 1)
    groups = max(channels // taken, 1) if isinstance(channels, int) and isinstance(taken, int) else 1
    window = sliding.window(size, x)
    if isinstance(taken, int) and not isinstance(channels, int):
        # ONNX fixes the groups at load. This copies nothing, and fails for any other number of channels.
        first = window.enter(x)
        with sizes.failing_as(x, f"it takes {taken} channels: groups need a file that fixes the input's channels"):
            first = op.Reshape(first, [0, taken, *[0] * len(size)])
        x = window.leave(first)
    return convolve(x, weights, None, window, groups)


@tf()
def DepthwiseConv2dNative(x: Value, kernel: Value, *, sliding: Sliding) -> Value:
    height, width, channels, multiplier = map(kernel.size, range(4))
    weights, size = _weights(sizes.reshape(kernel, [height, width, 1, channels * multiplier]))
    return convolve(x, weights, None, sliding.window(size, x), channels)


@tf("Conv3DBackpropInputV2")
def Conv2DBackpropInput(shape: Value, kernel: Value, x: Value, *, sliding: Sliding) -> Value:
    (weights, size), lengths = _weights(kernel), sizes.entries(shape)
    if len(lengths) > len(size):
        lengths = lengths[1:-1] if sliding.data_format.endswith("C") else lengths[2:]
    return convolve_transposed(x, weights, transposed_to(lengths, x, size, sliding.window(size, lengths)))


@tf("MaxPool3D")
def MaxPool(x: Value, *, ksize: Sequence[int], sliding: Sliding) -> Value:
    size = sliding.spatial(ksize)
    return max_pool(x, size, sliding.window(size, x))


@tf("AvgPool3D")
def AvgPool(x: Value, *, ksize: Sequence[int], sliding: Sliding) -> Value:
    size = sliding.spatial(ksize)
    return average_pool(x, size, sliding.window(size, x), count_padding=False)


@tf("BiasAddV1")
def BiasAdd(x: Value, bias: Value, *, data_format: Layout = "NHWC") -> Value:
    return arithmetic.add_bias(x, bias, channels_first=not data_format.endswith("C"))


@tf("FusedBatchNormV2", "FusedBatchNormV3")
def FusedBatchNorm(
    x: Value,
    scale: Value,
    offset: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-4,
    data_format: Layout = "NHWC",
    is_training: bool = True,
) -> Value:
    rank, y = len(data_format), cast(x, scale.dtype)
    if is_training:
        axes = [axis for axis in range(rank) if data_format[axis] != "C"]
        centre = op.ReduceMean(y, axes)
        mean = op.Reshape(centre, [-1])
        variance = op.ReduceMean(arithmetic.squared_difference(y, centre), axes, keepdims=0)
    factor, shape = scale / op.Sqrt(variance + epsilon), [-1, *[1] * (rank - 1 - data_format.index("C"))]
    return cast(y * op.Reshape(factor, shape) + op.Reshape(offset - mean * factor, shape), x.dtype)


@tf()
def LRN(x: Value, *, depth_radius: int = 5, bias: float = 1, alpha: float = 1, beta: float = 0.5) -> Value:
    return normalization.local_response_normalize(x, depth_radius, bias, alpha, beta)


@tf()
def MaxPoolV2(
    x: Value, size: Value, strides: Value, *, padding: Literal["SAME", "VALID"], data_format: Layout = "NHWC"
) -> Value:
    ksize, steps = ([sizes.fixed(entry, "window") for entry in sizes.entries(listed)] for listed in (size, strides))
    return MaxPool(x, ksize=ksize, sliding=_Sliding(strides=steps, padding=padding, data_format=data_format))


@tf()
def SoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> list[Value]:
    """The loss of each row, and its gradient."""
    return [-op.ReduceSum(labels * op.LogSoftmax(logits), [1], keepdims=0), op.Softmax(logits) - labels]


@tf()
def SparseSoftmaxCrossEntropyWithLogits(logits: Value, labels: Value) -> list[Value]:
    on, off = (logits.builder.constant(np.array(level, logits.dtype)) for level in (1, 0))
    picked = op.GatherElements(op.LogSoftmax(logits), op.Unsqueeze(labels, [1]), axis=1)
    return [
        -op.Squeeze(picked, [1]),
        op.Softmax(logits) - indexing.one_hot(labels, sizes.extent(logits, 1), on, off, -1),
    ]
