"""Rearranges quantised weights at load.

Folding stops at DequantizeLinear, so a Transpose or Reshape after it would run in every call, and would hide the
weights from onnxruntime's integer kernels.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from opweave.builder.quantization import dequantize
from opweave.graph.ir import Node, Value
from opweave.graph.types import Array, Quantization


def rearranged_weights(node: Node) -> Value | None:
    """The node's result as newly dequantised constants, if all it does is rearrange such constants."""
    stored = node.inputs[0].stored if node.inputs and node.inputs[0] else None
    if not (stored and stored.quantization and stored.const is not None and (move := movement(node))):
        return None
    scale, zero_point = stored.quantization.scale, stored.quantization.zero_point
    if stored.quantization.axes:
        scale, zero_point = (_collapsed(move(np.broadcast_to(a, stored.const.shape))) for a in (scale, zero_point))
    return dequantize(stored.builder.constant(move(stored.const), Quantization.of(scale, zero_point, zero_point.dtype)))


def movement(node: Node) -> Callable[[Array], Array] | None:
    """What the node does to its first input, if NumPy can do that as a view."""
    if node.kernel is None and node.qualified_op == "Transpose":
        return partial(np.transpose, axes=node.attributes.get("perm"))
    if node.kernel is None and node.qualified_op in ("Reshape", "Squeeze", "Unsqueeze", "Flatten"):
        shape = node.results[0].shape
        sizes = [dim for dim in shape or () if isinstance(dim, int)]
        if shape is not None and len(sizes) == len(shape):
            return lambda array: array.reshape(sizes)
    return None


def _collapsed(array: Array) -> Array:
    """The array with size 1 on each axis that it does not vary along."""
    for axis in sorted(range(array.ndim), key=lambda axis: array.strides[axis] != 0):
        first = array[(slice(None),) * axis + (slice(1),)]
        if array.strides[axis] == 0 or (array == first).all():
            array = first
    return array
