"""TFLite's builtins, the custom ops that LiteRT ships, and the ops that Circle adds."""

from opweave.dialects.tflite import (
    circle,
    control,
    detection,
    elementwise,
    indexing,
    layers,
    lookups,
    numeric,
    recurrent,
    reductions,
    shapes,
)

__all__ = [
    "circle",
    "control",
    "detection",
    "elementwise",
    "indexing",
    "layers",
    "lookups",
    "numeric",
    "recurrent",
    "reductions",
    "shapes",
]
