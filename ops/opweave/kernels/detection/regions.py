"""Kernels of two-stage detectors: proposing regions, and pooling a feature map over them.

A box is x1, y1, x2, y2. Where `inclusive` is set, its far corner is a pixel of it, so that its width is x2 - x1 + 1.
"""

import math
from collections.abc import Sequence

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.detection.nms import suppress_pixel_boxes


def shift_boxes(boxes: Array, deltas: Array, inclusive: bool, most_growth: float = math.inf) -> Array:
    """Boxes [..., 4] moved by dx and dy of their size, and grown by exp(dw) and exp(dh), at most exp(most_growth)."""
    size = boxes[..., 2:] - boxes[..., :2] + int(inclusive)
    centre = boxes[..., :2] + size / 2 + deltas[..., :2] * size
    half = np.exp(np.minimum(deltas[..., 2:], most_growth)) * size / 2
    return np.concatenate([centre - half, centre + half - int(inclusive)], axis=-1)


def clip_boxes(boxes: Array, right: Array | float, bottom: Array | float) -> Array:
    """Boxes [..., 4] with x in [0, right] and y in [0, bottom]. The limits broadcast against [...]."""
    limits = np.stack(np.broadcast_arrays(right, bottom, right, bottom), axis=-1).astype(boxes.dtype)
    clipped: Array = np.maximum(np.minimum(boxes, limits), 0)
    return clipped


def best_first(scores: Array, limit: int) -> Array:
    """The indices of the `limit` best scores, or of all if it is not positive. Ties keep their order."""
    order = np.argsort(-scores, kind="stable")
    return order[:limit] if limit > 0 else order


def propose(
    boxes: Array, scores: Array, usable: Array, limit: int, iou_threshold: float, inclusive: bool, eta: float = 1
) -> Array:
    """The indices of the `usable` boxes that survive suppression: `limit` at most, if that is positive."""
    rows = np.flatnonzero(usable)
    most = limit if limit > 0 else len(rows)
    return rows[suppress_pixel_boxes(boxes[rows], scores[rows], most, iou_threshold, -math.inf, inclusive, eta)]


def _check_regions(x: Array, boxes: Array, images: Array) -> None:
    if x.ndim != 4 or boxes.ndim != 2 or boxes.shape[1] != 4 or images.shape != boxes.shape[:1]:
        raise ValueError("expected a feature map of rank 4, boxes [R, 4] and one image index for each box")
    if ((images < 0) | (images >= len(x))).any():
        raise ValueError(f"a box belongs to an image outside the batch of {len(x)}")
    if not np.isfinite(boxes).all():
        raise ValueError("a box has a corner that is not finite")


MOST_SAMPLES = 1 << 16


def _sampling_weights(start: float, length: float, bins: int, samples: int, cells: int) -> Array:
    """[bins, cells]: each cell's share in the mean of a bin's linearly interpolated samples."""
    samples = samples if samples > 0 else max(math.ceil(length / bins), 0)
    if samples * bins > MOST_SAMPLES:
        raise ValueError(f"a box would take more than {MOST_SAMPLES} samples along one side")
    at = start + (np.arange(bins * samples) + 0.5) * (length / max(bins * samples, 1))
    share = ((at >= -1) & (at <= cells)) / max(samples, 1)
    at = np.clip(at, 0, cells - 1)
    low, rows = at.astype(np.int64), np.arange(bins).repeat(samples)
    weights = np.zeros((bins, cells + 1))
    np.add.at(weights, (rows, low), share * (1 - (at - low)))
    np.add.at(weights, (rows, low + 1), share * (at - low))
    return weights[:, :cells]


def roi_align(
    x: Array, boxes: Array, images: Array, *, size: Sequence[int], samples: Sequence[int], least_side: float = 1
) -> Array:
    """[R, C, *size] from x [N, C, H, W], for boxes in the map's own coordinates.

    Each bin is the mean of `samples` (down, across) bilinear samples; 0 takes about one for each cell.
    """
    _check_regions(x, boxes, images)
    pooled = np.zeros((len(boxes), x.shape[1], *size), x.dtype)
    for result, image, (left, top, right, bottom) in zip(pooled, images, boxes.tolist(), strict=True):
        down = _sampling_weights(top, max(bottom - top, least_side), size[0], samples[0], x.shape[2])
        across = _sampling_weights(left, max(right - left, least_side), size[1], samples[1], x.shape[3])
        rows, columns = np.flatnonzero(down.any(axis=0)), np.flatnonzero(across.any(axis=0))
        touched = x[image][:, rows[:, None], columns]
        result[...] = down[:, rows].astype(x.dtype) @ touched @ across[:, columns].T.astype(x.dtype)
    return pooled


def _bin_edges(first: float, last: float, bins: int, cells: int) -> list[slice]:
    edges = np.arange(bins + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(bins))
    starts, ends = (np.clip(edge + first, 0, cells).astype(np.int64) for edge in (np.floor(edges), np.ceil(edges)))
    return list(map(slice, starts[:-1], ends[1:]))


def roi_max_pool(x: Array, boxes: Array, images: Array, *, size: Sequence[int]) -> Array:
    """Caffe's ROI pooling, for inclusive boxes in the map's own coordinates. An empty bin gives 0."""
    _check_regions(x, boxes, images)
    pooled = np.zeros((len(boxes), x.shape[1], *size), x.dtype)
    corners = np.trunc(boxes + np.copysign(0.5, boxes)).tolist()
    for result, image, (left, top, right, bottom) in zip(pooled, images, corners, strict=True):
        across = _bin_edges(left, right, size[1], x.shape[3])
        for row, rows in enumerate(_bin_edges(top, bottom, size[0], x.shape[2])):
            for column, columns in enumerate(across):
                if (cells := x[image, :, rows, columns]).size:
                    result[:, row, column] = cells.max(axis=(1, 2))
    return pooled
