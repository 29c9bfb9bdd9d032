"""TensorFlow's ops, as SavedModels and frozen graphs have them."""

from opweave.dialects.tf import (
    audio,
    control,
    elementwise,
    examples,
    images,
    indexing,
    layers,
    linalg,
    quantization,
    resources,
    shapes,
    sparse,
    strings,
)

__all__ = [
    "audio",
    "control",
    "elementwise",
    "examples",
    "images",
    "indexing",
    "layers",
    "linalg",
    "quantization",
    "resources",
    "shapes",
    "sparse",
    "strings",
]
