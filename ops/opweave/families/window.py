"""How a window slides over an image, for convolution and pooling alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweave.graph.ir import Value
from opweave.graph.op import op


@dataclass(frozen=True)
class Window:
    """Each list has one entry for each spatial axis."""

    strides: Sequence[int]
    before: Sequence[int]
    after: Sequence[int]
    channels_last: bool = False
    dilations: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not len(self.strides) == len(self.before) == len(self.after):
            raise ValueError("its strides and paddings differ in length")
        if min(self.strides) < 1:
            raise ValueError(f"its strides are {list(self.strides)}, and must be positive")

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.strides, "pads": [*self.before, *self.after], "dilations": self.dilations}

    @property
    def spatial_axes(self) -> range:
        """Where the spatial axes are in the source's own layout."""
        first = 1 if self.channels_last else 2
        return range(first, first + len(self.strides))

    def enter(self, x: Value) -> Value:
        """A tensor in the source's layout, with channels first as ONNX has them."""
        rank = len(self.strides) + 2
        if x.shape is not None and x.rank != rank:
            raise ValueError(f"its input is {x}, and must have rank {rank}")
        return op.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)]) if self.channels_last else x

    def leave(self, y: Value) -> Value:
        return op.Transpose(y, perm=[0, *range(2, len(self.strides) + 2), 1]) if self.channels_last else y


def pad_spatial(x: Value, before: Sequence[int], after: Sequence[int], value: Any = 0) -> Value:
    """Pad the spatial axes of a channels-first tensor."""
    return op.Pad(x, [0, 0, *before, 0, 0, *after], value) if any(before) or any(after) else x
