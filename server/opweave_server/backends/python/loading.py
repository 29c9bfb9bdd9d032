"""Loads a `model.py` in child processes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from opweave_server.backends.python.runner import PythonRunner
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config import tensors
from opweave_server.config.data import sequence_policy
from opweave_server.config.pbtxt import auto_completed
from opweave_server.config.published import Served, python_config
from opweave_server.observe.logs import log
from opweave_server.workers.python_child import Child


def load_python_model(request: LoadRequest, file: Path) -> Version:
    children: dict[Child, Callable[[], Child]] = {}
    try:
        for index in range(request.config.scheduling.most_running or 1):
            spawn = partial(Child, _setup(request, file.absolute(), index))
            children[spawn()] = spawn
        return _served(replace(request, config=auto_completed(request.config, next(iter(children)).config)), children)
    except BaseException:
        for child in children:
            child.kill()
        raise


def _setup(request: LoadRequest, file: Path, index: int) -> dict[str, object]:
    arguments = {
        "model_name": request.name,
        "model_version": str(request.number),
        "model_repository": str((request.config.folder or file.parent).absolute()),
        "model_instance_name": f"{request.name}_0_{index}",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }
    config = python_config(request.config, request.name, file.name)
    return {"file": str(file), "config": config, "arguments": arguments, "log_level": log.level}


def _served(request: LoadRequest, children: dict[Child, Callable[[], Child]]) -> Version:
    config = request.config
    if not (config.inputs or config.outputs):
        raise config.error("input", "a Python model needs its tensors in its config, or from auto_complete_config")
    if config.batch_inputs or config.batch_outputs:
        field = "batch_input" if config.batch_inputs else "batch_output"
        raise config.error(field, "a Python model gets each request by itself")
    batched = bool(config.max_batch_size)
    inputs, outputs = (
        request.tensor_infos(side, tensors.declared_specs(config, side), batched) for side in ("input", "output")
    )
    signature = request.signature(inputs, outputs, batched, config.decoupled)
    batches = batched and bool(config.sequences or config.dynamic_batching)
    policy = config.scheduling if batches else replace(config.scheduling, most_rows=1)
    names = {*(tensor.name for tensor in outputs), *config.state_outputs}
    runner = PythonRunner(children, names, config.ragged_tensors, policy, request.route, request.loop)
    sequences = None
    if config.sequences:
        # Triton's limit on live sequences, on which a model that keeps state of its own may rely.
        slots = (config.sequences.most_candidates or config.max_batch_size or 1) * len(children)
        sequences = replace(sequence_policy(config, config.sequences, {}), slots=slots)
    batching = "yes: its config says so" if batches else "no: a Python model needs dynamic_batching and max_batch_size"
    version = assemble(request, signature, runner, Served("python", config.max_batch_size or 0, batching), sequences)
    version.processes = [child.pid for child in children]
    return version
