"""How a task route finds its model and runs a job on it."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from opweave_server.api.calls import Call, Reply, json_reply
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.tasks.task import Plan, Task, TaskRequest
from opweave_server.tasks.text.task import OpenTextTask

Kind = TypeVar("Kind", bound=Task)


async def run_task(call: Call, name: str, plan: Plan) -> Reply:
    """Answer with the result of the plan's job, as JSON. That of a large request is written in a worker thread."""
    size = len(call.body) + sum(map(len, call.query.values()))
    reply: Reply = await call.submit(name, partial(TaskRequest, lambda task: plan(task).then(json_reply), size))
    return reply


def able(task: Task, kind: type[Kind], purpose: str) -> Kind:
    """The task, if it is of the kind that a route needs."""
    if isinstance(task, kind):
        return task
    cause = task.reason if isinstance(task, OpenTextTask) else f"its task is {task.name}"
    raise BadRequest(f"the model cannot be used for {purpose}: {cause}")


def chosen_model(call: Call, model: Any, fits: Callable[[Task], bool]) -> str:
    """The model that a request names. If it names none, the only one whose task fits, or the only one of all."""
    if model is not None:
        return served_name(call, model)
    entries = call.service.repository.entries
    names = list(entries) if len(entries) == 1 else models_with_task(call, fits)
    if len(names) != 1:
        raise BadRequest(
            f"the request names no model, and {len(names)} loaded models could take it. "
            "Name one, as 'model' or with the path /models/NAME, whichever the route takes"
        )
    return names[0]


def served_name(call: Call, model: Any) -> str:
    """A client may name a model from the hub as OWNER/REPO too."""
    if not isinstance(model, str) or not model:
        raise BadRequest(f"'model' is {shown(model)}, not the name of a model")
    entries = call.service.repository.entries
    if model in entries:
        return model
    return next((name for name, entry in entries.items() if entry.location.download.repository == model), model)


def models_with_task(call: Call, fits: Callable[[Task], bool]) -> list[str]:
    """The names of the loaded models whose highest version has such a task."""
    highest = {name: [*entry.serving.values()][-1:] for name, entry in call.service.repository.entries.items()}
    return [name for name, versions in highest.items() for version in versions if version.task and fits(version.task)]
