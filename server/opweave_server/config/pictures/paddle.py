"""Reads PaddleDetection's `infer_cfg.yml` and PaddleX's `inference.yml`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opweave_server.config.pictures.description import (
    IMAGENET_DEVIATION,
    IMAGENET_MEAN,
    Postprocessing,
    Preprocessing,
    UnknownStep,
    fraction,
    labels_of,
    number,
    numbers,
    side,
    size_of,
)
from opweave_server.protocol.errors import shown
from opweave_server.tasks.pictures.geometry import Canvas, Geometry, KeepRatio, Stretch
from opweave_server.tasks.pictures.inputs import Normalization
from opweave_server.tasks.pictures.resampling import OPENCV_FILTERS, OPENCV_LINEAR

Fields = Mapping[str, Any]

DETECTION_FILE, PADDLEX_FILE = "infer_cfg.yml", "inference.yml"
_RESIZE_DEFAULTS = {DETECTION_FILE: {"keep_ratio": True, "interp": 1}, PADDLEX_FILE: {"keep_ratio": False, "interp": 2}}
_INTERPOLATIONS = {"NEAREST": 0, "LINEAR": 1, "BILINEAR": 1, "CUBIC": 2, "BICUBIC": 2}
_PILLOW_FILTERS = ("nearest", "bilinear", "bicubic")
_PASSED_OVER = ("Permute", "ToCHWImage", "KeepKeys")
_UNCHANGED = Normalization((0,), (1,))


def preprocessing(file: Fields, name: str) -> Preprocessing:
    if "Preprocess" in file:
        steps = [(step["type"], step) for step in file["Preprocess"]]
    else:
        steps = [pair for step in file["PreProcess"]["transform_ops"] for pair in step.items()]
    geometry, normalization, channels = Geometry(None, OPENCV_LINEAR), _UNCHANGED, "rgb"
    for kind, given in steps:
        fields = {key: value for key, value in (given or {}).items() if value is not None}
        if kind in ("Resize", "ResizeImage") and geometry.resize is None and geometry.canvas is None:
            geometry = _resize_image(fields) if kind == "ResizeImage" else _resize(_RESIZE_DEFAULTS[name] | fields)
        elif kind in ("CropImage", "Pad", "PadStride") and geometry.canvas is None:
            geometry = replace(geometry, canvas=_canvas(kind, fields, normalization))
        elif kind == "NormalizeImage" and normalization is _UNCHANGED:
            normalization = _normalization(fields)
        elif kind == "DecodeImage":
            channels = "bgr" if fields.get("img_mode") == "BGR" or fields.get("to_rgb") is False else "rgb"
        elif kind == "Permute" and fields.get("to_bgr"):
            raise UnknownStep("opweave does not know the step 'Permute' with to_bgr")
        elif kind not in _PASSED_OVER and not kind.endswith("LabelEncode"):
            raise UnknownStep(f"opweave does not know the step {shown(kind)} at this place")
    return Preprocessing(geometry, normalization, channels)


def _filter(interpolation: Any, filters: Sequence[str] = OPENCV_FILTERS) -> str:
    index = _INTERPOLATIONS.get(interpolation.upper()) if isinstance(interpolation, str) else interpolation
    if type(index) is not int or not 0 <= index < len(filters):
        raise UnknownStep(f"opweave does not know the interpolation {shown(interpolation)}")
    return filters[index]


def _resize(fields: Fields) -> Geometry:
    if "max_size" in fields:
        raise UnknownStep("opweave does not know the Resize of PaddleDetection before 2.0")
    size = size_of(fields["target_size"])
    return Geometry(KeepRatio(size, turns=True) if fields["keep_ratio"] else Stretch(size), _filter(fields["interp"]))


def _resize_image(fields: Fields) -> Geometry:
    filters = _PILLOW_FILTERS if str(fields.get("backend")).lower() == "pil" else OPENCV_FILTERS
    filter = _filter(fields.get("interpolation", "LINEAR"), filters)
    if fields.get("resize_short"):
        return Geometry(KeepRatio(size_of(fields["resize_short"]), covers=True), filter)
    # Unlike the detectors' sizes, those of classifiers have the width first.
    height, width = size_of(fields["size"])
    return Geometry(Stretch((width, height)), filter)


def _canvas(kind: str, fields: Fields, normalization: Normalization) -> Canvas | None:
    """`normalization` is what the steps so far have done to the levels."""
    if kind == "CropImage":
        height, width = size_of(fields.get("size", 224))
        return Canvas((width, height))
    fill = numbers(fields.get("fill_value", 114)) if kind == "Pad" else (0,)
    levels = tuple((np.divide(fill, normalization.scale) + normalization.mean).tolist())
    if kind == "Pad":
        return Canvas(size_of(fields["size"]), centred=False, fill=levels)
    return Canvas(multiple=side(fields["stride"]), centred=False, fill=levels) if fields["stride"] > 0 else None


def _normalization(fields: Fields) -> Normalization:
    scale = fields.get("scale", 1 / 255 if fields.get("is_scale", True) else 1)
    rescale = fraction(scale) if isinstance(scale, str) else number(scale)
    if fields.get("norm_type", "mean_std") != "mean_std":
        return Normalization((0,), (rescale,))
    mean, deviation = numbers(fields.get("mean", IMAGENET_MEAN)), numbers(fields.get("std", IMAGENET_DEVIATION))
    return Normalization.of(mean, deviation, rescale)


def postprocessing(file: Fields) -> Postprocessing:
    if "Preprocess" in file:
        settings = {"threshold": number(file["draw_threshold"])} if "draw_threshold" in file else {}
        return Postprocessing("paddle", labels_of(file.get("label_list") or []), settings)
    if "Topk" not in (file.get("PostProcess") or {}):
        return Postprocessing("")
    # The softmax is in the graph.
    topk = file["PostProcess"]["Topk"] or {}
    return Postprocessing("scores", labels_of(topk.get("label_list") or []), {"top_k": side(topk.get("topk", 5))})
