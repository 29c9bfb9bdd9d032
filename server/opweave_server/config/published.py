"""The config that clients and `model.py` are shown: the user's, filled in as Triton fills it in."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from opweave_server.config.fields import DEFAULT_IDLE_MICROSECONDS
from opweave_server.config.pbtxt import message_of
from opweave_server.config.spec import ModelSpec
from opweave_server.protocol.messages import Message, enum_name, to_json_form
from opweave_server.protocol.signature import Signature, TensorInfo

# Triton's platform and backend for the formats that it knows.
_TRITON_NAMES = {
    "onnx": ("onnxruntime_onnx", "onnxruntime"),
    "graphdef": ("tensorflow_graphdef", "tensorflow"),
    "savedmodel": ("tensorflow_savedmodel", "tensorflow"),
    "python": ("", "python"),
    "ensemble": ("ensemble", ""),
}


@dataclass(frozen=True)
class Served:
    """The facts from loading a model that complete its config."""

    kind: str
    """The format of its file, or `python` or `ensemble`."""
    max_batch_size: int
    batching: str
    """Whether it batches, and why."""
    batches: bool = False
    filename: str = ""
    on_gpu: bool = False


class PublishedConfig:
    """The completed config of a loaded version. The server reads its attributes, and only clients get the message."""

    def __init__(self, message: Message) -> None:
        self._message = message
        self.platform: str = message.platform or message.backend
        self.max_batch_size: int = message.max_batch_size
        self.has_sequences: bool = message.HasField("sequence_batching")
        self.parameters: dict[str, str] = {key: value.string_value for key, value in message.parameters.items()}
        self.step_models: list[str] = [step.model_name for step in message.ensemble_scheduling.step]

    def as_json(self) -> dict[str, Any]:
        return to_json_form(self._message)

    def as_protobuf(self) -> object:
        """The `ModelConfig` for a gRPC reply. Its type hides its fields, so that nothing else comes to read them."""
        return self._message


def publish(spec: ModelSpec, signature: Signature, served: Served) -> PublishedConfig:
    message = message_of(spec)
    message.max_batch_size = served.max_batch_size
    message.default_model_filename = message.default_model_filename or served.filename
    if served.batches and served.max_batch_size and not spec.sequences:
        message.dynamic_batching.SetInParent()
    if signature.decoupled:
        message.model_transaction_policy.decoupled = True
    _add_tensors(message.input, signature.inputs, bool(served.max_batch_size))
    _add_tensors(message.output, signature.outputs, bool(served.max_batch_size))
    for side in "input", "output":
        reshapes = {entry.name: entry.reshape for entry in spec.entries(side) if entry.reshape is not None}
        for entry in (each for each in getattr(message, side) if each.name in reshapes):
            entry.reshape.SetInParent()
            entry.reshape.shape[:] = reshapes[entry.name]
    _fill_in(message, signature.name, served.kind, served.on_gpu)
    return PublishedConfig(message)


def python_config(spec: ModelSpec, name: str, filename: str) -> dict[str, Any]:
    """The config that a `model.py` starts with."""
    message = message_of(spec)
    message.default_model_filename = filename
    _fill_in(message, name, "python", on_gpu=False)
    return to_json_form(message)


def _fill_in(message: Message, name: str, kind: str, on_gpu: bool) -> None:
    platform, backend = _TRITON_NAMES.get(kind, (f"opweave_{kind}", "opweave"))
    message.name, message.platform, message.backend = name, message.platform or platform, message.backend or backend
    if not message.version_policy.WhichOneof("policy_choice"):
        message.version_policy.latest.num_versions = 1
    if message.HasField("sequence_batching") and not message.sequence_batching.max_sequence_idle_microseconds:
        message.sequence_batching.max_sequence_idle_microseconds = DEFAULT_IDLE_MICROSECONDS
    if kind == "ensemble":
        return
    if not message.instance_group:
        message.instance_group.add(name=name)
    for index, group in enumerate(message.instance_group):
        group.name, group.count = group.name or f"{name}_{index}", group.count or 1
        if enum_name(group, "kind") in ("KIND_AUTO", "KIND_GPU"):
            group.kind = "KIND_GPU" if on_gpu else "KIND_CPU"
        if not on_gpu:
            group.ClearField("gpus")


def _add_tensors(entries: Message, tensors: Sequence[TensorInfo], batch_axis: bool) -> None:
    for tensor in tensors:
        entry = next((each for each in entries if each.name in (tensor.name, *tensor.aliases)), None) or entries.add()
        entry.name, entry.data_type = tensor.name, config_type(tensor.datatype)
        entry.dims[:] = tensor.dims[1:] if batch_axis else tensor.dims
        if tensor.optional:
            entry.optional = True


def config_type(datatype: str) -> str:
    """A datatype as a config writes it."""
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"
