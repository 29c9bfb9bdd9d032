"""TensorFlow's ops on images and boxes."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import table, tf
from opweave.families import images, resize, segments, shapes, sizes
from opweave.families.calls import call, typed
from opweave.families.window import Window, channels_first, channels_last
from opweave.graph.ir import Value
from opweave.graph.types import Array
from opweave.kernels.detection.nms import non_max_suppression, soft_non_max_suppression
from opweave.kernels.detection.overlaps import suppress_by_overlaps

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
