"""Runs a Python model's batches in its processes, and passes their responses on."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from opweave_server.backends.python.folder_copy import FolderCopy
from opweave_server.backends.python.process import ModelProcess
from opweave_server.config.spec import ModelSpec
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.errors import RequestError, Unavailable, request_error_class
from opweave_server.protocol.request import Request
from opweave_server.scheduling.middleware.sequences import Control
from opweave_server.scheduling.pipeline import Answers
from opweave_server.scheduling.runner import Run, Runner
from opweave_server.scheduling.scheduler import total_rows
from opweave_server.workers.channel import Message
from opweave_server.workers.instance import Instance
from opweave_server.workers.python_host.messages import Reply, RequestData
from opweave_server.workers.supervisor import WorkerDied
from opweave_server.workers.tensors import Packed

StartProcess = Callable[[], Awaitable[ModelProcess]]
_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(eq=False)
class _Seat:
    """One of the config's `instance_group.count` instances, and the requests that it has."""

    instance: Instance[ModelProcess] = field(init=False)
    run: Run | None = None
    """What `execute` is working on. A decoupled model may still send responses after it has returned."""
    run_started: float = 0
    unfinished: dict[int, tuple[Request, float]] = field(default_factory=dict)
    """The requests that wait for their last response, by key, each with the time at which it began to run."""
    rescheduled: dict[int, Request] = field(default_factory=dict)
    """The requests that the model wants in another batch."""

    @property
    def is_free(self) -> bool:
        """An instance that cannot be restarted counts as free, so that its requests fail at once and do not wait."""
        return not self.run and bool(self.instance.running or self.instance.problem)


class PythonRunner(Runner):
    """Gives each free instance one batch at a time. They do not count against `--threads`, as they often only wait."""

    is_graph = False

    def __init__(
        self,
        name: str,
        config: ModelSpec,
        processes: Mapping[ModelProcess, StartProcess],
        controls: Sequence[Control],
        most_rows: int,
        copy: FolderCopy,
    ) -> None:
        """`processes` maps each running process to the function that starts its replacement."""
        self._outputs: Container[str] = {*(entry.name for entry in config.outputs), *config.state_outputs}
        self._ragged, self._controls, self._most_rows = config.ragged_tensors, controls, most_rows
        # After a crash, a stateful model has lost its state, and a decoupled one may have sent some responses.
        self._can_repeat = not (config.sequences or config.decoupled)
        self._has_sequences = bool(config.sequences)
        self._seats = [_Seat() for _ in processes]
        for seat, (process, start) in zip(self._seats, processes.items(), strict=True):
            seat.instance = Instance(name, process, start, partial(self._adopt, seat))
        self._keys = itertools.count()
        self._copy, self._closed = copy, False
        self.is_blocked = lambda request: request.slot is not None and not self._seat_of(request.slot).is_free

    def begin_serving(self) -> None:
        """Call this once it has its batcher and pipeline."""
        for seat in self._seats:
            self._adopt(seat)

    def is_broken(self) -> bool:
        return all(seat.instance.problem for seat in self._seats)

    async def why_not_ready(self) -> str | None:
        processes = [seat.instance.running for seat in self._seats if seat.instance.running]
        reasons = await asyncio.gather(*(process.why_not_ready() for process in processes))
        return next(filter(None, reasons), None) if processes else self._seats[0].instance.why_down

    def classify(self, request: Request) -> None:
        if self.batcher.pipeline.signature.batched:
            request.rows = request.first_size()
        # Ragged inputs may differ in shape. Other requests share a batch only if they could be joined.
        shapes = sorted((name, a.shape[1:]) for name, a in request.inputs.items() if name not in self._ragged)
        request.group = None if request.slot is None else self._seat_of(request.slot), *shapes

    def _seat_of(self, slot: int) -> _Seat:
        """A sequence stays with one process, which may hold its state."""
        return self._seats[slot % len(self._seats)]

    def room(self, running: int) -> int:
        return len(self._usable_seats())

    def _usable_seats(self) -> list[_Seat]:
        """A broken instance only takes requests that no other could serve."""
        takes_any = self._has_sequences or self.is_broken()
        return [seat for seat in self._seats if seat.is_free and (seat.instance.running or takes_any)]

    def start(self, run: Run) -> None:
        (batch,), usable = run.batches, self._usable_seats()
        if not batch:
            seat = next(seat for seat in usable if seat.rescheduled)
        elif batch[0].slot is None:
            seat = max(usable, key=lambda seat: not seat.instance.problem)
        else:
            seat = self._seat_of(batch[0].slot)
        if seat.instance.running:
            return self._execute(seat, seat.instance.running, run)
        self.batcher.finish(run)
        for request in batch:
            self.batcher.outer.fail(request, Unavailable(seat.instance.problem))
        return None

    def interrupt(self, run: Run) -> None:
        for seat in self._seats:
            if seat.run is run and seat.instance.running:
                seat.instance.running.process.kill()

    def _execute(self, seat: _Seat, process: ModelProcess, run: Run) -> None:
        """Rescheduled requests fill what room the batch has, so a new request need not wait for them to end."""
        (batch,), now = run.batches, perf_counter()
        keyed = {next(self._keys): request for request in batch}
        for key, request in keyed.items():
            seat.unfinished[key] = request, now
            request.on_abandon = partial(_cancel, process, key)
        for key, request in list(seat.rescheduled.items()):
            if not batch or (request.group == batch[0].group and total_rows([*batch, request]) <= self._most_rows):
                keyed[key] = seat.rescheduled.pop(key)
                batch.append(request)
        seat.run, seat.run_started = run, now

        def message_of(inputs: list[Packed]) -> Message:
            return "execute", dict(zip(keyed, map(self._data_of, keyed.values(), inputs), strict=True))

        process.courier.send_tensors([request.inputs for request in keyed.values()], message_of)
        process.memory.watch(process.process, lambda: bool(seat.run or seat.unfinished))

    def _data_of(self, request: Request, inputs: Packed) -> RequestData:
        headers = request.headers if self.batcher.pipeline.trace else {}
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        outputs = [wanted.tensor.name for wanted in request.wanted]
        parameters = dict(request.parameters)
        return RequestData(request.id or "", inputs, outputs, parameters, trace, request.abandoned)

    async def close(self) -> None:
        self._closed = True
        for seat in self._seats:
            seat.instance.stop_restarting()
        await asyncio.gather(*(seat.instance.running.stop() for seat in self._seats if seat.instance.running))
        await asyncio.to_thread(self._copy.remove)

    def _adopt(self, seat: _Seat) -> None:
        if process := seat.instance.running:
            process.on_execution = partial(self._on_execution, seat)
            process.on_death = partial(self._on_death, seat)
            if process.exit_status is not None:
                self._on_death(seat, process.exit_status)
        self.batcher.dispatch()

    def _on_execution(self, seat: _Seat, kind: str, *arguments: Any) -> None:
        if kind == "reply":
            return self._on_reply(seat, *arguments)
        return self._on_idle(seat, *arguments)

    def _on_idle(self, seat: _Seat, rescheduled: Sequence[int]) -> None:
        run, seat.run = seat.run, None
        assert run
        self.batcher.finish(run)
        self.batcher.pipeline.stats.record_batch(total_rows(run.batches[0]), perf_counter() - seat.run_started)
        for key in filter(seat.unfinished.__contains__, rescheduled):
            request = seat.rescheduled[key] = seat.unfinished[key][0]
            # Only its first run starts its sequence.
            request.parameters = {**request.parameters, "sequence_start": False}
            for control in self._controls:
                if control.kind == "START":
                    request.inputs[control.name] = np.full((1,) * control.rank, control.false_true[0], control.dtype)
        self.batcher.dispatch()
        if seat.rescheduled and not seat.run:
            self.batcher.launch([])

    def _on_reply(self, seat: _Seat, key: int, reply: Reply, last: bool, answers: Answers | None = None) -> None:
        if key not in seat.unfinished:
            return None
        (request, started), pipeline, outer = seat.unfinished[key], self.batcher.pipeline, self.batcher.outer
        request.response_parameters = reply.parameters
        try:
            if reply.error:
                code, message = reply.error
                if not last:
                    return outer.emit(request, request_error_class(code)(message))
                raise request_error_class(code)(message)
            self._check(request, answers or {})
            if not last:
                return outer.emit(request, answers or {})
        except Exception as failure:
            _forget(seat, key)
            # A decoupled model may still be working on more responses, which nobody will get.
            if seat.instance.running and not last:
                seat.instance.running.courier.send("cancel", key)
            return outer.fail(request, failure)
        _forget(seat, key)
        if pipeline.signature.decoupled and answers is not None and not request.emitted:
            pipeline.stats.record_first_reply(perf_counter() - request.arrived)
        return outer.succeed(request, answers, started, perf_counter())

    def _check(self, request: Request, answers: Answers) -> None:
        """As in Triton, a model may leave an output out, or give it another type than its config says."""
        missing = [wanted.name for wanted in request.wanted if wanted.tensor.name not in answers]
        for name, array in answers.items():
            if missing and name not in self._outputs:
                raise RequestError(f"the model gave an output '{name}', which its config lacks, and not '{missing[0]}'")
            if datatype_of(array.dtype) is None:
                raise RequestError(f"the model gave output '{name}' as {array.dtype}, which the protocol cannot carry")

    def _on_death(self, seat: _Seat, status: int) -> None:
        if self._closed:
            return
        run, seat.run, seat.rescheduled = seat.run, None, {}
        requests = [_forget(seat, key) for key in list(seat.unfinished)]
        death, pipeline = WorkerDied(status, was_alone=len(requests) == 1), self.batcher.pipeline
        pipeline.stats.restarts += 1
        seat.instance.restart(str(death))
        for stage in pipeline.stages:
            stage.lose_state(lambda slot: self._seat_of(slot) is seat)
        if run:
            self.batcher.finish(run)
        self.batcher.recover(run or Run([requests]), requests, death, self._can_repeat)
        self.batcher.dispatch()


def _forget(seat: _Seat, key: int) -> Request:
    request, _ = seat.unfinished.pop(key)
    request.on_abandon = None
    return request


def _cancel(process: ModelProcess, key: int, _: Request) -> None:
    process.courier.send("cancel", key)
