"""Reads TFLite's metadata as its Task library does."""

from collections.abc import Sequence
from typing import Any

from opweave import TensorSpec
from opweave.formats import ScoreCalibration, TensorMetadata
from opweave_server.config.pictures.description import Postprocessing, Preprocessing, UnknownStep, number, numbers
from opweave_server.tasks.pictures.geometry import Geometry, Size, Stretch
from opweave_server.tasks.pictures.heads import Calibration
from opweave_server.tasks.pictures.inputs import Normalization

_DETECTOR_OUTPUTS = (
    ("location", "locations"),
    ("category", "classes"),
    ("score", "scores"),
    ("number of detections",),
)
_BOX_FORMS = {1: "boundaries", 2: "upper_left", 3: "center"}
_TRANSFORMS = {0: "identity", 1: "log", 2: "logit"}


def preprocessing(image: TensorMetadata, spec: TensorSpec, fixed: Size | None) -> Preprocessing:
    if (size := fixed or image.default_size) is None:
        raise UnknownStep("neither it nor the input's shape gives the picture's size")
    # For a uint8 input, the mean and deviation only repeat what its scale and zero point mean.
    normalizes = image.mean and spec.dtype != "uint8"
    normalization = Normalization.of(numbers(image.mean), numbers(image.deviation)) if normalizes else None
    return Preprocessing(Geometry(Stretch(size), "bilinear"), normalization)


def postprocessing(outputs: Sequence[TensorMetadata]) -> Postprocessing:
    if any(output.boxes for output in outputs):
        return _detector(outputs)
    if len(outputs) != 1 or not outputs[0].labels:
        return Postprocessing("")
    (output,) = outputs
    if output.is_image:
        return Postprocessing("segmentation", output.labels, {"channels_last": True})
    return Postprocessing("scores", output.labels, {"calibration": _calibration(output.calibration)})


def _detector(outputs: Sequence[TensorMetadata]) -> Postprocessing:
    named = [output for names in _DETECTOR_OUTPUTS for output in outputs if output.name.lower() in names]
    if len(named) != len(_DETECTOR_OUTPUTS) or (layout := named[0].boxes) is None:
        raise UnknownStep("its outputs are not named location, category, score and number of detections")
    _, classes, scores, _ = named
    if layout.type not in _BOX_FORMS or sorted(order := layout.order or (0, 1, 2, 3)) != [0, 1, 2, 3]:
        raise UnknownStep("it does not say how a box is laid out")
    settings: dict[str, Any] = {
        "outputs": tuple(output.tensor for output in named),
        "order": order,
        "form": _BOX_FORMS[layout.type],
        "in_pixels": layout.in_pixels,
        "calibration": _calibration(scores.calibration),
    }
    if scores.threshold is not None:
        settings["threshold"] = number(scores.threshold)
    return Postprocessing("ssd", classes.labels, settings)


def _calibration(given: ScoreCalibration | None) -> Calibration | None:
    if given is None:
        return None
    curves = tuple(tuple(number(float(each)) for each in line.split(",")) if line else () for line in given.lines)
    if not curves or given.transform not in _TRANSFORMS or any(len(curve) not in (0, 3, 4) for curve in curves):
        raise UnknownStep("its score calibration is missing or not valid")
    return Calibration(curves, _TRANSFORMS[given.transform], given.default_score)
