"""Where a picture lands in a model's input: the size that it is resized to, and the crop or padding that follows.

Libraries round these sizes differently, and one pixel of difference shifts the whole picture, so each rule is kept.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opweave import Array
from opweave.kernels import Crop

Size = tuple[int, int]
"""Width and height."""


class Resized(NamedTuple):
    size: Size
    ratios: tuple[float, float]
    """The factors on x and y, as the library reports them. Rounding can make `size` differ by half a pixel."""


def _resized_to(size: Size, original: Size) -> Resized:
    width, height = max(size[0], 1), max(size[1], 1)
    return Resized((width, height), (width / original[0], height / original[1]))


@dataclass(frozen=True)
class Stretch:
    size: Size

    def __call__(self, original: Size) -> Resized:
        return _resized_to(self.size, original)

    def __str__(self) -> str:
        return f"stretched to {format_size(self.size)}"


@dataclass(frozen=True)
class ShortSide:
    """The rule of torchvision and transformers, which round the long side down."""

    length: int
    longest: int | None = None
    """A limit on the long side, which outranks `length`."""
    multiple: int = 1
    """Both sides are then rounded down to a multiple of this."""

    def __call__(self, original: Size) -> Resized:
        short, long = sorted(original)
        wanted = self.longest * short / long if self.longest and long / short * self.length > self.longest else None
        length = self.length if wanted is None else round(wanted)
        sides = (short, long) if length == short else (length, int((wanted or length) * long / short))
        width, height = sides if original[0] < original[1] else sides[::-1]
        return _resized_to((width - width % self.multiple, height - height % self.multiple), original)

    def __str__(self) -> str:
        return f"short side to {self.length}" + (f", long side at most {self.longest}" if self.longest else "")


@dataclass(frozen=True)
class KeepRatio:
    """Scales both sides by one factor, so that the picture just fits in `size`, or just covers it."""

    size: Size
    covers: bool = False
    rounding: Callable[[float], int] = round
    turns: bool = False
    """Whether `size` turns with the picture, so that its larger number limits the long side, as in Paddle."""

    def __call__(self, original: Size) -> Resized:
        limits, sides = (sorted(self.size), sorted(original)) if self.turns else (self.size, original)
        ratio = (max if self.covers else min)(limits[0] / sides[0], limits[1] / sides[1])
        width, height = (max(self.rounding(side * ratio), 1) for side in original)
        return Resized((width, height), (ratio, ratio))

    def __str__(self) -> str:
        return f"scaled to {'cover' if self.covers else 'fit'} {format_size(self.size)}"


@dataclass(frozen=True)
class Canvas:
    """What the resized picture is laid on. It crops a larger picture and pads a smaller one."""

    size: Size | None = None
    multiple: int = 1
    """Without `size`, the picture's own size is rounded up to a multiple of this."""
    centred: bool = True
    """Otherwise the picture is at the top left."""
    fill: tuple[float, ...] | None = (0,)
    """The padding's level from 0 to 255, for all channels or for each. None pads with 0 after normalisation."""
    rounding: Callable[[float], int] = int
    """How half of an odd margin becomes the start of a crop. torchvision rounds it to the even number."""

    def size_for(self, resized: Size) -> Size:
        return self.size or (resized[0] + -resized[0] % self.multiple, resized[1] + -resized[1] % self.multiple)

    def offset(self, side: int, own: int) -> int:
        if not self.centred:
            return 0
        return (own - side) // 2 if own >= side else -self.rounding((side - own) / 2)

    def __str__(self) -> str:
        size = format_size(self.size) if self.size else f"a multiple of {self.multiple}"
        return f"centred in {size}" if self.centred else f"padded to {size}"


class Placement(NamedTuple):
    """How one picture went into the model, which is what takes the model's coordinates back to the picture's."""

    original: Size
    source: Crop
    """The part of the original that was used."""
    resized: Resized
    canvas: Size
    offset: tuple[int, int]
    """Of the resized picture's top left corner on the canvas. It is negative where the picture is cropped."""

    @property
    def visible(self) -> Crop:
        """The part of the canvas that the picture covers."""
        left, top = (max(start, 0) for start in self.offset)
        right, bottom = (min(self.offset[at] + self.resized.size[at], self.canvas[at]) for at in (0, 1))
        return Crop(left, top, right - left, bottom - top)

    def from_canvas(self, corners: Array) -> Array:
        """Boxes [n, 4] of x0, y0, x1 and y1, from the model's input pixels to those of `source`."""
        return np.asarray((corners - self.offset * 2) / (self.resized.ratios * 2))


@dataclass(frozen=True)
class Geometry:
    resize: Stretch | ShortSide | KeepRatio | None
    filter: str
    """One of `resampling.FILTERS`."""
    canvas: Canvas | None = None

    @property
    def fixed_size(self) -> Size | None:
        """The size of every result, unless it depends on the picture."""
        if self.canvas and self.canvas.size:
            return self.canvas.size
        return self.place(self.resize.size).canvas if isinstance(self.resize, Stretch) else None

    def place(self, original: Size, source: Crop | None = None) -> Placement:
        source = source or Crop(0, 0, *original)
        size = source.width, source.height
        resized = self.resize(size) if self.resize else _resized_to(size, size)
        canvas = self.canvas or Canvas()
        own = canvas.size_for(resized.size)
        offset = canvas.offset(resized.size[0], own[0]), canvas.offset(resized.size[1], own[1])
        return Placement(original, source, resized, own, offset)

    def __str__(self) -> str:
        resize = f"{self.resize} ({self.filter})" if self.resize else "not resized"
        return f"{resize}, {self.canvas}" if self.canvas else resize


def format_size(size: Size) -> str:
    return f"{size[0]}x{size[1]}"
