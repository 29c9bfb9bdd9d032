"""One loaded version of a model, and how its parts are put together."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from opweave import TensorSpec
from opweave.model import Report
from opweave.runtime import Settings
from opweave_server.config import tensors
from opweave_server.config.published import PublishedConfig, Served, publish
from opweave_server.config.spec import ModelSpec
from opweave_server.observe.custom_metrics import CustomMetrics
from opweave_server.observe.logs import log
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.scheduling.admission import DEFAULT_MAX_QUEUE_SECONDS
from opweave_server.scheduling.batcher import DEFAULT_MAX_RUN_SECONDS
from opweave_server.scheduling.internal_request import Route
from opweave_server.scheduling.middleware.cache import Caching, ResponseCache
from opweave_server.scheduling.middleware.emitting import Emitting
from opweave_server.scheduling.middleware.ordering import InOrder
from opweave_server.scheduling.middleware.reshape import Reshaping
from opweave_server.scheduling.middleware.sequences import SequencePolicy, Sequences
from opweave_server.scheduling.pipeline import Pipeline, Stage
from opweave_server.tasks.task import Task, TaskSignature
from opweave_server.workers.graph_workers import GraphWorkers
from opweave_server.workers.pool import Workers
from opweave_server.workers.supervisor import Supervisor

Fingerprint = tuple[tuple[str, int, int, int], ...]
"""The path, size, modification time and inode of each file."""


@dataclass(frozen=True)
class Resources:
    """What the server lends to its models."""

    workers: Workers
    supervisor: Supervisor
    graph_workers: GraphWorkers
    engine: Settings
    regions: Regions
    cache: ResponseCache | None
    allow_python: bool
    like_triton: bool = False
    """Whether to keep to the shapes and versions that Triton would serve, which its clients were written against."""
    parameters: Mapping[str, str] = field(default_factory=dict)
    """From `--parameter`. They count for each model whose config does not set them."""
    custom_metrics: CustomMetrics = field(default_factory=CustomMetrics)
    memory: MemoryAccount = field(default_factory=MemoryAccount)
    max_queue_seconds: float = DEFAULT_MAX_QUEUE_SECONDS
    max_run_seconds: float = DEFAULT_MAX_RUN_SECONDS


class ModelControl(Protocol):
    """What a Python model may do with the repository."""

    loads_take_turns: bool
    """Whether models load one at a time, so that a load has to wait for the one that is under way."""

    async def load(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None: ...

    async def unload(self, name: str, with_dependents: bool) -> None: ...

    async def is_ready(self, name: str, version: str) -> bool: ...


@dataclass(frozen=True)
class LoadRequest:
    """A version to load."""

    name: str
    number: int
    config: ModelSpec
    resources: Resources
    route: Route
    control: ModelControl
    disk_bytes: int
    """The size of its files."""

    def tensor_infos(self, side: str, specs: Sequence[TensorSpec], batch_axis: bool) -> list[TensorInfo]:
        return [tensors.tensor_info(self.config, side, spec, batch_axis) for spec in specs]

    def declared_tensors(self, side: str) -> list[TensorInfo]:
        """The inputs or outputs of a model that has no graph to take them from."""
        return self.tensor_infos(side, tensors.declared_specs(self.config, side), bool(self.config.max_batch_size))

    def signature(
        self, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], batched: bool, decoupled: bool = False
    ) -> Signature:
        config, regions = self.config, self.resources.regions
        most_rows, chosen = config.max_batch_size or 0, config.parameter("signature")
        return Signature(self.name, str(self.number), inputs, outputs, regions, batched, most_rows, decoupled, chosen)


@dataclass(eq=False)
class Version:
    """One loaded version of a model: the pipeline that takes its requests, and what the server reports about it."""

    pipeline: Pipeline
    config: PublishedConfig
    batching: str
    """Whether it batches, and why."""
    is_program: bool = False
    """Whether it is a `model.py`."""
    files: Fingerprint = field(default=())
    memory: int = 0
    """The bytes that it took in its processes, once it was loaded."""
    report: Report | None = None
    """What the engine found out, if it is the engine that runs the model."""
    why_not_ready: Callable[[], Awaitable[str | None]] | None = None
    """Gives a reason if the model's process is down, or if a Python model's `is_ready` says no."""

    @property
    def task(self) -> Task | None:
        """What the model does with text or pictures, if its files say."""
        signature = self.pipeline.signature
        return signature.task if isinstance(signature, TaskSignature) else None

    @property
    def sequences(self) -> Sequences | None:
        return next((stage for stage in self.pipeline.stages if isinstance(stage, Sequences)), None)

    def metadata(self, versions: list[str]) -> dict[str, Any]:
        signature = self.pipeline.signature
        return {
            "name": signature.name,
            "versions": versions,
            "platform": self.config.platform,
            "inputs": [tensor.metadata() for tensor in signature.inputs],
            "outputs": [tensor.metadata() for tensor in signature.outputs],
        }


Load = Callable[[], Awaitable[Version]]


def assemble(
    request: LoadRequest,
    signature: Signature,
    stage: Stage,
    served: Served,
    sequences: SequencePolicy | None = None,
    task: Task | None = None,
) -> Version:
    """Put the layers that the config asks for around the stage that computes."""
    config = request.config
    inward = tensors.reshapes(config, "input", signature.inputs, bool(served.max_batch_size))
    outward = tensors.reshapes(config, "output", signature.outputs, bool(served.max_batch_size))
    if inward or outward:
        stage = Reshaping(stage, inward, outward)
    if sequences:
        stage = Sequences(stage, sequences)
    if config.response_cache:
        if sequences or signature.decoupled:
            raise config.error("response_cache", "the answers of a stateful or decoupled model cannot be cached")
        if request.resources.cache:
            stage = Caching(stage, request.resources.cache, request.resources.workers)
        else:
            log.warning("%s is ignored: the server has no cache", config.locate("response_cache"))
    if task:
        # Outside the cache, which thus holds each text or picture of a request on its own.
        signature = TaskSignature.of(signature, task)
        stage = signature.layer(stage, config.scheduling, request.resources.workers)
    if config.preserve_ordering and not sequences:
        stage = InOrder(stage)
    resources = request.resources
    if signature.decoupled:
        stage = Emitting(stage, resources.workers)
    pipeline = Pipeline(signature, stage, resources.workers, resources.memory, resources.max_queue_seconds)
    return Version(pipeline, publish(config, signature, served), served.batching)
