"""Loads a model file with the engine, as its config says, and decides whether it batches."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from opweave import Array, Model, ModelError
from opweave.batching import (
    BatchOutput,
    Candidate,
    Decision,
    Merger,
    RaggedMerger,
    decide,
    has_companions,
    is_fixed_at_one_row,
    obstacle,
)
from opweave.errors import UnknownTensorError
from opweave.formats import Selection, find_model_file
from opweave.loading import load_with
from opweave.runtime import Settings
from opweave_server.backends.engine.precision import describe_error, precision_of
from opweave_server.backends.samples import SAMPLES_FILE, read_samples
from opweave_server.config import tensors
from opweave_server.config.data import warmup_inputs
from opweave_server.config.pictures.parameters import without_image_entries
from opweave_server.config.spec import ModelSpec
from opweave_server.scheduling.cost import Cost

# A run of about 0.1 ms, which delays other requests less than handing it to a worker would.
_MOST_INLINE_WORK = 500_000


@dataclass(frozen=True)
class CheckedModel:
    """A loaded model, with the decision on whether its requests may share a batch."""

    model: Model
    candidate: Candidate
    decision: Decision
    selection: Selection
    settings: Settings
    """These and `selection` load this same model again."""

    def first_cost(self) -> Cost:
        """What the graph shows of the cost of its batches, before any has run."""
        merger, traits = self.decision.merger, self.model.report.traits
        by_rows = type(merger) is Merger
        padding = merger.padding if merger else None
        fixed = all(spec.shape is not None and None not in spec.shape for spec in self.candidate.inputs)
        sizes_known = traits.row_work is not None and (fixed or (by_rows and self.candidate.uniform))
        steady = by_rows and self.candidate.uniform and traits.proof.stop is None
        return Cost(
            steady=sizes_known or (steady and all(spec.dtype != object for spec in self.candidate.inputs)),
            comparable=padding is not None,
            packed=bool(padding and padding.lengths_input),
            inline_rows=_MOST_INLINE_WORK // traits.row_work if traits.row_work and sizes_known else 0,
        )


def load_and_check(config: ModelSpec, path: Path, settings: Settings, frees_unasked: bool = True) -> CheckedModel:
    """Load a model as its config says, and decide whether it batches."""
    config = without_image_entries(config)
    file = find_model_file(path)
    settings = replace(settings, precision=precision_of(config), packing=_may_batch_rows(config))
    model, candidate = _loaded(config, file, settings)
    asked = bool(config.max_batch_size) or _batching(config) == "on"
    may_free = (asked or frees_unasked) and not model.report.variables and _allows_more_rows(config, candidate)
    if not (may_free and is_fixed_at_one_row(candidate, asked, model.report.format)):
        return CheckedModel(model, candidate, _decision(config, candidate), _selection(config), settings)
    try:
        freed, freed_candidate = _loaded(config, file, freeing := replace(settings, free_batch=True))
    except ModelError as error:
        cause = str(error).removeprefix(f"{file.name}: ")
    else:
        decision = decide(freed_candidate, _is_trusted(config), original=candidate.run)
        if decision.merger:
            decision = replace(decision, reason=f"its first axis was freed, and {decision.reason}")
            return CheckedModel(freed, freed_candidate, decision, _selection(config), freeing)
        cause = decision.reason
    reason = f"it only takes one row, and stays so because {cause}"
    if asked and config.max_batch_size != 1:
        raise config.error(_asking_field(config), f"the model cannot batch: {reason}")
    return CheckedModel(model, candidate, Decision(None, reason), _selection(config), settings)


def _selection(config: ModelSpec) -> Selection:
    listed = [entry.name for entry in config.outputs]
    outputs = [*listed, *config.state_outputs] if listed else None
    named = [entry.name for entry in config.inputs]
    return Selection(outputs and list(dict.fromkeys(outputs)), config.parameter("signature") or None, named, state=True)


def _loaded(config: ModelSpec, file: Path, settings: Settings) -> tuple[Model, Candidate]:
    selection = _selection(config)
    named = selection.inputs
    try:
        model = load_with(file, selection, settings)
    except UnknownTensorError as error:
        raise config.error("output.name", str(error), error.name) from error
    inputs = [*model.inputs, *(replace(spec, optional=True) for spec in model.overridable if spec.name in named)]
    candidate = Candidate(
        model.run_checked,
        tensors.narrowed(config, "input", inputs),
        tensors.narrowed(config, "output", model.outputs),
        model.report.traits.proof,
        _sample_inputs(config, model, file.with_name(SAMPLES_FILE)),
        model.report.lengths_input,
        model.report.int8_products > 0,
        list(model.report.defaults),
    )
    if model.report.int8_products:
        measured = describe_error(candidate, load_with(file, selection, replace(settings, precision="float32")))
        model.report = replace(model.report, notes=[*model.report.notes, measured])
    return model, candidate


def _may_batch_rows(config: ModelSpec) -> bool:
    return not config.is_ragged and config.max_batch_size != 0 and _batching(config) != "off"


def _allows_more_rows(config: ModelSpec, candidate: Candidate) -> bool:
    specs = [*candidate.inputs, *candidate.outputs]
    return _may_batch_rows(config) and not config.sequences and tensors.has_batch_axis(config, specs) is not False


def _batching(config: ModelSpec) -> str:
    return config.choice("batching", ["auto", "on", "off"], "auto")


def _is_trusted(config: ModelSpec) -> bool:
    """Whether the user vouches for the rows where the proof finds them unknown."""
    return config.dynamic_batching or _batching(config) == "on"


def _asking_field(config: ModelSpec) -> str:
    return "max_batch_size" if config.max_batch_size else "parameters"


def _decision(config: ModelSpec, candidate: Candidate) -> Decision:
    mode = _batching(config)
    if config.is_ragged:
        return Decision(_ragged_merger(config, candidate), "its config describes ragged batches")
    if has_companions([*candidate.inputs, *candidate.outputs]) and _may_batch_rows(config):
        return decide(candidate)
    if (config.max_batch_size or mode == "on") and (cause := obstacle(candidate)):
        raise config.error(_asking_field(config), f"the model cannot batch: {cause}")
    if mode == "off" or config.max_batch_size == 0:
        return Decision(None, "its config turns batching off")
    if any(spec.dtype is None for spec in (*candidate.inputs, *candidate.outputs)):
        return Decision(None, "it takes or gives something other than tensors")
    return decide(candidate, _is_trusted(config))


def _ragged_merger(config: ModelSpec, candidate: Candidate) -> RaggedMerger:
    types = {spec.name: spec.dtype for spec in candidate.inputs}
    if not config.max_batch_size:
        raise config.error("max_batch_size", "ragged batches need it to be above 0")
    sources = {
        "batch_input": [each.source for each in config.batch_inputs],
        "batch_output": config.batch_outputs.values(),
    }
    for field, names in sources.items():
        if not types.keys() >= set(names):
            raise config.error(f"{field}.source_input", "it must name one input of the model")
    for each in config.batch_inputs:
        if types.get(each.name) != each.dtype:
            problem = f"the model has no input '{each.name}' of that data_type"
            raise config.error("batch_input.target_name", problem, each.name)
    dims = {entry.name: (-1, *entry.dims) for entry in config.outputs}
    scattered = [BatchOutput(name, source, dims.get(name)) for name, source in config.batch_outputs.items()]
    ragged = [entry.name for entry in config.inputs if entry.ragged]
    return RaggedMerger(list(types), ragged, config.batch_inputs, scattered)


def _sample_inputs(config: ModelSpec, model: Model, file: Path) -> Mapping[str, Array] | None:
    """The inputs in the io.npz beside a model, or else the rows of its warm-up, if they suit the model."""
    candidates = [read_samples(file).inputs] if file.exists() else []
    warm = [warmup_inputs(config, sample) for sample in config.warmups]
    with suppress(KeyError, ValueError):
        candidates += [{name: np.concatenate([each[name] for each in warm]) for name in warm[0]}] if warm else []
    for inputs in candidates:
        specs = {spec.name: spec for spec in model.inputs if spec.name in inputs or not spec.optional}
        suits = (a.dtype == specs[name].dtype and specs[name].fits(a.shape) for name, a in inputs.items())
        if inputs.keys() == specs.keys() and all(suits):
            return inputs
    return None
