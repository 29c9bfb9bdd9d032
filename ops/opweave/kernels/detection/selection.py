"""From the boxes and scores of a batch of images to each image's detections or proposals."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from opweave.graph.types import Array
from opweave.kernels.detection import regions
from opweave.kernels.detection.nms import matrix_decay, suppress_pixel_boxes
from opweave.kernels.sequential.lod import check, from_lengths, offsets_of, owners, pack

Suppress: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]
"""From one class's boxes and scores, best first, to the indices that stay and their scores."""
_MOST_GROWTH = math.log(1000 / 16)


def greedy(boxes: Array, scores: Array, *, iou: float, inclusive: bool, eta: float) -> tuple[Array, Array]:
    picked = suppress_pixel_boxes(boxes, scores, len(scores), iou, -math.inf, inclusive, eta)
    return picked, scores[picked]


def in_order(boxes: Array, *, iou: float) -> Array:
    """The indices that stay, of boxes that come best first."""
    return greedy(boxes, np.zeros(len(boxes), boxes.dtype), iou=iou, inclusive=False, eta=1)[0]


def decayed(boxes: Array, scores: Array, *, least: float, inclusive: bool, sigma: float | None) -> tuple[Array, Array]:
    scores = scores * matrix_decay(boxes, inclusive, sigma)
    return np.flatnonzero(scores > least), scores[scores > least]


def _image_offsets(rows: Array, lod: Array | None, counts: Array | None) -> Array:
    return offsets_of(rows, lod) if counts is None else check(from_lengths(counts), len(rows), "its box counts")


def select(
    boxes: Array,
    scores: Array,
    lod: Array | None,
    counts: Array | None,
    *,
    suppress: Suppress,
    background: int,
    least: float,
    per_class: int,
    per_image: int,
    by_score: bool = False,
    placeholder: bool = False,
) -> list[Array]:
    """Rows of class, score and corners; their LoD; each one's index in the input; and the count for each image.

    Either boxes are [N, M, 4] and scores [N, C, M], or boxes are [M, C, 4] and scores [M, C], divided into images.
    """
    shared = scores.ndim == 3
    if boxes.shape != ((len(scores), scores.shape[2], 4) if shared else (*scores.shape, 4)):
        raise ValueError(f"its boxes are {list(boxes.shape)}, which do not fit its scores, {list(scores.shape)}")
    offsets = np.arange(len(scores) + 1) * scores.shape[2] if shared else _image_offsets(boxes, lod, counts)
    flat, classes, found, places = boxes.reshape(-1, 4), scores.shape[1], [], []
    for image, start in enumerate(offsets[:-1]):
        table = scores[image] if shared else scores[start : offsets[image + 1]].T
        rows, indices = [np.zeros((0, 6), boxes.dtype)], [np.zeros(0, np.int64)]
        for label in np.flatnonzero((table > least).any(axis=1) & (np.arange(classes) != background)):
            ranked = np.flatnonzero(table[label] > least)
            ranked = ranked[np.argsort(-table[label, ranked], kind="stable")[: per_class if per_class >= 0 else None]]
            at = start + ranked if shared else (start + ranked) * classes + label
            picked, kept = suppress(flat[at], table[label, ranked])
            indices.append(at[picked])
            rows.append(np.column_stack([np.full(len(kept), label, boxes.dtype), kept, flat[at[picked]]]))
        joined, index = np.concatenate(rows), np.concatenate(indices)
        order = np.argsort(-joined[:, 1], kind="stable")[: per_image if per_image >= 0 else None]
        if not by_score:
            order = np.sort(order) if shared else order[np.lexsort((index[order], joined[order, 0]))]
        found.append(joined[order])
        places.append(index[order])
    sizes = np.array(list(map(len, found)), np.int32)
    result, where = np.concatenate(found), np.concatenate(places).astype(np.int32)[:, None]
    if placeholder and not len(result):
        return [np.full((1, 1), -1, boxes.dtype), where, pack(np.array([0, 1])), sizes]
    return [result, where, pack(from_lengths(sizes)), sizes]


def proposals(
    scores: Array,
    deltas: Array,
    images: Array,
    anchors: Array,
    variances: Array,
    *,
    before: int,
    after: int,
    iou: float,
    least_side: float,
    eta: float,
    inclusive: bool,
) -> list[Array]:
    """Region proposals: boxes, scores, their LoD, and the count for each image.

    An image is given as its height and width, and maybe its scale.
    """
    anchors, variances, least_side = anchors.reshape(-1, 4), variances.reshape(-1, 4), max(least_side, 1)
    found, chances, pixel = [], [], int(inclusive)
    for chance, delta, (height, width, *scale) in zip(scores, deltas, images, strict=True):
        chance, delta = chance.transpose(1, 2, 0).ravel(), delta.transpose(1, 2, 0).reshape(anchors.shape)
        best = regions.best_first(chance, before)
        boxes = regions.shift_boxes(anchors[best], delta[best] * variances[best], inclusive, _MOST_GROWTH)
        boxes = regions.clip_boxes(boxes, width - pixel, height - pixel)
        sides = boxes[:, 2:] - boxes[:, :2]
        usable = (sides / (scale[0] if scale else 1) + pixel >= least_side).all(axis=1)
        if inclusive:
            usable &= (boxes[:, :2] + (sides + 1) / 2 <= (width, height)).all(axis=1)
        kept = np.flatnonzero(usable)
        kept = regions.propose(boxes, chance[best], usable, after, iou, inclusive, eta) if iou > 0 else kept
        # An image with no usable box gets one of zeros.
        found.append(boxes[kept] if len(kept) else np.zeros((1, 4), boxes.dtype))
        chances.append(chance[best[kept]] if len(kept) else np.zeros(1, chance.dtype))
    counts = np.array(list(map(len, found)), np.int32)
    offsets = from_lengths(counts)
    return [np.concatenate(found), np.concatenate(chances)[:, None], pack(offsets), counts, offsets[1:]]


def image_of_each(boxes: Array, lod: Array | None, counts: Array | None, offsets: Array | None) -> Array:
    return owners(_image_offsets(boxes, lod, counts) if offsets is None else check(offsets, len(boxes), "RoisLod"))


def clip_to_images(boxes: Array, lod: Array | None, images: Array) -> Array:
    """Clip each box to its image. A row of `images` is a height, a width, and the scale that it was resized by."""
    height, width = (np.floor(images[:, :2] / images[:, 2:] + 0.5) - 1)[owners(offsets_of(boxes, lod))].T
    shape = (-1, *[1] * (boxes.ndim - 1))
    corners = boxes.reshape(*boxes.shape[:-1], boxes.shape[-1] // 4, 4)
    return regions.clip_boxes(corners, width.reshape(shape), height.reshape(shape)).reshape(boxes.shape)


def distribute(
    boxes: Array, lod: Array | None, counts: Array | None, *, levels: Sequence[int], base: tuple[int, int], pixel: int
) -> list[Array]:
    """The boxes for each level of a pyramid, each level's count by image, and the indices that restore the order."""
    offsets, sides = _image_offsets(boxes, lod, counts), boxes[:, 2:] - boxes[:, :2]
    areas = np.where((sides < 0).any(axis=1), 0, (sides + pixel).prod(axis=1))
    level_of = np.clip(np.floor(np.log2(np.sqrt(areas) / base[1] + 1e-6) + base[0]), levels[0], levels[-1])
    sizes = [np.bincount(owners(offsets)[level_of == n], minlength=len(offsets) - 1).astype(np.int32) for n in levels]
    restore = np.argsort(np.argsort(level_of, kind="stable")).astype(np.int32)[:, None]
    return [*(boxes[level_of == n] for n in levels), *sizes, restore]
