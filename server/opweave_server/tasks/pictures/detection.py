"""Turns the outputs of each family of detectors into labelled boxes in the picture's own pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from opweave import Array
from opweave.kernels import non_max_suppression
from opweave_server.tasks.pictures.geometry import Placement
from opweave_server.tasks.pictures.heads import Calibration, Head, Options
from opweave_server.tasks.scores import activated, best_first

DEFAULT_THRESHOLD = 0.5
CORNERS = ("xmin", "ymin", "xmax", "ymax")
_YOLO_IOU, _YOLO_MOST_BOXES = 0.7, 300


class Boxes(NamedTuple):
    corners: Array
    """[n, 4]: x0, y0, x1 and y1, in the pixels of the part of the picture that the model saw."""
    scores: Array
    classes: Array


@dataclass(frozen=True)
class Detector(Head):
    task = "object-detection"
    threshold: float = field(default=DEFAULT_THRESHOLD, kw_only=True)

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        """The candidates. Those at or under the threshold may be left in."""
        raise NotImplementedError

    def __call__(self, outputs: Sequence[Array], placement: Placement, options: Options) -> list[Any]:
        threshold, source = self.threshold if options.threshold is None else options.threshold, placement.source
        corners, scores, classes = self.boxes(outputs, placement, threshold)
        # Fixed-size outputs are filled up with rows of class -1.
        kept = np.flatnonzero((scores > threshold) & (classes >= 0) & np.isfinite(corners).all(axis=1))
        kept = kept[best_first(scores[kept], options.top_k)]
        pixels = corners[kept].clip(0, source[2:] * 2).astype(int) + source[:2] * 2
        return [
            {"label": self.label(int(index)), "score": score, "box": dict(zip(CORNERS, box, strict=True))}
            for index, score, box in zip(classes[kept].tolist(), scores[kept].tolist(), pixels.tolist(), strict=True)
        ]


def _corners(boxes: Array, form: str) -> Array:
    """From x, y, width and height, where x and y are the `center` or the `upper_left` corner."""
    if form == "boundaries":
        return boxes
    start = boxes[:, :2] - boxes[:, 2:] / 2 if form == "center" else boxes[:, :2]
    return np.hstack([start, start + boxes[:, 2:]])


@dataclass(frozen=True)
class Ssd(Detector):
    """TFLite's detectors, whose outputs are boxes, classes, scores and perhaps their count. NMS is in the graph."""

    order: tuple[int, ...] = (1, 0, 3, 2)
    form: str = "boundaries"
    in_pixels: bool = False
    calibration: Calibration | None = None

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        boxes, classes, scores, *counts = outputs
        count = int(counts[0].item()) if counts else None
        corners = _corners(boxes.reshape(-1, 4)[:count, self.order], self.form)
        corners = placement.from_canvas(corners if self.in_pixels else corners * (placement.canvas * 2))
        scores, classes = scores.ravel()[:count], classes.ravel()[:count]
        return Boxes(corners, self.calibration(scores, classes) if self.calibration else scores, classes)


@dataclass(frozen=True)
class Detr(Detector):
    """Logits and boxes for each query, with no NMS. The last class means that there is no object."""

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        scores = activated(outputs[0][0], "softmax")[:, :-1]
        return Boxes(_query_corners(outputs[1], placement), scores.max(axis=1), scores.argmax(axis=1))


@dataclass(frozen=True)
class SigmoidDetr(Detector):
    """The DETRs that are trained with a focal loss, such as RT-DETR. One query may give a box for several classes."""

    most_boxes: int | None = None
    """None for as many as there are queries."""

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        scores = activated(outputs[0][0], "sigmoid")
        queries, classes = np.nonzero(scores > threshold)
        best = best_first(scores[queries, classes], self.most_boxes or len(scores))
        queries, classes = queries[best], classes[best]
        return Boxes(_query_corners(outputs[1], placement)[queries], scores[queries, classes], classes)


def _query_corners(boxes: Array, placement: Placement) -> Array:
    """DETR's boxes are fractions of the picture without its padding."""
    visible = placement.visible
    return placement.from_canvas(_corners(boxes[0], "center") * (visible[2:] * 2) + visible[:2] * 2)


@dataclass(frozen=True)
class Yolo(Detector):
    """[1, 4 + classes + extras, anchors]: a centre, a size and a score for each class. NMS is still to be done."""

    in_pixels: bool = True
    classes: int | None = None
    """None if all rows after the box are classes."""
    has_extras: bool = False

    def fits(self, rows: int) -> bool:
        """Other heads have the anchors first, and would be read as boxes that are not there."""
        return rows == 4 + self.classes if self.classes and not self.has_extras else rows >= 4 + (self.classes or 1)

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        if not self.fits(len(anchors := outputs[0][0])):
            raise ValueError("the output has other rows than its classes need")
        class_rows = slice(4, self.classes and 4 + self.classes)
        anchors = anchors[:, anchors[class_rows].max(axis=0) > threshold]
        scores, classes = anchors[class_rows].max(axis=0), anchors[class_rows].argmax(axis=0)
        corners = _corners(anchors[:4].T, "center") * (1 if self.in_pixels else placement.canvas * 2)
        picks = [np.zeros(0, np.intp)]
        for rows in (np.flatnonzero(classes == each) for each in np.unique(classes)):
            picks.append(rows[non_max_suppression(corners[rows], scores[rows], _YOLO_MOST_BOXES, _YOLO_IOU, -np.inf)])
        kept = np.concatenate(picks)
        kept = kept[best_first(scores[kept], _YOLO_MOST_BOXES)]
        return Boxes(placement.from_canvas(corners[kept]), scores[kept], classes[kept])


@dataclass(frozen=True)
class EndToEndYolo(Detector):
    """[1, boxes, 6 + extras]: corners, a score and a class."""

    in_pixels: bool = True

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        rows = outputs[0][0]
        corners = rows[:, :4] * (1 if self.in_pixels else placement.canvas * 2)
        return Boxes(placement.from_canvas(corners), rows[:, 4], rows[:, 5])


@dataclass(frozen=True)
class PaddleDetector(Detector):
    """[boxes, 6]: a class, a score and corners. A graph that takes `scale_factor` has undone the resize itself."""

    takes_scale: bool = True

    def boxes(self, outputs: Sequence[Array], placement: Placement, threshold: float) -> Boxes:
        # With nothing found, Paddle's older NMS ops give a lone -1.
        rows = outputs[0].reshape(-1, outputs[0].shape[-1]) if outputs[0].size > 1 else np.zeros((0, 6), np.float32)
        corners = rows[:, 2:6] if self.takes_scale else placement.from_canvas(rows[:, 2:6])
        return Boxes(corners, rows[:, 1], rows[:, 0])
