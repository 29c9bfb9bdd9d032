"""Loads a model file with the engine, and puts a batcher in front of it."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

import opweave
from opweave import Array, Model, ModelError
from opweave.errors import one_line
from opweave.formats import find_model_file
from opweave_server.observe.stats import ModelStats
from opweave_server.protocol.signature import Signature
from opweave_server.repository import ports
from opweave_server.repository.config import Config
from opweave_server.repository.version import Version
from opweave_server.scheduling import cost, trial
from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.workers import Workers

DEFAULT_MAX_BATCH_SIZE = 32
SAMPLES_FILE = "io.npz"


@dataclass(frozen=True)
class Examined:
    """A model, and what trying it showed."""

    model: Model
    subject: trial.Subject
    verdict: trial.Verdict


def examine(config: Config, path: Path, providers: Sequence[str] | None = None) -> Examined:
    """Load a model as its config says, and decide whether it batches."""
    file = find_model_file(path)
    outputs = [entry.name for entry in config.message.output] or None
    # Sessions of one thread, in parallel workers, give more throughput than sessions of many.
    model = opweave.load(file, outputs, config.parameter("signature") or None, threads=1, providers=providers)
    subject = trial.Subject(
        model.run_checked,
        ports.narrowed(config, "input", model.inputs),
        ports.narrowed(config, "output", model.outputs),
        model.report.traits.mixes_rows,
        _sample_inputs(model, file.with_name(SAMPLES_FILE)),
    )
    return Examined(model, subject, _verdict(config, subject))


def _verdict(config: Config, subject: trial.Subject) -> trial.Verdict:
    mode = config.parameter("batching", "auto").lower()
    if mode not in ("auto", "on", "off"):
        raise config.error("parameters.string_value", f"batching is '{mode}', not auto, on or off", "batching")
    if (config.max_batch_size or mode == "on") and (obstacle := trial.obstacle(subject)):
        field = "max_batch_size" if config.max_batch_size else "parameters"
        raise config.error(field, f"the model cannot batch: {obstacle}")
    if mode == "off" or config.max_batch_size == 0:
        return trial.Verdict(None, "its config turns batching off")
    if any(spec.dtype is None for spec in (*subject.inputs, *subject.outputs)):
        return trial.Verdict(None, "it takes or gives something other than tensors")
    return trial.judge(subject, trusted=mode == "on")


def _sample_inputs(model: Model, file: Path) -> Mapping[str, Array] | None:
    """The inputs in the io.npz beside a model, if it is about this model."""
    if not file.exists():
        return None
    inputs = {name.removeprefix("in:"): array for name, array in read_arrays(file).items() if name.startswith("in:")}
    specs = {spec.name: spec for spec in model.inputs if spec.name in inputs or not spec.optional}
    inputs = {name: array.astype(object) if array.dtype.kind in "SU" else array for name, array in inputs.items()}
    named = inputs.keys() == specs.keys()
    return (
        inputs
        if named and all(a.dtype == specs[n].dtype and specs[n].fits(a.shape) for n, a in inputs.items())
        else None
    )


def read_arrays(file: Path) -> dict[str, Array]:
    try:
        with file.open("rb") as stream:
            return dict(np.lib.npyio.NpzFile(stream))
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise ModelError(f"cannot read {file} as an .npz file: {one_line(error)}") from error


def load_graph_model(
    config: Config, path: Path, stats: ModelStats, workers: Workers, providers: Sequence[str] | None
) -> Version:
    examined = examine(config, path, providers)
    model, subject, verdict = examined.model, examined.subject, examined.verdict
    inputs = [ports.port_of(config, "input", spec) for spec in subject.inputs]
    outputs = [ports.port_of(config, "output", spec) for spec in subject.outputs]
    batch_axis = ports.has_batch_axis(config, [*model.inputs, *model.outputs])
    most_rows = config.max_batch_size or DEFAULT_MAX_BATCH_SIZE

    published = deepcopy(config.message)
    published.name = stats.name
    published.platform = published.platform or _platform(model.report.format)
    if batch_axis or (batch_axis is None and verdict.merger):
        published.max_batch_size = most_rows
    if verdict.merger and published.max_batch_size:
        published.dynamic_batching.SetInParent()
    ports.publish_ports(published, inputs, outputs)

    # Whether the first axis counts samples is a matter of shapes. It does not hang on the trial's verdict.
    by_rows = bool(published.max_batch_size) or (batch_axis is None and _has_rows(subject))
    signature = Signature(stats.name, stats.version, inputs, outputs, config.max_batch_size or 0, by_rows)
    timed = cost.measure(subject, verdict, most_rows) if model.report.traits.cost_follows_shapes else cost.Cost()
    batcher = Batcher(signature, stats, subject.run, verdict.merger, timed, most_rows, workers)
    return Version(batcher, published, verdict.merger is not None, verdict.reason)


def _has_rows(subject: trial.Subject) -> bool:
    return trial.obstacle(subject) is None and all(len(spec.shape or ()) > 1 for spec in subject.inputs)


def _platform(file_format: str) -> str:
    return {"onnx": "onnxruntime_onnx"}.get(file_format, f"opweave_{file_format}")
