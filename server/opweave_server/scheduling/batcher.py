"""Hands a model's batches to its runner, watches over each run, and runs again what others made fail."""

import asyncio
from collections.abc import Iterator, Sequence
from time import perf_counter

from opweave_server.protocol.errors import Cancelled
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.pipeline import Answers
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.recovery import Recovery
from opweave_server.scheduling.runner import Run, Runner, is_unwanted
from opweave_server.scheduling.scheduler import Scheduler, record_batch, total_rows

DEFAULT_MAX_RUN_SECONDS = 600
# A run empties the caches, which makes the event loop's part of each request several times dearer. Under a long queue
# a worker therefore runs a few batches in a row. That holds their answers back, by a small share of their wait.
_IN_A_ROW_SECONDS = 0.03
_WAITING_FOR_EACH = 3


class Batcher(Scheduler):
    """The innermost stage of every graph and every Python model."""

    def __init__(
        self, runner: Runner, policy: Policy, cost: Cost, max_run_seconds: float = DEFAULT_MAX_RUN_SECONDS
    ) -> None:
        super().__init__(policy, cost)
        self._runner, runner.batcher, self.is_blocked = runner, self, runner.is_blocked
        self._max_run_seconds = max_run_seconds
        self._recovery = Recovery(runner.is_graph, max_run_seconds)
        self._running: set[Run] = set()
        self._watchdog: asyncio.TimerHandle | None = None
        self._isolated: Run | None = None
        """A run that must have the model's process to itself."""

    def classify(self, request: Request) -> None:
        if self._recovery.crashers:
            self._recovery.refuse_if_it_crashes(request)
        self._runner.classify(request)

    def run_at_once(self, request: Request) -> bool:
        if not 0 < request.rows <= self._runner.inline_rows or self._policy.delay:
            return False
        # Layers, streams and ensembles count on `start` returning before the answer comes.
        if request.streams or self.outer is not self.pipeline:
            return False
        self._run_inline([request])
        return True

    def room(self) -> int:
        return 0 if self._isolated or self._recovery.waiting else self._runner.room(len(self._running))

    def dispatch(self) -> None:
        waiting = self._recovery.waiting
        while waiting and not self._isolated:
            request, attempts = waiting[0]
            isolates = attempts.needs_isolation and self._runner.is_graph
            if is_unwanted(request):
                self.outer.fail(waiting.popleft()[0], Cancelled("the client has gone"))
            elif (isolates and self._running) or not self._runner.room(len(self._running)):
                break
            else:
                run = Run([[waiting.popleft()[0]]], attempts.needs_memory)
                self._isolated = run if isolates else None
                self._start(run)
        super().dispatch()

    def launch(self, batch: list[Request]) -> None:
        inline_rows = self._runner.inline_rows
        if inline_rows and 0 < total_rows(batch) <= inline_rows:
            self._run_inline(batch)
        else:
            self._start(Run([batch, *self._followers(batch)]))

    def answer(
        self, batch: Sequence[Request], answers: Sequence[Answers], started: float, ended: float, busy: float
    ) -> None:
        record_batch(self._cost, batch, busy)
        self._succeed(batch, answers, started, ended)

    def recover(self, run: Run, batch: Sequence[Request], error: Exception, can_repeat: bool = True) -> None:
        name = self.pipeline.signature.name
        for request in batch:
            request.on_abandon = None
            if not can_repeat:
                self.outer.fail(request, self._recovery.loss(run, error, name))
            elif final := self._recovery.retry(request, run, error, len(batch) > 1, name):
                self.outer.fail(request, final)

    def finish(self, run: Run) -> None:
        self._running.remove(run)
        if run is self._isolated:
            self._isolated = None

    def is_broken(self) -> bool:
        return self._runner.is_broken()

    async def close(self) -> None:
        if self._watchdog:
            self._watchdog.cancel()
        await self._runner.close()

    def _start(self, run: Run) -> None:
        self._running.add(run)
        self._watchdog = self._watchdog or asyncio.get_running_loop().call_later(self._max_run_seconds, self._watch)
        self._runner.start(run)

    def _watch(self) -> None:
        """One timer serves all runs, because setting and cancelling one for each would slow short runs down."""
        limit, self._watchdog = perf_counter() - self._max_run_seconds, None
        overdue = [run for run in self._running if run.began <= limit and not run.is_overdue]
        if later := [run.began for run in self._running if run.began > limit]:
            self._watchdog = asyncio.get_running_loop().call_later(min(later) - limit, self._watch)
        for run in overdue:
            run.is_overdue = True
            self._runner.interrupt(run)

    def _followers(self, batch: list[Request]) -> Iterator[list[Request]]:
        if self._cost.steady and self.depth and (seconds := self._cost.seconds(total_rows(batch))):
            by_queue = self.depth // (len(batch) * (len(self._running) + 1) * _WAITING_FOR_EACH)
            for _ in range(int(min(by_queue, _IN_A_ROW_SECONDS / seconds)) - 1):
                if follower := self.take_another(2 * batch[0].size):
                    yield follower

    def _run_inline(self, batch: Sequence[Request]) -> None:
        started = perf_counter()
        try:
            answers = self._runner.run_inline(batch)
        except Exception as error:
            if len(batch) == 1:
                return self.outer.fail(batch[0], error)
            for request in batch:
                self._run_inline([request])
            return None
        return self._succeed(batch, answers, started, perf_counter())

    def _succeed(self, batch: Sequence[Request], answers: Sequence[Answers], started: float, ended: float) -> None:
        for request, own in zip(batch, answers, strict=True):
            request.on_abandon = None
            self.outer.succeed(request, own, started, ended)
        self.pipeline.stats.record_batch(total_rows(batch), ended - started)
