"""The element types of a graph that was read from a file, which need only declare those of its inputs."""

from collections.abc import Sequence

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_of_code
from opweave.graph.types import DType

# The first result of a standard op has the type of its first input, unless one of these tables has the op.
_FIXED = {
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"), "bool"),
    **dict.fromkeys(("OptionalHasElement", "RegexFullMatch"), "bool"),
    **dict.fromkeys(("Shape", "Size", "NonZero", "ArgMax", "ArgMin", "NonMaxSuppression", "SequenceLength"), "int64"),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "Multinomial"), "int32"),
    **dict.fromkeys(("QuantizeLinear", "DynamicQuantizeLinear", "ImageDecoder"), "uint8"),
    **dict.fromkeys(("RandomNormal", "RandomUniform", "TfIdfVectorizer", "ConstantOfShape"), "float32"),
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "MelWeightMatrix"), "float32"),
}
_LIKE_INPUT = {"Where": 1, "CastLike": 1, "DequantizeLinear": 1, "RMSNormalization": 1, "OneHot": 2}
_LIKE_INPUT |= {"QuantizeLinear": 2, "QLinearConv": 7, "QLinearMatMul": 7}
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_MAKE_CONTAINERS = ("SequenceConstruct", "SequenceEmpty", "SplitToSequence", "Optional")


def infer_dtypes(graph: Graph) -> None:
    """Fill in each `dtype` that the graph implies. Declared ones are believed, since onnxruntime checks them."""
    for node in graph.nodes:
        for body in node.bodies.values():
            if node.op in ("Loop", "Scan"):
                _fill(body.inputs, [value.dtype if value else None for value in node.inputs])
            infer_dtypes(body)
            if node.op in ("If", "Loop", "Scan"):
                _fill(node.outputs, [value.dtype for value in body.outputs[node.op == "Loop" :]])
        if not (node.domain or node.bodies or node.op in _MAKE_CONTAINERS):
            _fill(node.outputs, [_first_result(node)] * (len(node.outputs) if node.op == "Split" else 1))


def _fill(values: Sequence[Value | None], dtypes: Sequence[DType | None]) -> None:
    for value, dtype in zip(values, dtypes, strict=False):
        if value and value.dtype is None and value.container is None:
            value.dtype = dtype


def _first_result(node: Node) -> DType | None:
    for name in _TYPE_ATTRIBUTES:
        # Before opset 6, Cast named its type.
        if (code := node.attributes.get(name)) and isinstance(code, int):
            return dtype_of_code(code)
    if node.op == "ConstantOfShape" and isinstance(filler := node.attributes.get("value"), np.ndarray):
        return np.dtype(filler.dtype)
    index = _LIKE_INPUT.get(node.op, 0)
    model = node.inputs[index] if index < len(node.inputs) else None
    if node.op in _FIXED and not (index and model):
        return np.dtype(_FIXED[node.op])
    return model.dtype if model and node.op != "Cast" else None
