"""TensorFlow's ops on images and boxes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT32, table, tf
from opweave.families import images, resize, segments, shapes, sizes
from opweave.families.calls import call, typed
from opweave.families.window import Window, channels_first, channels_last
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType
from opweave.kernels.detection.combined import suppress_classes
from opweave.kernels.detection.nms import non_max_suppression, soft_non_max_suppression
from opweave.kernels.detection.overlaps import suppress_by_overlaps
from opweave.kernels.images import decoding, sampling

_UINT8 = np.dtype(np.uint8)

table(
    {
        "AdjustHue": lambda image, turns: images.adjust_hue(image, turns),
        "AdjustSaturation": lambda image, factor: images.adjust_saturation(image, factor),
        "DrawBoundingBoxes DrawBoundingBoxesV2": images.draw_boxes,
    },
    "numpy",
)


@tf()
def AdjustContrastv2(image: Value, factor: Value) -> Value:
    return images.adjust_contrast(image, factor)


@tf()
def ExtractImagePatches(
    x: Value, *, ksizes: Sequence[int], strides: Sequence[int], rates: Sequence[int], padding: Literal["SAME", "VALID"]
) -> Value:
    window, size = Window(strides[1:3], [0, 0], [0, 0], True, rates[1:3]), ksizes[1:3]
    return images.patches(x, size, window.same(window.lengths(x), size) if padding == "SAME" else window)


def _new_size(size: Value) -> list[sizes.Size]:
    return sizes.entries(op.Reshape(size, [2]))


@tf()
def ResizeBilinear(x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False) -> Value:
    grid: resize.Grid = "align_corners" if align_corners else "half_pixel" if half_pixel_centers else "asymmetric"
    return channels_last(resize.resize_bilinear(channels_first(cast(x, np.float32), 4), _new_size(size), grid), 4)


@tf()
def ResizeNearestNeighbor(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> Value:
    y = resize.resize_nearest(channels_first(x, 4), _new_size(size), align_corners, half_pixel_centers)
    return channels_last(y, 4)


def _resampled(kernel: Callable[..., Array], x: Value, size: Value, *others: Value, **attributes: Any) -> list[Value]:
    batch, _, _, channels = x.shape or [None] * 4
    result = typed(np.float32, [batch, *_new_size(size), channels])
    return call(kernel, [x, size, *others], result, rows="n -> n", **attributes)


@tf(runs="numpy")
def ResizeBicubic(
    x: Value, size: Value, *, align_corners: bool = False, half_pixel_centers: bool = False
) -> list[Value]:
    return _resampled(sampling.resize_bicubic, x, size, align_corners=align_corners, half_pixel=half_pixel_centers)


@tf(runs="numpy")
def ResizeArea(x: Value, size: Value, *, align_corners: bool = False) -> list[Value]:
    return _resampled(sampling.resize_area, x, size, align_corners=align_corners)


@tf(runs="numpy")
def ScaleAndTranslate(
    x: Value, size: Value, scales: Value, shifts: Value, *, kernel_type: str = "lanczos3", antialias: bool = True
) -> list[Value]:
    if kernel_type.lower() not in sampling.FILTERS:
        raise ValueError(f"its kernel_type is '{kernel_type}', not one of {', '.join(sampling.FILTERS)}")
    return _resampled(
        sampling.scale_and_translate, x, size, scales, shifts, name=kernel_type.lower(), antialias=antialias
    )


@tf(runs="numpy")
def CropAndResize(
    x: Value,
    boxes: Value,
    sources: Value,
    size: Value,
    *,
    method: Literal["bilinear", "nearest"] = "bilinear",
    extrapolation_value: float = 0,
) -> list[Value]:
    result = typed(
        np.float32, [boxes.shape[0] if boxes.shape else None, *_new_size(size), x.shape[3] if x.shape else None]
    )
    inputs, nearest = [x, boxes, sources, size], method == "nearest"
    return call(sampling.crop_and_resize, inputs, result, nearest=nearest, outside=extrapolation_value)


@tf("DecodePng", "DecodeBmp", runs="numpy")
def DecodeJpeg(
    content: Value, *, channels: int = 0, ratio: Literal[1, 2, 4, 8] = 1, dtype: DType = _UINT8
) -> list[Value]:
    """Each of these ops takes a picture of any format."""
    result = typed(dtype, [None, None, channels or None])
    return call(decoding.decode, [content], result, channels=channels, dtype=dtype, ratio=ratio)


@tf(runs="numpy")
def DecodeImage(
    content: Value, *, channels: int = 0, dtype: DType = _UINT8, expand_animations: bool = True
) -> list[Value]:
    result = typed(dtype, None if expand_animations else [None, None, channels or None])
    return call(decoding.decode, [content], result, channels=channels, dtype=dtype, animated=expand_animations)


@tf(runs="numpy")
def DecodeGif(content: Value) -> Value:
    (frames,) = call(decoding.decode, [content], typed(np.uint8, None), channels=3, dtype=_UINT8, animated=True)
    return sizes.reshape(frames, [-1, sizes.size_of(frames, -3), sizes.size_of(frames, -2), 3])


@tf(runs="numpy")
def DecodeAndCropJpeg(
    content: Value, window: Value, *, channels: int = 0, ratio: Literal[1, 2, 4, 8] = 1
) -> list[Value]:
    result = typed(np.uint8, [None, None, channels or None])
    return call(decoding.decode_window, [content, window], result, channels=channels, ratio=ratio)


@tf(runs="numpy")
def ExtractJpegShape(content: Value, *, output_type: DType = INT32) -> Value:
    return cast(call(decoding.stored_shape, [content], typed(np.int64, [3]))[0], output_type)


def _suppress(
    boxes: Array, scores: Array, limit: Array, overlap: Array, least: Array | None, sigma: Array | None
) -> list[Array]:
    lowest = -math.inf if least is None else least.item()
    if sigma is not None and sigma < 0:
        raise ValueError(f"its sigma is {sigma}, which is negative")
    if sigma is not None and sigma > 0:
        # Soft suppression has no overlap at which a box is dropped outright.
        picked, kept = soft_non_max_suppression(boxes, scores, limit.item(), 1, lowest, sigma.item())
        return [picked.astype(np.int32), kept]
    picked = non_max_suppression(boxes, scores, limit.item(), overlap.item(), lowest)
    return [picked.astype(np.int32), scores[picked]]


@tf(runs=segments.RUNS)
def NonMaxSuppressionV5(
    boxes: Value,
    scores: Value,
    limit: Value,
    overlap: Value,
    least: Value | None = None,
    sigma: Value | None = None,
    *,
    pad_to_max_output_size: bool = False,
) -> list[Value]:
    inputs, types = (
        [boxes, scores, limit, overlap, least, sigma],
        [typed(np.int32, [None]), typed(scores.dtype, [None])],
    )
    picks = call(_suppress, inputs, *types, runs=segments.RUNS, mixes_rows=True)
    count = op.Size(picks[0])
    if pad_to_max_output_size:
        length = sizes.allowed_count(sizes.single(limit))
        picks = [sizes.sized(shapes.pad(part, [0], [length - count]), [length]) for part in picks]
    return [*picks, cast(count, np.int32)]


@tf(runs=segments.RUNS)
def NonMaxSuppressionV4(
    boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value, *, pad_to_max_output_size: bool = False
) -> list[Value]:
    return NonMaxSuppressionV5(boxes, scores, limit, overlap, least, pad_to_max_output_size=pad_to_max_output_size)[::2]


@tf("NonMaxSuppressionV2", runs=segments.RUNS)
def NonMaxSuppressionV3(boxes: Value, scores: Value, limit: Value, overlap: Value, least: Value | None = None) -> Value:
    return NonMaxSuppressionV5(boxes, scores, limit, overlap, least)[0]


@tf(runs="numpy")
def NonMaxSuppressionWithOverlaps(overlaps: Value, scores: Value, limit: Value, overlap: Value, least: Value) -> Value:
    inputs = [overlaps, scores, limit, overlap, least]
    return call(suppress_by_overlaps, inputs, typed(np.int32, [None]), mixes_rows=True, picks_again=False)[0]


@tf(runs=segments.RUNS)
def NonMaxSuppression(boxes: Value, scores: Value, limit: Value, *, iou_threshold: float = 0.5) -> Value:
    return NonMaxSuppressionV3(boxes, scores, limit, boxes.builder.constant(np.float32(iou_threshold)))


@tf(runs=segments.RUNS)
def CombinedNonMaxSuppression(
    boxes: Value,
    scores: Value,
    per_class: Value,
    total: Value,
    overlap: Value,
    least: Value,
    *,
    pad_per_class: bool = False,
    clip_boxes: bool = True,
) -> list[Value]:
    batch, width = scores.shape[0] if scores.shape else None, None if pad_per_class else sizes.single(total)
    column = typed(np.float32, [batch, width])
    types = typed(np.float32, [batch, width, 4]), column, column, typed(np.int32, [batch])
    inputs = [boxes, scores, per_class, total, overlap, least]
    return call(
        suppress_classes, inputs, *types, runs=segments.RUNS, rows="n, n -> n", pad=pad_per_class, clip=clip_boxes
    )


@tf(runs="numpy")
def EncodePng(x: Value, *, compression: int = -1) -> list[Value]:
    result = typed(object, x.shape and x.shape[:-3])
    return call(decoding.encode, [x], result, kind="PNG", compress_level=compression)


@tf(runs="numpy")
def EncodeJpeg(
    x: Value, *, quality: int = 95, progressive: bool = False, chroma_downsampling: bool = True
) -> list[Value]:
    options: dict[str, Any] = {"quality": quality, "progressive": progressive, "subsampling": 2 * chroma_downsampling}
    return call(decoding.encode, [x], typed(object, []), kind="JPEG", **options)


def _channels(x: Value) -> list[Value]:
    return [op.Gather(x, np.array([at]), axis=-1) for at in range(3)]


@tf()
def RGBToHSV(x: Value) -> Value:
    red, green, blue = _channels(x)
    value = op.Max(red, green, blue)
    spread = value - op.Min(red, green, blue)
    rise = op.Where(op.Equal(green, value), blue - red + 2 * spread, red - green + 4 * spread)
    hue = op.Where(op.Greater(spread, 0), op.Where(op.Equal(red, value), green - blue, rise) / (6 * spread), 0)
    return op.Concat(hue - op.Floor(hue), op.Where(op.Greater(value, 0), spread / value, 0), value, axis=-1)


@tf()
def HSVToRGB(x: Value) -> Value:
    hue, saturation, value = _channels(x)
    shares = op.Concat(op.Abs(6 * hue - 3) - 1, 2 - op.Abs(6 * hue - 2), 2 - op.Abs(6 * hue - 4), axis=-1)
    return (1 - saturation + saturation * op.Clip(shares, 0, 1)) * value
