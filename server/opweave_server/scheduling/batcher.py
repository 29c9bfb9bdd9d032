"""Runs a graph's batches, in the shared workers or, if they are very short, on the event loop."""

from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.merging import Merger, Run, Tensors
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.scheduler import Scheduler, total_rows
from opweave_server.scheduling.workers import Workers


class _Execution(NamedTuple):
    requests: Sequence[Request]
    outcome: Sequence[Tensors] | Exception
    started: float
    ended: float


class Batcher(Scheduler):
    def __init__(self, run: Run, merger: Merger | None, policy: Policy, cost: Cost, workers: Workers) -> None:
        super().__init__(policy, cost)
        self._run, self._merger, self._workers = run, merger, workers
        self._running = 0

    def classify(self, request: Request) -> None:
        if self._merger:
            request.group, request.rows, request.length = self._merger.classify(request.inputs)
        elif self.pipeline.signature.batched:
            request.rows = request.first_size()

    def room(self) -> int:
        free = min(self._workers.free, (self._policy.most_running or self._workers.budget) - self._running)
        if free <= 0 and self._running:
            self._workers.when_free(self.dispatch)
            return 0
        # A model may always run one batch, even past the budget, so that a slow model starves no other.
        return 1 if self._cost.inline_rows else max(free, 1)

    def launch(self, batch: list[Request]) -> None:
        if self._cost.inline_rows and total_rows(batch) <= self._cost.inline_rows:
            self._deliver(self._execute(batch))
        else:
            self._running += 1
            self._workers.run(partial(self._execute, batch), self._finish)

    async def close(self) -> None:
        # The stages refer to each other, so the model would otherwise wait for the garbage collector.
        del self._run

    def _finish(self, executions: Sequence[_Execution]) -> None:
        self._running -= 1
        # Models that were already waiting for a worker come first.
        self._workers.when_free(self.dispatch)
        self._deliver(executions)

    def _execute(self, batch: Sequence[Request]) -> list[_Execution]:
        """Run a batch. If it fails, its requests run again alone, so that only the faulty one fails."""
        started = perf_counter()
        outcome: Sequence[Tensors] | Exception
        try:
            outputs = list({wanted.port.name for request in batch for wanted in request.wanted})
            if self._merger:
                outcome = self._merger.run(self._run, [request.inputs for request in batch], outputs)
            else:
                outcome = [self._run(batch[0].inputs, outputs)]
        except Exception as error:
            if len(batch) > 1:
                return [execution for request in batch for execution in self._execute([request])]
            outcome = error
        return [_Execution(batch, outcome, started, perf_counter())]

    def _deliver(self, executions: Sequence[_Execution]) -> None:
        for requests, outcome, started, ended in executions:
            if isinstance(outcome, Exception):
                self.outer.fail(requests[0], outcome)
                continue
            self.pipeline.stats.record_batch(total_rows(requests), ended - started)
            for request, answers in zip(requests, outcome, strict=True):
                self.outer.succeed(request, answers, started, ended)
