"""A model, as the page shows it."""

from typing import Any

from opweave_server.backends.version import Version
from opweave_server.protocol.errors import encodable
from opweave_server.protocol.signature import TensorInfo
from opweave_server.repository.entry import Entry
from opweave_server.repository.states import State
from opweave_server.tasks.pictures.task import PICTURE, PictureTask
from opweave_server.tasks.task import Task
from opweave_server.tasks.text.task import TEXT, TextTask


def model_row(entry: Entry) -> dict[str, Any]:
    return {
        "name": encodable(entry.location.name),
        "state": _state(entry),
        "failure": encodable(entry.failure),
        "versions": list(entry.serving),
        # It changes with each swap, which is when the page asks for the details again.
        "revision": str(hash(tuple(entry.serving.values()))),
    }


def _state(entry: Entry) -> str:
    if entry.serving:
        return "ready"
    if State.LOADING in entry.states:
        return "loading"
    if entry.failure:
        return "failed"
    if entry.on_demand:
        return "on demand"
    return "unloading" if State.UNLOADING in entry.states else "not loaded"


def model_details(entry: Entry) -> dict[str, Any]:
    """The highest version comes first."""
    return {"versions": [_version(version) for version in reversed(entry.serving.values())]}


def _version(version: Version) -> dict[str, Any]:
    signature, config, report = version.pipeline.signature, version.config, version.report
    ops = report.ops.most_common() if report else []
    return {
        "version": signature.version,
        "format": report.format if report else config.platform or config.backend,
        "batching": encodable(version.batching),
        "task": encodable(version.task.describe()) if version.task else None,
        "max_batch_size": config.max_batch_size,
        "in_sequences": config.HasField("sequence_batching"),
        "inputs": list(map(_tensor, signature.inputs)),
        "outputs": list(map(_tensor, signature.outputs)),
        "text": _tensor(signature.input(TEXT)) if isinstance(version.task, TextTask) else None,
        "picture": _tensor(PICTURE) if _takes_pictures(version.task) else None,
        "image_format": config.parameters["image_format"].string_value if "image_format" in config.parameters else "",
        "ops": [{"name": encodable(str(op)), "runs": op.runs, "count": count} for op, count in ops],
        "steps": [step.model_name for step in config.ensemble_scheduling.step],
    }


def _takes_pictures(task: Task | None) -> bool:
    return isinstance(task, PictureTask) and bool(task.unlisted_inputs)


def _tensor(port: TensorInfo) -> dict[str, Any]:
    # The last line break of a label file leaves an empty label.
    labels = list(port.labels)
    while labels and not labels[-1]:
        labels.pop()
    return port.metadata() | {"any_rank": port.shape is None, "optional": port.optional, "labels": labels}
