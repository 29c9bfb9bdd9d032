"""Loads a `model.py` in child processes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from google.protobuf import json_format

from opweave import ModelError
from opweave.errors import one_line
from opweave_server.backends.python.runner import PythonRunner
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config import policies, ports
from opweave_server.observe.logs import log
from opweave_server.protocol.messages import message_class, to_json_form
from opweave_server.workers.python_child import Child


def load_python_model(order: LoadRequest, file: Path) -> Version:
    children: dict[Child, Callable[[], Child]] = {}
    try:
        for index in range(policies.instance_count(order.config) or 1):
            spawn = partial(Child, _setup(order, file.absolute(), index))
            children[spawn()] = spawn
        return _served(_as_completed(order, next(iter(children))), children)
    except BaseException:
        for child in children:
            child.kill()
        raise


def _setup(order: LoadRequest, file: Path, index: int) -> dict[str, object]:
    arguments = {
        "model_name": order.name,
        "model_version": str(order.number),
        "model_repository": str((order.config.folder or file.parent).absolute()),
        "model_instance_name": f"{order.name}_0_{index}",
        "model_instance_kind": "CPU",
        "model_instance_device_id": "0",
    }
    config = to_json_form(order.config.message) | {"name": order.name, "backend": "python"}
    return {"file": str(file), "config": config, "arguments": arguments, "log_level": log.level}


def _as_completed(order: LoadRequest, child: Child) -> LoadRequest:
    """With the config as the model's `auto_complete_config` left it."""
    try:
        message = json_format.ParseDict(child.config, message_class("ModelConfig")())
    except json_format.ParseError as error:
        raise ModelError(f"auto_complete_config made a config that is not valid: {one_line(error)}") from None
    return replace(order, config=replace(order.config, message=message, max_batch_size=message.max_batch_size))


def _served(order: LoadRequest, children: dict[Child, Callable[[], Child]]) -> Version:
    config, message = order.config, order.config.message
    if not (message.input or message.output):
        raise config.error("input", "a Python model needs its tensors in its config, or from auto_complete_config")
    for field in "batch_input", "batch_output":
        if getattr(message, field):
            raise config.error(field, "a Python model gets each request by itself")
    batched, stateful = bool(message.max_batch_size), message.HasField("sequence_batching")
    inputs, outputs = (order.ports(side, ports.declared_specs(config, side), batched) for side in ("input", "output"))
    signature = order.signature(inputs, outputs, batched, message.model_transaction_policy.decoupled)
    batches = batched and (stateful or message.HasField("dynamic_batching"))
    policy = policies.scheduling_policy(config)
    policy = policy if batches else replace(policy, most_rows=1)
    names = {port.name for port in outputs} | {state.output_name for state in message.sequence_batching.state}
    runner = PythonRunner(children, names, ports.flattened_tensors(config), policy, order.route, order.loop)
    sequences = policies.with_slots(config, policies.sequence_policy(config, {})) if stateful else None
    batching = "yes: its config says so" if batches else "no: a Python model needs dynamic_batching and max_batch_size"
    version = assemble(order, signature, runner, batching, message.max_batch_size, sequences)
    version.processes = [child.pid for child in children]
    return version
