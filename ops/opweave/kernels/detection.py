"""Kernels for object detection."""

import numpy as np

from opweave.graph.types import Array
from opweave.kernels import HAS_C

if HAS_C:
    from opweave.kernels import _native


def non_max_suppression(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    """The int64 indices of at most `limit` boxes, best first, ties in input order.

    A box is two opposite corners, in either order. It is dropped if its score is not above `score_threshold`, or if
    its intersection over union with a box already picked is above `iou_threshold`.
    """
    if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise ValueError(f"expected boxes [N, 4] and scores [N], not {list(boxes.shape)} and {list(scores.shape)}")
    if limit < 0:
        raise ValueError(f"the number of boxes to pick is {limit}, which is negative")
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"the overlap threshold is {iou_threshold}, which is outside [0, 1]")
    dtype = np.result_type(boxes, scores, np.float32)
    boxes, scores = (np.require(array, dtype, ["C", "A"]) for array in (boxes, scores))
    suppress = suppress_in_c if HAS_C else suppress_in_numpy
    return suppress(boxes, scores, min(limit, len(scores)), iou_threshold, score_threshold)


def suppress_in_c(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    picked = np.empty(limit, np.int64)
    return picked[: _native.non_max_suppression(boxes, scores, iou_threshold, score_threshold, picked)]


@np.errstate(all="ignore")
def suppress_in_numpy(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    area = (high - low).prod(axis=1)
    waiting = np.flatnonzero(scores > score_threshold)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    picked: list[int] = []
    while waiting.size and len(picked) < limit:
        best, waiting = waiting[0], waiting[1:]
        picked.append(best)
        sides = np.minimum(high[waiting], high[best]) - np.maximum(low[waiting], low[best])
        shared = np.maximum(sides, 0).prod(axis=1)
        waiting = waiting[~(shared / (area[waiting] + area[best] - shared) > iou_threshold)]
    return np.array(picked, np.int64)
