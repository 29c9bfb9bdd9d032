"""What a loaded model is and what can be sent to it, as the page shows it."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Any

from opweave import Array, ModelError
from opweave_server.api import examples
from opweave_server.backends.samples import SAMPLES_FILE, read_samples
from opweave_server.backends.version import Version
from opweave_server.protocol.signature import TensorInfo
from opweave_server.repository.entry import Entry
from opweave_server.tasks.pictures.task import PictureTask
from opweave_server.tasks.task import Task
from opweave_server.tasks.text.answers import Answerer
from opweave_server.tasks.text.classification import Classifier
from opweave_server.tasks.text.embedding import Embedder
from opweave_server.tasks.text.entities import EntityFinder
from opweave_server.tasks.text.task import TextTask

_MOST_SAMPLE_FILE_BYTES = 1 << 20


async def model_details(entry: Entry, is_admin: bool) -> dict[str, Any]:
    """The highest version comes first. Only an admin gets the model's own samples, which may be real data."""
    versions = []
    for number, version in reversed(entry.serving.items()):
        place = entry.location.versions.get(number)
        has_own_folder = is_admin and place != entry.location.folder
        own = await asyncio.to_thread(_own_samples, place / SAMPLES_FILE) if place and has_own_folder else None
        versions.append(_version(version) | {"example": examples.example_tensors(version, own)})
    return {"versions": versions}


def _own_samples(file: Path) -> dict[str, Array] | None:
    with suppress(OSError, ModelError):
        if file.stat().st_size <= _MOST_SAMPLE_FILE_BYTES:
            return read_samples(file).inputs
    return None


def _version(version: Version) -> dict[str, Any]:
    signature, config, report, task = version.pipeline.signature, version.config, version.report, version.task
    ops, stop = (report.ops.most_common(), report.traits.proof.stop) if report else ([], None)
    is_served = isinstance(task, TextTask | PictureTask)
    return {
        "version": signature.version,
        "format": report.format if report else config.platform,
        "batching": version.batching,
        "proof_stop": stop and stop.reason,
        "task": task and task.describe(),
        "uses": _uses(task),
        "max_batch_size": config.max_batch_size,
        "parameters": examples.ONE_STEP_SEQUENCE if config.has_sequences else None,
        "inputs": list(map(_tensor, signature.inputs)),
        "outputs": list(map(_tensor, signature.outputs)),
        "shortcut": _tensor(task.unlisted_inputs[0]) if task and is_served and task.unlisted_inputs else None,
        "file_inputs": examples.file_inputs(version),
        "picture": examples.example_picture() if isinstance(task, PictureTask) else None,
        "image_format": config.parameters.get("image_format", ""),
        "ops": [{"name": str(op), "runs": op.runs, "count": count} for op, count in ops],
        "steps": config.step_models,
    }


def _uses(task: Task | None) -> list[str]:
    """The forms that the page offers for a task, by their keys in tasks.js."""
    if isinstance(task, Classifier):
        labels = "pair-classification" if task.needs_pairs else task.name
        return ["reranking"] * task.reranks + ["zero-shot"] * task.does_zero_shot + [labels]
    if isinstance(task, Embedder):
        return ["similarity", task.name]
    has_head = isinstance(task, PictureTask) and not isinstance(task.head, str)
    return [task.name] if task and (has_head or isinstance(task, EntityFinder | Answerer)) else []


def _tensor(info: TensorInfo) -> dict[str, Any]:
    return info.metadata() | {"any_rank": info.shape is None, "optional": info.optional, "labels": info.listed_labels}
