"""Chooses the steps from a picture to one input's tensor. The `image_` parameters override the model's files."""

import math
from dataclasses import replace

import numpy as np

from opweave import TensorSpec
from opweave.kernels import PIXEL_FORMATS
from opweave_server.config.pictures.description import LETTERBOX_LEVEL, Description, Preprocessing
from opweave_server.config.pictures.layout import Layout
from opweave_server.config.pictures.parameters import ImageParameters
from opweave_server.tasks.pictures.geometry import Canvas, Geometry, KeepRatio, ShortSide, Size, Stretch
from opweave_server.tasks.pictures.inputs import ImageInput, Normalization, preprocessor
from opweave_server.tasks.pictures.resampling import OPENCV_LINEAR


class Undecided(Exception):
    """The files and parameters do not settle a step, or settle it in a way that the model cannot take."""

    def __init__(self, parameter: str, problem: str) -> None:
        super().__init__(f"{parameter} {problem}")
        self.parameter, self.problem = parameter, problem


def image_input(given: ImageParameters, described: Description, spec: TensorSpec, layout: Layout) -> ImageInput:
    own = None if given.describe_all else described.before
    if isinstance(own, str):
        if not (given.mean and given.scale and given.format):
            missing = "image_scale" if given.mean else "image_mean"
            needed = "image_resize" if given.mean and given.scale else missing
            raise Undecided(needed, f"is needed, because {own}. Set image_mean, image_scale and image_resize")
        own = None
    source = PIXEL_FORMATS[given.format].in_range(given.range == "full") if given.format in PIXEL_FORMATS else None
    geometry = _geometry(given, own, spec, layout)
    size = geometry.fixed_size
    is_gray = size and layout.dims[0] == math.prod(size) if len(layout.dims) == 1 else layout.depth == 1
    channels = given.channels or ("gray" if is_gray else (own and own.channels) or "rgb")
    if channels == "gray" and source and source.matrix is None and source.name != "gray":
        raise Undecided("image_format", f"is {source.name}, and a grey input takes gray, YUV or pictures")
    normalization = _normalization(given, own, spec)
    image = ImageInput(
        spec, source, geometry, normalization, channels, layout.channels_last, len(layout.dims), given.crop, own is None
    )
    _check(image, given, layout)
    return image


def _geometry(given: ImageParameters, own: Preprocessing | None, spec: TensorSpec, layout: Layout) -> Geometry:
    filter = given.filter or (own.geometry.filter if own else OPENCV_LINEAR if given.format else "bilinear")
    if own and not (given.size or given.resize):
        geometry = replace(own.geometry, filter=filter)
    elif own and given.size and not given.resize and own.geometry.canvas and own.geometry.canvas.size:
        geometry = replace(_at_size(own.geometry, own.geometry.canvas, given.size), filter=filter)
    elif size := given.size or layout.size or (own.geometry.fixed_size if own else None):
        geometry = _geometry_to(size, given, filter)
    else:
        raise Undecided("image_size", f"is needed, as WIDTHxHEIGHT: input '{spec.name}' does not fix it")
    if given.format in PIXEL_FORMATS and isinstance(geometry.resize, Stretch) and not (given.filter or geometry.canvas):
        # Only this filter lets the kernel convert and resize a frame in one pass.
        return replace(geometry, filter=OPENCV_LINEAR)
    return geometry


def _at_size(own: Geometry, canvas: Canvas, size: Size) -> Geometry:
    """The crop or the padding that the files ask for, in the same proportions at another size."""
    resize, (old_width, old_height) = own.resize, canvas.size or size
    if resize and size != canvas.size:
        before = (resize.length, resize.length) if isinstance(resize, ShortSide) else resize.size
        scaled = max(before[0] * size[0] // old_width, 1), max(before[1] * size[1] // old_height, 1)
        if not isinstance(resize, ShortSide):
            resize = replace(resize, size=scaled)
        elif resize.longest:
            resize = KeepRatio(size)
        else:
            resize = ShortSide(scaled[0]) if scaled[0] == scaled[1] else KeepRatio(scaled, covers=True)
    return replace(own, resize=resize, canvas=replace(canvas, size=size))


def _geometry_to(size: Size, given: ImageParameters, filter: str) -> Geometry:
    if given.resize == "letterbox":
        return Geometry(KeepRatio(size), filter, Canvas(size, fill=(LETTERBOX_LEVEL,)))
    if given.resize == "crop":
        width, height = (int(side / (given.crop_pct or 1)) for side in size)
        resize = ShortSide(width) if width == height else KeepRatio((width, height), covers=True)
        return Geometry(resize, filter, Canvas(size, rounding=round))
    return Geometry(Stretch(size), filter)


def _normalization(given: ImageParameters, own: Preprocessing | None, spec: TensorSpec) -> Normalization:
    known = own.normalization if own else None
    if known is None and not (given.mean or given.scale):
        if spec.dtype == np.uint8:
            return Normalization((0,), (1,), is_stored=True)
        if spec.dtype == np.int8 and spec.quantization:
            return Normalization((128,), (1,), is_stored=True)
    if known is None and given.format:
        known = Normalization((0,), (1,))
    mean, scale = given.mean or (known.mean if known else ()), given.scale or (known.scale if known else ())
    if not mean or not scale:
        problem = f"no file says how the levels of input '{spec.name}' are normalised. Set image_mean and image_scale"
        raise Undecided("image_scale" if mean else "image_mean", f"is needed, because {problem}")
    is_whole = np.dtype(spec.dtype).kind in "iu" and not spec.quantization
    if is_whole and not given.scale and any(each % 1 for each in scale):
        problem = f"the model's files give fractions and input '{spec.name}' takes integers"
        raise Undecided("image_scale", f"is needed, because {problem}")
    return Normalization(mean, scale)


def _check(image: ImageInput, given: ImageParameters, layout: Layout) -> None:
    name, size, normalization = image.spec.name, image.geometry.fixed_size, image.normalization
    for key, values in ("image_mean", normalization.mean), ("image_scale", normalization.scale):
        if len(values) != image.depth and len(set(values)) != 1:
            raise Undecided(key, f"has {len(values)} numbers, and input '{name}' has {image.depth} channels")
    if size is None and (layout.size or image.rank == 1):
        problem = f"the model's files give each picture a size of its own, and input '{name}' has a fixed one"
        raise Undecided("image_resize", f"is needed, because {problem}")
    try:
        preprocessor(image, size or (1, 1), image.crop)
    except ValueError as error:
        raise Undecided("image_format", f"cannot make input '{name}': {error}") from None
    if size and any(own not in (None, made) for own, made in zip(layout.dims, image.shape(size), strict=True)):
        problem = f"images of {list(image.shape(size))}, and input '{name}' takes {list(layout.dims)}"
        if given.size or layout.size == size:
            raise Undecided("image_size" if given.size else "image_channels", f"gives {problem}")
        raise Undecided("image_size", f"is needed, because the model's files give {problem}")
