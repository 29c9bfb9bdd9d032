"""Non-maximum suppression in its several forms. kernels/c/nms.c is the C twin of the plain one."""

from collections.abc import Callable

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.extension import HAS_C

if HAS_C:
    from opweave.kernels import _native


def non_max_suppression(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    """The int64 indices of at most `limit` boxes, best first, ties in input order.

    A box is two opposite corners, in either order. It is dropped if its score is not above `score_threshold`, or if
    its intersection over union with a box already picked is above `iou_threshold`.
    """
    _check(boxes, scores, limit, iou_threshold)
    dtype = np.result_type(boxes, scores, np.float32)
    boxes, scores = (np.require(array, dtype, ["C", "A"]) for array in (boxes, scores))
    suppress = suppress_in_c if HAS_C else suppress_in_numpy
    return suppress(boxes, scores, min(limit, len(scores)), iou_threshold, score_threshold)


def _check(boxes: Array, scores: Array, limit: int, iou_threshold: float) -> None:
    if boxes.ndim != 2 or boxes.shape[1] != 4 or scores.shape != boxes.shape[:1]:
        raise ValueError(f"expected boxes [N, 4] and scores [N], not {list(boxes.shape)} and {list(scores.shape)}")
    if limit < 0:
        raise ValueError(f"the number of boxes to pick is {limit}, which is negative")
    if not 0 <= iou_threshold <= 1:
        raise ValueError(f"the overlap threshold is {iou_threshold}, which is outside [0, 1]")


class _Overlaps:
    def __init__(self, boxes: Array) -> None:
        self._low, self._high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
        self._area = (self._high - self._low).prod(axis=1)

    def of(self, box: int, others: Array) -> Array:
        """Intersection over union, which is NaN for two boxes without area."""
        sides = np.minimum(self._high[others], self._high[box]) - np.maximum(self._low[others], self._low[box])
        shared = np.maximum(sides, 0).prod(axis=1)
        overlap: Array = shared / (self._area[others] + self._area[box] - shared)
        return overlap


def suppress_in_c(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    picked = np.empty(limit, np.int64)
    return picked[: _native.non_max_suppression(boxes, scores, iou_threshold, score_threshold, picked)]


@np.errstate(all="ignore")
def suppress_in_numpy(boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float) -> Array:
    overlaps = _Overlaps(boxes)
    waiting = np.flatnonzero(scores > score_threshold)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    picked: list[int] = []
    while waiting.size and len(picked) < limit:
        best, waiting = waiting[0], waiting[1:]
        picked.append(best)
        waiting = waiting[~(overlaps.of(best, waiting) > iou_threshold)]
    return np.array(picked, np.int64)


def soft_non_max_suppression(
    boxes: Array, scores: Array, limit: int, iou_threshold: float, score_threshold: float, sigma: float
) -> tuple[Array, Array]:
    """The indices and final scores, where a pick also scales the others' scores by exp(-overlap^2 / (2 sigma))."""
    _check(boxes, scores, limit, iou_threshold)
    overlaps, scores = _Overlaps(boxes), scores.copy()
    waiting = np.flatnonzero(scores > score_threshold)
    picked: list[int] = []
    while waiting.size and len(picked) < limit:
        picked.append(best := waiting[scores[waiting].argmax()])
        waiting = waiting[waiting != best]
        overlap = np.nan_to_num(overlaps.of(best, waiting))
        scores[waiting] *= np.exp(-0.5 / sigma * overlap * overlap)
        waiting = waiting[(overlap <= iou_threshold) & (scores[waiting] > score_threshold)]
    return np.array(picked, np.int64), scores[picked]


def suppress_by_decay(
    boxes: Array, scores: Array, limit: int, decay: Callable[[Array], Array], least_score: float
) -> tuple[Array, Array]:
    """The indices and final scores, where a pick scales the others by `decay(overlap)`, and low ones drop out."""
    overlaps, scores, waiting = _Overlaps(boxes), scores.copy(), np.arange(len(scores))
    picked: list[int] = []
    while waiting.size and len(picked) < limit:
        picked.append(best := waiting[scores[waiting].argmax()])
        waiting = waiting[waiting != best]
        scores[waiting] *= decay(np.nan_to_num(overlaps.of(best, waiting)))
        waiting = waiting[scores[waiting] >= least_score]
    return np.array(picked, np.int64), scores[picked]


def suppress_each_class(
    boxes: Array, scores: Array, limit: int, limit_per_class: int, iou_threshold: float, score_threshold: float
) -> tuple[Array, Array]:
    """For scores [boxes, classes], the box and the class of the best picks of all classes. Ties keep class order."""
    picks = [
        non_max_suppression(boxes, column, min(limit, limit_per_class), iou_threshold, score_threshold)
        for column in scores.T
    ]
    rows, classes = np.concatenate(picks), np.repeat(np.arange(len(picks)), list(map(len, picks)))
    best = np.argsort(-scores[rows, classes], kind="stable")[:limit]
    return rows[best], classes[best]


def _exclusive(boxes: Array, inclusive: bool) -> Array:
    """Boxes as low corner and high corner. One that is inside out has no area."""
    high = np.where(boxes[:, 2:] < boxes[:, :2], boxes[:, :2], boxes[:, 2:] + int(inclusive))
    return np.concatenate([boxes[:, :2], high], axis=1)


def suppress_pixel_boxes(
    boxes: Array,
    scores: Array,
    limit: int,
    iou_threshold: float,
    score_threshold: float,
    inclusive: bool,
    eta: float = 1,
) -> Array:
    """`non_max_suppression` as Caffe has it, where an `inclusive` box holds the pixel at its high corner.

    While the threshold is above one half, each pick multiplies it by `eta`.
    """
    boxes, iou_threshold = _exclusive(boxes, inclusive), min(iou_threshold, 1)
    if eta >= 1 or iou_threshold <= 0.5:
        return non_max_suppression(boxes, scores, limit, iou_threshold, score_threshold)
    overlaps, waiting = _Overlaps(boxes), np.flatnonzero(scores > score_threshold)
    waiting = waiting[np.argsort(-scores[waiting], kind="stable")]
    worst, threshold = np.zeros(len(waiting)), np.float32(iou_threshold)
    picked: list[int] = []
    while waiting.size and len(picked) < limit:
        picked.append(best := waiting[0])
        threshold *= np.float32(eta if threshold > 0.5 else 1)
        worst = np.fmax(worst[1:], overlaps.of(best, waiting[1:]))
        waiting, worst = waiting[1:][worst <= threshold], worst[worst <= threshold]
    return np.array(picked, np.int64)


def matrix_decay(boxes: Array, inclusive: bool, sigma: float | None) -> Array:
    """Matrix NMS: the factor on the score of each box, given best first. It is linear if there is no `sigma`."""
    overlaps, rows = _Overlaps(_exclusive(boxes, inclusive)), np.arange(len(boxes))
    decay, worst = np.ones(len(boxes), boxes.dtype), np.zeros(len(boxes), boxes.dtype)
    for box in rows[:-1]:
        iou, own = np.nan_to_num(overlaps.of(box, rows[box + 1 :])), worst[box]
        factor = (1 - iou) / (1 - own) if sigma is None else np.exp((own * own - iou * iou) * sigma)
        decay[box + 1 :] = np.fmin(decay[box + 1 :], factor)
        worst[box + 1 :] = np.maximum(worst[box + 1 :], iou)
    return decay
