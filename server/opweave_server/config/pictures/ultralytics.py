"""Reads the metadata that Ultralytics' exporter writes into ONNX and TFLite files."""

import ast
import json
from collections.abc import Mapping
from typing import Any

from opweave_server.config.pictures.description import (
    LETTERBOX_LEVEL,
    Postprocessing,
    Preprocessing,
    UnknownStep,
    labels_of,
    size_of,
)
from opweave_server.protocol.errors import shown
from opweave_server.tasks.pictures.geometry import Canvas, Geometry, KeepRatio, ShortSide, Size, Stretch
from opweave_server.tasks.pictures.inputs import Normalization
from opweave_server.tasks.pictures.resampling import OPENCV_LINEAR

Fields = Mapping[str, Any]

_LONGEST_LITERAL = 1 << 20
# The outputs of these tasks begin with a detector's columns. The masks and keypoints that follow are ignored.
_WITH_BOXES = ("detect", "segment", "pose")


def is_ultralytics(metadata: Fields) -> bool:
    return {"task", "names", "imgsz"} <= metadata.keys()


def parsed(value: Any) -> Any:
    """Text that is JSON or a Python literal, as its value. It is only parsed: a name or a call in it is an error."""
    if not isinstance(value, str):
        return value
    if len(value) > _LONGEST_LITERAL:
        raise UnknownStep(f"a value has more than {_LONGEST_LITERAL} characters")
    try:
        return json.loads(value)
    except ValueError:
        try:
            return ast.literal_eval(value)
        except (ValueError, SyntaxError, MemoryError):
            raise UnknownStep(f"{shown(value)} is not a literal") from None


def preprocessing(metadata: Fields, fixed: Size | None) -> Preprocessing:
    width, height = size = fixed or size_of(parsed(metadata["imgsz"]))
    if metadata["task"] == "classify":
        resize = ShortSide(width) if width == height else Stretch(size)
        geometry = Geometry(resize, "bilinear", Canvas(size, rounding=round))
    else:
        geometry = Geometry(KeepRatio(size), OPENCV_LINEAR, Canvas(size, fill=(LETTERBOX_LEVEL,)))
    return Preprocessing(geometry, Normalization((0,), (1 / 255,)))


def postprocessing(metadata: Fields, is_tflite: bool, channels_last: bool) -> Postprocessing:
    labels, task = labels_of(parsed(metadata["names"])), metadata["task"]
    if task == "classify":
        return Postprocessing("scores", labels)
    if task not in _WITH_BOXES or metadata.get("head") == "RTDETRDecoder":
        raise UnknownStep(f"opweave does not know the task {shown(task)} with this head")
    if parsed(metadata.get("end2end")) or parsed(metadata.get("args", {})).get("nms"):
        return Postprocessing("yolo_end2end", labels, {"in_pixels": not (is_tflite and channels_last)})
    settings = {"in_pixels": not is_tflite, "classes": len(labels) or None, "has_extras": task != "detect"}
    return Postprocessing("yolo", labels, settings)
