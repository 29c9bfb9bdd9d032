"""`precision: int8`: products with float32 weights become products of 8-bit integers.

Each column of weights has its own scale, and so has each row of the other operand, found as the model runs.
One scale for a whole tensor, as DynamicQuantizeLinear picks it, would make an answer depend on its batch.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array
from opweave.rewrites.rewriting import Editor, constant, fixed, operand, rewrite

LEAST_OPSET = 11
_OPSET_WITH_AXES_AS_INPUT = 18
# With fewer weights, rounding the other operand takes longer than the product.
_LEAST_WEIGHTS = 4096
_STEPS, _MIDDLE = 127, 128
_MOST_PER_TERM = 255 * 255
# For a row or a column of zeros.
_LEAST_SCALE = 1e-30
_PRODUCT = "com.microsoft.MatMulIntegerToFloat"
_number = partial(constant, dtype=np.float32)


def quantize_products(graph: Graph, opset: int) -> None:
    rewrite(graph, partial(_integer_product, opset, {}))


def count_products(graph: Graph) -> int:
    """How many products of the kind that `quantize_products` makes the graph has."""
    return sum(node.qualified_op == _PRODUCT for node in graph.walk())


def summary(count: int) -> str:
    if count:
        return f"precision int8 applies to {count} of its matrix products"
    wanted = f"matrix product with {_LEAST_WEIGHTS} or more float32 weights, in opset {LEAST_OPSET} or later"
    return f"precision int8 changes nothing: the model has no {wanted}"


def _integer_product(
    opset: int, rounded: dict[tuple[Value | None, bool], tuple[Value, Value]], editor: Editor, node: Node
) -> Sequence[Value] | None:
    """`rounded` has the weights so far, with their scales, by source and whether that is transposed."""
    if (weights := _weights(node)) is None:
        return None
    key, shape = (node.inputs[1], bool(node.attributes.get("transB"))), node.results[0].shape
    if key not in rounded:
        scales = np.maximum(np.abs(weights).max(axis=0) / _STEPS, _LEAST_SCALE)
        rounded[key] = constant(np.rint(weights / scales), np.int8), _number(scales)
    (rows, row_scales), (columns, column_scales) = _round_rows(editor, node.reads()[0], opset), rounded[key]
    operands = [rows, columns, _number(1), column_scales, constant(_MIDDLE, np.uint8), constant(0, np.int8)]
    product = editor.add("Mul", [editor.add(_PRODUCT, operands, shape, np.float32), row_scales], shape)
    return [editor.add("Add", [product, bias], shape) if (bias := operand(node, 2)) else product]


def _weights(node: Node) -> Array | None:
    """The matrix that the node multiplies by, if it is worth rounding."""
    options = node.attributes
    if node.op not in ("MatMul", "Gemm") or options.get("transA"):
        return None
    weights: Array | None = fixed(node, 1)
    if weights is None or weights.dtype != np.float32 or weights.ndim != 2 or weights.size < _LEAST_WEIGHTS:
        return None
    weights = weights.T if options.get("transB") else weights
    fits_int32, unscaled = (
        len(weights) * _MOST_PER_TERM < 1 << 31,
        options.get("alpha", 1) == options.get("beta", 1) == 1,
    )
    return weights if fits_int32 and unscaled and np.isfinite(weights).all() else None


def _round_rows(editor: Editor, x: Value, opset: int) -> tuple[Value, Value]:
    """The integers of each row, and its scale."""
    if x not in editor.memo:
        add, column = editor.add, x.shape and (*x.shape[:-1], 1)
        magnitudes = add("Abs", [x], x.shape)
        if opset < _OPSET_WITH_AXES_AS_INPUT:
            largest = add("ReduceMax", [magnitudes], column, axes=[-1])
        else:
            largest = add("ReduceMax", [magnitudes, constant([-1], np.int64)], column)
        scales = add("Max", [add("Mul", [largest, _number(1 / _STEPS)], column), _number(_LEAST_SCALE)], column)
        steps = add("Mul", [x, add("Reciprocal", [scales], column)], x.shape)
        editor.memo[x] = add("QuantizeLinear", [steps, _number(1), constant(_MIDDLE, np.uint8)], x.shape, np.uint8)
        editor.memo[x, "scales"] = scales
    return editor.memo[x], editor.memo[x, "scales"]
