"""ovxlib's normalisations. Where they have both, the offset comes before the scale."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import op
from opweave.builder.quantization import folded
from opweave.dialects.ovx.conventions import Enum, along, choice, in_floats, numpy_axis
from opweave.families import sizes
from opweave.families.arithmetic import reduce_windows
from opweave.families.normalization import l2_normalize, standardize
from opweave.families.shapes import pad
from opweave.graph.ir import Value

_LEAST_NORM = 1e-6


@in_floats
def BATCHNORM_SINGLE(x: Value, mean: Value, variance: Value, gamma: Value, beta: Value, *, eps: float = 0) -> Value:
    factor = folded(gamma) / op.Sqrt(folded(variance) + eps)
    return (x - folded(mean)) * factor + folded(beta)


@in_floats
def BATCH_NORM(x: Value, mean: Value, variance: Value, gamma: Value, beta: Value, *, eps: float = 0) -> Value:
    vectors = [op.Reshape(folded(each), [-1]) for each in (gamma, beta, mean, variance)]
    return op.BatchNormalization(x, *vectors, epsilon=float(eps))


@in_floats
def LAYER_NORM(x: Value, beta: Value, gamma: Value, *, eps: float = 0, axis: int = 0) -> Value:
    at = numpy_axis(x.rank, axis)
    return standardize(x, [at], eps) * along(gamma, x, at) + along(beta, x, at)


@in_floats
def INSTANCE_NORM(x: Value, beta: Value, gamma: Value, *, eps: float = 0, axis: Sequence[int] | int = ()) -> Value:
    """Upstream does not read `axis`."""
    return op.InstanceNormalization(x, op.Reshape(gamma, [-1]), op.Reshape(beta, [-1]), epsilon=float(eps))


@in_floats
def GROUP_NORM(x: Value, beta: Value, gamma: Value, *, eps: float = 0, group_num: int = 0) -> Value:
    batch, _, *spatial = shape = sizes.extents(x)
    if group_num < 1 or x.size(1) % group_num:
        raise ValueError(f"its {x.size(1)} channels do not divide into {group_num} groups")
    y = standardize(sizes.reshape(x, [batch, group_num, x.size(1) // group_num, sizes.product(spatial)]), [2, 3], eps)
    return sizes.reshape(y * op.Reshape(gamma, [group_num, -1, 1]) + op.Reshape(beta, [group_num, -1, 1]), shape)


@in_floats
def TENSOR_ADD_MEAN_STDDEV_NORM(a: Value, b: Value, *, eps: float = 0) -> Value:
    total = a + b
    centred = total - op.ReduceMean(total, [-1])
    variance = op.ReduceMean(centred * centred, [-1])
    return centred / op.Sqrt(op.Where(op.Equal(variance, 0), eps, variance))


@in_floats
def L2_NORMALIZE(x: Value, *, axis: int = 2) -> Value:
    return l2_normalize(x, [numpy_axis(x.rank, axis)], _LEAST_NORM)


@in_floats
def L2NORMALIZESCALE(x: Value, scale: Value, *, axis: int = 2, dims: int = 0) -> Value:
    return L2_NORMALIZE(x, axis=axis) * along(op.Reshape(scale, [-1]), x, numpy_axis(x.rank, axis))


@in_floats
def LPNORM(x: Value, *, axis: int = -1, p: int = 2) -> Value:
    total = op.ReduceSum(op.Pow(op.Abs(x), np.float32(p)), [numpy_axis(x.rank, axis)])
    return x / op.Max(op.Pow(total, np.float32(1 / p)), np.finfo(np.float32).tiny)


def _within_map(kind: Enum) -> bool:
    name = str(kind).replace("VX_CONVOLUTIONAL_NETWORK_NORM_", "VX_NN_NORMALIZATION_") if kind else 0
    return choice(name, "VX_NN_NORMALIZATION_", "SAME_MAP ACROSS_MAPS") == "SAME_MAP"


@in_floats
def LRN2(
    x: Value, *, type: Enum = 0, size: int = 0, alpha: float = 0, beta: float = 0, bias: float = 0, axis: int = 2
) -> Value:
    axes = [x.rank - 2, x.rank - 1] if _within_map(type) else [numpy_axis(x.rank, axis)]
    if axes == [1] and x.rank == 4 and size % 2 and min(alpha, beta) > 0:
        return op.LRN(x, size=size, alpha=alpha * size, beta=beta, bias=float(bias))
    window, ones = [size if each in axes else 1 for each in range(x.rank)], [1] * x.rank
    squares = pad(x * x, [n // 2 for n in window], [(n - 1) // 2 for n in window])
    total = reduce_windows(op.Add, squares, x.builder.constant(np.float32(0)), window, ones, ones)
    return x * op.Pow(total * alpha + bias, np.float32(-beta))


@in_floats
def LRN(
    x: Value, *, type: Enum = 0, size: int = 0, alpha: float = 0, beta: float = 0, bias: float = 0, axis: int = 2
) -> Value:
    """It shares its struct with LRN2, and reads neither `bias` nor `axis`."""
    cells = max(size, 1) ** (2 if _within_map(type) else 1)
    return LRN2(x, type=type, size=size, alpha=alpha / cells, beta=beta, bias=1)
