"""How a window slides over an image, for convolution and pooling alike."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweave.builder.op import op
from opweave.families import sizes
from opweave.families.shapes import pad
from opweave.families.sizes import Size
from opweave.graph.ir import Value


@dataclass(frozen=True)
class Window:
    """The strides, padding, dilations and layout of a sliding window. Each list has an entry for each spatial axis."""

    strides: Sequence[int]
    before: Sequence[Size]
    after: Sequence[Size]
    channels_last: bool = False
    dilations: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not len(self.strides) == len(self.before) == len(self.after):
            raise ValueError("its strides and paddings differ in length")
        if min(self.strides) < 1:
            raise ValueError(f"its strides are {list(self.strides)}, and must be positive")
        if self.dilations and min(self.dilations) < 1:
            raise ValueError(f"its dilations are {list(self.dilations)}, and must be positive")

    @property
    def pads(self) -> list[int] | None:
        """The padding as ONNX's `pads` attribute, or None if it depends on a size that is only known at run time."""
        return sizes.known([*self.before, *self.after])

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.strides, "pads": self.pads, "dilations": self.dilations}

    @property
    def spatial_axes(self) -> range:
        """Where the spatial axes are in the source's own layout."""
        first = 1 if self.channels_last else 2
        return range(first, first + len(self.strides))

    def spans(self, size: Sequence[int]) -> list[int]:
        """How far a window of this size reaches, with its gaps."""
        return [(n - 1) * gap + 1 for n, gap in zip(size, self.dilations or [1] * len(size), strict=True)]

    def unpadded(self) -> "Window":
        return replace(self, before=[0] * len(self.strides), after=[0] * len(self.strides))

    def same(self, lengths: Sequence[Size], size: Sequence[int]) -> "Window":
        """Padded so that an image of these lengths gives ceil(length / stride) cells. An odd cell goes last."""
        totals = [
            span - 1 if stride == 1 else sizes.larger((sizes.quotient_up(n, stride) - 1) * stride + span - n, 0)
            for n, stride, span in zip(lengths, self.strides, self.spans(size), strict=True)
        ]
        before = [sizes.quotient(total, 2) for total in totals]
        return replace(self, before=before, after=[total - n for total, n in zip(totals, before, strict=True)])

    def lengths(self, x: Value) -> list[Size]:
        return [sizes.extent(x, axis) for axis in self.spatial_axes]

    def enter(self, x: Value) -> Value:
        """A tensor in the source's layout, with channels first as ONNX has them."""
        rank = len(self.strides) + 2
        if x.shape is not None and x.rank != rank:
            raise ValueError(f"its input is {x}, and must have rank {rank}")
        return channels_first(x, rank) if self.channels_last else x

    def leave(self, y: Value) -> Value:
        return channels_last(y, len(self.strides) + 2) if self.channels_last else y


def channels_first(x: Value, rank: int) -> Value:
    return op.Transpose(x, perm=[0, rank - 1, *range(1, rank - 1)])


def channels_last(x: Value, rank: int) -> Value:
    return op.Transpose(x, perm=[0, *range(2, rank), 1])


def pad_spatial(x: Value, before: Sequence[Size], after: Sequence[Size], value: Any = None) -> Value:
    """Pad the spatial axes of a channels-first tensor."""
    return pad(x, [0, 0, *before], [0, 0, *after], value)
