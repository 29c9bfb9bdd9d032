"""TFLite's non-maximum suppression, and the post-processing of SSD detectors."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from opweave.builder.quantization import folded
from opweave.builder.registry import tensor
from opweave.dialects.tflite.options import tflite
from opweave.families.detection import decode_boxes
from opweave.graph.ir import Kernel, Runs, Value
from opweave.graph.types import Array
from opweave.kernels.detection.nms import non_max_suppression, soft_non_max_suppression
from opweave.kernels.detection.single_shot import check_limit, detect, just_below, padded
from opweave.kernels.extension import HAS_C

_RUNS: Runs = "c" if HAS_C else "numpy"


def _picks(dtype: Any) -> Any:
    def result(arguments: Mapping[str, Any]) -> Value:
        limit = arguments["limit"].const
        return Value(np.dtype(dtype), (None if limit is None else limit.item(),))

    return result


@tflite.kernel(returns=[_picks(np.int32), _picks(np.float32), tensor(np.int32, 0)], runs=_RUNS, mixes_rows=True)
def NON_MAX_SUPPRESSION_V5(
    boxes: Array, scores: Array, limit: Array, iou_threshold: Array, score_threshold: Array, sigma: Array
) -> tuple[Array, Array, Array]:
    check_limit(length := limit.item())
    if sigma < 0:
        raise ValueError(f"its sigma is {sigma}, which is negative")
    # An overlap equal to the threshold drops the box, so at 0 the first box drops all others.
    most, overlap = (length, just_below(iou_threshold.item())) if iou_threshold else (min(length, 1), 0)
    if sigma > 0:
        picked, kept = soft_non_max_suppression(boxes, scores, most, overlap, score_threshold.item(), sigma.item())
    else:
        picked = non_max_suppression(boxes, scores, most, overlap, score_threshold.item())
        kept = scores[picked]
    return padded(picked, length, np.int32), padded(kept, length, np.float32), np.array(len(picked), np.int32)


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
    check_limit(length := max_detections * max_classes_per_detection)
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
        "thresholds": (nms_iou_threshold, just_below(nms_score_threshold)),
    }
    results = [Value(np.dtype(np.float32), shape) for shape in ((1, length, 4), (1, length), (1, length), (1,))]
    return boxes.builder.call(Kernel(detect, runs=_RUNS, mixes_rows=True), [boxes, stored or scores], options, results)
