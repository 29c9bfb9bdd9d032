"""Turns pictures and camera frames into the tensors that a model takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from opweave import Array, TensorSpec
from opweave.kernels import PIXEL_FORMATS, Channels, Crop, PixelFormat, Preprocessor, checked_crop, stored
from opweave_server.protocol.binary import as_bytes
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.signature import TensorInfo
from opweave_server.tasks.pictures.decoding import decode_picture
from opweave_server.tasks.pictures.geometry import Geometry, Placement, Size, format_size
from opweave_server.tasks.pictures.resampling import OPENCV_LINEAR, resample, resampling_bytes, steps_by_ratio

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_RESULT_BYTES = 1 << 30


@dataclass(frozen=True)
class Normalization:
    """A level from 0 to 255 becomes (level - mean) * scale. Each has one number, or one for each channel."""

    mean: tuple[float, ...]
    scale: tuple[float, ...]
    is_stored: bool = False
    """Whether the result is already the integer that a quantised input stores, rather than a real number."""

    @classmethod
    def of(cls, mean: Sequence[float], deviation: Sequence[float], rescale: float = 1) -> "Normalization":
        """For the usual form, (level * rescale - mean) / deviation."""
        return cls(tuple(each / rescale for each in mean), tuple(rescale / each for each in deviation))

    def __str__(self) -> str:
        if self.is_stored:
            return "levels as the stored integers"
        mean, scale = (",".join(f"{each:.5g}" for each in dict.fromkeys(side)) for side in (self.mean, self.scale))
        return f"mean {mean}, scale {scale}"


@dataclass(frozen=True, eq=False)
class ImageInput:
    """One input of a model that arrives as pictures or frames, and the steps that make its tensor."""

    spec: TensorSpec
    """What the model takes."""
    source: PixelFormat | None
    """None for pictures."""
    geometry: Geometry
    normalization: Normalization
    channels: str
    """rgb, bgr or gray."""
    channels_last: bool
    rank: int
    """Of one image in the model: 3, or 2 without the channel axis, or 1 if it is flattened."""
    crop: Crop | None = None
    over_white: bool = True

    @property
    def info(self) -> TensorInfo:
        """The input as clients send it."""
        if self.source is None:
            return TensorInfo(self.spec.name, "BYTES", None, aliases=self.spec.aliases)
        return TensorInfo(self.spec.name, "UINT8", (None, *self.source.shape), aliases=self.spec.aliases)

    @property
    def depth(self) -> int:
        return 1 if self.channels == "gray" else 3

    def shape(self, size: Size) -> tuple[int, ...]:
        """Of one image of this size in the model."""
        (width, height), depth = size, self.depth
        whole = (height, width, depth) if self.channels_last else (depth, height, width)
        return {1: (math.prod(whole),), 2: (height * depth, width), 3: whole}[self.rank]

    def tensor(self, given: Array, memory: MemoryAccount) -> tuple[Array, list[Placement]]:
        """The model's input for a request's pictures or frames, and where each of them went."""
        count = len(given) if self.source else given.size
        if size := self.geometry.fixed_size:
            self._checked_shape(count, size)
        elif not count:
            raise ValueError("it has 0 images")
        with memory.loan() as reserve:
            if self.source:
                channels = self.source.channels([given])
                placements = [self._placed((channels[0].shape[2], channels[0].shape[1]), count)] * count
                reserve(2 * count * self._bytes(placements[0]), "the resized frames")
                return self._joined(self._from_frames(channels, self.source, placements[0]), placements)
            images: list[Array] = []
            placements = []
            for item in given.flat:
                image, placement = self._from_file(as_bytes(item), count, memory)
                images.append(image)
                placements.append(placement)
                # Joining them makes a second copy.
                reserve(2 * len(images) * image.nbytes, "the resized pictures")
            return self._joined(images, placements)

    def _bytes(self, placement: Placement) -> int:
        return math.prod(self.shape(placement.canvas)) * np.dtype(self.spec.dtype).itemsize

    def _from_file(self, content: bytes, count: int, memory: MemoryAccount) -> tuple[Array, Placement]:
        with memory.loan() as reserve, memory.loan() as reserve_result:
            picture = decode_picture(content, self.depth == 1, self.over_white, reserve)
            placement = self._placed(picture.size, count)
            resizing = f"resizing a picture of {format_size(picture.size)}"
            if not self._kernel_resizes(placement):
                reserve(resampling_bytes(placement, self.geometry), resizing)
            reserve_result(2 * self._bytes(placement), resizing)
            return self._from_picture(picture, placement), placement

    def _joined(self, images: Sequence[Array], placements: list[Placement]) -> tuple[Array, list[Placement]]:
        if len(sizes := dict.fromkeys(placement.canvas for placement in placements)) > 1:
            listed = " and ".join(map(format_size, list(sizes)[:2]))
            raise ValueError(f"its pictures are {listed} once resized, so each needs a request of its own")
        joined = images[0] if len(images) == 1 else np.concatenate(images)
        return joined.reshape(self._checked_shape(len(placements), placements[0].canvas)), placements

    def _checked_shape(self, count: int, size: Size) -> tuple[int, ...]:
        has_rows = self.spec.dims is None or len(self.spec.dims) > self.rank
        shape = (count, *self.shape(size)) if has_rows or count != 1 else self.shape(size)
        if not count or not self.spec.fits(shape):
            takes = TensorInfo("", "", self.spec.shape).dims
            raise ValueError(f"it has {count} images, {format_size(size)} once resized, and the model takes {takes}")
        if math.prod(shape) * np.dtype(self.spec.dtype).itemsize > MOST_RESULT_BYTES:
            raise ValueError(f"its {count} images would take more than {MOST_RESULT_BYTES} bytes once resized")
        return shape

    def _placed(self, size: Size, count: int) -> Placement:
        placement = self.geometry.place(size, checked_crop(self.crop, *size))
        self._checked_shape(count, placement.canvas)
        return placement

    def _kernel_resizes(self, placement: Placement) -> bool:
        """Whether the frame kernel can crop, resize and normalise in its one pass."""
        is_whole = placement.visible[2:] == placement.resized.size
        return self.geometry.filter == OPENCV_LINEAR and is_whole and not steps_by_ratio(self.geometry)

    def _from_frames(self, channels: Channels, source: PixelFormat, placement: Placement) -> list[Array]:
        if self._kernel_resizes(placement):
            return [self._on_canvas(self._normalized(channels, source, placement, self.crop), placement)]
        frames = ([plane[at : at + 1] for plane in channels] for at in range(len(channels[0])))
        return [self._from_picture(self._as_picture(frame, source), placement) for frame in frames]

    def _as_picture(self, channels: Channels, source: PixelFormat) -> "Image":
        from PIL import Image

        if self.depth == 1 or len(channels) == 1:
            return Image.fromarray(channels[0][0])
        _, height, width = channels[0].shape
        to_rgb = Preprocessor((width, height), [0] * 3, [1] * 3, np.dtype(np.uint8), channels_last=True)
        return Image.fromarray(to_rgb(channels, source, reverse=source.blue_first)[0])

    def _from_picture(self, picture: "Image", placement: Placement) -> Array:
        if self._kernel_resizes(placement):
            levels, crop = np.asarray(picture), self.crop
        else:
            left, top, width, height = placement.source
            part = picture.crop((left, top, left + width, top + height)) if self.crop else picture
            levels, crop = resample(part, placement, self.geometry), None
        source = PIXEL_FORMATS["gray" if levels.ndim == 2 else "rgb"]
        return self._on_canvas(self._normalized(source.channels([levels[None]]), source, placement, crop), placement)

    def _normalized(self, channels: Channels, source: PixelFormat, placement: Placement, crop: Crop | None) -> Array:
        run = preprocessor(self, (placement.visible.width, placement.visible.height), crop)
        if self.depth == 1:
            return run(channels[:1], PIXEL_FORMATS["gray"])
        return run([*channels] * (3 // len(channels)), source, reverse=source.blue_first != (self.channels == "bgr"))

    def _on_canvas(self, images: Array, placement: Placement) -> Array:
        (width, height), visible, canvas = placement.canvas, placement.visible, self.geometry.canvas
        if canvas is None or visible[2:] == placement.canvas:
            return images
        normalization, padding = self.normalization, np.zeros((self.depth, 1), np.float32)
        if canvas.fill is not None:
            padding[:, 0] = np.subtract(canvas.fill, normalization.mean) * normalization.scale
        fill = stored(padding, images.dtype, None if normalization.is_stored else self.spec.quantization)
        shape = (height, width, self.depth) if self.channels_last else (self.depth, height, width)
        padded = np.empty((len(images), *shape), images.dtype)
        planes, inner = (each.transpose(0, 3, 1, 2) if self.channels_last else each for each in (padded, images))
        planes[...] = fill[..., None]
        planes[..., visible.top : visible.top + visible.height, visible.left : visible.left + visible.width] = inner
        return padded

    def __str__(self) -> str:
        crop = f"{format_size(self.crop[2:])} at {self.crop.left},{self.crop.top}, " if self.crop else ""
        return f"{crop}{self.geometry}, {self.channels}, {self.normalization}"


@lru_cache(64)
def preprocessor(image: ImageInput, size: Size, crop: Crop | None) -> Preprocessor:
    """The frame kernel, set up to give an input's images at one size."""
    normalization, spec = image.normalization, image.spec
    mean, scale = ((side * image.depth)[: image.depth] for side in (normalization.mean, normalization.scale))
    quantization = None if normalization.is_stored else spec.quantization
    return Preprocessor(size, mean, scale, np.dtype(spec.dtype), quantization, crop, image.channels_last)


def _pixel_mask(placement: Placement) -> Array:
    mask, (left, top, width, height) = np.zeros(placement.canvas[::-1], bool), placement.visible
    mask[top : top + height, left : left + width] = True
    return mask


COMPANIONS: Mapping[str, Callable[[Placement], Array]] = {
    "pixel_mask": _pixel_mask,
    "scale_factor": lambda placement: np.array(placement.resized.ratios[::-1]),
    "im_shape": lambda placement: np.array(placement.resized.size[::-1]),
}
"""Further inputs that DETR and PaddleDetection take with each picture, by name."""


def _companion(spec: TensorSpec, placements: Sequence[Placement]) -> Array:
    rows = np.array([COMPANIONS[spec.name](placement) for placement in placements], spec.dtype)
    if spec.name == "pixel_mask" and not spec.fits(rows.shape) and rows.all() and len(sizes := spec.shape or ()) == 3:
        # Optimum exports DETR with a mask of 64x64, which the graph itself resizes.
        return np.ones((len(rows), *(size or 1 for size in sizes[1:])), spec.dtype)
    return rows


def prepare_images(
    images: Sequence[ImageInput], companions: Sequence[TensorSpec], inputs: Mapping[str, Array], memory: MemoryAccount
) -> tuple[dict[str, Array], list[Placement]]:
    """A request's inputs as the model takes them, and the placements of the last image input.

    A companion that the request gives is left as it is.
    """
    prepared, placements = dict(inputs), list[Placement]()
    for image in images:
        try:
            prepared[image.spec.name], placements = image.tensor(inputs[image.spec.name], memory)
        except (ValueError, BadRequest) as error:
            raise BadRequest(f"input '{image.spec.name}': {error}") from None
    return {spec.name: _companion(spec, placements) for spec in companions} | prepared, placements
