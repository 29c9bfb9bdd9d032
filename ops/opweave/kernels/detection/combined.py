"""TensorFlow's CombinedNonMaxSuppression: suppression within each class, and then the best boxes of each image."""

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.detection.nms import non_max_suppression
from opweave.kernels.limits import allowed_shape


def suppress_classes(
    boxes: Array, scores: Array, per_class: Array, total: Array, overlap: Array, least: Array, *, pad: bool, clip: bool
) -> list[Array]:
    """Boxes are [images, count, 1 or classes, 4]. The results are boxes, scores, classes and counts."""
    images, count, classes = scores.shape
    if boxes.shape not in ((images, count, 1, 4), (images, count, classes, 4)):
        raise ValueError(f"boxes of shape {list(boxes.shape)} do not go with scores of shape {list(scores.shape)}")
    boxes = np.broadcast_to(boxes, (images, count, classes, 4))
    width = min(total.item(), per_class.item() * classes) if pad else total.item()
    detections, counts = np.zeros(allowed_shape([images, width, 6]), np.float32), np.zeros(images, np.int32)
    for image in range(images):
        picks = [
            non_max_suppression(
                boxes[image, :, at], scores[image, :, at], per_class.item(), overlap.item(), least.item()
            )
            for at in range(classes)
        ]
        rows, labels = np.concatenate(picks), np.arange(classes).repeat(list(map(len, picks)))
        best = np.argsort(-scores[image, rows, labels], kind="stable")[:width]
        rows, labels, counts[image] = rows[best], labels[best], len(best)
        corners = boxes[image, rows, labels].clip(0, 1) if clip else boxes[image, rows, labels]
        detections[image, : len(best)] = np.column_stack([corners, scores[image, rows, labels], labels])
    return [detections[..., :4], detections[..., 4], detections[..., 5], counts]
