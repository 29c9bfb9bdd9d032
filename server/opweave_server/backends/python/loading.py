"""Loads a `model.py` in child processes."""

import asyncio
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from opweave_server.backends.python.folder_copy import FolderCopy
from opweave_server.backends.python.process import ModelProcess
from opweave_server.backends.python.runner import PythonRunner, StartProcess
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config.data import sequence_policy
from opweave_server.config.pbtxt import auto_completed
from opweave_server.config.published import Served, python_config
from opweave_server.config.spec import ModelSpec
from opweave_server.observe.logs import log
from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.cost import Cost

_copies = itertools.count()


async def load_python_model(request: LoadRequest, file: Path) -> Version:
    """Start a model's processes. No thread waits for them, because their `initialize` may load other models."""
    completed = request.config

    def complete_config(text: str) -> dict[str, Any]:
        nonlocal completed
        completed = auto_completed(request.config, json.loads(text))
        _check(completed)
        return python_config(completed, request.name, file.name)

    async def start(setup: dict[str, Any], is_first: bool = False) -> ModelProcess:
        folder = copy.original if is_first else await asyncio.to_thread(copy.folder_to_start_from)
        arguments = setup["arguments"] | {"model_repository": str(folder)}
        place = {"file": str(folder / file.relative_to(copy.original)), "arguments": arguments}
        return await ModelProcess.start(request, setup | place, complete_config)

    file, own_folder = file.absolute(), request.config.folder and request.config.folder.absolute()
    copies = request.resources.supervisor.scratch / f"program{next(_copies)}"
    copy = await asyncio.to_thread(FolderCopy, file, own_folder, copies)
    processes: dict[ModelProcess, StartProcess] = {}
    try:
        for setup in _setups(request, file):
            processes[await start(setup, is_first=True)] = partial(start, setup)
        await asyncio.to_thread(copy.ignore_own_writes)
        return _served(replace(request, config=completed), processes, file, copy)
    except BaseException:
        for process in processes:
            process.process.kill()
        await asyncio.to_thread(copy.remove)
        raise


def _setups(request: LoadRequest, file: Path) -> Iterator[dict[str, Any]]:
    """The first message for each instance's process, without the paths of its files."""
    config = python_config(request.config, request.name, file.name)
    for group in config["instance_group"]:
        for index in range(group["count"]):
            arguments = {
                "model_name": request.name,
                "model_version": str(request.number),
                "model_instance_name": f"{group['name']}_{index}",
                "model_instance_kind": group["kind"].removeprefix("KIND_"),
                "model_instance_device_id": "0",
            }
            yield {"config": config, "arguments": arguments, "log_level": log.level}


def _check(config: ModelSpec) -> None:
    if not (config.inputs or config.outputs):
        raise config.error("input", "a Python model needs its tensors in its config, or from auto_complete_config")
    if config.batch_inputs or config.batch_outputs:
        field = "batch_input" if config.batch_inputs else "batch_output"
        raise config.error(field, "a Python model gets each request by itself")


def _served(request: LoadRequest, processes: dict[ModelProcess, StartProcess], file: Path, copy: FolderCopy) -> Version:
    config = request.config
    batched = bool(config.max_batch_size)
    inputs, outputs = request.declared_tensors("input"), request.declared_tensors("output")
    signature = request.signature(inputs, outputs, batched, config.decoupled)
    batches = batched and bool(config.sequences or config.dynamic_batching)
    policy = config.scheduling if batches else replace(config.scheduling, most_rows=1)
    sequences = None
    if config.sequences:
        # Triton's limit on live sequences, on which a model that keeps state of its own may rely.
        slots = (config.sequences.most_candidates or config.max_batch_size or 1) * len(processes)
        sequences = replace(sequence_policy(config, config.sequences, {}), slots=slots)
    controls = sequences.controls if sequences else ()
    runner = PythonRunner(request.name, config, processes, controls, policy.most_rows, copy)
    batcher = Batcher(runner, policy, Cost(), request.resources.max_run_seconds)
    batching = "yes: its config says so" if batches else "no: a Python model needs dynamic_batching and max_batch_size"
    served = Served("python", config.max_batch_size or 0, batching, filename=file.name)
    version = assemble(request, signature, batcher, served, sequences)
    version.is_program = True
    version.memory = sum(process.process.resident_bytes() for process in processes)
    version.why_not_ready = runner.why_not_ready
    runner.begin_serving()
    return version
