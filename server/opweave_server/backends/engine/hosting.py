"""The worker's half of loading a graph: read it, check whether it batches, and tell the front what it needs to know."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from opweave import Model, TensorSpec
from opweave.batching import Merger, Tensors, has_companions, has_row_axis
from opweave.formats import Selection, find_model_file
from opweave.loading import load_with
from opweave.model import Report
from opweave.runtime import Settings
from opweave_server.backends.engine.batching_check import CheckedModel, load_and_check
from opweave_server.backends.engine.snapshot import Snapshot
from opweave_server.config import tensors
from opweave_server.config.spec import ModelSpec
from opweave_server.scheduling.cost import Cost
from opweave_server.workers.graph_host import RunBatch


@dataclass(frozen=True)
class Reloader:
    """Loads the same model again, in any process, without repeating the batching check."""

    snapshot: Snapshot
    selection: Selection
    settings: Settings
    merger: Merger | None

    def __call__(self, threads: int) -> tuple[RunBatch, None]:
        with self.snapshot.file() as file:
            model = load_with(file, self.selection, replace(self.settings, threads=threads))
        return _run_batch(model, self.merger), None


@dataclass(frozen=True)
class Description:
    """All that the front learns of a loaded graph."""

    report: Report
    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    """The outputs that clients see, as `inputs` are the inputs that they see."""
    all_inputs: Sequence[TensorSpec]
    max_batch_size: int
    batched: bool
    """Whether the first axis counts samples."""
    batching: str
    """Whether it batches, and why."""
    cost: Cost
    reloader: Reloader


def load_and_describe(
    config: ModelSpec, path: Path, settings: Settings, frees_unasked: bool, folder: Path, threads: int
) -> tuple[RunBatch, Description]:
    """The first load of a version. `folder` gets the copy of its files."""
    snapshot = Snapshot.take(find_model_file(path), folder)
    settings = replace(settings, maps_weights=snapshot.copy is not None)
    with snapshot.file() as file:
        checked = load_and_check(config, file, replace(settings, threads=threads), frees_unasked)
    model, candidate, decision = checked.model, checked.candidate, checked.decision
    most_rows = config.scheduling.most_rows
    batch_axis = tensors.has_batch_axis(config, [*model.inputs, *model.outputs])
    if has_companions([*candidate.inputs, *candidate.outputs]):
        # Offsets have no batch axis, and the rows of a request are tokens rather than samples.
        batch_axis = False
    max_batch_size = most_rows if batch_axis or (batch_axis is None and decision.merger) else 0
    if any((spec.shape or ())[:1] == (1,) for spec in candidate.inputs):
        max_batch_size = min(max_batch_size, 1)
    # Whether the first axis counts samples follows from the shapes alone, and does not depend on the proof.
    batched = bool(max_batch_size) or (batch_axis is None and has_row_axis(candidate))
    cost = checked.first_cost()
    inputs, outputs = seen_by_clients(config, checked)
    reloader = Reloader(snapshot, checked.selection, checked.settings, decision.merger)
    return _run_batch(model, decision.merger), Description(
        model.report, inputs, outputs, candidate.inputs, max_batch_size, batched, str(decision), cost, reloader
    )


def seen_by_clients(config: ModelSpec, checked: CheckedModel) -> tuple[list[TensorSpec], list[TensorSpec]]:
    candidate, variables = checked.candidate, checked.model.report.variables
    states = set(config.state_outputs)
    if missing := sorted(states - set(candidate.output_names)):
        raise config.error("sequence_batching.output_name", f"the model has no output '{missing[0]}'", missing[0])
    fed, hidden = config.server_fed_inputs, states - {entry.name for entry in config.outputs}
    fed |= {variable.input for variable in variables}
    hidden |= {variable.output for variable in variables}
    return [s for s in candidate.inputs if s.name not in fed], [s for s in candidate.outputs if s.name not in hidden]


def _run_batch(model: Model, merger: Merger | None) -> RunBatch:
    def run_one(batch: Sequence[Tensors], outputs: Sequence[str]) -> list[Tensors]:
        return [model.run_checked(batch[0], outputs)]

    return partial(merger.run, model.run_checked) if merger else run_one
