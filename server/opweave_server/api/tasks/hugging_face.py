"""A model's own task, as `huggingface_hub.InferenceClient` calls it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from opweave_server.api.calls import Call, Reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.running import chosen_model, run_task
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.json_text import parse
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.tasks.task import Task

ROUTES = RouteGroup("Hugging Face tasks", Role.INFER, infers=True)
_STARTS_LIKE_JSON = re.compile(rb"(\xef\xbb\xbf)?\s*[{\[]")


@ROUTES.post("/models/{name:path}", "/", example={"inputs": "A cat sleeps.", "parameters": {}})
async def own_task(call: Call) -> Reply:
    """Run the model's own task on `inputs`, or on a file that is the whole body. The query may hold parameters too."""

    def plan(task: Task) -> Job[Any]:
        inputs, parameters = _inputs_and_parameters(call)
        return task.call(inputs, {key: typed(value) for key, value in call.query.items()} | dict(parameters))

    return await run_task(call, chosen_model(call, call.params.get("name"), lambda task: True), plan)


def _inputs_and_parameters(call: Call) -> tuple[Any, Mapping[str, Any]]:
    # The Content-Type says little: the client sends none with a file, and curl calls every body a URL-encoded form.
    if call.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        form = call.form()
        if "inputs" not in form:
            raise BadRequest("the form has no field 'inputs'")
        return form.pop("inputs"), {key: typed(value.decode(errors="replace")) for key, value in form.items()}
    if call.body and not _STARTS_LIKE_JSON.match(call.body):
        return call.body, {}
    document = call.json()
    if "inputs" not in document:
        raise BadRequest("the request has no 'inputs'")
    inputs, parameters = document.pop("inputs"), document.pop("parameters", None) or {}
    if not isinstance(parameters, dict):
        raise BadRequest(f"'parameters' is {shown(parameters)}, not an object")
    # The client puts the parameters of feature extraction beside the inputs.
    return inputs, document | parameters


def typed(text: str) -> Any:
    """A value from a query or a form, where `5` and `true` mean what they do in JSON."""
    with suppress(BadRequest):
        return parse(text.encode())
    return text
