"""The attributes that ovxlib's convolutions and pools share. Lists are [w, h, d], and pads come in such pairs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from opweave.builder.binding import Group
from opweave.builder.op import op
from opweave.dialects.ovx.conventions import Enum, choice, outermost_first
from opweave.families import sizes
from opweave.families.shapes import mirror_pad, pad
from opweave.families.sizes import Size
from opweave.families.window import Window
from opweave.graph.ir import Value


@dataclass(frozen=True, kw_only=True)
class Geometry:
    ksize: Any = 0
    stride: Any = 0
    pad: Any = 0
    dilation: Any = 0
    pad_type: Enum = 0

    def size(self, rank: int) -> list[int]:
        size = outermost_first(self.ksize, rank)
        if min(size) < 1:
            raise ValueError(f"its ksize is {size[::-1]}, and must be positive")
        return size

    def window(self, x: Value, size: Sequence[int]) -> Window:
        rank, kind = len(size), choice(self.pad_type, "VSI_NN_PAD_", "AUTO VALID SAME")
        pads, gaps = outermost_first(self.pad, 2 * rank), outermost_first(self.dilation, rank, 1)
        strides = outermost_first(self.stride, rank, 1)
        window = Window(strides, pads[1::2], pads[::2], dilations=gaps if set(gaps) != {1} else None)
        if kind == "SAME":
            return window.same(window.lengths(x), size)
        return window.unpadded() if kind == "VALID" else window


Sliding = Annotated[Geometry, Group(Geometry)]


def rounded(window: Window, x: Value, size: Sequence[int], round_type: Enum) -> Window:
    """With ROUND_CEIL, padded so that a last, partial window counts too, even if it holds only padding."""
    if choice(round_type, "VSI_NN_ROUND_", "CEIL FLOOR") == "FLOOR":
        return window
    after = []
    for length, stride, span, front, back in zip(
        window.lengths(x), window.strides, window.spans(size), window.before, window.after, strict=True
    ):
        room = length + front + back - span
        after.append(back if stride == 1 else back + sizes.quotient_up(room, stride) * stride - room)
    return replace(window, after=after)


def pad_mode_of(mode: Enum) -> str:
    return choice(mode, "VSI_NN_PAD_MODE_", "CONSTANT REPLICATE SYMMETRIC REFLECT")


def padded(x: Value, before: Sequence[Size], after: Sequence[Size], mode: Enum, value: Any = None) -> Value:
    kind = pad_mode_of(mode)
    if kind == "REPLICATE":
        return op.Pad(x, sizes.vector(x, [*before, *after]), mode="edge")
    return pad(x, before, after, value) if kind == "CONSTANT" else mirror_pad(x, before, after, kind == "SYMMETRIC")
