"""What a model file says about itself, apart from its graph."""

from collections.abc import Mapping
from typing import NamedTuple


class BoxLayout(NamedTuple):
    order: tuple[int, ...]
    type: int
    in_pixels: bool


class ScoreCalibration(NamedTuple):
    transform: int
    default_score: float
    lines: tuple[str, ...]
    """One for each class."""


class TensorMetadata(NamedTuple):
    tensor: str
    """The name of the tensor that it describes."""
    name: str
    """The metadata's own name for it, such as `location`."""
    is_image: bool
    default_size: tuple[int, int] | None
    boxes: BoxLayout | None
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    threshold: float | None
    calibration: ScoreCalibration | None
    labels: tuple[str, ...]


class Metadata:
    """The metadata inside one model file. A format overrides the parts that it can hold, and the rest is empty."""

    def __init__(self, properties: Mapping[str, str] = {}) -> None:
        self.properties = properties
        """Free-form keys and values, such as ONNX's `metadata_props`."""

    def inputs(self) -> list[TensorMetadata]:
        return []

    def outputs(self) -> list[TensorMetadata]:
        return []

    def attachment(self, name: str) -> bytes | None:
        """The file of this name that is packed with the model, or else the first such file."""
        return None
