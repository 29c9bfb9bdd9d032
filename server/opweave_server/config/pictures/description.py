"""What a model's own files say about pictures, in one form for all libraries, and their readers' checks."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from opweave_server.protocol.errors import shown
from opweave_server.tasks.pictures.geometry import Geometry, Size
from opweave_server.tasks.pictures.inputs import Normalization

IMAGENET_MEAN, IMAGENET_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
LETTERBOX_LEVEL = 114
_LONGEST_SIDE = 1 << 16
_MOST_LABELS = 1 << 20


class UnknownStep(ValueError):
    """A file asks for something that opweave does not do, or has a value that makes no sense."""


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a decoded picture to the model's input."""

    geometry: Geometry
    normalization: Normalization | None
    channels: str | None = None
    """rgb, bgr or gray. None leaves it to the input's shape."""


@dataclass(frozen=True)
class Postprocessing:
    """The step from the model's outputs to labels, boxes, a mask or a vector."""

    head: str
    """A value of the parameter `image_head`, or empty if the files name no task that opweave has."""
    labels: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Fields of that head which differ from its defaults."""


@dataclass(frozen=True)
class Description:
    """The steps before and after the model. Where the files do not give one, a string with the reason replaces it."""

    source: str = ""
    """The file that has the steps before the model."""
    before: Preprocessing | str | None = None
    after: Postprocessing | str | None = None


def side(value: Any) -> int:
    """Check that a value is a height or a width in pixels."""
    if type(value) not in (int, float) or not 1 <= value <= _LONGEST_SIDE or value % 1:
        raise UnknownStep(f"{shown(value)} is not a number of pixels from 1 to {_LONGEST_SIDE}")
    return int(value)


def size_of(value: Any) -> Size:
    """Read a size that is given as [height, width], or as one number for both."""
    height, width = value if isinstance(value, list | tuple) else (value, value)
    return side(width), side(height)


def number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise UnknownStep(f"{shown(value)} is not a number")
    return float(value)


def numbers(value: Any) -> tuple[float, ...]:
    """One number for all channels, or one for each."""
    return tuple(map(number, value if isinstance(value, list | tuple) else [value]))


def fraction(text: str) -> float:
    """A number that may be written as a fraction, such as 1/255."""
    top, slash, bottom = text.partition("/")
    return number(float(top) / float(bottom) if slash else float(top))


def labels_of(names: Any) -> tuple[str, ...]:
    """Read labels from a list, or from a map whose keys are class numbers, as integers or as text."""
    by_index = {int(key): name for key, name in names.items()} if isinstance(names, dict) else dict(enumerate(names))
    if isinstance(names, str) or not all(isinstance(name, str | int | float) for name in by_index.values()):
        raise UnknownStep("the labels are not a list or a map of names")
    if not all(0 <= index < _MOST_LABELS for index in by_index):
        raise UnknownStep(f"a label's number is not from 0 to {_MOST_LABELS}")
    return tuple(str(by_index.get(index, "")) for index in range(max(by_index, default=-1) + 1))
