"""What a scheduler needs to know of a graph, as far as its nodes show it."""

from dataclasses import dataclass

from opweave.analysis.mixing import find_mixer
from opweave.graph.ir import Graph, Value

# The first input whose values, rather than its shape, set the size of the result.
_SIZED_BY_VALUES = {
    **dict.fromkeys(("Range", "ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow", "ImageDecoder"), 0),
    **dict.fromkeys(("MelWeightMatrix", "NonZero", "Unique", "NonMaxSuppression", "StringSplit"), 0),
    **dict.fromkeys(("Expand", "Tile", "Pad", "Resize", "Upsample", "OneHot", "Reshape", "Col2Im", "DFT"), 1),
    **dict.fromkeys(("STFT", "AffineGrid", "CenterCropPad", "MaxUnpool", "RoiAlign", "MaxRoiPool"), 1),
    **dict.fromkeys(("ConvTransposeWithDynamicPads", "CropAndResize"), 2),
}
# The inputs whose type the result has, where that is not the first alone.
_TYPED_BY = {
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "Concat", "MatMul"), slice(None)),
    **dict.fromkeys(("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Shape", "Size"), slice(0)),
    **dict.fromkeys(("ConstantOfShape", "DequantizeLinear", "OneHot", "EmbedLayerNormalization"), slice(0)),
    **dict.fromkeys(("Where", "CastLike"), slice(1, None)),
}
_INT32_AND_INT64_CODES = (6, 7)


@dataclass(frozen=True)
class Traits:
    mixes_rows: str | None = None
    """An op that is known to make one row's answer depend on the others."""
    cost_follows_shapes: bool = False
    """Whether inputs of one shape always take about the same time."""


def is_mask(name: str, rank: int) -> bool:
    return "mask" in name.lower() and rank == 2


def analyse(graph: Graph) -> Traits:
    return Traits(find_mixer(graph), _cost_follows_shapes(graph))


def _cost_follows_shapes(graph: Graph) -> bool:
    from_data = set(graph.inputs)
    for node in graph.nodes:
        carries_data = [value in from_data for value in node.inputs]
        if node.kernel or node.bodies or any(carries_data[_SIZED_BY_VALUES.get(node.op, len(carries_data)) :]):
            return False
        if any(carries_data) and node.op not in ("Shape", "Size"):
            from_data.update(node.results)
    return True


def may_divide_by_given_integers(graph: Graph, integer_inputs: set[Value]) -> bool:
    """Whether a request might choose the divisor of an int32 or int64 division. This needs no types but the inputs'."""
    from_data, integers = set(graph.inputs), set(integer_inputs)
    for node in graph.walk():
        if node.op in ("Div", "Mod") and not integers.isdisjoint(node.inputs[-1:]):
            return True
        if node.bodies or (not from_data.isdisjoint(node.inputs) and node.op not in ("Shape", "Size")):
            from_data.update(node.results)
            if node.op == "Cast":
                is_integer = node.attributes.get("to") in _INT32_AND_INT64_CODES
            else:
                is_integer = not integers.isdisjoint(node.inputs[_TYPED_BY.get(node.op, slice(1))])
            integers.update(node.results if is_integer else ())
        for body in node.bodies.values():
            from_data.update(body.inputs)
            integers.update(inner for inner, outer in zip(body.inputs, node.inputs, strict=False) if outer in integers)
    return False
