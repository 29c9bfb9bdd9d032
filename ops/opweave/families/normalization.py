"""Normalisations. Scales and offsets broadcast against the tensor."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.families.sizes import count_to, extent
from opweave.graph.ir import Value


def l2_normalize(x: Value, axes: Sequence[int], least_norm: float) -> Value:
    return x / op.Max(op.Sqrt(op.ReduceSum(x * x, axes)), least_norm)


def rms_normalize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return x / op.Sqrt(op.ReduceMean(x * x, axes) + epsilon)


def standardize(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    """Zero mean and unit variance: the heart of layer, instance and group normalisation."""
    return rms_normalize(x - op.ReduceMean(x, axes), axes, epsilon)


def local_response_normalize(x: Value, radius: int, bias: float, alpha: float, beta: float) -> Value:
    """Local response normalisation along the last axis.

    Unlike in ONNX's LRN, `alpha` is not divided by the window's size, and may be any number.
    """
    channels = count_to(x, extent(x, -1))
    near = op.LessOrEqual(op.Abs(op.Unsqueeze(channels, [1]) - channels), radius)
    return x * op.Pow(op.MatMul(x * x, cast(near, x.dtype)) * alpha + bias, np.array(-beta, x.dtype))
