"""Kernels that change the colours of RGB images."""

import numpy as np

from opweave.graph.types import Array

# TensorFlow's colours for boxes, as RGBA.
_PALETTE = np.array(
    [[2, 2, 0], [0, 0, 2], [2, 0, 0], [0, 2, 0], [1, 0, 1], [1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 2, 2], [2, 0, 2]]
)
_DEFAULT_COLORS = np.pad(_PALETTE / 2, [(0, 0), (0, 1)], constant_values=1)


def _planes(image: Array, axis: int) -> Array:
    planes = np.moveaxis(image, axis, 0)
    if len(planes) != 3:
        raise ValueError(f"its image has {len(planes)} channels, not 3")
    return planes.astype(np.promote_types(image.dtype, np.float32), order="C")


def adjust_hue(image: Array, turns: Array, *, axis: int) -> Array:
    red, green, blue = planes = _planes(image, axis)
    high, spread = planes.max(axis=0), np.ptp(planes, axis=0)
    rise = np.select([high == red, high == green], [green - blue, blue - red + 2 * spread], red - green + 4 * spread)
    sixths = rise / np.where(spread > 0, spread, 1) + 6 * turns.item()
    # A channel is at its lowest within a sixth of a turn from its opposite hue, and at its highest beyond two.
    distances = np.stack([np.abs((sixths - own) % 6 - 3) for own in (0, 2, 4)], axis)
    high, spread = np.expand_dims(high, axis), np.expand_dims(spread, axis)
    return np.asarray(high - spread * np.clip(2 - distances, 0, 1), image.dtype)


def adjust_saturation(image: Array, factor: Array, *, axis: int) -> Array:
    planes = _planes(image, axis)
    high, spread = planes.max(axis=0), np.ptp(planes, axis=0)
    wanted = np.clip(spread * factor.item(), 0, np.maximum(high, 0))
    adjusted = high - (high - planes) * (wanted / np.where(spread > 0, spread, 1))
    return np.ascontiguousarray(np.moveaxis(adjusted, 0, axis), image.dtype)


def draw_boxes(images: Array, boxes: Array, colors: Array | None = None) -> Array:
    """Outlines of boxes [batch, count, 4], given as fractions of the height and the width. The colours take turns."""
    if images.ndim != 4 or boxes.ndim != 3 or boxes.shape[::2] != (len(images), 4):
        raise ValueError(f"it cannot draw boxes {list(boxes.shape)} on images {list(images.shape)}")
    _, height, width, depth = images.shape
    colors = _DEFAULT_COLORS if colors is None or not colors.size else colors
    if colors.ndim != 2 or colors.shape[1] < depth:
        raise ValueError(f"its colours {list(colors.shape)} do not have the images' {depth} channels")
    corners = boxes.astype(np.float32) * np.array([height - 1, width - 1] * 2, np.float32)
    drawn = images.copy()
    for image, listed in zip(drawn, corners.astype(np.int64).tolist(), strict=True):
        for index, (top, left, bottom, right) in enumerate(listed):
            if top <= bottom >= 0 and left <= right >= 0:
                color = colors[index % len(colors), :depth]
                image[[row for row in (top, bottom) if 0 <= row < height], max(left, 0) : right + 1] = color
                image[max(top, 0) : bottom + 1, [at for at in (left, right) if 0 <= at < width]] = color
    return drawn
