"""Keeps products of 8-bit integers exact on x86 CPUs without VNNI.

There onnxruntime adds each two products of uint8 and int8 in 16 bits, where they saturate. Products of two uint8
never do. So int8 weights become uint8: adding 128 to them and to their zero point leaves each difference as it was.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_code
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant, fixed, operand

# For each op, the positions of its weights and their zero points. Contrib ops of the same name agree.
_WEIGHTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "DynamicQuantizeMatMul"), ((1, 3),)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), ((3, 5),)),
    "MatMulIntegerToFloat": ((1, 5),),
    "QAttention": ((1, 7),),
    "DynamicQuantizeLSTM": ((1, 9), (2, 11)),
    "DequantizeLinear": ((0, 2),),
}
# onnxruntime turns these into integer ops if their operands are dequantised, even some nodes earlier.
_FLOAT_PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm")
# Twice 255 times this fits 16 bits. Quantisers keep to it when asked to `reduce_range`.
_LARGEST_SAFE = 64
_UINT8, _INT32 = np.dtype(np.uint8), np.dtype(np.int32)


def make_weights_unsigned(root: Graph) -> None:
    signed: dict[Node, list[tuple[int, int]]] = {}
    for node, positions, operands in _weights(root):
        if any(value.dtype == np.int8 for value in operands):
            signed.setdefault(node, []).append(positions)
    if not signed:
        return
    for graph in root.graphs():
        editor = Editor()
        for node in graph.nodes:
            editor.label = node.label
            for weights, zero_point in signed.get(node, ()):
                node.inputs += [None] * (zero_point + 1 - len(node.inputs))
                given = node.inputs[weights], node.inputs[zero_point]
                node.inputs[weights], node.inputs[zero_point] = (value and _unsigned(editor, value) for value in given)
                node.inputs[zero_point] = node.inputs[zero_point] or _middle(editor, node)
            editor.append(node)
        graph.nodes = editor.nodes
    prune(root)


def has_untyped_weights(graph: Graph) -> bool:
    """Whether the graph does not show if some weights are signed."""
    return any(all(value.dtype is None for value in operands) for _, _, operands in _weights(graph))


def _weights(graph: Graph) -> Iterator[tuple[Node, tuple[int, int], list[Value]]]:
    """The operands that saturate if they are int8: their node, the positions of them and their zero point, and both."""
    nodes = [node for node in graph.walk() if not node.kernel]
    fuses = any(node.op in _FLOAT_PRODUCTS for node in nodes) and any(
        node.op == "DequantizeLinear" and value.const is None for node in nodes for value in node.reads()[:1]
    )
    for node in nodes:
        if node.op not in _WEIGHTS or (not fuses if node.op == "DequantizeLinear" else _has_signed_input(node)):
            continue
        pairs = {pair: [value for index in pair if (value := operand(node, index))] for pair in _WEIGHTS[node.op]}
        # An LSTM's two matrices must have one type.
        if all(operand(node, weights) for weights, _ in pairs) and not all(_is_safe(v[0]) for v in pairs.values()):
            yield from ((node, pair, operands) for pair, operands in pairs.items())


def _has_signed_input(node: Node) -> bool:
    """Products of two int8 run in a kernel that is exact, and there is none for int8 times uint8."""
    typed_alike = (0, 2) if node.op.startswith(("QLinear", "QGemm")) else (0,)
    return any(value.dtype == np.int8 for index in typed_alike if (value := operand(node, index)))


def _is_safe(weights: Value) -> bool:
    array = weights.const if weights.dtype == np.int8 else None
    return array is not None and array.min(initial=0) >= -_LARGEST_SAFE and array.max(initial=0) <= _LARGEST_SAFE


def _unsigned(editor: Editor, x: Value) -> Value:
    """An int8 tensor plus 128, as uint8."""
    if x in editor.memo:
        return editor.memo[x]
    quantize = editor.maker(x, "QuantizeLinear")
    if x.const is not None:
        result = constant(x.const.view(np.uint8) ^ np.uint8(128))
    elif quantize and (zero_point := operand(quantize, 2)):
        # Casts between a Quantize and its Dequantize would keep onnxruntime from fusing the layer above.
        options = {name: value for name, value in quantize.attributes.items() if name != "output_dtype"}
        inputs, result = [*quantize.inputs[:2], _unsigned(editor, zero_point)], Value(_UINT8, x.shape)
        editor.append(replace(quantize, inputs=inputs, outputs=[result], attributes=options))
    else:
        wide = editor.add("Cast", [x], x.shape, _INT32, to=dtype_code(_INT32))
        raised = editor.add("Add", [wide, constant(128, _INT32)], x.shape)
        result = editor.add("Cast", [raised], x.shape, _UINT8, to=dtype_code(_UINT8))
    return editor.memo.setdefault(x, result)


def _middle(editor: Editor, node: Node) -> Value:
    """What an absent zero point becomes. A Dequantize wants one for each scale."""
    scale = operand(node, 1) if node.op == "DequantizeLinear" else None
    if scale is None or scale.const is not None:
        return constant(np.full(np.shape(fixed(node, 1)) if scale else (), 128), _UINT8)
    sizes = editor.add("Shape", [scale], None, np.int64)
    return editor.add("ConstantOfShape", [sizes], scale.shape, _UINT8, value=np.full(1, 128, _UINT8))
