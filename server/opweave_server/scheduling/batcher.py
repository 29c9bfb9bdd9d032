"""Runs a graph's batches, in the shared workers or, if they are very short, on the event loop."""

import asyncio
from collections.abc import Iterator, Sequence
from functools import partial
from time import perf_counter
from typing import NamedTuple

from opweave.batching.merging import Merger, Run, Tensors
from opweave.runtime.cancel import Cancellation
from opweave_server.protocol.errors import Cancelled
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.scheduler import Scheduler, total_rows
from opweave_server.workers.pool import Workers

# A shorter run gains less from other cores than it takes to wake them.
_WORTH_HELP_SECONDS = 4e-4
# A batch that goes on this long after one of its clients has left may be held up by that client's request.
_PATIENCE_SECONDS = 1
# A run empties the caches, which makes the event loop's part of each request several times dearer. Under a long queue
# a worker therefore runs a few batches in a row. That holds their answers back, by a small share of their wait.
_IN_A_ROW_SECONDS = 0.03
_WAITING_FOR_EACH = 3


class _Execution(NamedTuple):
    requests: Sequence[Request]
    outcome: Sequence[Tensors] | Exception
    started: float
    ended: float


class _Job:
    """What a worker was given, and the batch of it that is running now."""

    def __init__(self, batch: Sequence[Request]) -> None:
        self.running = batch, Cancellation()

    def begin(self, batch: Sequence[Request]) -> Cancellation:
        if batch is not self.running[0]:
            self.running = batch, Cancellation()
            if all(request.abandoned for request in batch):
                self.running[1].cancel()
        return self.running[1]

    def on_abandon(self, gone: Request) -> None:
        requests, cancellation = self.running
        if all(request.abandoned for request in requests):
            cancellation.cancel()
        elif gone in requests:
            asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, cancellation.cancel)


class Batcher(Scheduler):
    def __init__(self, run: Run, merger: Merger | None, policy: Policy, cost: Cost, workers: Workers) -> None:
        super().__init__(policy, cost)
        self._run, self._merger, self._workers = run, merger, workers
        self._running = 0
        self._seconds_per_byte = 1.0

    def classify(self, request: Request) -> None:
        if self._merger:
            request.group, request.rows, request.length = self._merger.classify(request.inputs)
        elif self.pipeline.signature.batched:
            request.rows = request.first_size()

    def run_at_once(self, request: Request) -> bool:
        if request.rows > self._cost.inline_rows or self._policy.delay:
            return False
        # Layers, streams and ensembles count on `start` returning before the answer comes.
        if request.streams or self.outer is not self.pipeline:
            return False
        started = perf_counter()
        try:
            (answers,) = self._answers([request], list({wanted.tensor.name for wanted in request.wanted}))
        except Exception as error:
            self.outer.fail(request, error)
        else:
            ended = perf_counter()
            self.outer.succeed(request, answers, started, ended)
            self.pipeline.stats.record_batch(request.rows, ended - started)
        return True

    def room(self) -> int:
        if self._cost.inline_rows and not self._running:
            return 1
        allowed = (self._policy.most_running or self._workers.budget) - self._running
        return allowed and min(allowed, self._workers.room(self._running > 0, self.dispatch))

    def launch(self, batch: list[Request]) -> None:
        if self._cost.inline_rows and total_rows(batch) <= self._cost.inline_rows:
            return self._deliver([self._execute(batch)])
        self._running += 1
        job, seconds = _Job(batch), _size(batch) * self._seconds_per_byte
        batches = [batch, *self._followers(batch, seconds)]
        requests = [request for each in batches for request in each]
        for request in requests:
            request.on_abandon = job.on_abandon
        wants_help = seconds > _WORTH_HELP_SECONDS and not self.depth
        return self._workers.run(partial(self._work, job, batches), partial(self._finish, requests), wants_help)

    def _followers(self, batch: list[Request], seconds: float) -> Iterator[list[Request]]:
        if self._cost.steady:
            by_queue = self.depth // (len(batch) * self._workers.budget * _WAITING_FOR_EACH)
            for _ in range(int(min(by_queue, _IN_A_ROW_SECONDS / seconds)) - 1):
                if follower := self.take_another(2 * batch[0].size):
                    yield follower

    async def close(self) -> None:
        # The stages refer to each other, so the model would otherwise wait for the garbage collector.
        del self._run

    def _work(self, job: _Job, batches: Sequence[Sequence[Request]]) -> list[_Execution]:
        """Run batches. If one fails, its requests run again alone, so that only the faulty one fails."""
        executions: list[_Execution] = []
        for batch in batches:
            with job.begin(batch):
                execution = self._execute(batch)
            if len(batch) > 1 and isinstance(execution.outcome, Exception):
                executions += self._work(job, [[request] for request in batch])
            else:
                executions.append(execution)
        return executions

    def _finish(self, batch: Sequence[Request], executions: Sequence[_Execution]) -> None:
        self._running -= 1
        # A run that fails may end at once, which says nothing of the next.
        if not isinstance((last := executions[-1]).outcome, Exception):
            self._seconds_per_byte = (last.ended - last.started) / _size(last.requests)
        for request in batch:
            request.on_abandon = None
        # Models that were already waiting for a worker come first.
        self._workers.when_free(self.dispatch)
        self._deliver(executions)

    def _execute(self, batch: Sequence[Request]) -> _Execution:
        started = perf_counter()
        outcome: Sequence[Tensors] | Exception
        try:
            outputs = list({wanted.tensor.name for request in batch for wanted in request.wanted})
            outcome = self._answers(batch, outputs)
        except Exception as error:
            outcome = error
        return _Execution(batch, outcome, started, perf_counter())

    def _answers(self, batch: Sequence[Request], outputs: Sequence[str]) -> Sequence[Tensors]:
        if self._merger:
            return self._merger.run(self._run, [request.inputs for request in batch], outputs)
        return [self._run(batch[0].inputs, outputs)]

    def _deliver(self, executions: Sequence[_Execution]) -> None:
        for requests, outcome, started, ended in executions:
            if isinstance(outcome, Exception):
                self._fail(requests, outcome)
                continue
            self.pipeline.stats.record_batch(total_rows(requests), ended - started)
            for request, answers in zip(requests, outcome, strict=True):
                self.outer.succeed(request, answers, started, ended)

    def _fail(self, requests: Sequence[Request], error: Exception) -> None:
        if len(requests) > 1:
            # Only a batch that ran on the event loop comes back whole.
            self._deliver([self._execute([request]) for request in requests])
        else:
            self.outer.fail(requests[0], Cancelled("the client has gone") if requests[0].abandoned else error)


def _size(batch: Sequence[Request]) -> int:
    return sum([array.nbytes for request in batch for array in request.inputs.values()]) or 1
