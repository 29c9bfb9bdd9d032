"""The `image_` parameters of a config: which inputs arrive as frames or pictures, and what the model wants of them."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace

from opweave import TensorSpec
from opweave.kernels.images.frames import Crop, Preprocessor
from opweave.kernels.images.pixel_formats import PIXEL_FORMATS
from opweave.model import quoted
from opweave_server.config.spec import ModelSpec
from opweave_server.tasks.pictures.inputs import ImageInput

IMAGE_PARAMETERS = tuple(
    f"image_{key}" for key in ("format", "input", "size", "crop", "mean", "scale", "channels", "layout")
)
_PICTURE = "picture"


def _named(config: ModelSpec) -> list[str]:
    return [name.strip() for name in config.parameter("image_input").split(",") if name.strip()]


def without_image_entries(config: ModelSpec) -> ModelSpec:
    """An `input` entry for an image says what clients send, so it is not held against the model."""
    if not config.parameter("image_format"):
        return config
    names = _named(config)
    return replace(config, inputs=tuple(entry for entry in config.inputs if names and entry.name not in names))


def image_inputs(config: ModelSpec, specs: Sequence[TensorSpec]) -> list[ImageInput]:
    if not config.parameter("image_format"):
        if given := [key for key in IMAGE_PARAMETERS if config.parameter(key)]:
            raise config.parameter_error(given[0], "needs image_format")
        return []
    by_name = {name: spec for spec in specs for name in (*spec.aliases, spec.name)}
    names = _named(config) or [spec.name for spec in specs if not spec.optional]
    if any(name not in by_name for name in names) or (len(names) != 1 and not _named(config)):
        raise config.parameter_error("image_input", f"must name some of {quoted([spec.name for spec in specs])}")
    return [_image_input(config, spec) for spec in dict.fromkeys(by_name[name] for name in names)]


def _numbers(config: ModelSpec, key: str, counts: Sequence[int], whole: bool = False) -> list[float]:
    """Numbers with commas or an x between them. One may be a fraction, such as 1/255."""
    if not (text := config.parameter(key).strip()):
        return []
    try:
        fractions = [[*map(float, item.split("/", 1)), 1] for item in re.split(r"[,xX]", text)]
        numbers = [top / bottom for top, bottom, *_ in fractions]
    except (ValueError, ZeroDivisionError):
        numbers = []
    if len(numbers) not in counts or not all(math.isfinite(n) and not (whole and n % 1) for n in numbers):
        amount = " or ".join(map(str, dict.fromkeys(counts)))
        raise config.parameter_error(key, f"is '{text}', not {amount}{' whole' * whole} numbers")
    return numbers


def _image_input(config: ModelSpec, spec: TensorSpec) -> ImageInput:
    name = config.choice("image_format", [_PICTURE, *PIXEL_FORMATS])
    if (
        spec.dtype is None
        or spec.dtype.kind not in "fiu"
        or (spec.shape is not None and len(spec.shape) not in (2, 3, 4))
    ):
        raise config.parameter_error("image_format", f"needs numbers of rank 2 to 4, which input '{spec.name}' is not")
    whole = (None,) * 4 if spec.shape is None else spec.shape
    # Three axes are a batch of grey images, unless they can only be one image in colour.
    dims = whole if len(whole) == 3 and 3 in whole[::2] else whole[1:]
    guess = "nhwc" if dims[-1] in (1, 3) and dims[0] not in (1, 3) else "nchw"
    last = config.choice("image_layout", ["nchw", "nhwc"], guess) == "nhwc"
    count, height, width = ((dims[2], *dims[:2]) if last else dims) if len(dims) == 3 else (1, *dims, None)[:3]
    if size := _numbers(config, "image_size", [2], whole=True):
        width, height = map(int, size)
    if width is None or height is None:
        raise config.parameter_error("image_size", f"is needed, as WIDTHxHEIGHT: input '{spec.name}' does not fix it")
    is_gray = dims[0] == width * height if len(dims) == 1 else count == 1
    channels = config.choice("image_channels", ["rgb", "bgr", "gray"], "gray" if is_gray else "rgb")
    count, source = 1 if channels == "gray" else 3, PIXEL_FORMATS.get(name)
    if count == 1 and source and source.matrix is None and name != "gray":
        raise config.parameter_error("image_format", f"is {name}, and a grey input takes gray, YUV or pictures")
    mean, scale = (
        (_numbers(config, key, [1, count]) or [default]) * count
        for key, default in (("image_mean", 0), ("image_scale", 1))
    )
    box = _numbers(config, "image_crop", [4], whole=True)
    crop = Crop(*map(int, box)) if box else None
    try:
        made = Preprocessor((width, height), mean[:count], scale[:count], spec.dtype, spec.quantization, crop, last)
    except ValueError as error:
        raise config.parameter_error("image_format", f"cannot make input '{spec.name}': {error}") from None
    shape = {1: (math.prod(made.shape),), 2: (height * count, width), 3: made.shape}[len(dims)]
    if any(own not in (None, size) for own, size in zip(dims, shape, strict=True)):
        problem = f"gives images of {list(made.shape)}, and input '{spec.name}' takes {list(dims)}"
        raise config.parameter_error("image_size" if size else "image_format", problem)
    return ImageInput(spec, source, made, channels, shape)
