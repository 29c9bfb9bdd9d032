"""One model's entry in the repository: where its files are, and the state of each of its versions."""

import asyncio
from dataclasses import dataclass, field

from opweave_server.backends.version import Fingerprint, Version
from opweave_server.observe.history import History
from opweave_server.observe.stats import ModelStats
from opweave_server.repository.sources.disk import ModelLocation
from opweave_server.repository.states import State, VersionState


@dataclass(eq=False)
class Entry:
    """One model of the repository, loaded or not."""

    location: ModelLocation
    on_demand: bool = False
    """Whether a request loads it: in lazy mode, and after it was evicted."""
    asked_for: bool = False
    """Whether it was loaded for its own sake, and not only as a step of an ensemble."""
    versions: dict[int, VersionState] = field(default_factory=dict)
    config_failure: str = ""
    """Why the latest load failed before it came to any version."""
    labels: dict[str, str] = field(default_factory=dict)
    depends_on: set[str] = field(default_factory=set)
    """The models of its steps, if it is an ensemble."""
    config_override: str | None = None
    tried: Fingerprint | None = None
    """The state of its files at the latest attempt to load it."""
    stats: dict[int, ModelStats] = field(default_factory=dict)
    """The counters of each version. They outlive an eviction or a reload."""
    history: History = field(default_factory=History)
    """The recent requests to any of its versions, and those that came while none served."""
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    is_initializing: bool = False
    """Whether its load is running a `model.py`, which may never return."""
    waiting: int = 0
    """How many callers wait for it to load. It is not evicted while any do."""

    @property
    def serving(self) -> dict[int, Version]:
        """The versions that take requests, lowest first."""
        return {number: each.serving for number, each in sorted(self.versions.items()) if each.serving}

    @property
    def states(self) -> set[State]:
        return {each.state for each in self.versions.values()}

    @property
    def failure(self) -> str:
        return "; ".join(filter(None, [self.config_failure, *(each.failure for each in self.versions.values())]))

    def begin_initializing(self) -> None:
        self.is_initializing = True

    def forget_failures(self) -> None:
        self.versions = {number: each for number, each in self.versions.items() if each.state is not State.FAILED}
        self.config_failure = ""
        for each in self.versions.values():
            each.failure = ""

    @property
    def why_not_ready(self) -> str:
        if self.failure:
            return self.failure
        return "it is loading" if self.changing.locked() else "it is not loaded"

    @property
    def can_answer(self) -> bool:
        return bool(self.serving) or (self.on_demand and not self.failure)

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.changing.locked() or any(v.pipeline.in_flight for v in self.serving.values()))

    def index_rows(self) -> list[dict[str, str]]:
        name = {"name": self.location.name}
        rows = [name | {"state": "UNAVAILABLE", "reason": self.config_failure}] if self.config_failure else []
        rows += [name | {"version": str(n)} | each.index_fields() for n, each in sorted(self.versions.items())]
        return rows or [name]
