"""What a scheduler needs to know of a graph, as far as its nodes show it."""

from dataclasses import dataclass

from opweave.graph.ir import Graph, Node, Value

# Each picks one scale, or one random stream, for the whole tensor.
_MIX_ROWS = {
    "DynamicQuantizeLinear",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "Bernoulli",
    "Multinomial",
    "RandomNormal",
    "RandomNormalLike",
    "RandomUniform",
    "RandomUniformLike",
}
# The first input whose values, rather than its shape, set the size of the result.
_SIZED_BY_VALUES = {
    **dict.fromkeys(("Range", "ConstantOfShape", "BlackmanWindow", "HammingWindow", "HannWindow", "ImageDecoder"), 0),
    **dict.fromkeys(("MelWeightMatrix", "NonZero", "Unique", "NonMaxSuppression", "StringSplit"), 0),
    **dict.fromkeys(("Expand", "Tile", "Pad", "Resize", "Upsample", "OneHot", "Reshape", "Col2Im", "DFT"), 1),
    **dict.fromkeys(("STFT", "AffineGrid", "CenterCropPad", "MaxUnpool", "RoiAlign", "MaxRoiPool"), 1),
    **dict.fromkeys(("ConvTransposeWithDynamicPads", "CropAndResize"), 2),
}


@dataclass(frozen=True)
class Traits:
    mixes_rows: str | None = None
    """An op that is known to make one row's answer depend on the others."""
    cost_follows_shapes: bool = False
    """Whether inputs of one shape always take about the same time."""


def analyse(graph: Graph) -> Traits:
    from_data = set(graph.inputs)
    mixer, steady = None, True
    for node in graph.walk():
        carries_data = [value in from_data for value in node.inputs]
        if node.bodies or (any(carries_data) and node.op not in ("Shape", "Size")):
            from_data.update(node.results, *(body.inputs for body in node.bodies.values()))
        if mixer is None and _mixes_rows(node, carries_data):
            mixer = node.label
        if node.kernel or node.bodies or any(carries_data[_SIZED_BY_VALUES.get(node.op, len(carries_data)) :]):
            steady = False
    return Traits(mixer, steady)


def _mixes_rows(node: Node, carries_data: list[bool]) -> bool:
    if node.kernel and node.kernel.mixes_rows:
        return True
    if node.op in _MIX_ROWS or node.attributes.get("training_mode"):
        return True
    # Trial data can miss a reduction over everything, as when it only feeds a threshold.
    return node.op.startswith("Reduce") and carries_data[0] and _has_no_axes(node)


def _has_no_axes(node: Node) -> bool:
    axes: Value | None = node.inputs[1] if len(node.inputs) > 1 else None
    return axes is None and "axes" not in node.attributes and not node.attributes.get("noop_with_empty_axes")
