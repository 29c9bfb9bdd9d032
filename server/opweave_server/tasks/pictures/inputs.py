"""Turns camera frames and pictures into the tensor that a model takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from opweave import TensorSpec
from opweave.graph.types import Array
from opweave.kernels.images.frames import Preprocessor
from opweave.kernels.images.pixel_formats import PIXEL_FORMATS, PixelFormat
from opweave_server.protocol.binary import as_bytes
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.signature import TensorInfo
from opweave_server.scheduling.pipeline import Answers
from opweave_server.tasks.pictures.decoding import decode_picture

MOST_RESULT_BYTES = 1 << 30


@dataclass(frozen=True)
class ImageInput:
    spec: TensorSpec
    """What the model takes."""
    source: PixelFormat | None
    """None for pictures."""
    preprocessor: Preprocessor
    channels: str
    """rgb, bgr or gray."""
    shape: tuple[int, ...]
    """Of one image in the model, which may have flattened it."""

    @property
    def info(self) -> TensorInfo:
        if self.source is None:
            return TensorInfo(self.spec.name, "BYTES", None, aliases=self.spec.aliases)
        return TensorInfo(self.spec.name, "UINT8", (None, *self.source.shape), aliases=self.spec.aliases)

    def tensor(self, given: Array) -> Array:
        count = len(given) if self.source else given.size
        has_rows = self.spec.dims is None or len(self.spec.dims) > len(self.shape)
        shape = (count, *self.shape) if has_rows or count != 1 else self.shape
        if not count or not self.spec.fits(shape):
            raise ValueError(f"it has {count} images, and the model takes {TensorInfo('', '', self.spec.shape).dims}")
        if math.prod(shape) * np.dtype(self.spec.dtype).itemsize > MOST_RESULT_BYTES:
            raise ValueError(f"its {count} images would take more than {MOST_RESULT_BYTES} bytes once resized")
        if self.source:
            return self._resized(given, self.source).reshape(shape)
        source = PIXEL_FORMATS["gray" if self.channels == "gray" else "rgb"]
        pictures = (decode_picture(as_bytes(item), self.channels == "gray", over_white=True) for item in given.flat)
        images = [self._resized(np.asarray(picture)[None], source) for picture in pictures]
        return (images[0] if count == 1 else np.concatenate(images)).reshape(shape)

    def _resized(self, frames: Array, source: PixelFormat) -> Array:
        channels = source.channels([frames])
        if self.channels == "gray":
            return self.preprocessor(channels[:1], PIXEL_FORMATS["gray"])
        channels = [*channels] * (3 // len(channels))
        return self.preprocessor(channels, source, reverse=source.blue_first != (self.channels == "bgr"))


def prepare_images(images: Sequence[ImageInput], inputs: Answers) -> dict[str, Array]:
    prepared = dict(inputs)
    for image in images:
        try:
            prepared[image.spec.name] = image.tensor(inputs[image.spec.name])
        except (ValueError, BadRequest) as error:
            raise BadRequest(f"input '{image.spec.name}': {error}") from None
    return prepared
