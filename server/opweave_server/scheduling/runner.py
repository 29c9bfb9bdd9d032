"""What the batcher needs from a backend: somewhere for a batch to run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Protocol

from opweave_server.protocol.request import Request
from opweave_server.scheduling.pipeline import Answers, Pipeline, Sink


@dataclass(eq=False)
class Run:
    """One trip to a worker. Under a long queue it takes several batches, which run in a row."""

    batches: list[list[Request]]
    needs_memory: bool = False
    """Whether it has failed with an ordinary run's share of memory."""
    is_overdue: bool = False
    began: float = field(default_factory=perf_counter)


class RunListener(Protocol):
    """The batcher, as its runner sees it."""

    pipeline: Pipeline
    outer: Sink

    def dispatch(self) -> None:
        """Start whatever there is room for."""

    def launch(self, batch: list[Request]) -> None: ...

    def answer(
        self, batch: Sequence[Request], answers: Sequence[Answers], started: float, ended: float, busy: float
    ) -> None:
        """`busy` is how many of the seconds from `started` to `ended` went into this batch."""

    def recover(self, run: Run, batch: Sequence[Request], error: Exception, can_repeat: bool = True) -> None:
        """Each of these requests runs again or fails."""

    def finish(self, run: Run) -> None:
        """Every run ends with this call. The runner calls `dispatch` afterwards."""


class Runner:
    """Runs one model's batches in its worker processes. Only the event loop calls it."""

    batcher: RunListener
    inline_rows = 0
    """Batches of up to this many rows go to `run_inline`."""
    is_graph = True
    """Whether the model is a graph. Its runs then share one process, and a request that crashes it always will."""
    is_blocked: Callable[[Request], bool] | None = None
    """Whether a request has to wait although there is room."""

    def classify(self, request: Request) -> None:
        """Set its group, rows and length. Raising refuses it."""

    def room(self, running: int) -> int:
        """How many runs could start now. If none, call `batcher.dispatch` when that changes."""
        raise NotImplementedError

    def start(self, run: Run) -> None:
        raise NotImplementedError

    def run_inline(self, batch: Sequence[Request]) -> Sequence[Answers]:
        """Each request's answers, computed on the event loop."""
        raise NotImplementedError

    def interrupt(self, run: Run) -> None:
        """Make a run end soon, whatever that takes."""
        raise NotImplementedError

    def is_broken(self) -> bool:
        return False

    async def why_not_ready(self) -> str | None:
        return None

    async def close(self) -> None:
        """Give back the model's processes and memory."""


def is_unwanted(request: Request) -> bool:
    """A step of a sequence runs even if its client has gone, because the next step needs its state."""
    return request.abandoned and request.slot is None
