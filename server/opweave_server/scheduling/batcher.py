"""Runs a model's requests in batches. Nothing waits on a timer: a batch is whatever is there when a worker is free."""

import asyncio
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from opweave_server.observe.stats import ModelStats
from opweave_server.protocol.errors import Cancelled
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.merging import Merger, Run, Tensors
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.scheduling.queue import Queue
from opweave_server.scheduling.workers import Workers


class _Execution(NamedTuple):
    requests: Sequence[Request]
    outcome: Sequence[Tensors] | Exception
    started: float
    ended: float


class Batcher(Pipeline):
    def __init__(
        self,
        signature: Signature,
        stats: ModelStats,
        run: Run,
        merger: Merger | None,
        cost: Cost,
        most_rows: int,
        workers: Workers,
    ) -> None:
        super().__init__(signature, stats)
        self._run, self._merger, self._cost, self._most_rows, self._workers = run, merger, cost, most_rows, workers
        self._queue = Queue(signature.name, cost)
        self._running = 0
        self._dispatch_due = False
        stats.queue_depth = lambda: self._queue.depth

    def admit(self, request: Request) -> None:
        self._queue.check_room(request)

    def start(self, request: Request) -> None:
        if self._merger:
            request.group, request.rows, request.length = self._merger.classify(request.inputs)
        request.on_abandon = self._drop
        self._queue.push(request)
        if not self._dispatch_due:
            # Deferred to the end of this turn of the loop, so that requests that arrived together run together.
            self._dispatch_due = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _drop(self, request: Request) -> None:
        if self._queue.remove(request):
            self.fail(request, Cancelled("the client has gone"))

    def _dispatch(self) -> None:
        self._dispatch_due = False
        queue, workers = self._queue, self._workers
        while queue.depth:
            # A model may always run one batch, even past the budget, so that a slow model starves no other.
            if self._running and workers.free <= 0:
                return workers.when_free(self._dispatch)
            # Idle workers each get a share, unless the work is too small to leave the loop.
            share = queue.depth if self._cost.inline_rows else -(-queue.depth // max(workers.free, 1))
            batch = queue.take(self._most_rows, share)
            if self._cost.inline_rows and _rows(batch) <= self._cost.inline_rows:
                self._deliver(self._execute(batch))
            else:
                self._running += 1
                workers.run(partial(self._execute, batch), self._finish)
        return None

    def _finish(self, executions: Sequence[_Execution]) -> None:
        self._running -= 1
        # Models that were already waiting for a worker come first.
        self._workers.when_free(self._dispatch)
        self._deliver(executions)

    def _execute(self, batch: Sequence[Request]) -> list[_Execution]:
        """Run a batch. If it fails, its requests run again alone, so that only the faulty one fails."""
        started = perf_counter()
        outcome: Sequence[Tensors] | Exception
        try:
            outputs = list({wanted.port.name for request in batch for wanted in request.wanted})
            if self._merger and len(batch) > 1:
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
                self.fail(requests[0], outcome)
                continue
            self.stats.record_batch(_rows(requests), ended - started)
            for request, answers in zip(requests, outcome, strict=True):
                self.succeed(request, answers, started, ended)


def _rows(batch: Sequence[Request]) -> int:
    return sum([request.rows for request in batch])
