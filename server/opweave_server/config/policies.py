"""A config's scheduling fields, as the policies that the schedulers take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from opweave import Array, TensorSpec
from opweave.graph.limits import MOST_UNSTORED_ELEMENTS
from opweave.model import Variable
from opweave_server.config.pbtxt import Config
from opweave_server.protocol.binary import read_binary
from opweave_server.protocol.datatypes import configured_datatype, dtype_of
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.messages import Message, enum_name
from opweave_server.protocol.signature import MOST_AXES, Incoming, TensorInfo
from opweave_server.scheduling.middleware.sequences import Control, SequencePolicy
from opweave_server.scheduling.policy import DEFAULT_MAX_BATCH_SIZE, DEFAULT_QUEUE_SIZE, Policy, QueuePolicy

_MICROSECOND = 1e-6


def chosen_versions(config: Config, present: Sequence[int]) -> list[int]:
    policy = config.message.version_policy
    if policy.HasField("all"):
        return sorted(present)
    if policy.HasField("specific"):
        if missing := sorted(set(policy.specific.versions) - set(present)):
            raise config.error("version_policy.specific.versions", f"there is no version {missing[0]}")
        return sorted(set(policy.specific.versions))
    return sorted(present)[-(policy.latest.num_versions or 1) :]


def version_labels(config: Config) -> dict[str, str]:
    pairs = [pair.strip().partition("=") for pair in config.parameter("version_labels").split(",") if pair.strip()]
    if not all(version.strip().isdecimal() for _, _, version in pairs):
        raise config.error("parameters.string_value", "version_labels must be like stable=1,canary=2", "version_labels")
    return {label.strip(): version.strip() for label, _, version in pairs}


def instance_count(config: Config) -> int | None:
    groups = config.message.instance_group
    if any(group.count < 0 for group in groups):
        raise config.error("instance_group.count", "it is negative")
    return sum(group.count or 1 for group in groups) or None


def scheduling_policy(config: Config) -> Policy:
    most_rows = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE
    dynamic, sequence = config.message.dynamic_batching, config.message.sequence_batching
    preferred = [*dynamic.preferred_batch_size, *sequence.oldest.preferred_batch_size]
    if any(not 0 < rows <= most_rows for rows in preferred):
        owner = "dynamic_batching" if dynamic.preferred_batch_size else "sequence_batching.oldest"
        raise config.error(f"{owner}.preferred_batch_size", f"{preferred} is not within max_batch_size, {most_rows}")
    levels = dynamic.priority_levels
    for field, used in (
        ("default_priority_level", [dynamic.default_priority_level]),
        ("priority_queue_policy", dynamic.priority_queue_policy),
    ):
        if any(not min(levels, 1) <= level <= levels for level in used):
            raise config.error(f"dynamic_batching.{field}", f"a level must be from 1 to priority_levels, {levels}")
    return Policy(
        most_rows,
        instance_count(config),
        preferred,
        sum(each.max_queue_delay_microseconds for each in (dynamic, sequence.direct, sequence.oldest)) * _MICROSECOND,
        levels,
        dynamic.default_priority_level,
        _queue_policy(dynamic.default_queue_policy) if dynamic.HasField("default_queue_policy") else QueuePolicy(),
        {level: _queue_policy(policy) for level, policy in dynamic.priority_queue_policy.items()},
    )


def _queue_policy(policy: Message) -> QueuePolicy:
    return QueuePolicy(
        policy.max_queue_size or DEFAULT_QUEUE_SIZE,
        policy.default_timeout_microseconds * _MICROSECOND,
        policy.allow_timeout_override,
        enum_name(policy, "timeout_action") == "DELAY",
    )


def server_fed_inputs(config: Config) -> set[str]:
    """The inputs that the server makes, and that clients therefore do not see."""
    sequence = config.message.sequence_batching
    return {
        *(control.name for control in sequence.control_input),
        *(state.input_name for state in sequence.state),
        *(name for batch_input in config.message.batch_input for name in batch_input.target_name),
    }


def sequence_policy(config: Config, specs: Mapping[str, TensorSpec]) -> SequencePolicy:
    """`specs` are the model's inputs, as far as they are known."""
    sequence = config.message.sequence_batching
    policy = SequencePolicy(
        (sequence.max_sequence_idle_microseconds or 1_000_000) * _MICROSECOND,
        [_control(config, entry, specs.get(entry.name)) for entry in sequence.control_input],
        [Variable(state.input_name, state.output_name, _initial_state(config, state)) for state in sequence.state],
    )
    fed = [(c.name, c.dtype, (1,) * c.rank) for c in policy.controls]
    for name, dtype, shape in fed + [(s.input, s.initial.dtype, s.initial.shape) for s in policy.states]:
        if specs and (name not in specs or specs[name].dtype != dtype or not specs[name].fits(shape)):
            own = f"{specs[name].dtype}{TensorInfo('', '', specs[name].shape).dims}" if name in specs else "absent"
            raise config.error(
                "sequence_batching.name", f"'{name}' is {dtype}{list(shape)} here, and {own} in the model", name
            )
    return policy


def with_slots(config: Config, policy: SequencePolicy) -> SequencePolicy:
    """Triton's limit on live sequences, on which a model that keeps state of its own may rely."""
    each = config.message.sequence_batching.oldest.max_candidate_sequences or config.max_batch_size or 1
    return replace(policy, slots=each * (instance_count(config) or 1))


def _control(config: Config, entry: Message, spec: TensorSpec | None) -> Control:
    if len(entry.control) != 1:
        raise config.error("sequence_batching.control", f"'{entry.name}' must have exactly one control", entry.name)
    control, kind = entry.control[0], enum_name(entry.control[0], "kind").removeprefix("CONTROL_SEQUENCE_")
    rank = len(spec.shape) if spec and spec.shape is not None else 1 + bool(config.max_batch_size)
    if kind == "CORRID" and control.data_type:
        return Control(entry.name, kind, dtype_of(configured_datatype(control)), rank)
    for datatype in "INT32", "FP32", "BOOL":
        if kind != "CORRID" and len(values := getattr(control, f"{datatype.lower()}_false_true")) == 2:
            return Control(entry.name, kind, dtype_of(datatype), rank, list(values))
    needed = "a data_type" if kind == "CORRID" else "two values in int32_, fp32_ or bool_false_true"
    raise config.error("sequence_batching.control", f"'{entry.name}' needs {needed}", entry.name)


def _initial_state(config: Config, state: Message) -> Array:
    initial = state.initial_state[0] if state.initial_state else state
    dims = [1] * bool(config.max_batch_size) + [size if size >= 0 else 1 for size in initial.dims]
    file = f"initial_state/{initial.data_file}" if state.initial_state and initial.data_file else None
    return configured_tensor(config, "sequence_batching.state", state.input_name, initial, dims, file)


def configured_tensor(
    config: Config, field: str, name: str, entry: Message, dims: Sequence[int], file: str | None
) -> Array:
    """Zeros of the entry's type, or the contents of a file in the binary layout."""
    if not entry.data_type or min(dims, default=0) < 0:
        raise config.error(field, f"'{name}' needs a data_type, and dims with no free size", name)
    if len(dims) > MOST_AXES or math.prod(max(size, 1) for size in dims) > MOST_UNSTORED_ELEMENTS:
        limits = f"{MOST_AXES} axes or {MOST_UNSTORED_ELEMENTS} elements"
        raise config.error(field, f"'{name}' has the shape {list(dims)}, which passes the limit of {limits}", name)
    datatype = configured_datatype(entry)
    if file is None:
        return np.full(dims, b"" if datatype == "BYTES" else 0, dtype_of(datatype))
    incoming = Incoming(TensorInfo(name, datatype, None), datatype, dtype_of(datatype), tuple(dims), math.prod(dims))
    try:
        return read_binary(incoming, config.file(field, file, name).read_bytes())
    except RequestError as refusal:
        raise config.error(field, f"in {file}, {refusal}", name) from None
