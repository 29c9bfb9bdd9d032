"""What a scheduler needs to know of a graph, as far as its nodes show it."""

from dataclasses import dataclass

from opweave.analysis.mixing import find_mixer
from opweave.graph.ir import Graph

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
