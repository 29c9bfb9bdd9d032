"""The ops of VeriSilicon's ovxlib. Tensors are row-major, and attributes count axes from the innermost."""

from opweave.dialects.ovx import (
    convolution,
    detection,
    elementwise,
    indexing,
    normalization,
    plumbing,
    pooling,
    preprocess,
    recurrent,
    resize,
    shapes,
)

__all__ = [
    "convolution",
    "detection",
    "elementwise",
    "indexing",
    "normalization",
    "plumbing",
    "pooling",
    "preprocess",
    "recurrent",
    "resize",
    "shapes",
]
