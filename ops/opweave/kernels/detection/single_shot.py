"""The last stage of single-shot detectors, whose results have a fixed number of rows."""

from typing import Any

import numpy as np

from opweave.graph.types import Array, Quantization
from opweave.kernels.detection.nms import non_max_suppression, suppress_each_class

MOST_DETECTIONS = 1 << 20


def just_below(threshold: float) -> float:
    """The next lower float, so that a test for "above" this threshold means "at least" the original."""
    return float(np.nextafter(np.float32(threshold), np.float32(-np.inf)))


def padded(values: Array, length: int, dtype: Any) -> Array:
    padded = np.zeros((length, *values.shape[1:]), dtype)
    padded[: len(values)] = values
    return padded


def check_limit(limit: int) -> None:
    if not 0 <= limit <= MOST_DETECTIONS:
        raise ValueError(f"it asks for {limit} detections, which is outside [0, {MOST_DETECTIONS}]")


def detect(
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
