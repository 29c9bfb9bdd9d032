"""The `image_` parameters, which override what a model's own files say about pictures."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from opweave.kernels import PIXEL_FORMATS, Crop
from opweave_server.config.pictures.description import fraction
from opweave_server.config.pictures.heads import HEADS
from opweave_server.config.spec import ModelSpec
from opweave_server.tasks.pictures.geometry import Size
from opweave_server.tasks.pictures.resampling import FILTERS

PICTURE = "picture"
_CHOICES = {
    "format": [PICTURE, *PIXEL_FORMATS],
    "range": ["video", "full"],
    "resize": ["stretch", "crop", "letterbox"],
    "filter": FILTERS,
    "channels": ["rgb", "bgr", "gray"],
    "layout": ["nchw", "nhwc"],
    "head": list(HEADS),
}
IMAGE_PARAMETERS = tuple(
    f"image_{key}" for key in (*_CHOICES, "input", "size", "crop", "crop_pct", "mean", "scale", "labels")
)


@dataclass(frozen=True)
class ImageParameters:
    """Each parameter without its prefix. One that is not set is empty or None."""

    format: str
    range: str
    resize: str
    filter: str
    channels: str
    layout: str
    head: str
    input: tuple[str, ...]
    size: Size | None
    crop: Crop | None
    crop_pct: float | None
    mean: tuple[float, ...]
    scale: tuple[float, ...]
    labels: tuple[str, ...]

    @property
    def are_set(self) -> bool:
        return any(vars(self).values())

    @property
    def describe_all(self) -> bool:
        """Whether the parameters give all of the preprocessing, so that none comes from the model's files."""
        return bool(self.mean and self.scale and (self.size or self.resize))


def image_parameters(config: ModelSpec) -> ImageParameters:
    choices = {
        key: config.choice(f"image_{key}", options) if config.parameter(f"image_{key}") else ""
        for key, options in _CHOICES.items()
    }
    size, box = (list(map(int, _numbers(config, key, [n], True))) for key, n in (("image_size", 2), ("image_crop", 4)))
    if size and min(size) < 1:
        raise config.parameter_error("image_size", f"is {size[0]}x{size[1]}, which has no pixels")
    crop_pct = next(iter(_numbers(config, "image_crop_pct", [1])), None)
    if crop_pct is not None and (choices["resize"] != "crop" or not 0.01 <= crop_pct <= 1):
        raise config.parameter_error("image_crop_pct", "must be from 0.01 to 1, and needs image_resize to be crop")
    if choices["range"] and (choices["format"] not in PIXEL_FORMATS or PIXEL_FORMATS[choices["format"]].matrix is None):
        raise config.parameter_error("image_range", "needs an image_format of YUV frames")
    return ImageParameters(
        **choices,
        input=_listed(config, "image_input"),
        size=(size[0], size[1]) if size else None,
        crop=Crop(*box) if box else None,
        crop_pct=crop_pct,
        mean=_numbers(config, "image_mean", [1, 3]),
        scale=_numbers(config, "image_scale", [1, 3]),
        labels=_listed(config, "image_labels"),
    )


def without_image_entries(config: ModelSpec) -> ModelSpec:
    """Drop the `input` entries of images. They describe what clients send, and need not match the model's inputs."""
    if not config.parameter("image_format"):
        return config
    names = _listed(config, "image_input")
    return replace(config, inputs=tuple(entry for entry in config.inputs if names and entry.name not in names))


def _listed(config: ModelSpec, key: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in config.parameter(key).split(",") if item.strip())


def _numbers(config: ModelSpec, key: str, counts: Sequence[int], whole: bool = False) -> tuple[float, ...]:
    """Numbers with commas or an x between them. One may be a fraction, such as 1/255."""
    if not (text := config.parameter(key).strip()):
        return ()
    try:
        numbers = tuple(map(fraction, re.split(r"[,xX]", text)))
    except (ValueError, ZeroDivisionError):
        numbers = ()
    if len(numbers) not in counts or (whole and any(each % 1 for each in numbers)):
        amount = " or ".join(map(str, counts))
        raise config.parameter_error(key, f"is '{text}', not {amount}{' whole' * whole} numbers")
    return numbers
