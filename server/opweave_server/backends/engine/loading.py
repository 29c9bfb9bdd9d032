"""The front's half of loading a graph: have a worker load it, and put the layers that its config asks for in front."""

import asyncio
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

from opweave.formats import find_model_file
from opweave.loading import deferred_modules
from opweave.runtime import Settings
from opweave_server.backends.engine.hosting import Description, Reloader, load_and_describe
from opweave_server.backends.engine.runner import GraphRunner
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config import tensors
from opweave_server.config.audit import has_gpu
from opweave_server.config.data import sequence_policy
from opweave_server.config.pictures.parameters import without_image_entries
from opweave_server.config.published import Served
from opweave_server.config.task import find_task
from opweave_server.observe.logs import log
from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.middleware.preparing import Preparing
from opweave_server.scheduling.middleware.sequences import SequencePolicy
from opweave_server.scheduling.pipeline import Stage
from opweave_server.tasks.pictures.task import PictureTask

_IDLE_SECONDS_WITHOUT_CONFIG = 60
_MOST_BYTES_IN_THE_FRONT = 4 << 20
_snapshots = itertools.count()


async def load_graph_model(request: LoadRequest, path: Path) -> Version:
    request = replace(request, config=without_image_entries(request.config))
    config, resources = request.config, request.resources
    if config.decoupled:
        raise config.error("model_transaction_policy.decoupled", "only a Python model can be decoupled")
    folder = resources.supervisor.scratch / f"model{next(_snapshots)}"
    runner = GraphRunner(request, folder)
    load = partial(load_and_describe, config, path, resources.engine, not resources.like_triton, folder)
    try:
        async with resources.graph_workers.first_loads:
            model, memory = await runner.load(load, await asyncio.to_thread(_libraries, path, resources.engine))
            await runner.prepare(model.reloader, model.cost.inline_rows if _fits_the_front(model.reloader) else 0)
            # Tokenizers, labels and the like are read here.
            version = await asyncio.to_thread(_assemble, request, path, model, runner)
    except BaseException:
        await runner.close()
        raise
    for note in model.report.notes:
        log.info("model '%s': %s", request.name, note)
    if problem := model.reloader.snapshot.problem:
        log.warning(
            "model '%s' has no copy of its files, so it can only restart while they are unchanged: %s",
            request.name,
            problem,
        )
    version.report, version.why_not_ready = model.report, runner.why_not_ready
    version.memory = 0 if runner.inline_rows else memory
    runner.begin_serving()
    return version


def _fits_the_front(reloader: Reloader) -> bool:
    """Whether the front may load the model itself. It must be small, on the CPU, and read from a private copy."""
    is_small = reloader.snapshot.size <= _MOST_BYTES_IN_THE_FRONT
    return is_small and reloader.snapshot.copy is not None and reloader.settings.only_cpu


def _libraries(path: Path, settings: Settings) -> list[str]:
    """What the fork server should import, so that each worker need not."""
    return [load_and_describe.__module__, *deferred_modules(path, settings)]


def _assemble(request: LoadRequest, path: Path, model: Description, runner: GraphRunner) -> Version:
    config, policy = request.config, request.config.scheduling
    inputs, outputs, max_batch_size = model.inputs, model.outputs, model.max_batch_size
    if request.resources.like_triton and model.report.format == "onnx":
        request = replace(request, config=tensors.completed_like_triton(config, inputs, outputs, bool(max_batch_size)))
    task, taken = find_task(config, path, inputs, outputs), request.tensor_infos("input", inputs, bool(max_batch_size))
    if isinstance(task, PictureTask):
        task.memory = request.resources.memory
    pictures = task if isinstance(task, PictureTask) and task.replaces_tensors else None
    signature = request.signature(
        pictures.as_sent(taken) if pictures else taken,
        request.tensor_infos("output", outputs, bool(max_batch_size)),
        model.batched,
    )
    by_name = {spec.name: spec for spec in model.all_inputs}
    sequences = sequence_policy(config, config.sequences, by_name) if config.sequences else None
    if model.report.variables:
        sequences = sequences or SequencePolicy(_IDLE_SECONDS_WITHOUT_CONFIG, required=False)
        sequences = replace(sequences, states=[*sequences.states, *model.report.variables])
    workers = request.resources.workers
    stage: Stage = Batcher(runner, policy, model.cost, request.resources.max_run_seconds)
    if pictures:
        stage = Preparing(stage, pictures.prepare, policy, workers)
    served = Served(
        model.report.format,
        max_batch_size,
        model.batching,
        batches=model.reloader.merger is not None,
        filename=file.name if (file := find_model_file(path)).parent == path else "",
        on_gpu=has_gpu(request.resources.engine.providers),
    )
    return assemble(request, signature, stage, served, sequences, task)
