"""One model's state: which versions serve, and what became of the others."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from opweave_server.backends.version import Fingerprint, Version
from opweave_server.observe.stats import ModelStats
from opweave_server.repository.sources.disk import ModelLocation


class Note(NamedTuple):
    state: str
    reason: str = ""


LOADING, UNLOADING, UNLOADED = Note("LOADING"), Note("UNLOADING"), Note("UNAVAILABLE", "unloaded")


@dataclass(eq=False)
class Entry:
    found: ModelLocation
    on_demand: bool = False
    """Whether a request loads it: in lazy mode, and after it was evicted."""
    asked_for: bool = False
    """Whether it was loaded for its own sake, and not only as a step."""
    serving: dict[int, Version] = field(default_factory=dict)
    notes: dict[int | None, Note] = field(default_factory=dict)
    """By version. What concerns the whole model, such as its config, is under None."""
    labels: dict[str, str] = field(default_factory=dict)
    depends_on: set[str] = field(default_factory=set)
    """The models of its steps, if it is an ensemble."""
    config_override: str | None = None
    tried: Fingerprint | None = None
    """Its files at the last attempt to load it."""
    stats: dict[int, ModelStats] = field(default_factory=dict)
    """They outlive an eviction or a reload of the same version."""
    changing: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: int = 0
    """How many callers wait for it to load. It is not evicted under them."""

    @property
    def failure(self) -> str:
        return "; ".join(n.reason for n in self.notes.values() if n.reason and n is not UNLOADED)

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
        rows = []
        for number in sorted({*self.serving, *self.notes}, key=lambda number: -1 if number is None else number):
            note = self.notes.get(number)
            row = {"name": self.found.name} | ({} if number is None else {"version": str(number)})
            row["state"] = "READY" if note is None or number in self.serving else note.state
            rows.append(row | ({"reason": note.reason} if note and note.reason else {}))
        return rows or [{"name": self.found.name}]
