"""Runs a Python model's requests in its processes, and replaces a process that dies."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np

from opweave import ModelError
from opweave_server.backends.python.process import ModelProcess
from opweave_server.observe.logs import log
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.errors import RequestError, Unavailable, request_error_class
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.middleware.sequences import Control
from opweave_server.scheduling.pipeline import Answers, Pipeline, Sink
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.scheduler import Scheduler, total_rows
from opweave_server.workers.python_child import Child
from opweave_server.workers.python_host.messages import Reply, RequestData

StartProcess = Callable[[], Awaitable[ModelProcess]]
_RETRY_SECONDS = 1
_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(eq=False)
class _Instance:
    """One of the config's `instance_group.count` instances. It outlives the processes that serve it."""

    start: StartProcess
    process: ModelProcess | None = None
    batch: dict[int, Request] = field(default_factory=dict)
    """What `execute` is working on, by key. A decoupled model may still send responses after it has returned."""
    batch_started: float = 0
    unfinished: dict[int, tuple[Request, float]] = field(default_factory=dict)
    """The requests that wait for their last response, by key, each with the time at which it began to run."""
    rescheduled: dict[int, Request] = field(default_factory=dict)
    """The requests that the model wants in another batch."""
    problem: str = ""
    """Why the last attempt to restart it failed."""
    restarting: asyncio.Task[None] | None = None


class PythonRunner(Scheduler):
    """Gives each free instance one batch at a time, and passes its responses on."""

    def __init__(
        self,
        processes: Mapping[ModelProcess, StartProcess],
        outputs: Container[str],
        ragged: Container[str],
        policy: Policy,
        controls: Sequence[Control],
    ) -> None:
        """`processes` maps each running process to the function that starts its replacement."""
        super().__init__(policy, Cost())
        self._outputs, self._ragged, self._controls = outputs, ragged, controls
        self._instances = [_Instance(start, process) for process, start in processes.items()]
        self._keys = itertools.count()
        self._closed = False
        self.is_blocked = lambda request: self._instance_number(request.slot) in self._busy()

    def attach(self, pipeline: Pipeline, outer: Sink) -> None:
        super().attach(pipeline, outer)
        for instance in self._instances:
            assert instance.process
            self._adopt(instance, instance.process)

    async def why_not_ready(self) -> str | None:
        if all(instance.problem for instance in self._instances):
            return self._instances[0].problem
        reasons = await asyncio.gather(*(each.process.why_not_ready() for each in self._instances if each.process))
        return next(filter(None, reasons), None)

    def classify(self, request: Request) -> None:
        if all(instance.problem for instance in self._instances):
            raise Unavailable(self._instances[0].problem)
        if self.pipeline.signature.batched:
            request.rows = request.first_size()
        # Ragged inputs may differ in shape. Other requests share a batch only if they could be joined.
        shapes = sorted((name, a.shape[1:]) for name, a in request.inputs.items() if name not in self._ragged)
        request.group = self._instance_number(request.slot), *shapes

    def _instance_number(self, slot: int | None) -> int | None:
        """A sequence stays with one process, which may hold its state."""
        return None if slot is None else slot % len(self._instances)

    def room(self) -> int:
        return len(self._instances) - len(self._busy())

    def _busy(self) -> list[int]:
        # An instance that cannot be restarted counts as free, so that its requests fail at once and do not wait.
        return [n for n, each in enumerate(self._instances) if each.batch or not (each.process or each.problem)]

    def launch(self, batch: list[Request]) -> None:
        free = [instance for number, instance in enumerate(self._instances) if number not in self._busy()]
        number = self._instance_number(batch[0].slot)
        instance = max(free, key=lambda each: not each.problem) if number is None else self._instances[number]
        if instance.process is None:
            for request in batch:
                self.outer.fail(request, Unavailable(instance.problem))
            return
        child, now = instance.process.child, perf_counter()
        keyed = {next(self._keys): request for request in batch}
        for key, request in keyed.items():
            instance.unfinished[key] = request, now
            request.on_abandon = partial(_cancel, child, key)
        self._execute(instance, child, keyed)

    def _execute(self, instance: _Instance, child: Child, batch: dict[int, Request]) -> None:
        """Rescheduled requests fill what room the batch has, so a new request need not wait for them to end."""
        for key, request in list(instance.rescheduled.items()):
            joined = [*batch.values(), request]
            if not batch or (request.group == joined[0].group and total_rows(joined) <= self._policy.most_rows):
                batch[key] = instance.rescheduled.pop(key)
        instance.batch, instance.batch_started = batch, perf_counter()
        child.send("execute", {key: self._data_of(request) for key, request in batch.items()})

    def _data_of(self, request: Request) -> RequestData:
        headers = request.headers if self.pipeline.trace else {}
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        outputs = [wanted.tensor.name for wanted in request.wanted]
        parameters = dict(request.parameters)
        return RequestData(request.id or "", request.inputs, outputs, parameters, trace, request.abandoned)

    async def close(self) -> None:
        self._closed = True
        for instance in self._instances:
            if instance.restarting:
                instance.restarting.cancel()
        await asyncio.gather(*(each.process.child.stop() for each in self._instances if each.process))

    def _adopt(self, instance: _Instance, process: ModelProcess) -> None:
        instance.process, instance.problem = process, ""
        process.on_execution = partial(self._on_execution, instance)
        process.ended.add_done_callback(lambda ended: self._on_death(instance, ended.result()))

    def _on_execution(self, instance: _Instance, kind: str, *arguments: Any) -> None:
        if kind == "reply":
            return self._on_reply(instance, *arguments)
        return self._on_idle(instance, *arguments)

    def _on_idle(self, instance: _Instance, rescheduled: Sequence[int]) -> None:
        batch, instance.batch = instance.batch, {}
        self.pipeline.stats.record_batch(total_rows(list(batch.values())), perf_counter() - instance.batch_started)
        for key in rescheduled:
            request = instance.rescheduled[key] = batch[key]
            # Only its first run starts its sequence.
            request.parameters = {**request.parameters, "sequence_start": False}
            for control in self._controls:
                if control.kind == "START":
                    request.inputs[control.name] = np.full((1,) * control.rank, control.false_true[0], control.dtype)
        self.dispatch()
        if instance.rescheduled and instance.process and not instance.batch:
            self._execute(instance, instance.process.child, {})

    def _on_reply(self, instance: _Instance, key: int, reply: Reply, last: bool) -> None:
        if key not in instance.unfinished:
            return None
        request, started = instance.unfinished[key]
        answers, request.response_parameters = reply.outputs, reply.parameters
        try:
            if reply.error:
                code, message = reply.error
                if not last:
                    return self.outer.emit(request, request_error_class(code)(message))
                raise request_error_class(code)(message)
            self._check(request, answers or {})
            if not last:
                return self.outer.emit(request, answers or {})
        except Exception as failure:
            self._forget(instance, key)
            # A decoupled model may still be working on more responses, which nobody will get.
            if instance.process and not last:
                instance.process.child.send("cancel", key)
            return self.outer.fail(request, failure)
        self._forget(instance, key)
        if self.pipeline.signature.decoupled and answers is not None and not request.emitted:
            self.pipeline.stats.record_first_reply(perf_counter() - request.arrived)
        return self.outer.succeed(request, answers, started, perf_counter())

    def _forget(self, instance: _Instance, key: int) -> None:
        instance.unfinished.pop(key)[0].on_abandon = None

    def _check(self, request: Request, answers: Answers) -> None:
        """As in Triton, a model may leave an output out, or give it another type than its config says."""
        missing = [wanted.name for wanted in request.wanted if wanted.tensor.name not in answers]
        for name, array in answers.items():
            if missing and name not in self._outputs:
                raise RequestError(f"the model gave an output '{name}', which its config lacks, and not '{missing[0]}'")
            if datatype_of(array.dtype) is None:
                raise RequestError(f"the model gave output '{name}' as {array.dtype}, which the protocol cannot carry")

    def _on_death(self, instance: _Instance, status: int) -> None:
        instance.process, instance.batch, instance.rescheduled = None, {}, {}
        if self._closed:
            return
        message = f"the process of model '{self.pipeline.signature.name}' ended with status {status}"
        log.error("%s; starting it again", message)
        for key, (request, _) in list(instance.unfinished.items()):
            self._forget(instance, key)
            self.outer.fail(request, RequestError(message))
        for stage in self.pipeline.stages:
            stage.lose_state(lambda slot: self._instances[slot % len(self._instances)] is instance)
        instance.restarting = asyncio.ensure_future(self._restart(instance))

    async def _restart(self, instance: _Instance) -> None:
        while instance.process is None:
            try:
                self._adopt(instance, await instance.start())
            except (ModelError, OSError) as error:
                instance.problem = f"the model cannot be started again: {error}"
            self.dispatch()
            if instance.problem:
                await asyncio.sleep(_RETRY_SECONDS)


def _cancel(child: Child, key: int, _: Request) -> None:
    child.send("cancel", key)
