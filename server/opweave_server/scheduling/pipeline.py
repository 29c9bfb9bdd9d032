"""The way of a request through one model version: admit, decode, compute, encode, and count each step."""

import asyncio
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Protocol

from opweave.graph.types import Array
from opweave_server.observe.stats import ModelStats
from opweave_server.observe.traces import Finished
from opweave_server.protocol.errors import Cancelled, RequestError, Unavailable, Unsupported, as_request_error
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.scheduling.load_shedding import LoadShedder

Answers = Mapping[str, Array]
_GIVING_UP = "the wait for this model has grown so long that clients are giving up"
_MOST_PAUSE_SECONDS = 0.025


class Sink(Protocol):
    """Where a stage's results go. Each request ends with `succeed` or `fail`, exactly once."""

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        """One of the replies of a decoupled model, which then succeeds with no answers."""

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None: ...

    def fail(self, request: Request, error: Exception) -> None: ...


class Stage:
    """What computes a decoded request. Only the event loop calls it."""

    pipeline: "Pipeline"
    outer: Sink
    depth = 0
    """How many requests wait in it."""
    treats_all_alike = True
    """Whether it makes no difference which requests are turned away."""

    def attach(self, pipeline: "Pipeline", outer: Sink) -> None:
        self.pipeline, self.outer = pipeline, outer

    def admit(self, request: Request) -> None:
        """Refuse a request before any time is spent on decoding it."""

    def start(self, request: Request) -> None:
        """Take a request on. Raising refuses it."""
        raise NotImplementedError

    def fail(self, request: Request, error: Exception) -> None:
        self.outer.fail(request, error)

    def shed(self, count: int, refusal: RequestError) -> None:
        """Refuse up to so many of the requests that have waited longest."""

    def lose_state(self, is_lost: Callable[[int], bool]) -> None:
        """The process that served the sequences in some slots has died."""

    async def close(self) -> None:
        """Give back what the stage holds, once the pipeline has drained."""


class Layer(Stage):
    """A stage around another, for a feature that only some models use. The others pay nothing for it."""

    def __init__(self, inner: Stage) -> None:
        self.inner = inner

    def attach(self, pipeline: "Pipeline", outer: Sink) -> None:
        super().attach(pipeline, outer)
        self.inner.attach(pipeline, self)

    def admit(self, request: Request) -> None:
        self.inner.admit(request)

    def start(self, request: Request) -> None:
        try:
            self.inner.start(request)
        except Exception as error:
            self.fail(request, error)

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        self.outer.emit(request, answers)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        self.outer.succeed(request, answers, started, computed)

    async def close(self) -> None:
        await self.inner.close()


class Pipeline:
    def __init__(self, signature: Signature, stage: Stage) -> None:
        self.signature = signature
        self.stats = ModelStats(signature.name, signature.version)
        self.trace: Callable[[Finished], None] | None = None
        self.in_flight = 0
        self.last_used = perf_counter()
        self.stages = [stage]
        while isinstance(inner := self.stages[-1], Layer):
            self.stages.append(inner.inner)
        self._stage = stage
        self._idle: asyncio.Event | None = None
        self._patience = LoadShedder()
        self._last_wait = 0.0
        stage.attach(self, self)

    def submit(self, request: Request) -> None:
        self.in_flight += 1
        try:
            if self.signature.decoupled and not request.streams:
                raise Unsupported(f"model '{self.signature.name}' is decoupled, so it only answers on a gRPC stream")
            if self._patience.kept and not self._patience.has_room(self.queue_depth, perf_counter()):
                raise Unavailable(_GIVING_UP)
            self._stage.admit(request)
            request.decode(self.signature)
            self.last_used = request.decoded = perf_counter()
            self._stage.start(request)
        except Exception as error:
            if isinstance(error, Unavailable):
                self._patience.last_refusal = request.arrived
                # The queue must not run dry meanwhile.
                error.pause_seconds = min(_MOST_PAUSE_SECONDS, self._last_wait / 2)
            self.fail(request, error)

    def hand_over(self, request: Request, other: "Pipeline") -> None:
        """Let another version finish a decoded request."""
        other.in_flight += 1
        self.release()
        try:
            other._stage.start(request)
        except Exception as error:
            other.fail(request, error)

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        if not request.emitted:
            request.emitted = True
            self.stats.record_first_reply(perf_counter() - request.arrived)
        request.send_more(answers if isinstance(answers, RequestError) else request.encode(self.signature, answers))

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        try:
            if request.abandoned:
                raise Cancelled("the client has gone")
            reply = None if answers is None else request.encode(self.signature, answers)
        except Exception as error:
            return self.fail(request, error)
        moments = (request.arrived, request.decoded, started, computed, perf_counter())
        if self.trace:
            self.trace(Finished(request.id, request.headers, moments))
        request.send(reply)
        self.stats.record_success(request.rows, moments)
        self._patience.answers += 1
        self._last_wait = started - request.decoded
        return self.release()

    def fail(self, request: Request, error: Exception) -> None:
        refusal = as_request_error(error)
        moments = (request.arrived, perf_counter())
        self.stats.record_failure(refusal.outcome, moments[1] - moments[0])
        if self.trace:
            self.trace(Finished(request.id, request.headers, moments, refusal.outcome, str(refusal)))
        request.refuse(refusal)
        self.release()
        if request.abandoned and request.taken - request.arrived > moments[1] - request.taken:
            self._note_loss(moments[1])

    def _note_loss(self, now: float) -> None:
        if all(stage.treats_all_alike for stage in self.stages) and self._patience.note_loss(self.queue_depth, now):
            refusal = Unavailable(_GIVING_UP)
            refusal.pause_seconds = _MOST_PAUSE_SECONDS
            # The oldest requests are the next to be given up, and they are in the innermost queue.
            for stage in reversed(self.stages):
                stage.shed(max(0, self.queue_depth - self._patience.kept), refusal)

    def release(self) -> None:
        self.in_flight -= 1
        if self._idle and not self.in_flight:
            self._idle.set()
            self._idle = None

    @property
    def queue_depth(self) -> int:
        return sum(stage.depth for stage in self.stages)

    async def drain(self) -> None:
        """Wait until no request is in flight and no sequence is open."""
        while self.in_flight:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()

    async def close(self) -> None:
        await self.drain()
        await self._stage.close()
