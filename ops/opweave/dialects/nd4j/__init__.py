"""libnd4j's ops. Their attributes are the lists `iargs`, `targs`, `bargs` and `dargs`, and an input overrides them."""

from opweave.dialects.nd4j import (
    control,
    detection,
    elementwise,
    generators,
    images,
    indexing,
    layers,
    linalg,
    recurrent,
    reductions,
    shapes,
    training,
)

__all__ = [
    "control",
    "detection",
    "elementwise",
    "generators",
    "images",
    "indexing",
    "layers",
    "linalg",
    "recurrent",
    "reductions",
    "shapes",
    "training",
]
