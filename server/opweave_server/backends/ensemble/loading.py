"""Checks an ensemble's steps against their models, and puts them in order."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from opweave.graph.types import shapes_agree
from opweave_server.backends.ensemble.steps import Ensemble, Step
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config import ports
from opweave_server.config.pbtxt import Config
from opweave_server.protocol.errors import NotFound, RequestError
from opweave_server.protocol.signature import Signature, TensorInfo

_FIELD = "ensemble_scheduling.step"


async def load_ensemble(order: LoadRequest, acquire: Callable[[str, str], Awaitable[Version]]) -> Version:
    config = order.config
    batched = bool(config.max_batch_size)
    inputs, outputs = (order.ports(side, ports.declared_specs(config, side), batched) for side in ("input", "output"))
    steps: dict[Step, Signature] = {}
    for entry in config.message.ensemble_scheduling.step:
        version = str(entry.model_version) if entry.model_version > 0 else ""
        step = Step(entry.model_name, version, dict(entry.input_map), dict(entry.output_map))
        try:
            # A step that leaves the version out has 0, and then means the latest unless there is a version 0.
            with suppress(NotFound):
                if entry.model_version == 0:
                    await acquire(step.model, "0")
                    step = replace(step, version="0")
            steps[step] = (await acquire(step.model, step.version)).pipeline.signature
        except RequestError as refusal:
            raise config.error(f"{_FIELD}.model_name", f"step '{step.model}': {refusal}", step.model) from None
    ordered = _in_order(config, steps, inputs, outputs)
    signature = order.signature(inputs, outputs, batched, any(each.decoupled for each in steps.values()))
    batching = "each step batches in its own model"
    loaded = assemble(order, signature, Ensemble(ordered, order.route), batching, config.message.max_batch_size)
    loaded.config.platform = "ensemble"
    if signature.decoupled:
        loaded.config.model_transaction_policy.decoupled = True
    return loaded


def _in_order(
    config: Config, steps: Mapping[Step, Signature], inputs: list[TensorInfo], outputs: list[TensorInfo]
) -> list[Step]:
    made: dict[str, tuple[TensorInfo, Step | None]] = {port.name: (port, None) for port in inputs}
    read: list[tuple[str, TensorInfo, str]] = [(port.name, port, "the ensemble") for port in outputs]
    for step, signature in steps.items():
        try:
            read += [(tensor, signature.input(name), f"step '{step.model}'") for name, tensor in step.inputs.items()]
            signature.check_complete({signature.input(name).name for name in step.inputs})
            for name, tensor in step.outputs.items():
                if tensor in made:
                    raise config.error(f"{_FIELD}.value", f"the tensor '{tensor}' has two sources", tensor)
                made[tensor] = signature.wanted(name, {}).tensor, step
        except RequestError as refusal:
            raise config.error(f"{_FIELD}.model_name", str(refusal), step.model) from None
    for tensor, port, reader in read:
        if tensor not in made:
            raise config.error(f"{_FIELD}.value", f"nothing makes the tensor '{tensor}', which {reader} needs", tensor)
        if not _feeds(source := made[tensor][0], port):
            types = f"{source.datatype} {source.dims}, and {reader} takes {port.datatype} {port.dims}"
            raise config.error(f"{_FIELD}.value", f"the tensor '{tensor}' is {types}", tensor)
    needs = {step: [maker for tensor in step.inputs.values() if (maker := made[tensor][1])] for step in steps}
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        model = error.args[1][0].model
        raise config.error(f"{_FIELD}.model_name", f"step '{model}' depends on its own result", model) from None


def _feeds(source: TensorInfo, target: TensorInfo) -> bool:
    if source.datatype != target.datatype and not (source.datatype == "FP32" and target.quantization):
        return False
    if source.shape is None or target.shape is None:
        return True
    # A batch axis may be added or dropped between steps.
    pairs = (source.shape, target.shape), ((1, *source.shape), target.shape), (source.shape, (1, *target.shape))
    return any(shapes_agree(*pair) for pair in pairs)
