"""ModelSpec: what a config says about a model, as frozen and typed data that can be handed to another process."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from opweave import ModelError
from opweave.batching import BatchInput
from opweave_server.config.source import ConfigSource
from opweave_server.scheduling.middleware.sequences import Control
from opweave_server.scheduling.policy import Policy


@dataclass(frozen=True)
class TensorEntry:
    """An `input` or `output` of a config. Whatever it leaves out comes from the model."""

    name: str
    datatype: str | None = None
    dims: tuple[int, ...] = ()
    """The client's shape, without the batch axis. A free size is -1."""
    reshape: tuple[int, ...] | None = None
    """The model's shape, where that is not the client's."""
    optional: bool = False
    ragged: bool = False
    label_file: str = ""


@dataclass(frozen=True)
class TensorData:
    """A tensor that a config describes, for a warm-up or as a sequence's first state. By default it holds zeros."""

    name: str
    datatype: str | None
    dims: tuple[int, ...]
    file: str | None = None
    """Relative to the model's folder."""
    random: bool = False


@dataclass(frozen=True)
class Warmup:
    """A `model_warmup`: a request of `rows` equal rows, sent `count` times before the model takes traffic."""

    name: str
    inputs: tuple[TensorData, ...]
    rows: int
    count: int


@dataclass(frozen=True)
class SequenceSpec:
    """A `sequence_batching`."""

    idle_seconds: float
    controls: tuple[Control, ...]
    states: Mapping[str, TensorData]
    """For each output that is fed back, the input that takes it, with its first value."""
    most_candidates: int
    iterative: bool


@dataclass(frozen=True, eq=False)
class Step:
    """One step of an ensemble."""

    model: str
    version: str
    """The model's version, or empty for its highest."""
    inputs: Mapping[str, str]
    outputs: Mapping[str, str]
    """Like `inputs`: from the model's name for a tensor to the ensemble's."""


@dataclass(frozen=True)
class VersionPolicy:
    """A config's `version_policy`, which chooses the versions to serve."""

    latest: int | None = 1
    """How many of the highest versions serve. None is all."""
    specific: frozenset[int] | None = None

    def choose(self, present: Sequence[int]) -> list[int]:
        if self.specific is not None:
            return sorted(self.specific.intersection(present))
        return sorted(present)[-(self.latest or 0) :]


@dataclass(frozen=True)
class Download:
    """What fetching a model from the Hugging Face hub found out."""

    repository: str = ""
    """OWNER/REPO."""
    source: Path | None = None
    """The folder with the files of the model that this one was converted from."""
    problem: str = ""
    """Why files that describe the model may be missing."""


@dataclass(frozen=True, kw_only=True)
class ModelSpec(ConfigSource):
    """All that the server knows of a model before it opens the model's file. `config.pbtxt.read_spec` makes one."""

    serialized: bytes = b""
    """The config message, which only `config/` decodes: to audit it, and to publish it."""
    backend: str = ""
    model_filename: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    max_batch_size: int | None = None
    """None where the config leaves it out, which is not the same as 0."""
    inputs: tuple[TensorEntry, ...] = ()
    outputs: tuple[TensorEntry, ...] = ()
    batch_inputs: tuple[BatchInput, ...] = ()
    batch_outputs: Mapping[str, str] = field(default_factory=dict)
    """For each flat output of a ragged batch, the input whose sizes it takes."""
    scheduling: Policy = field(default_factory=Policy)
    dynamic_batching: bool = False
    preserve_ordering: bool = False
    sequences: SequenceSpec | None = None
    steps: tuple[Step, ...] | None = None
    """None unless it is an ensemble."""
    decoupled: bool = False
    response_cache: bool = False
    warmups: tuple[Warmup, ...] = ()
    versions: VersionPolicy = field(default_factory=VersionPolicy)
    metric_tags: Mapping[str, str] = field(default_factory=dict)
    download: Download = field(default_factory=Download)

    @property
    def is_ensemble(self) -> bool:
        return self.steps is not None

    @property
    def ragged_tensors(self) -> set[str]:
        """The tensors that a ragged batch flattens, so that their shapes in the model are not the clients'."""
        return {entry.name for entry in self.inputs if entry.ragged} | set(self.batch_outputs)

    @property
    def is_ragged(self) -> bool:
        return bool(self.ragged_tensors or self.batch_inputs)

    @property
    def state_outputs(self) -> list[str]:
        return list(self.sequences.states) if self.sequences else []

    @property
    def server_fed_inputs(self) -> set[str]:
        """The inputs that the server makes, and that clients therefore do not see."""
        names = {each.name for each in self.batch_inputs}
        if self.sequences:
            names |= {control.name for control in self.sequences.controls}
            names |= {state.name for state in self.sequences.states.values()}
        return names

    def entries(self, side: str) -> tuple[TensorEntry, ...]:
        return self.inputs if side == "input" else self.outputs

    def parameter(self, key: str, default: str = "") -> str:
        return self.parameters.get(key, default)

    def choice(self, key: str, options: Sequence[str], default: str = "") -> str:
        """A parameter that is one of a few words, in any letter case."""
        value = self.parameter(key, default).strip().lower()
        if value not in options:
            raise self.parameter_error(key, f"is '{value}', not {', '.join(options[:-1])} or {options[-1]}")
        return value

    def parameter_error(self, key: str, problem: str) -> ModelError:
        return self.error("parameters.string_value", f"{key} {problem}", key)
