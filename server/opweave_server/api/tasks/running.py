"""How a task route finds its model and runs a job on it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from opweave_server.api.calls import Call, Reply, json_reply
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.tasks.task import Plan, Task, TaskRequest


async def run_task(call: Call, name: str, plan: Plan) -> Reply:
    """Answer with the result of the plan's job, as JSON. That of a large request is written in a worker thread."""
    reply: Reply = await call.submit(
        name, partial(TaskRequest, lambda task: plan(task).then(json_reply), len(call.body))
    )
    return reply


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
