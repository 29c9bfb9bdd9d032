"""DeepStack's detection API, which camera recorders such as Frigate and Blue Iris call."""

from functools import partial
from time import perf_counter
from typing import Any

from opweave.errors import quoted
from opweave_server.api.calls import Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.running import models_with_task
from opweave_server.protocol.errors import BadRequest, NotFound, RequestError, Unavailable
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.tasks.options import share
from opweave_server.tasks.pictures.detection import Detector
from opweave_server.tasks.pictures.heads import Options
from opweave_server.tasks.pictures.task import PictureTask
from opweave_server.tasks.task import Task, TaskRequest

_DEFAULT_CONFIDENCE = 0.4
# Frigate has room for this many, and fails on a longer list.
MOST_PREDICTIONS = 20
_FIELDS = {"image": {"type": "string", "format": "binary"}, "min_confidence": {"type": "number", "default": 0.4}}
_FORM = {"requestBody": {"content": {"multipart/form-data": {"schema": {"type": "object", "properties": _FIELDS}}}}}


def _error(error: RequestError) -> tuple[int, Any]:
    return error.http_status, {"success": False, "error": str(error)}


ROUTES = RouteGroup("DeepStack", Role.INFER, errors=_error, key_field="api_key")


@ROUTES.post("/v1/vision/custom/list")
async def detectors(call: Call) -> Reply:
    """The names of the detectors that are loaded."""
    return json_reply({"success": True, "models": _detectors(call)})


@ROUTES.post("/v1/vision/detection", "/v1/vision/custom/{name}", infers=True, openapi=_FORM)
async def detect(call: Call) -> Reply:
    """Find the objects in a picture. Without a name, the only detector is used, or the one called `detection`."""
    began, form = perf_counter(), call.form()
    if not (picture := form.get("image")):
        raise BadRequest("the form needs a picture in its field 'image'")
    options = Options(MOST_PREDICTIONS, threshold=_confidence(form.get("min_confidence")))
    name = call.params.get("name") or _default_detector(call)
    (boxes,) = await call.submit(name, partial(TaskRequest, partial(_job, name, picture, options), len(picture)))
    predictions = [
        {"label": each["label"], "confidence": each["score"]}
        | {f"{corner[0]}_{corner[1:]}": pixel for corner, pixel in each["box"].items()}
        for each in boxes
    ]
    milliseconds = round((perf_counter() - began) * 1e3)
    message = f"Found {', '.join(each['label'] for each in boxes)}" if boxes else "No objects found"
    extras = {"count": len(boxes), "message": message, "inferenceMs": milliseconds, "processMs": milliseconds}
    return json_reply({"success": True, "predictions": predictions, **extras})


def _confidence(field: bytes | None) -> float:
    try:
        given: float | str = float(field) if field else _DEFAULT_CONFIDENCE
    except ValueError:
        given = (field or b"").decode(errors="replace")
    return share({"min_confidence": given}, "min_confidence", _DEFAULT_CONFIDENCE)


def _job(name: str, picture: bytes, options: Options, task: Task) -> Job[Any]:
    if not isinstance(task, PictureTask) or not isinstance(task.head, Detector | str):
        raise BadRequest(f"model '{name}' is not a detector: its task is {task.name}")
    return task.job([picture], options)


def _detectors(call: Call) -> list[str]:
    return models_with_task(call, lambda task: task.name == Detector.task)


def _default_detector(call: Call) -> str:
    if "detection" in call.service.repository.entries:
        return "detection"
    # Which model is the only detector must not depend on which one loaded first.
    if not call.service.started:
        raise Unavailable("the server is still loading its models")
    if len(names := _detectors(call)) > 1:
        raise BadRequest(f"{quoted(names)} are all detectors; use /v1/vision/custom/NAME, or name one 'detection'")
    if not names:
        raise NotFound("no detector is loaded; use /v1/vision/custom/NAME to load one on demand")
    return names[0]
