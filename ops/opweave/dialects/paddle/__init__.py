"""The ops of Paddle and Paddle-Lite."""

from opweave.dialects.paddle import (
    activations,
    boxes,
    control,
    creation,
    detection,
    elementwise,
    images,
    indexing,
    layers,
    lite,
    matching,
    recurrent,
    reductions,
    sequences,
    shapes,
)

__all__ = [
    "activations",
    "boxes",
    "control",
    "creation",
    "detection",
    "elementwise",
    "images",
    "indexing",
    "layers",
    "lite",
    "matching",
    "recurrent",
    "reductions",
    "sequences",
    "shapes",
]
