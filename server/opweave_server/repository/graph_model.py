"""Loads a model file with the engine, and puts a batcher in front of it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import numpy as np

from opweave import Array, Model, TensorSpec
from opweave.errors import UnknownTensorError
from opweave.formats import Selection, find_model_file
from opweave.loading import load_with
from opweave.runtime.session import Settings
from opweave_server.observe.logs import log
from opweave_server.protocol.datatypes import configured_datatype, dtype_of
from opweave_server.protocol.messages import enum_name
from opweave_server.repository import hub, image_config, policies, ports, text_config
from opweave_server.repository.config import Config
from opweave_server.repository.precision import describe_error
from opweave_server.repository.samples import SAMPLES_FILE, read_samples
from opweave_server.repository.version import Order, Version, assemble
from opweave_server.repository.warmup import warmup_inputs
from opweave_server.scheduling import cost, joining, trial
from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.images import prepare_images
from opweave_server.scheduling.pipeline import Stage
from opweave_server.scheduling.preparing import Preparing
from opweave_server.scheduling.ragged import BatchInput, RaggedMerger
from opweave_server.scheduling.sequences import SequencePolicy
from opweave_server.scheduling.text import Text, TextSignature

_PLATFORMS = {"onnx": "onnxruntime_onnx", "graphdef": "tensorflow_graphdef"}
_IDLE_SECONDS_WITHOUT_CONFIG = 60


@dataclass(frozen=True)
class Examined:
    """A model, and what trying it showed."""

    model: Model
    subject: trial.Subject
    verdict: trial.Verdict


def examine(config: Config, path: Path, settings: Settings) -> Examined:
    """Load a model as its config says, and decide whether it batches."""
    config = image_config.without_image_entries(config)
    file, message = find_model_file(path), config.message
    listed = [entry.name for entry in message.output]
    outputs = [*listed, *(state.output_name for state in message.sequence_batching.state)] if listed else None
    named = {entry.name for entry in message.input}
    selection = Selection(
        outputs and list(dict.fromkeys(outputs)), config.parameter("signature") or None, list(named), state=True
    )
    precision = config.choice("precision", ["float32", "int8"], "float32")
    settings = replace(settings, threads=_threads(config), precision=precision, packing=_may_pad(config))
    try:
        model = load_with(file, selection, settings)
    except UnknownTensorError as error:
        raise config.error("output.name", str(error), error.name) from error
    inputs = [*model.inputs, *(replace(spec, optional=True) for spec in model.overridable if spec.name in named)]
    flattened = ports.flattened_tensors(config)
    subject = trial.Subject(
        model.run_checked,
        ports.narrowed(config, "input", inputs, flattened),
        ports.narrowed(config, "output", model.outputs, flattened),
        model.report.traits.mixes_rows,
        _sample_inputs(config, model, file.with_name(SAMPLES_FILE)),
        model.report.lengths_input,
        model.report.int8_products > 0,
    )
    if model.report.int8_products:
        measured = describe_error(subject, load_with(file, selection, replace(settings, precision="float32")))
        model.report = replace(model.report, notes=[*model.report.notes, measured])
    return Examined(model, subject, _verdict(config, subject))


def _may_pad(config: Config) -> bool:
    ragged = ports.flattened_tensors(config) or config.message.batch_input
    return not ragged and config.max_batch_size != 0 and _batching(config) != "off"


def _batching(config: Config) -> str:
    return config.choice("batching", ["auto", "on", "off"], "auto")


def _threads(config: Config) -> int:
    """Sessions of one thread, in parallel workers, give more throughput than sessions of many."""
    count = config.parameter("intra_op_thread_count", "0")
    if not count.isdecimal():
        raise config.error("parameters.string_value", f"'{count}' is not a number of threads", "intra_op_thread_count")
    return int(count) or 1


def _verdict(config: Config, subject: trial.Subject) -> trial.Verdict:
    mode = _batching(config)
    if ports.flattened_tensors(config) or config.message.batch_input:
        return trial.Verdict(_ragged_merger(config, subject), "its config describes ragged batches")
    if joining.has_companions(subject) and mode != "off" and config.max_batch_size != 0:
        return joining.judge(subject)
    if (config.max_batch_size or mode == "on") and (obstacle := trial.obstacle(subject)):
        field = "max_batch_size" if config.max_batch_size else "parameters"
        raise config.error(field, f"the model cannot batch: {obstacle}")
    if mode == "off" or config.max_batch_size == 0:
        return trial.Verdict(None, "its config turns batching off")
    if any(spec.dtype is None for spec in (*subject.inputs, *subject.outputs)):
        return trial.Verdict(None, "it takes or gives something other than tensors")
    return trial.judge(subject, trusted=mode == "on")


def _ragged_merger(config: Config, subject: trial.Subject) -> RaggedMerger:
    message, types = config.message, {spec.name: spec.dtype for spec in subject.inputs}
    if not config.max_batch_size:
        raise config.error("max_batch_size", "ragged batches need it to be above 0")
    for field, entries in ("batch_input", message.batch_input), ("batch_output", message.batch_output):
        for entry in entries:
            if len(entry.source_input) != 1 or entry.source_input[0] not in types:
                raise config.error(f"{field}.source_input", "it must name one input of the model")
    added = []
    for entry in message.batch_input:
        for name in entry.target_name:
            if not entry.data_type or types.get(name) != (dtype := dtype_of(configured_datatype(entry))):
                raise config.error(
                    "batch_input.target_name", f"the model has no input '{name}' of that data_type", name
                )
            added.append(BatchInput(name, enum_name(entry, "kind"), dtype, entry.source_input[0]))
    scattered = {name: entry.source_input[0] for entry in message.batch_output for name in entry.target_name}
    return RaggedMerger(list(types), [e.name for e in message.input if e.allow_ragged_batch], added, scattered)


def _sample_inputs(config: Config, model: Model, file: Path) -> Mapping[str, Array] | None:
    """The inputs in the io.npz beside a model, or else the rows of its warm-up, if they suit the model."""
    candidates = [read_samples(file).inputs] if file.exists() else []
    warm = [warmup_inputs(config, sample) for sample in config.message.model_warmup]
    with suppress(KeyError, ValueError):
        candidates += [{name: np.concatenate([each[name] for each in warm]) for name in warm[0]}] if warm else []
    for inputs in candidates:
        specs = {spec.name: spec for spec in model.inputs if spec.name in inputs or not spec.optional}
        suits = (a.dtype == specs[name].dtype and specs[name].fits(a.shape) for name, a in inputs.items())
        if inputs.keys() == specs.keys() and all(suits):
            return inputs
    return None


def load_graph_model(order: Order, path: Path) -> Version:
    config = image_config.without_image_entries(order.config)
    order = replace(order, config=config)
    if config.message.model_transaction_policy.decoupled:
        raise config.error("model_transaction_policy.decoupled", "only a Python model can be decoupled")
    examined = examine(config, path, order.resources.engine)
    model, subject, verdict = examined.model, examined.subject, examined.verdict
    for note in model.report.notes:
        log.info("model '%s': %s", order.name, note)
    policy = policies.scheduling_policy(config)
    batch_axis = ports.has_batch_axis(config, [*model.inputs, *model.outputs])
    if joining.has_companions(subject):
        # Offsets have no batch axis, and the rows of a request are tokens rather than samples.
        batch_axis = False
    max_batch_size = policy.most_rows if batch_axis or (batch_axis is None and verdict.merger) else 0
    # Whether the first axis counts samples is a matter of shapes. It does not hang on the trial's verdict.
    batched = bool(max_batch_size) or (batch_axis is None and _has_rows(subject))
    inputs, outputs = seen_by_clients(config, examined)
    images = image_config.image_inputs(config, inputs)
    replaced = {image.spec.name: image.port for image in images}
    signature = order.signature(
        [replaced.get(port.name, port) for port in order.ports("input", inputs, bool(max_batch_size))],
        order.ports("output", outputs, bool(max_batch_size)),
        batched,
    )
    measurable = model.report.traits.cost_follows_shapes and not isinstance(verdict.merger, RaggedMerger)
    timed = cost.measure(subject, verdict, policy.most_rows) if measurable else cost.Cost()
    stateful = config.message.HasField("sequence_batching")
    sequences = policies.sequence_policy(config, {spec.name: spec for spec in subject.inputs}) if stateful else None
    if model.report.variables:
        sequences = sequences or SequencePolicy(_IDLE_SECONDS_WITHOUT_CONFIG, required=False)
        sequences = replace(sequences, states=[*sequences.states, *model.report.variables])
    workers, queue, text = order.resources.workers, policy.default_queue, None
    stage: Stage = Batcher(subject.run, verdict.merger, policy, timed, workers)
    if images:
        stage = Preparing(stage, partial(prepare_images, images), queue, workers)
    if tokenize := text_config.tokenizing(config, inputs, _tokenizer_places(config, path)):
        pooling = text_config.pooling(config, signature.outputs)
        signature = TextSignature(**{f.name: getattr(signature, f.name) for f in fields(signature)}, pooling=pooling)
        text = partial(Text, tokenize=tokenize, pooling=pooling, policy=queue, workers=workers)
    version = assemble(order, signature, stage, str(verdict), max_batch_size, sequences, text)
    version.report = model.report
    version.config.platform = version.config.platform or _PLATFORMS.get(
        model.report.format, f"opweave_{model.report.format}"
    )
    if verdict.merger and max_batch_size and not stateful:
        version.config.dynamic_batching.SetInParent()
    return version


def _tokenizer_places(config: Config, path: Path) -> list[Path]:
    places = list(map(Path, hub.tokenizer_names(find_model_file(path).as_posix())))
    return [*places, config.folder / hub.TOKENIZER_FILE] if config.folder else places


def seen_by_clients(config: Config, examined: Examined) -> tuple[list[TensorSpec], list[TensorSpec]]:
    subject, variables = examined.subject, examined.model.report.variables
    states = {state.output_name for state in config.message.sequence_batching.state}
    if missing := sorted(states - set(subject.output_names)):
        raise config.error("sequence_batching.output_name", f"the model has no output '{missing[0]}'", missing[0])
    fed, hidden = policies.server_fed_inputs(config), states - {entry.name for entry in config.message.output}
    fed |= {variable.input for variable in variables}
    hidden |= {variable.output for variable in variables}
    return [s for s in subject.inputs if s.name not in fed], [s for s in subject.outputs if s.name not in hidden]


def _has_rows(subject: trial.Subject) -> bool:
    return trial.obstacle(subject) is None and all(len(spec.shape or ()) > 1 for spec in subject.inputs)
