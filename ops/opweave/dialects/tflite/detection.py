"""TFLite's non-maximum suppression, and the post-processing of SSD detectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opweave.dialects.tflite.options import tflite
from opweave.families.detection import decode_boxes
from opweave.graph.ir import Value
from opweave.graph.quantization import folded
from opweave.graph.registry import Kernel, Runs, tensor
from opweave.graph.types import Array, Quantization
from opweave.kernels import HAS_C
from opweave.kernels.detection import non_max_suppression, soft_non_max_suppression, suppress_each_class

MOST_DETECTIONS = 1 << 20
_RUNS: Runs = "c" if HAS_C else "numpy"


def _just_below(threshold: float) -> float:
    """Turns the kernels' "above" into TFLite's "at least"."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def _padded(values: Array, length: int, dtype: Any) -> Array:
    padded = np.zeros((length, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def _check_limit(limit: int) -> None:
    if not 0 <= limit <= MOST_DETECTIONS:
        raise ValueError(f"it asks for {limit} detections, which is outside [0, {MOST_DETECTIONS}]")


def _picks(dtype: Any) -> Any:
    def result(arguments: Mapping[str, Any]) -> Value:
        limit = arguments["limit"].const
        return Value(np.dtype(dtype), (None if limit is None else limit.item(),))

    return result


@tflite.kernel(returns=[_picks(np.int32), _picks(np.float32), tensor(np.int32, 0)], runs=_RUNS, mixes_rows=True)
def NON_MAX_SUPPRESSION_V5(
    boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array, sigma: Array
) -> tuple[Array, Array, Array]:
    _check_limit(length := limit.item())
    if sigma < 0:
        raise ValueError(f"its sigma is {sigma}, which is negative")
    # An overlap equal to the threshold drops the box, so at 0 the first box drops all others.
    most, overlap = (length, _just_below(iou_threshold.item())) if iou_threshold else (min(length, 1), 0)
    if sigma > 0:
        picked, kept = soft_non_max_suppression(boxes, scores, most, overlap, score_threshold.item(), sigma.item())
    else:
        picked = non_max_suppression(boxes, scores, most, overlap, score_threshold.item())
        kept = scores[picked]
    return _padded(picked, length, np.int32), _padded(kept, length, np.float32), np.array(len(picked), np.int32)


@tflite.kernel(returns=[_picks(np.int32), tensor(np.int32, 0)], runs=_RUNS, mixes_rows=True)
def NON_MAX_SUPPRESSION_V4(
    boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array
) -> tuple[Array, Array]:
    picked, _, count = NON_MAX_SUPPRESSION_V5(boxes, scores, limit, iou_threshold, score_threshold, np.zeros(()))
    return picked, count


@tflite.lowering(runs=_RUNS)
def TFLite_Detection_PostProcess(
    offsets: Value,
    scores: Value,
    anchors: Value,
    *,
    max_detections: int,
    num_classes: int,
    nms_score_threshold: float,
    nms_iou_threshold: float,
    y_scale: float,
    x_scale: float,
    h_scale: float,
    w_scale: float,
    max_classes_per_detection: int = 1,
    detections_per_class: int = 100,
    use_regular_nms: bool = False,
    **_converter_hints: Any,
) -> list[Value]:
    """The boxes, classes, scores and count of the detections. Rows past the count are zero."""
    _check_limit(length := max_detections * max_classes_per_detection)
    if min(num_classes, max_classes_per_detection, detections_per_class) < 1:
        raise ValueError("its numbers of classes and of detections must be positive")
    boxes = decode_boxes(offsets, folded(anchors), [y_scale, x_scale, h_scale, w_scale])
    # The scores are many, so they stay integers until the best class of each box is known.
    stored = (
        scores.stored if scores.stored and scores.stored.quantization and not scores.stored.quantization.axes else None
    )
    options = {
        "quantization": stored and stored.quantization,
        "class_count": num_classes,
        "limit": max_detections,
        "per_box": max_classes_per_detection,
        "per_class": detections_per_class if use_regular_nms else None,
        "thresholds": (nms_iou_threshold, _just_below(nms_score_threshold)),
    }
    results = [Value(np.dtype(np.float32), shape) for shape in ((1, length, 4), (1, length), (1, length), (1,))]
    return boxes.builder.call(Kernel(_detect, runs=_RUNS, mixes_rows=True), [boxes, stored or scores], options, results)


def _detect(
    boxes: Array,
    scores: Array,
    *,
    quantization: Quantization | None,
    class_count: int,
    limit: int,
    per_box: int,
    per_class: int | None,
    thresholds: tuple[float, float],
) -> list[Array]:
    def real(stored: Array) -> Array:
        return (stored.astype(np.float32) - quantization.zero_point) * quantization.scale if quantization else stored

    if len(boxes) != 1 or scores.shape[:-1] != boxes.shape[:-1] or scores.shape[-1] - class_count not in (0, 1):
        raise ValueError(f"it takes one image's scores for {class_count} classes, and is given {list(scores.shape)}")
    # A first column beyond the classes is the background.
    boxes, scores = boxes[0], scores[0, :, -class_count:]
    if per_class:
        rows, classes = suppress_each_class(boxes, real(scores), limit, per_class, *thresholds)
        count, places = len(rows), np.arange(len(rows))
    else:
        picked = non_max_suppression(boxes, real(scores.max(axis=1)), limit, *thresholds)
        best = np.argsort(-real(scores[picked]), kind="stable")[:, :per_box]
        count, rows, classes = len(picked), picked.repeat(best.shape[1]), best.ravel()
        places = (np.arange(count)[:, None] * per_box + np.arange(best.shape[1])).ravel()
    results = [np.zeros((1, limit * per_box, *inner), np.float32) for inner in ([4], [], [])]
    for result, found in zip(results, (boxes[rows], classes, real(scores[rows, classes])), strict=True):
        result[0, places] = found
    return [*results, np.array([count], np.float32)]
