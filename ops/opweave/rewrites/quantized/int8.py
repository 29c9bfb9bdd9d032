"""`precision: int8`: products with float32 weights become products of 8-bit integers.

Each column of weights has its own scale, and so has each row of the other operand, found as the model runs.
One scale for a whole tensor, as DynamicQuantizeLinear picks it, would make an answer depend on its batch.
"""

from functools import partial

import numpy as np

from opweave.analysis.draft import Draft, integer, op_of
from opweave.graph.types import Array
from opweave.runtime.outline import Outline

# With fewer weights, rounding the other operand takes longer than the product.
_LEAST_WEIGHTS = 4096
_LEAST_OPSET, _OPSET_WITH_AXES_AS_INPUT = 11, 18
_STEPS, _MIDDLE = 127, 128
_MOST_PER_TERM = 255 * 255
# For a row or a column of zeros.
_LEAST_SCALE = 1e-30


def quantize_products(draft: Draft, unsigned_weights: bool) -> int:
    """Returns how many products it changed. `unsigned_weights` is for a CPU on which signed ones saturate."""
    if draft.opset < _LEAST_OPSET:
        return 0
    rounded: dict[str, tuple[str, str]] = {}
    stored: dict[tuple[str, int], list[str]] = {}
    count = 0
    for node in list(draft.graph.node):
        if (weights := _weights(draft, node)) is None:
            continue
        key = node.input[1], integer(node, "transB", 0)
        if key not in stored:
            stored[key] = _round_columns(draft, weights.T if key[1] else weights, unsigned_weights)
        if node.input[0] not in rounded:
            rounded[node.input[0]] = _round_rows(draft, node.input[0])
        (rows, row_scales), (columns, scales, zero) = rounded[node.input[0]], stored[key]
        one, middle = draft.constant(1, "float32"), draft.constant(_MIDDLE, "uint8")
        product = draft.add("com.microsoft.MatMulIntegerToFloat", rows, columns, one, scales, middle, zero)
        bias = node.input[2] if len(node.input) > 2 else ""
        node.op_type = "Add" if bias else "Mul"
        node.input[:] = [draft.add("Mul", product, row_scales), bias] if bias else [product, row_scales]
        del node.attribute[:]
        count += 1
    return count


def summary(count: int) -> str:
    if count:
        return f"precision int8 applies to {count} of its matrix products"
    wanted = f"matrix product with {_LEAST_WEIGHTS} or more float32 weights, in opset {_LEAST_OPSET} or later"
    return f"precision int8 changes nothing: the model has no {wanted}"


def _weights(draft: Draft, node: Outline) -> Array | None:
    plain = not integer(node, "transA", 0) and all(a.f == 1 for a in node.attribute if a.name in ("alpha", "beta"))
    if op_of(node) not in ("MatMul", "Gemm") or len(node.input) < 2 or not plain:
        return None
    weights = draft.array(node.input[1])
    if weights is None or weights.dtype != np.float32 or weights.ndim != 2 or weights.size < _LEAST_WEIGHTS:
        return None
    # The sums are int32.
    depth = weights.shape[integer(node, "transB", 0) != 0]
    return weights if depth * _MOST_PER_TERM < 1 << 31 and np.isfinite(weights).all() else None


def _round_columns(draft: Draft, weights: Array, unsigned: bool) -> list[str]:
    scales = np.maximum(np.abs(weights).max(axis=0) / _STEPS, _LEAST_SCALE)
    dtype, zero = ("uint8", _MIDDLE) if unsigned else ("int8", 0)
    integers = np.rint(weights / scales) + zero
    return [draft.constant(integers, dtype), draft.constant(scales, "float32"), draft.constant(zero, dtype)]


def _round_rows(draft: Draft, x: str) -> tuple[str, str]:
    add, number = draft.add, partial(draft.constant, dtype="float32")
    if draft.opset < _OPSET_WITH_AXES_AS_INPUT:
        largest = add("ReduceMax", add("Abs", x), axes=[-1])
    else:
        largest = add("ReduceMax", add("Abs", x), draft.constant([-1]))
    scales = add("Max", add("Mul", largest, number(1 / _STEPS)), number(_LEAST_SCALE))
    steps = add("Mul", x, add("Reciprocal", scales))
    return add("QuantizeLinear", steps, number(1), draft.constant(_MIDDLE, "uint8")), scales
