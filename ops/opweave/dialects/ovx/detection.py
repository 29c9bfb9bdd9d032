"""ovxlib's ops for detectors. Most come from NNAPI, and keep its layouts."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweave.builder.op import op
from opweave.builder.quantization import folded
from opweave.dialects.ovx.conventions import IN_C, Definer, Enum, outermost_first, whole
from opweave.families.calls import call
from opweave.families.detection import decode_boxes
from opweave.graph.ir import Runs, Value
from opweave.graph.types import Array, Shape
from opweave.kernels.detection import regions
from opweave.kernels.detection.keypoints import peaks
from opweave.kernels.detection.nms import non_max_suppression, suppress_by_decay
from opweave.kernels.detection.single_shot import check_limit, detect, just_below, padded

_in_numpy, _in_c = Definer(floats=True, runs="numpy"), Definer(floats=True, runs=IN_C)


def _floats(*shape: Any) -> Value:
    return Value(np.dtype(np.float32), shape)


def _integers(*shape: Any) -> Value:
    return Value(np.dtype(np.int32), shape)


def _run(
    function: Callable[..., Any],
    inputs: Sequence[Value],
    results: Sequence[Value],
    runs: Runs = "numpy",
    **options: Any,
) -> list[Value]:
    return call(function, inputs, *results, runs=runs, mixes_rows=True, **options)


def _dims(x: Value) -> Shape:
    return x.shape or (None,) * x.rank


@_in_numpy
def ROI_POOL(x: Value, rois: Value, *, size: Sequence[int], type: Enum = 0, scale: float = 0) -> Value:
    rois, bins = op.Reshape(rois, [-1, 5]), outermost_first(size, 2, 1)
    inputs = [x, op.Slice(rois, [1], [5], [1]) * scale, whole(op.Gather(rois, np.int64(0), axis=1))]
    return _run(regions.roi_max_pool, inputs, [_floats(_dims(rois)[0], _dims(x)[1], *bins)], size=bins)[0]


@_in_numpy
def ROI_ALIGN(
    x: Value,
    rois: Value,
    images: Value,
    *,
    output_height: int,
    output_width: int,
    height_ratio: float,
    width_ratio: float,
    height_sample_num: int = 0,
    width_sample_num: int = 0,
    platform_type: Enum = 0,
) -> Value:
    if min(output_height, output_width, height_ratio, width_ratio) <= 0:
        raise ValueError("its output sizes and its ratios must be positive")
    inputs = [x, rois / np.array([width_ratio, height_ratio] * 2, np.float32), whole(op.Reshape(images, [-1]))]
    bins, samples = [output_height, output_width], [height_sample_num, width_sample_num]
    return _run(regions.roi_align, inputs, [_floats(_dims(rois)[0], _dims(x)[1], *bins)], size=bins, samples=samples)[0]


def _keypoints(heat: Array, boxes: Array) -> list[Array]:
    scores, cells = peaks(heat.transpose(0, 3, 1, 2))
    corner, size = boxes[:, None, :2], boxes[:, None, 2:] - boxes[:, None, :2]
    return [each.astype(np.float32) for each in (scores, corner + (cells + 0.5) / heat.shape[2:0:-1] * size)]


@_in_numpy
def HEATMAP_MAX_KEYPOINT(heat: Value, boxes: Value, *, type: Enum = 0) -> list[Value]:
    count, _, _, points = _dims(heat)
    return _run(_keypoints, [heat, boxes], [_floats(count, points), _floats(count, points, 2)])


def _transformed(rois: Array, deltas: Array, images: Array, image_sizes: Array) -> Array:
    if ((images < 0) | (images >= len(image_sizes))).any():
        raise ValueError(f"a box belongs to an image outside the batch of {len(image_sizes)}")
    boxes = regions.shift_boxes(rois[:, None], deltas.reshape(len(rois), deltas.shape[1] // 4, 4), inclusive=False)
    return regions.clip_boxes(boxes, image_sizes[images, 1:], image_sizes[images, :1]).reshape(deltas.shape)


@_in_numpy
def AXIS_ALIGNED_BBOX_TRANSFORM(
    rois: Value, deltas: Value, images: Value, image_sizes: Value, *, type: Enum = 0
) -> Value:
    return _run(_transformed, [rois, deltas, whole(images), image_sizes], [_floats(*_dims(deltas))])[0]


def _limited(
    scores: Array, rois: Array, images: Array, *, threshold: float, limit: int, suppress: Callable[..., Any]
) -> list[Array]:
    """Each image's best boxes, ordered by class and then by score. Class 0 is the background."""
    boxes, found = rois.reshape(*scores.shape, 4), []
    for image in dict.fromkeys(images.tolist()):
        picks = []
        for kind in range(1, scores.shape[1]):
            rows = np.flatnonzero((images == image) & (scores[:, kind] > threshold))
            picked, kept = suppress(boxes[rows, kind], scores[rows, kind], limit if limit >= 0 else len(rows))
            picks += [(kind, -score, row) for row, score in zip(rows[picked], kept, strict=True)]
        found += sorted(sorted(picks, key=lambda pick: pick[1])[: limit if limit >= 0 else None])
    kinds, lowered, rows = (np.array([pick[at] for pick in found], t) for at, t in enumerate(("i4", "f4", "i8")))
    return [-lowered, boxes[rows, kinds], kinds, images[rows].astype(np.int32)]


@_in_numpy
def BOX_WITH_NMS_LIMIT(
    scores: Value,
    rois: Value,
    images: Value,
    *,
    score_threshold: float = 0,
    max_num_bbox: int = 0,
    nms_kernel_method: int = 0,
    iou_threshold: float = 0,
    sigma: float = 0,
    nms_score_threshold: float = 0,
) -> list[Value]:
    def decay(overlap: Array) -> Array:
        if nms_kernel_method > 1:
            return np.asarray(np.exp(-overlap * overlap / sigma))
        return np.where(overlap < iou_threshold, 1, (1 - overlap) * nms_kernel_method)

    suppress = functools.partial(suppress_by_decay, decay=decay, least_score=nms_score_threshold)
    results = [_floats(None), _floats(None, 4), _integers(None), _integers(None)]
    inputs = [scores, rois, whole(images)]
    return _run(_limited, inputs, results, threshold=score_threshold, limit=max_num_bbox, suppress=suppress)


def _anchor_grid(anchors: Array, height: int, width: int, strides: Sequence[float]) -> Array:
    """[height * width * anchors, 4], for strides down and across."""
    down, across = np.mgrid[:height, :width] * np.reshape(strides, (2, 1, 1))
    shifts = np.stack([across, down, across, down], axis=-1)[:, :, None].astype(np.float32)
    return np.reshape(shifts + anchors.reshape(-1, 4), (-1, 4))


def _generated(
    scores: Array,
    deltas: Array,
    anchors: Array,
    image_sizes: Array,
    *,
    strides: Sequence[float],
    limits: Sequence[int],
    overlap: float,
    least: float,
) -> list[Array]:
    grid = _anchor_grid(anchors, scores.shape[1], scores.shape[2], strides)
    found = [[np.zeros(0, np.float32), np.zeros((0, 4), np.float32), np.zeros(0, np.int32)]]
    for image, (rated, moves, (height, width)) in enumerate(zip(scores, deltas, image_sizes, strict=True)):
        best = regions.best_first(rated.ravel(), limits[0])
        boxes = regions.clip_boxes(regions.shift_boxes(grid[best], moves.reshape(-1, 4)[best], False), width, height)
        size, rated = boxes[:, 2:] - boxes[:, :2], rated.ravel()[best]
        usable = ((size > least) & (boxes[:, :2] + size / 2 < (width, height))).all(axis=1)
        kept = regions.propose(boxes, rated, usable, limits[1], overlap, inclusive=False)
        found.append([rated[kept], boxes[kept], np.full(len(kept), image, np.int32)])
    return [np.concatenate(parts) for parts in zip(*found, strict=True)]


@_in_c
def GENERATE_PROPOSALS(
    scores: Value,
    deltas: Value,
    anchors: Value,
    image_sizes: Value,
    *,
    height_stride: float = 0,
    width_stride: float = 0,
    pre_nms_top_n: int = 0,
    post_nms_top_n: int = 0,
    iou_threshold: float = 0,
    min_size: float = 0,
    type: Enum = 0,
) -> list[Value]:
    return _run(
        _generated,
        [scores, deltas, anchors, image_sizes],
        [_floats(None), _floats(None, 4), _integers(None)],
        IN_C,
        strides=(height_stride, width_stride),
        limits=(pre_nms_top_n, post_nms_top_n),
        overlap=max(just_below(iou_threshold), 0),
        least=min_size,
    )


def _base_anchors(ratios: Sequence[float], scales: Sequence[float], base_size: int) -> Array:
    if not (ratios and scales and base_size > 0):
        raise ValueError("it needs anchors, as an input or as anchor.ratio, anchor.scale and anchor.base_size")
    widths = np.floor(np.sqrt(base_size**2 / np.array(ratios)) + 0.5)
    shapes = np.stack([widths, np.floor(widths * ratios + 0.5)], axis=-1)
    half = (shapes[:, None] * np.reshape(scales, (-1, 1)) - 1) / 2
    return np.asarray((base_size - 1) / 2 + np.concatenate([-half, half], axis=-1), np.float32)


def _proposed(
    logits: Array,
    deltas: Array,
    info: Array,
    anchors: Array,
    *,
    stride: int,
    limits: Sequence[int],
    overlap: float,
    least: float,
) -> list[Array]:
    if len(logits) != 1:
        raise ValueError(f"it takes one image, and is given {len(logits)}")
    background, foreground = np.split(logits[0].transpose(1, 2, 0), 2, axis=-1)
    scores, (width, height, *scales) = (1 / (1 + np.exp(background - foreground))).ravel(), info.ravel()
    grid = _anchor_grid(anchors, logits.shape[2], logits.shape[3], [stride, stride])
    # Faster R-CNN counts the far pixel in an anchor's size, and then does not take it off the result.
    boxes = regions.shift_boxes(grid + np.array([0, 0, 1, 1], "f4"), deltas[0].transpose(1, 2, 0).reshape(-1, 4), False)
    boxes = regions.clip_boxes(boxes, width - 1, height - 1)
    large = np.flatnonzero((boxes[:, 2:] - boxes[:, :2] + 1 >= np.multiply(least, scales)).all(axis=1))
    best = large[regions.best_first(scores[large], limits[0])]
    kept = best[regions.propose(boxes[best], scores[best], np.ones(len(best), bool), limits[1], overlap, True)]
    rows = np.pad(boxes[kept], [(0, 0), (1, 0)]), scores[kept, None]
    return [padded(each, limits[1], np.float32)[..., None, None] for each in rows]


@_in_c
def PROPOSAL(
    logits: Value,
    deltas: Value,
    info: Value | None = None,
    anchors: Value | None = None,
    *,
    post_nms_topn: int,
    anchor_ratio: Sequence[float] = (),
    anchor_scale: Sequence[float] = (),
    anchor_base_size: int = 0,
    im_info_size: Sequence[float] = (0, 0),
    im_info_scale: Sequence[float] = (0, 0),
    feat_stride: int = 0,
    pre_nms_topn: int = 0,
    nms_thresh: float = 0,
    min_size: float = 0,
) -> list[Value]:
    check_limit(post_nms_topn)
    info = info or logits.builder.constant(np.array([*im_info_size, *im_info_scale], np.float32))
    anchors = anchors or logits.builder.constant(_base_anchors(anchor_ratio, anchor_scale, anchor_base_size))
    return _run(
        _proposed,
        [logits, deltas, info, anchors],
        [_floats(post_nms_topn, columns, 1, 1) for columns in (5, 1)],
        IN_C,
        stride=feat_stride,
        limits=(pre_nms_topn, post_nms_topn),
        overlap=nms_thresh,
        least=min_size,
    )


def _detected(boxes: Array, scores: Array, *, first_class: int, slots: int, **options: Any) -> list[Array]:
    count = scores.shape[-1] - 1
    each = [
        detect(b[None], s[None], quantization=None, class_count=count, **options)
        for b, s in zip(boxes, scores, strict=True)
    ]
    corners, classes, kept, counts = (np.concatenate(parts) for parts in zip(*each, strict=True))
    filled = np.arange(slots) < counts[:, None] * options["per_box"]
    return [kept, corners, (classes + first_class * filled).astype(np.int32), counts.astype(np.int32)]


@_in_c
def DETECTION_POSTPROCESS(
    scores: Value,
    deltas: Value,
    anchors: Value,
    *,
    dy: float,
    dx: float,
    dh: float,
    dw: float,
    max_num_detections: int,
    nms_type: bool = False,
    maximum_class_per_detection: int = 0,
    maximum_detection_per_class: int = 0,
    score_threshold: float = 0,
    iou_threshold: float = 0,
    is_bg_in_label: bool = False,
) -> list[Value]:
    """With `nms_type`, each class is suppressed on its own. Rows past the count are zero."""
    per_box = 1 if nms_type else max(maximum_class_per_detection, 1)
    per_class = maximum_detection_per_class if maximum_detection_per_class > 0 else max_num_detections
    check_limit(rows := max_num_detections * per_box)
    batch = _dims(scores)[0]
    return _run(
        _detected,
        [decode_boxes(deltas, folded(anchors), [dy, dx, dh, dw]), scores],
        [_floats(batch, rows), _floats(batch, rows, 4), _integers(batch, rows), _integers(batch)],
        IN_C,
        first_class=int(is_bg_in_label),
        slots=rows,
        limit=max_num_detections,
        per_box=per_box,
        per_class=per_class if nms_type else None,
        thresholds=(max(just_below(iou_threshold), 0), score_threshold),
    )


def _visiting_order(scores: Array, least: float) -> Array:
    """Upstream's selection sort, which skips the swap when the best that is left is the last."""
    order = np.flatnonzero(scores > least)
    for at in range(len(order)):
        if (best := at + int(scores[order[at:]].argmax())) != len(order) - 1:
            order[[at, best]] = order[[best, at]]
    return order


def _untouched(boxes: Array, order: Array, limit: int, overlap: float, sigma: float) -> Array:
    """Upstream's soft suppression never returns to a box, so it drops each one whose score would change at all."""

    def keeps(shared: Array) -> Array:
        return np.asarray((shared <= overlap) & (np.exp(-0.5 / sigma * shared * shared) == 1))

    ranks = np.arange(len(order), 0, -1, dtype=np.float32)
    return order[suppress_by_decay(boxes[order], ranks, limit, keeps, least_score=1)[0]]


def _suppressed(boxes: Array, scores: Array, *, limit: int, overlap: float, least: float, sigma: float) -> list[Array]:
    if sigma > 0:
        picked = _untouched(boxes, _visiting_order(scores, least), limit, overlap, sigma)
    else:
        picked = non_max_suppression(boxes, scores, limit, overlap, least)
    count = np.array([len(picked)], np.int32)
    return [padded(picked, limit, np.int32), padded(scores[picked], limit, np.float32), count]


@_in_c
def NMS(
    boxes: Value,
    scores: Value,
    *,
    max_output_size: int,
    iou_threshold: float = 0,
    score_threshold: float = 0,
    soft_nms_sigma: float = 0,
) -> list[Value]:
    check_limit(max_output_size)
    return _run(
        _suppressed,
        [boxes, op.Reshape(scores, [-1])],
        [_integers(max_output_size), _floats(max_output_size), _integers(1)],
        IN_C,
        limit=max_output_size,
        overlap=max(just_below(iou_threshold), 0),
        least=score_threshold,
        sigma=soft_nms_sigma,
    )
