"""Puts a batcher, and the layers that its config asks for, in front of a model that the engine runs."""

from dataclasses import replace
from pathlib import Path

from opweave import TensorSpec
from opweave.batching import joining, trial
from opweave.batching.ragged import RaggedMerger
from opweave.formats import find_model_file
from opweave_server.backends.engine.batching_check import Examined, examine
from opweave_server.backends.version import LoadRequest, Version, assemble
from opweave_server.config import tensors
from opweave_server.config.audit import has_gpu
from opweave_server.config.data import sequence_policy
from opweave_server.config.pictures.parameters import without_image_entries
from opweave_server.config.published import Served
from opweave_server.config.spec import ModelSpec
from opweave_server.config.task import find_task
from opweave_server.observe.logs import log
from opweave_server.scheduling import cost
from opweave_server.scheduling.batcher import Batcher
from opweave_server.scheduling.middleware.preparing import Preparing
from opweave_server.scheduling.middleware.sequences import SequencePolicy
from opweave_server.scheduling.pipeline import Stage
from opweave_server.tasks.pictures.task import PictureTask

_IDLE_SECONDS_WITHOUT_CONFIG = 60


def load_graph_model(request: LoadRequest, path: Path) -> Version:
    config = without_image_entries(request.config)
    request = replace(request, config=config)
    if config.decoupled:
        raise config.error("model_transaction_policy.decoupled", "only a Python model can be decoupled")
    examined = examine(config, path, request.resources.engine, not request.resources.like_triton)
    model, subject, verdict = examined.model, examined.subject, examined.verdict
    for note in model.report.notes:
        log.info("model '%s': %s", request.name, note)
    policy = config.scheduling
    batch_axis = tensors.has_batch_axis(config, [*model.inputs, *model.outputs])
    if joining.has_companions(subject):
        # Offsets have no batch axis, and the rows of a request are tokens rather than samples.
        batch_axis = False
    max_batch_size = policy.most_rows if batch_axis or (batch_axis is None and verdict.merger) else 0
    if any((spec.shape or ())[:1] == (1,) for spec in subject.inputs):
        max_batch_size = min(max_batch_size, 1)
    # Whether the first axis counts samples is a matter of shapes. It does not hang on the trial's verdict.
    batched = bool(max_batch_size) or (batch_axis is None and _has_rows(subject))
    inputs, outputs = seen_by_clients(config, examined)
    if request.resources.like_triton and model.report.format == "onnx":
        request = replace(request, config=tensors.completed_like_triton(config, inputs, outputs, bool(max_batch_size)))
    task, taken = find_task(config, path, inputs, outputs), request.tensor_infos("input", inputs, bool(max_batch_size))
    pictures = task if isinstance(task, PictureTask) and task.replaces_tensors else None
    signature = request.signature(
        pictures.as_sent(taken) if pictures else taken,
        request.tensor_infos("output", outputs, bool(max_batch_size)),
        batched,
    )
    measurable = model.report.traits.cost_follows_shapes and not isinstance(verdict.merger, RaggedMerger)
    timed = cost.measure(subject, verdict, policy.most_rows) if measurable else cost.Cost()
    timed = replace(timed, steady=measurable and subject.uniform)
    by_name = {spec.name: spec for spec in subject.inputs}
    sequences = sequence_policy(config, config.sequences, by_name) if config.sequences else None
    if model.report.variables:
        sequences = sequences or SequencePolicy(_IDLE_SECONDS_WITHOUT_CONFIG, required=False)
        sequences = replace(sequences, states=[*sequences.states, *model.report.variables])
    workers = request.resources.workers
    stage: Stage = Batcher(subject.run, verdict.merger, policy, timed, workers)
    if pictures:
        stage = Preparing(stage, pictures.prepare, policy, workers)
    served = Served(
        model.report.format,
        max_batch_size,
        str(verdict),
        batches=verdict.merger is not None,
        filename=file.name if (file := find_model_file(path)).parent == path else "",
        on_gpu=has_gpu(request.resources.engine.providers),
    )
    version = assemble(request, signature, stage, served, sequences, task)
    version.report = model.report
    return version


def seen_by_clients(config: ModelSpec, examined: Examined) -> tuple[list[TensorSpec], list[TensorSpec]]:
    subject, variables = examined.subject, examined.model.report.variables
    states = set(config.state_outputs)
    if missing := sorted(states - set(subject.output_names)):
        raise config.error("sequence_batching.output_name", f"the model has no output '{missing[0]}'", missing[0])
    fed, hidden = config.server_fed_inputs, states - {entry.name for entry in config.outputs}
    fed |= {variable.input for variable in variables}
    hidden |= {variable.output for variable in variables}
    return [s for s in subject.inputs if s.name not in fed], [s for s in subject.outputs if s.name not in hidden]


def _has_rows(subject: trial.Subject) -> bool:
    return trial.obstacle(subject) is None and all(len(spec.shape or ()) > 1 for spec in subject.inputs)
