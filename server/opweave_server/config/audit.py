"""No field of a config is silently ignored: it is acted on, warned about once, or refused."""

from collections.abc import Sequence

from opweave_server.config.pbtxt import message_of, set_fields
from opweave_server.config.pictures.parameters import IMAGE_PARAMETERS
from opweave_server.config.spec import ModelSpec
from opweave_server.config.text.task import TEXT_PARAMETERS
from opweave_server.protocol.messages import enum_name

_ONLY_FOR_GPUS = "it only concerns GPUs"
_NO_MEANING = {
    "runtime": "there are no backend libraries",
    "cc_model_filenames": _ONLY_FOR_GPUS,
    "optimization.graph": "graphs are always fully optimised",
    "optimization.priority": _ONLY_FOR_GPUS,
    "optimization.cuda": _ONLY_FOR_GPUS,
    "optimization.execution_accelerators.gpu_execution_accelerator": f"{_ONLY_FOR_GPUS}; see --providers",
    "optimization.input_pinned_memory": _ONLY_FOR_GPUS,
    "optimization.output_pinned_memory": _ONLY_FOR_GPUS,
    "optimization.gather_kernel_buffer_threshold": _ONLY_FOR_GPUS,
    "optimization.eager_batching": _ONLY_FOR_GPUS,
    "instance_group.gpus": _ONLY_FOR_GPUS,
    "instance_group.profile": _ONLY_FOR_GPUS,
    "instance_group.secondary_devices": _ONLY_FOR_GPUS,
    "instance_group.host_policy": "there are no host policies",
    "instance_group.rate_limiter": "all models share the budget of --threads instead",
    "input.is_non_linear_format_io": _ONLY_FOR_GPUS,
    "output.is_non_linear_format_io": _ONLY_FOR_GPUS,
    "sequence_batching.direct.minimum_slot_utilization": "a batch only holds sequences that have a request",
    "sequence_batching.state.use_same_buffer_for_input_output": "state is held in plain arrays",
    "sequence_batching.state.use_growable_memory": "state is held in plain arrays",
    "ensemble_scheduling.max_inflight_requests": "each step's own queue bounds it",
    "model_metrics": "the buckets of histograms are fixed",
}
_REFUSED = {
    "model_operations": "custom op libraries cannot be loaded; write the ops as a plugin",
    "model_repository_agents": "repository agents cannot be run",
    "instance_group.passive": "passive instances are not supported",
    "input.is_shape_tensor": "shape tensors are a feature of TensorRT",
    "output.is_shape_tensor": "shape tensors are a feature of TensorRT",
    "ensemble_scheduling.step.model_namespace": "there are no namespaces",
}
OUR_PARAMETERS = ("batching", "precision", "signature", "version_labels", "io_tolerance")
_PLATFORMS = ("", "onnxruntime_onnx", "tensorflow_graphdef", "tensorflow_savedmodel", "ensemble")
_GPU_PROVIDERS = ("CUDA", "Tensorrt", "NvTensorRT", "ROCM", "MIGraphX", "Dml", "WebGpu")
_BACKENDS = ("", "onnxruntime", "tensorflow", "paddle", "python", "opweave")


def has_gpu(providers: Sequence[str]) -> bool:
    return any(provider.startswith(_GPU_PROVIDERS) for provider in providers)


def audit(config: ModelSpec, name: str, is_python: bool, providers: Sequence[str]) -> list[str]:
    """Return a warning for each field that is ignored. Raise ModelError for one that cannot safely be ignored."""
    message = message_of(config)
    if message.name not in ("", name, config.folder and config.folder.name):
        raise config.error("name", f"it is '{message.name}', and the model's folder is '{name}'")
    if message.platform not in _PLATFORMS and not message.platform.startswith("opweave_"):
        raise config.error("platform", f"opweave does not run '{message.platform}'; export the model as ONNX")
    if message.backend not in _BACKENDS:
        raise config.error("backend", f"opweave does not run '{message.backend}'; export the model as ONNX")
    for accelerator in message.optimization.execution_accelerators.cpu_execution_accelerator:
        if not any(provider.lower().startswith(accelerator.name.lower()) for provider in providers):
            field = "optimization.execution_accelerators.cpu_execution_accelerator"
            raise config.error(field, f"'{accelerator.name}' is not among --providers")
    if "EXECUTION_ENV_PATH" in message.parameters:
        problem = "EXECUTION_ENV_PATH is not supported; install the model's packages beside opweave"
        raise config.error("parameters.key", problem, "EXECUTION_ENV_PATH")

    given = list(dict.fromkeys(path for path, _, _ in set_fields(message)))
    for field in given:
        if field in _REFUSED:
            raise config.error(field, _REFUSED[field])
    if config.sequences and config.sequences.iterative and not is_python:
        raise config.error("sequence_batching.iterative_sequence", "only a Python model can reschedule its requests")
    wants_gpu = any(enum_name(group, "kind") == "KIND_GPU" for group in message.instance_group)
    lacks_gpu = wants_gpu and (is_python or not has_gpu(providers))
    if lacks_gpu:
        given = [field for field in given if field != "instance_group.gpus"]
    warnings = [f"{config.locate(field)} is ignored: {_NO_MEANING[field]}" for field in given if field in _NO_MEANING]
    if lacks_gpu and not config.is_ensemble:
        advice = "" if is_python else "; see --providers"
        warnings.append(f"{config.locate('instance_group.kind')} is KIND_GPU, and the model runs on the CPU{advice}")
    if config.is_ensemble:
        warnings += [f"{config.locate('instance_group')} is ignored: an ensemble computes nothing"] * (
            "instance_group" in given
        )
    ours = {*OUR_PARAMETERS, *(() if config.is_ensemble else (*IMAGE_PARAMETERS, *TEXT_PARAMETERS))}
    # A Python model reads its own parameters.
    for key in [] if is_python else sorted(message.parameters.keys() - ours):
        warnings.append(f"{config.locate('parameters.key', key)} '{key}' is ignored: it has no meaning here")
    return warnings
