"""Resizing images."""

import numpy as np

from opweave.families.shapes import size_of
from opweave.graph.ir import Value
from opweave.graph.op import cast, op


def nearest_along(x: Value, axis: int, size: Value, scale: Value) -> Value:
    """Resize one axis to `size` cells, of which cell i is cell floor(i / scale), worked out in float32.

    ONNX's Resize ties the size to the scale, and sources that round the size do not.
    """
    sources = cast(cast(op.Range(0, size, 1), np.float32) / scale, np.int64)
    return op.Gather(x, op.Min(sources, size_of(x, axis) - 1), axis=axis)
