"""Requests that are more than one run of the model: texts or pictures in, vectors or labels out."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from typing import Any, Generic, TypeAlias, TypeVar

from opweave_server.protocol.errors import Cancelled, RequestError
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import RequestedOutput, TensorInfo
from opweave_server.scheduling.middleware.preparing import PreparingQueue
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.scheduling.policy import Policy
from opweave_server.workers.pool import Workers

Result = TypeVar("Result", covariant=True)
Other = TypeVar("Other")


@dataclass(frozen=True)
class Job(Generic[Result]):
    """The tensors that one request needs run, and how the model's answers become its result."""

    parts: Sequence[Answers]
    """Each holds the model's own inputs, with their batch axis, and is batched as a request of its own would be."""
    outputs: Sequence[str]
    finish: Callable[[list[Any]], Result]
    """Gets what `reduce` kept of each part, in the order of `parts`."""
    reduce: Callable[[int, Answers], Any] = lambda index, answers: answers
    """Shrinks a part's answers as they come. It runs on the event loop, so it must be cheap."""
    rounds: Sequence[Sequence[int]] = ()
    """The parts' indexes, about a batch at a time. Only one round for each worker is queued at once, so that other
    requests get their turn in between. By default all parts are one round."""
    tokens: int = 0
    """How many tokens of text the parts hold, without padding."""

    def then(self, step: Callable[[Result], Other]) -> "Job[Other]":
        """The same job with one more step at its end."""
        finish = self.finish
        return Job(self.parts, self.outputs, lambda kept: step(finish(kept)), self.reduce, self.rounds, self.tokens)


MakeJob: TypeAlias = Callable[[], Job[Any]]


class _Progress:
    """How far one request's job has come."""

    def __init__(self, request: Request, job: Job[Any], wanted: Sequence[RequestedOutput]) -> None:
        self.request, self.job, self.wanted = request, job, wanted
        self.rounds = deque(job.rounds or [range(len(job.parts))])
        self.kept: list[Any] = [None] * len(job.parts)
        self.left = len(job.parts)
        self.running: set[_Part] = set()
        self.open_rounds = self.rows = 0
        self.started = self.computed = 0.0
        self.feeding = self.ended = False


class _Part(Request):
    """One part of a job, as the stages further in see it."""

    prepared = True

    def __init__(self, progress: _Progress, index: int, unanswered: set[int]) -> None:
        """`unanswered` is shared by the parts of a round."""
        self.inputs, self.wanted = dict(progress.job.parts[index]), progress.wanted
        super().__init__(sum([array.nbytes for array in self.inputs.values()]))
        self.progress, self.index, self.unanswered = progress, index, unanswered
        request = progress.request
        self.id, self.parameters, self.decoded = request.id, request.parameters, self.arrived
        if not progress.started:
            # A timeout counts the wait to be prepared too.
            self.decoded, self.taken = request.decoded, request.taken


class Jobs(PreparingQueue[Job[Any]]):
    """Makes a request's job in a worker, runs its parts through the stages further in, and finishes it in a worker.

    The request succeeds with the job's result in place of tensors. One that has no job passes straight through.
    """

    def __init__(
        self,
        inner: Stage,
        job_of: Callable[[Request], MakeJob | None],
        is_light: Callable[[Request], bool],
        policy: Policy,
        workers: Workers,
    ) -> None:
        """A light request's job is made and finished on the event loop, which saves two trips to a thread."""
        super().__init__(inner, policy, workers)
        self._job_of, self._is_light = job_of, is_light

    def start(self, request: Request) -> None:
        try:
            make = self._job_of(request)
            job = make() if make and self._is_light(request) else None
        except Exception as error:
            return self.fail(request, error)
        if job:
            return self.proceed(request, job)
        return super().start(request) if make else Layer.start(self, request)

    def prepare(self, request: Request) -> Job[Any]:
        make = self._job_of(request)
        assert make
        return make()

    def proceed(self, request: Request, prepared: Job[Any]) -> None:
        wanted = [RequestedOutput(TensorInfo(name, "", None), name) for name in prepared.outputs]
        progress = _Progress(request, prepared, wanted)
        request.on_abandon = lambda _: self._end(progress, Cancelled("the client has gone"))
        try:
            parts = sum([array.nbytes for part in prepared.parts for array in part.values()])
            self.pipeline.hold(request, request.size + parts, "the prepared request")
        except RequestError as error:
            return self._end(progress, error)
        if not progress.left:
            progress.started = progress.computed = perf_counter()
            return self._conclude(progress)
        return self._feed(progress)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        if not isinstance(request, _Part):
            return super().succeed(request, answers, started, computed)
        progress = request.progress
        progress.running.discard(request)
        if progress.ended:
            return self.pipeline.release()
        try:
            progress.kept[request.index] = progress.job.reduce(request.index, answers or {})
        except Exception as error:
            return self.fail(request, error)
        progress.started, progress.computed = progress.started or started, computed
        progress.rows += request.rows
        progress.left -= 1
        request.unanswered.remove(request.index)
        if not progress.left:
            self._conclude(progress)
        elif not request.unanswered:
            progress.open_rounds -= 1
            self._feed(progress)
        return self.pipeline.release()

    def fail(self, request: Request, error: Exception) -> None:
        if not isinstance(request, _Part):
            return super().fail(request, error)
        request.progress.running.discard(request)
        self._end(request.progress, error)
        return self.pipeline.release()

    def _feed(self, progress: _Progress) -> None:
        # The cache answers before `start` returns, which would otherwise make this recursive.
        if progress.feeding:
            return
        progress.feeding = True
        while progress.rounds and progress.open_rounds < self._workers.budget:
            indexes = progress.rounds.popleft()
            unanswered = set(indexes)
            progress.open_rounds += 1
            for index in indexes:
                if not progress.ended:
                    progress.running.add(part := _Part(progress, index, unanswered))
                    # A part may outlive its request, and the model must stay loaded until it has run.
                    self.pipeline.in_flight += 1
                    Layer.start(self, part)
        progress.feeding = False

    def _conclude(self, progress: _Progress) -> None:
        progress.request.on_abandon, progress.request.rows = None, progress.rows
        if self._is_light(progress.request):
            self._end(progress, _result(progress))
        else:
            self._workers.run(partial(_result, progress), partial(self._end, progress))

    def _end(self, progress: _Progress, outcome: Any) -> None:
        if progress.ended:
            return
        request, progress.ended = progress.request, True
        request.on_abandon = None
        progress.rounds.clear()
        for part in list(progress.running):
            part.abandon()
        if isinstance(outcome, Exception):
            super().fail(request, outcome)
        else:
            self.pipeline.stats.tokens += progress.job.tokens
            super().succeed(request, outcome, progress.started, progress.computed)


def _result(progress: _Progress) -> Any:
    try:
        return progress.job.finish(progress.kept)
    except Exception as error:
        return error
