"""Activations that ONNX has no single op for."""

import numpy as np

from opweave.builder.op import op
from opweave.graph.ir import Value


def capped_relu(x: Value, cap: float) -> Value:
    """On an integer tensor the cap is truncated, as a cast in C does."""
    integer = x.dtype is not None and x.dtype.kind in "iu"
    return op.Clip(x, 0, min(int(cap), np.iinfo(x.dtype).max) if integer else cap)
