"""Reads timm's `config.json`, whose `pretrained_cfg` has the transform that the model was evaluated with."""

import math
from collections.abc import Mapping
from typing import Any

from opweave_server.config.pictures.description import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Postprocessing,
    Preprocessing,
    UnknownStep,
    labels_of,
    number,
    numbers,
    side,
    size_of,
)
from opweave_server.protocol.errors import shown
from opweave_server.tasks.pictures.geometry import Canvas, Geometry, KeepRatio, ShortSide, Size, Stretch
from opweave_server.tasks.pictures.inputs import Normalization
from opweave_server.tasks.pictures.resampling import PILLOW_FILTERS

_DEFAULT_CROP_PCT = 0.875


def is_timm(config: Mapping[str, Any]) -> bool:
    """Older files have the fields of `pretrained_cfg` at the top."""
    return "pretrained_cfg" in config or {"architecture", "input_size"} <= config.keys()


def preprocessing(config: Mapping[str, Any], fixed: Size | None) -> Preprocessing:
    """`fixed` is the size that the graph takes, which tells whether it was exported at timm's test size."""
    fields = {key: value for key, value in config.get("pretrained_cfg", config).items() if value is not None}
    size, crop_pct = size_of(fields["input_size"][1:]), fields.get("crop_pct", _DEFAULT_CROP_PCT)
    if fixed and fixed != size:
        is_test_size = "test_input_size" in fields and fixed == size_of(fields["test_input_size"][1:])
        size, crop_pct = fixed, fields.get("test_crop_pct", crop_pct) if is_test_size else crop_pct
    width, height = (side(math.floor(each / number(crop_pct))) for each in size)
    mean, deviation = numbers(fields.get("mean", IMAGENET_MEAN)), numbers(fields.get("std", IMAGENET_DEVIATION))
    resizes: dict[str, Stretch | ShortSide | KeepRatio] = {
        "center": ShortSide(width) if width == height else KeepRatio((width, height), covers=True),
        "squash": Stretch((width, height)),
        "border": KeepRatio((width, height)),
    }
    mode, interpolation = fields.get("crop_mode", "center"), fields.get("interpolation", "bicubic")
    if mode not in resizes or interpolation not in PILLOW_FILTERS:
        raise UnknownStep(f"opweave does not know crop_mode {shown(mode)} with interpolation {shown(interpolation)}")
    fill = tuple(round(255 * each) for each in mean) if mode == "border" else (0,)
    geometry = Geometry(resizes[mode], interpolation, Canvas(size, fill=fill, rounding=round))
    return Preprocessing(geometry, Normalization.of(mean, deviation, 1 / 255))


def postprocessing(config: Mapping[str, Any], features: int | None) -> Postprocessing:
    """`features` is the width of the model's output. A model that was exported without its classifier embeds."""
    classes = config.get("num_classes", config.get("pretrained_cfg", {}).get("num_classes"))
    if classes == 0 or (features is not None and classes != features == config.get("num_features")):
        return Postprocessing("embedding")
    names = config.get("label_names") or config.get("labels") or config.get("id2label") or []
    return Postprocessing("softmax", labels_of(names))
