"""The way of a request through one model version: admit, decode, compute, encode, and count each step."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial
from time import perf_counter
from typing import Any, Protocol

from opweave import Array
from opweave_server.observe.stats import ModelStats
from opweave_server.observe.traces import Finished
from opweave_server.protocol.errors import Cancelled, RequestError, Unsupported, as_request_error
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Signature
from opweave_server.scheduling.admission import DEFAULT_MAX_QUEUE_SECONDS, Admission
from opweave_server.scheduling.offloading import (
    SMALL_BYTES,
    SMALL_ELEMENTS,
    Offloader,
    expense_of_decoding,
    expense_of_encoding,
    memory_once_decoded,
)
from opweave_server.scheduling.policy import Policy
from opweave_server.workers.pool import Workers

Answers = Mapping[str, Array]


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
    policy = Policy()
    """What the config asks of its queue. The innermost stage's counts for the whole pipeline."""
    keeps_order = False
    """Whether requests must reach it, and its replies must leave, in order."""
    is_stateful = False
    """Whether a refused request would spoil others."""

    def attach(self, pipeline: "Pipeline", outer: Sink) -> None:
        self.pipeline, self.outer = pipeline, outer

    def start(self, request: Request) -> None:
        """Take a request on. Raising refuses it."""
        raise NotImplementedError

    def fail(self, request: Request, error: Exception) -> None:
        self.outer.fail(request, error)

    def is_broken(self) -> bool:
        """Whether the model's process has died, and the last attempt to start it again has failed."""
        return False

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
    """Takes each request to one version from its arrival to its reply, and accounts for its time and its memory."""

    def __init__(
        self,
        signature: Signature,
        stage: Stage,
        workers: Workers,
        memory: MemoryAccount | None = None,
        max_queue_seconds: float = DEFAULT_MAX_QUEUE_SECONDS,
    ) -> None:
        self.signature = signature
        self.stats = ModelStats(signature.name, signature.version)
        self.trace: Callable[[Finished], None] | None = None
        self.in_flight = 0
        """Its requests, the parts of their jobs, and its open sequences. Each keeps the version loaded."""
        self.last_used = perf_counter()
        self.stages = [stage]
        while isinstance(inner := self.stages[-1], Layer):
            self.stages.append(inner.inner)
        self._stage, self.memory, self._requests = stage, memory or MemoryAccount(), 0
        self._idle: asyncio.Event | None = None
        policy = self.stages[-1].policy
        by_delay = not (policy.shapes_queues or any(each.is_stateful for each in self.stages))
        self._admission = Admission(policy.most_waiting, max_queue_seconds if by_delay else None)
        keeps_order = any(each.keeps_order for each in self.stages)
        self._decoding, self._encoding = Offloader(workers, keeps_order), Offloader(workers, keeps_order)
        stage.attach(self, self)

    def put_in_front(self, layer: Layer) -> None:
        """Add a layer around the outermost stage, before the first request."""
        self._stage, self.stages = layer, [layer, *self.stages]
        layer.attach(self, self)

    def submit(self, request: Request) -> None:
        self.in_flight += 1
        self._requests += 1
        try:
            if self.signature.decoupled and not request.streams:
                raise Unsupported(f"model '{self.signature.name}' is decoupled, so it only answers on a gRPC stream")
            if self._requests == 1:
                self._admission.note_idle(request.arrived)
            else:
                # The parts of one job wait one by one, and count as one request.
                depth = self.queue_depth
                self._admission.check(request, depth if depth < self._requests else self._requests - 1)
            self.memory.claim(request.size, "the request")
            request.held += request.size
            if (request.size > SMALL_BYTES or self._decoding.pending) and self._decodes_in_a_thread(request):
                return
            request.decode(self.signature)
            self.last_used = request.decoded = perf_counter()
            self._stage.start(request)
        except Exception as error:
            self.fail(request, error)

    def hold(self, request: Request, size: int, what: str = "the request") -> None:
        """Make `size` the memory that counts for a request until it ends, or raise if there is no room."""
        if size > request.held:
            self.memory.claim(size - request.held, what, request.held)
        else:
            self.memory.held -= request.held - size
        request.held = size

    def _decodes_in_a_thread(self, request: Request) -> bool:
        expense = expense_of_decoding(request, self.signature)
        if not (expense.is_slow or self._decoding.is_in_the_way):
            return False
        self.hold(request, request.size + expense.memory, "decoding the request")
        self._decoding.run(request, partial(self._decode, request), partial(self._start_decoded, request))
        return True

    def _decode(self, request: Request) -> None:
        # A step of a sequence must run even if its client has left.
        if request.abandoned and not any(each.is_stateful for each in self.stages):
            raise Cancelled("the client has gone")
        request.decode(self.signature)

    def _start_decoded(self, request: Request, failure: Exception | None) -> None:
        if failure:
            return self.fail(request, failure)
        try:
            self.hold(request, memory_once_decoded(request))
            self.last_used = request.decoded = perf_counter()
            return self._stage.start(request)
        except Exception as error:
            return self.fail(request, error)

    def hand_over(self, request: Request, other: "Pipeline") -> None:
        """Let another version finish a decoded request."""
        other.in_flight += 1
        other._requests += 1
        self._requests -= 1
        self.release()
        try:
            other._stage.start(request)
        except Exception as error:
            other.fail(request, error)

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        self.note_emitted(request)
        request.send_more(answers if isinstance(answers, RequestError) else request.encode(self.signature, answers))

    def note_emitted(self, request: Request) -> None:
        if not request.emitted:
            request.emitted = True
            self.stats.record_first_reply(perf_counter() - request.arrived)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        try:
            if request.abandoned:
                raise Cancelled("the client has gone")
            elements = 0
            # A job's result may be anything, and the job has made it in a thread already.
            if type(answers) is dict:
                for array in answers.values():
                    elements += getattr(array, "size", 0)
            is_large = elements > SMALL_ELEMENTS
            if (is_large or self._encoding.pending) and self._encodes_in_a_thread(
                request, answers, is_large, started, computed
            ):
                return None
            reply = None if answers is None else request.encode(self.signature, answers)
        except Exception as error:
            return self.fail(request, error)
        return self._reply(request, started, computed, reply)

    def _encodes_in_a_thread(
        self, request: Request, answers: Any, is_large: bool, started: float, computed: float
    ) -> bool:
        is_slow = False
        if is_large:
            memory, is_slow = expense_of_encoding(request, answers)
            self.hold(request, request.held + memory, "the reply")
        if not (is_slow or (self._encoding.pending and self._encoding.is_in_the_way and answers is not None)):
            return False
        encode = partial(request.encode, self.signature, answers)
        self._encoding.run(request, encode, partial(self._reply, request, started, computed))
        return True

    def _reply(self, request: Request, started: float, computed: float, reply: Any) -> None:
        if isinstance(reply, Exception):
            return self.fail(request, reply)
        moments = (request.arrived, request.decoded, started, computed, now := perf_counter())
        if self.trace:
            self.trace(Finished(request.id, request.headers, moments))
        self._admission.note_end(now, answered=True)
        self._forget(request)
        request.send(reply)
        self.stats.record_success(request.rows, moments)
        return self.release()

    def fail(self, request: Request, error: Exception) -> None:
        failure = as_request_error(error)
        moments = (request.arrived, perf_counter())
        self.stats.record_failure(failure.http_status, failure.outcome, str(failure), moments[1] - moments[0])
        if self.trace:
            self.trace(Finished(request.id, request.headers, moments, failure.outcome, str(failure)))
        if request.abandoned and request.taken:
            self._admission.note_end(moments[1], answered=False)
        self._forget(request)
        request.refuse(failure)
        self.release()

    def _forget(self, request: Request) -> None:
        """From here on, its transport accounts for its reply."""
        self._requests -= 1
        self.memory.held -= request.held
        request.held = 0

    def release(self) -> None:
        self.in_flight -= 1
        if self._idle and not self.in_flight:
            self._idle.set()
            self._idle = None

    @property
    def queue_depth(self) -> int:
        depth = len(self._decoding.pending)
        for stage in self.stages:
            depth += stage.depth
        return depth

    async def drain(self) -> None:
        """Wait until no request is in flight and no sequence is open."""
        while self.in_flight:
            self._idle = self._idle or asyncio.Event()
            await self._idle.wait()

    async def close(self) -> None:
        await self.drain()
        await self._stage.close()
