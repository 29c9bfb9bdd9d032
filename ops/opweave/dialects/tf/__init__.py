"""The ops of frozen TensorFlow graphs."""

from opweave.dialects.tf import control, elementwise, images, indexing, layers, linalg, shapes

__all__ = ["control", "elementwise", "images", "indexing", "layers", "linalg", "shapes"]
