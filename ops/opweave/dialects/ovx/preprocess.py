"""ovxlib's image pre-processing. A frame's bytes are read as they are, whatever quantisation it declares."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from opweave.builder.binding import Group, Site
from opweave.builder.op import op
from opweave.builder.quantization import dequantize
from opweave.dialects.ovx.conventions import IN_C, Definer, Enum, choice, in_floats, older, outermost_first
from opweave.dialects.ovx.shapes import permute
from opweave.families import resize, sizes
from opweave.families.shapes import flip, slice_by_sizes
from opweave.families.window import channels_first
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array
from opweave.kernels.images.frames import Crop, Preprocessor
from opweave.kernels.images.pixel_formats import PIXEL_FORMATS, PixelFormat

_on_frames = Definer(floats=False, quantized="stored", runs=IN_C)
_SOURCE_FORMATS = {
    "TENSOR": "",
    "IMAGE_GRAY": "gray",
    "IMAGE_RGB": "rgb",
    "IMAGE_YUV420": "yuv420",
    "IMAGE_BGRA": "bgra",
    "IMAGE_RGB888_PLANAR": "rgb_planar",
    "IMAGE_YUV444": "yuv444",
    "IMAGE_NV12": "nv12",
    "IMAGE_RGB888_PLANAR_SEP": "rgb_planar",
    "IMAGE_YUYV422": "yuyv",
    "IMAGE_UYVY422": "uyvy",
    "IMAGE_NV21": "nv21",
}


def _preprocess(*planes: Array, preprocessor: Preprocessor, source: PixelFormat, reverse: bool) -> Array:
    return preprocessor(source.channels(planes), source, reverse)


@dataclass(frozen=True, kw_only=True)
class _Framing:
    site: Site
    rect_left: int = 0
    rect_top: int = 0
    rect_width: int = 0
    rect_height: int = 0
    output_attr_size: Sequence[int] = ()
    perm: Sequence[int] = ()
    """Only PRE_PROCESS itself acts on it."""
    reverse_channel: bool = False

    def run(
        self,
        name: str,
        planes: Sequence[Value | None],
        mean: Sequence[float],
        scale: Sequence[float],
        channels_last: bool = False,
    ) -> Value:
        declared, given = self.site.result, [plane for plane in planes if plane]
        height, width = outermost_first(self.output_attr_size[channels_last:], 2)
        crop = Crop(self.rect_left, self.rect_top, self.rect_width, self.rect_height)
        dtype, count = declared.dtype or np.dtype(np.float32), 1 if name == "gray" else 3
        mean, scale = ([*each, 0, 0, 0][:count] for each in (mean, scale))
        preprocessor = Preprocessor((width, height), mean, scale, dtype, declared.quantization, crop, channels_last)
        options = {"preprocessor": preprocessor, "source": PIXEL_FORMATS[name], "reverse": self.reverse_channel}
        result = Value(dtype, ((given[0].shape or [None])[0], *preprocessor.shape), quantization=declared.quantization)
        return given[0].builder.call(Kernel(_preprocess, runs=IN_C), given, options, [result])[0]


@dataclass(frozen=True, kw_only=True)
class _Colours(_Framing):
    r_mean: float = 0
    g_mean: float = 0
    b_mean: float = 0
    r_scale: float = 0
    g_scale: float = 0
    b_scale: float = 0
    rgb_scale: float = 0
    """What graphs set before each colour had a scale of its own."""

    def convert(self, name: str, *planes: Value | None, scale: float = 0, channels_last: bool = False) -> Value:
        """Each mean and scale stays with its colour, wherever that comes out."""
        order = -1 if self.reverse_channel != PIXEL_FORMATS[name].blue_first else 1
        scales = [self.r_scale, self.g_scale, self.b_scale]
        scales = scales if any(scales) else [self.rgb_scale or scale] * 3
        return self.run(name, planes, [self.r_mean, self.g_mean, self.b_mean][::order], scales[::order], channels_last)


Framing = Annotated[_Framing, Group(_Framing)]
Colours = Annotated[_Colours, Group(_Colours)]


@_on_frames
def PRE_PROCESS_GRAY(frame: Value, *, framing: Framing, mean: float = 0, scale: float = 0) -> Value:
    return framing.run("gray", [frame], [mean], [scale])


@_on_frames
def PRE_PROCESS_RGB(frame: Value, *, colours: Colours) -> Value:
    return colours.convert("rgb", frame)


@_on_frames
def PRE_PROCESS_BGRA(frame: Value, *, colours: Colours) -> Value:
    """The planes come out B, G, R."""
    return colours.convert("bgra", frame)


@_on_frames
def PRE_PROCESS_RGB888_PLANAR(
    first: Value, *others: Value | None, colours: Colours, scale: float = 0, enable_rgb88_planar_nhwc: bool = False
) -> Value:
    return colours.convert("rgb_planar", first, *others, scale=scale, channels_last=enable_rgb88_planar_nhwc)


@_on_frames
def PRE_PROCESS_YUV420(y: Value, u: Value, v: Value, *, colours: Colours) -> Value:
    return colours.convert("yuv420", y, u, v)


@_on_frames
def PRE_PROCESS_YUV444(y: Value, u: Value, v: Value, *, colours: Colours) -> Value:
    return colours.convert("yuv444", y, u, v)


@_on_frames
def PRE_PROCESS_YUV422(frame: Value, *, colours: Colours, yuv422_type: Enum = 0) -> Value:
    # The second name is upstream's spelling of UYVY.
    kind = choice(yuv422_type, "VSI_NN_YUV_TYPE_", "YUYV422 UYUV422")
    return colours.convert("yuyv" if kind == "YUYV422" else "uyvy", frame)


@_on_frames
def PRE_PROCESS_NV12(y: Value, uv: Value, *, colours: Colours, nv_type: Enum = 0) -> Value:
    return colours.convert(choice(nv_type, "VSI_NN_YUV_TYPE_", "NV12 NV21").lower(), y, uv)


@_on_frames
def PRE_PROCESS(
    first: Value,
    *others: Value | None,
    framing: Framing,
    type: Enum = 0,
    norm_mean: Sequence[float] = (),
    norm_scale: float = 0,
    norm2_mean: Sequence[float] = (),
    norm2_scale: Sequence[float] = (),
    graph_version: Sequence[int] = (),
) -> Value:
    """Upstream does not read `norm2.mean`. Any `perm` that moves an axis makes an image channels last."""
    name = _SOURCE_FORMATS[choice(type, "VSI_NN_SOURCE_FORMAT_", " ".join(_SOURCE_FORMATS))]
    if not name:
        return permute(dequantize(first), perm=framing.perm)
    scale = [norm_scale] * 3 if older(graph_version, 1, 1, 83) or not norm2_scale else norm2_scale
    if name == "bgra":
        # Upstream hands the first entries to red, as for the other formats, although red comes out last.
        norm_mean, scale = ([*each, 0, 0, 0][2::-1] for each in (norm_mean, scale))
    return framing.run(name, [first, *others], norm_mean, scale, list(framing.perm) != sorted(framing.perm))


@in_floats
def IMAGEPROCESS(
    x: Value,
    *,
    platform_type: Enum = 0,
    crop_enable: bool = False,
    crop_start: Sequence[int] = (),
    crop_length: Sequence[int] = (),
    resize_type: Enum = 0,
    resize_length: Sequence[int] = (),
    reverse_channel: bool = False,
    mean_type: Enum = 0,
    mean_scale: float = 0,
    mean_mean_value: Sequence[float] = (),
) -> Value:
    """By upstream's shape rule, the input is planar if it is cropped or resized, and interleaved otherwise."""
    resizes = choice(resize_type, "VSI_NN_IMAGEPROCESS_RESIZE_", "NONE BILINEAR") != "NONE"
    if x.rank != 4:
        raise ValueError(f"its input is {x}, and must have rank 4")
    x = x if crop_enable or resizes else channels_first(x, 4)
    if crop_enable:
        x = slice_by_sizes(x, outermost_first(crop_start, 4), outermost_first(crop_length, 4, -1))
    if resizes:
        x = resize.resize_bilinear(x, outermost_first(resize_length, 2), "half_pixel")
    x = flip(x, [1]) if reverse_channel else x
    kind = choice(mean_type, "VSI_NN_IMAGEPROCESS_MEAN_", "NONE CHANNEL PIXEL")
    if kind != "NONE":
        mean = x.builder.constant(np.array(mean_mean_value, np.float32))
        whole_image = kind == "PIXEL" and len(mean_mean_value) > 1
        x = x - (sizes.reshape(mean, [-1, *sizes.extents(x)[2:]]) if whole_image else op.Reshape(mean, [-1, 1, 1]))
    return x * (mean_scale or 1)
