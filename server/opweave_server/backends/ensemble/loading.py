"""Checks an ensemble's steps against their models, and puts them in order."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

from opweave.graph import shapes_agree
from opweave_server.backends.ensemble.steps import Ensemble
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config.published import Served
from opweave_server.config.spec import ModelSpec, Step
from opweave_server.protocol.errors import NotFound, RequestError
from opweave_server.protocol.signature import Signature, TensorInfo

_FIELD = "ensemble_scheduling.step"


async def load_ensemble(request: LoadRequest, acquire: Callable[[str, str], Awaitable[Version]]) -> Version:
    config = request.config
    batched = bool(config.max_batch_size)
    inputs, outputs = request.declared_tensors("input"), request.declared_tensors("output")
    steps: dict[Step, Signature] = {}
    for step in config.steps or ():
        try:
            # A step that leaves the version out has 0, which means the highest unless there is a version 0.
            try:
                version = await acquire(step.model, step.version)
            except NotFound:
                if step.version != "0":
                    raise
                step, version = replace(step, version=""), await acquire(step.model, "")
            steps[step] = version.pipeline.signature
        except RequestError as error:
            raise config.error(f"{_FIELD}.model_name", f"step '{step.model}': {error}", step.model) from None
    ordered = _in_order(config, steps, inputs, outputs)
    signature = request.signature(inputs, outputs, batched, any(each.decoupled for each in steps.values()))
    served = Served("ensemble", config.max_batch_size or 0, "each step batches in its own model")
    return assemble(request, signature, Ensemble(ordered, request.route), served)


def _in_order(
    config: ModelSpec, steps: Mapping[Step, Signature], inputs: list[TensorInfo], outputs: list[TensorInfo]
) -> list[Step]:
    made: dict[str, tuple[TensorInfo, Step | None]] = {info.name: (info, None) for info in inputs}
    read: list[tuple[str, TensorInfo, str]] = [(info.name, info, "the ensemble") for info in outputs]
    for step, signature in steps.items():
        try:
            read += [(tensor, signature.input(name), f"step '{step.model}'") for name, tensor in step.inputs.items()]
            signature.check_complete({signature.input(name).name for name in step.inputs})
            for name, tensor in step.outputs.items():
                if tensor in made:
                    raise config.error(f"{_FIELD}.value", f"the tensor '{tensor}' has two sources", tensor)
                made[tensor] = signature.wanted(name, {}).tensor, step
        except RequestError as error:
            raise config.error(f"{_FIELD}.model_name", str(error), step.model) from None
    for tensor, info, reader in read:
        if tensor not in made:
            raise config.error(f"{_FIELD}.value", f"nothing makes the tensor '{tensor}', which {reader} needs", tensor)
        if not _feeds(source := made[tensor][0], info):
            types = f"{source.datatype} {source.dims}, and {reader} takes {info.datatype} {info.dims}"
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
