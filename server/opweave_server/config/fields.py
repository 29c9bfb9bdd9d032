"""What each field of the config message means: from the message to a ModelSpec."""

from collections.abc import Iterator

from opweave.batching import BatchInput
from opweave_server.config.source import ConfigSource
from opweave_server.config.spec import ModelSpec, SequenceSpec, Step, TensorData, TensorEntry, VersionPolicy, Warmup
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.messages import Message, enum_name
from opweave_server.scheduling.middleware.sequences import Control
from opweave_server.scheduling.policy import DEFAULT_MAX_BATCH_SIZE, DEFAULT_QUEUE_SIZE, Policy, QueuePolicy

_MICROSECOND = 1e-6
DEFAULT_IDLE_MICROSECONDS = 1_000_000


def spec_of(message: Message, source: ConfigSource, max_batch_size: int | None) -> ModelSpec:
    is_ensemble = message.platform == "ensemble" or message.HasField("ensemble_scheduling")
    return ModelSpec(
        **vars(source),
        serialized=message.SerializeToString(),
        backend=message.backend,
        model_filename=message.default_model_filename,
        parameters={key: value.string_value for key, value in message.parameters.items()},
        max_batch_size=max_batch_size,
        inputs=tuple(_entry(each, optional=each.optional, ragged=each.allow_ragged_batch) for each in message.input),
        outputs=tuple(_entry(each, label_file=each.label_filename) for each in message.output),
        batch_inputs=tuple(_batch_inputs(message, source)),
        batch_outputs={
            name: _source_input(entry, "batch_output", source)
            for entry in message.batch_output
            for name in entry.target_name
        },
        scheduling=_scheduling(message, source),
        dynamic_batching=message.HasField("dynamic_batching"),
        preserve_ordering=message.dynamic_batching.preserve_ordering,
        sequences=_sequences(message, source) if message.HasField("sequence_batching") else None,
        steps=tuple(map(_step, message.ensemble_scheduling.step)) if is_ensemble else None,
        decoupled=message.model_transaction_policy.decoupled,
        response_cache=message.response_cache.enable,
        warmups=tuple(map(_warmup, message.model_warmup)),
        versions=_versions(message.version_policy),
        metric_tags=dict(message.metric_tags),
    )


def _datatype(entry: Message) -> str | None:
    """An entry's `data_type`, under the name that it has on the wire."""
    return enum_name(entry, "data_type").removeprefix("TYPE_").replace("STRING", "BYTES") if entry.data_type else None


def _entry(entry: Message, optional: bool = False, ragged: bool = False, label_file: str = "") -> TensorEntry:
    reshape = tuple(entry.reshape.shape) if entry.HasField("reshape") else None
    return TensorEntry(entry.name, _datatype(entry), tuple(entry.dims), reshape, optional, ragged, label_file)


def _batch_inputs(message: Message, source: ConfigSource) -> Iterator[BatchInput]:
    for entry in message.batch_input:
        described = _source_input(entry, "batch_input", source)
        for name in entry.target_name:
            if not (datatype := _datatype(entry)):
                raise source.error("batch_input.target_name", f"'{name}' needs a data_type", name)
            yield BatchInput(name, enum_name(entry, "kind"), dtype_of(datatype), described)


def _source_input(entry: Message, field: str, source: ConfigSource) -> str:
    if len(entry.source_input) != 1:
        raise source.error(f"{field}.source_input", "it must name one input of the model")
    return str(entry.source_input[0])


def _scheduling(message: Message, source: ConfigSource) -> Policy:
    dynamic, sequence = message.dynamic_batching, message.sequence_batching
    preferred = (*dynamic.preferred_batch_size, *sequence.oldest.preferred_batch_size)
    most_rows = message.max_batch_size or max([DEFAULT_MAX_BATCH_SIZE, *preferred])
    if any(not 0 < rows <= most_rows for rows in preferred):
        owner = "dynamic_batching" if dynamic.preferred_batch_size else "sequence_batching.oldest"
        problem = f"{list(preferred)} is not within max_batch_size, {most_rows}"
        raise source.error(f"{owner}.preferred_batch_size", problem)
    levels = dynamic.priority_levels
    for field, used in (
        ("default_priority_level", [dynamic.default_priority_level]),
        ("priority_queue_policy", dynamic.priority_queue_policy),
    ):
        if any(not min(levels, 1) <= level <= levels for level in used):
            raise source.error(f"dynamic_batching.{field}", f"a level must be from 1 to priority_levels, {levels}")
    if any(group.count < 0 for group in message.instance_group):
        raise source.error("instance_group.count", "it is negative")
    return Policy(
        most_rows,
        sum(group.count or 1 for group in message.instance_group) or None,
        preferred,
        sum(each.max_queue_delay_microseconds for each in (dynamic, sequence.direct, sequence.oldest)) * _MICROSECOND,
        levels,
        dynamic.default_priority_level,
        _queue(dynamic.default_queue_policy) if dynamic.HasField("default_queue_policy") else QueuePolicy(),
        {level: _queue(policy) for level, policy in dynamic.priority_queue_policy.items()},
    )


def _queue(policy: Message) -> QueuePolicy:
    return QueuePolicy(
        policy.max_queue_size or DEFAULT_QUEUE_SIZE,
        policy.default_timeout_microseconds * _MICROSECOND,
        policy.allow_timeout_override,
        enum_name(policy, "timeout_action") == "DELAY",
    )


def _sequences(message: Message, source: ConfigSource) -> SequenceSpec:
    sequence, batched = message.sequence_batching, bool(message.max_batch_size)
    return SequenceSpec(
        (sequence.max_sequence_idle_microseconds or DEFAULT_IDLE_MICROSECONDS) * _MICROSECOND,
        tuple(_control(entry, 1 + batched, source) for entry in sequence.control_input),
        {state.output_name: _initial_state(state, batched) for state in sequence.state},
        sequence.oldest.max_candidate_sequences,
        sequence.iterative_sequence,
    )


def _control(entry: Message, rank: int, source: ConfigSource) -> Control:
    if len(entry.control) != 1:
        raise source.error("sequence_batching.control", f"'{entry.name}' must have exactly one control", entry.name)
    control, kind = entry.control[0], enum_name(entry.control[0], "kind").removeprefix("CONTROL_SEQUENCE_")
    if kind == "CORRID" and (id_type := _datatype(control)):
        return Control(entry.name, kind, dtype_of(id_type), rank)
    for datatype in "INT32", "FP32", "BOOL":
        if kind != "CORRID" and len(values := getattr(control, f"{datatype.lower()}_false_true")) == 2:
            return Control(entry.name, kind, dtype_of(datatype), rank, tuple(values))
    needed = "a data_type" if kind == "CORRID" else "two values in int32_, fp32_ or bool_false_true"
    raise source.error("sequence_batching.control", f"'{entry.name}' needs {needed}", entry.name)


def _initial_state(state: Message, batched: bool) -> TensorData:
    initial = state.initial_state[0] if state.initial_state else state
    dims = (1,) * batched + tuple(size if size >= 0 else 1 for size in initial.dims)
    file = f"initial_state/{initial.data_file}" if state.initial_state and initial.data_file else None
    return TensorData(state.input_name, _datatype(initial), dims, file)


def _step(step: Message) -> Step:
    version = str(step.model_version) if step.model_version >= 0 else ""
    return Step(step.model_name, version, dict(step.input_map), dict(step.output_map))


def _warmup(sample: Message) -> Warmup:
    def data(name: str, entry: Message) -> TensorData:
        file = f"warmup/{entry.input_data_file}" if entry.input_data_file else None
        return TensorData(name, _datatype(entry), tuple(entry.dims), file, entry.random_data)

    inputs = tuple(data(name, entry) for name, entry in sample.inputs.items())
    return Warmup(sample.name, inputs, sample.batch_size or 1, sample.count or 1)


def _versions(policy: Message) -> VersionPolicy:
    if policy.HasField("specific"):
        return VersionPolicy(specific=frozenset(policy.specific.versions))
    return VersionPolicy(None if policy.HasField("all") else policy.latest.num_versions or 1)
