"""Runs a Python model's requests in its child processes, and replaces a child that dies."""

import asyncio
import itertools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any, cast

from opweave import ModelError
from opweave_server.observe.logs import log
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.errors import RequestError, Unavailable, request_error_class
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.internal_request import InternalRequest, Route
from opweave_server.scheduling.pipeline import Answers, Pipeline, Sink
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.scheduler import Scheduler, total_rows
from opweave_server.workers.python_child import Child

_RETRY_SECONDS = 1


@dataclass(eq=False)
class _Instance:
    spawn: Callable[[], Child]
    child: Child | None = None
    batch: Sequence[Request] = ()
    """What `execute` is working on. A decoupled model may still owe replies after it has returned."""
    batch_started: float = 0
    owed: dict[int, tuple[Request, float]] = field(default_factory=dict)
    problem: str = ""
    """Why the last attempt to restart it failed."""
    restarting: asyncio.Task[None] | None = None


class PythonRunner(Scheduler):
    def __init__(
        self,
        children: Mapping[Child, Callable[[], Child]],
        outputs: Container[str],
        ragged: Container[str],
        policy: Policy,
        route: Route,
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`children` maps each running child to the function that starts it again."""
        super().__init__(policy, Cost())
        self._outputs, self._route = outputs, route
        self._instances = [_Instance(spawn, child) for child, spawn in children.items()]
        self._keys = itertools.count()
        self._closed = False
        self._loop, self._ragged = loop, ragged
        self.is_blocked = lambda request: self._instance_number(request.slot) in self._busy()

    def attach(self, pipeline: Pipeline, outer: Sink) -> None:
        super().attach(pipeline, outer)
        for instance in self._instances:
            self._adopt(instance, cast(Child, instance.child))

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
        # An instance that cannot be restarted is free: it refuses its requests at once.
        return [n for n, each in enumerate(self._instances) if each.batch or not (each.child or each.problem)]

    def launch(self, batch: list[Request]) -> None:
        free = [instance for number, instance in enumerate(self._instances) if number not in self._busy()]
        number = self._instance_number(batch[0].slot)
        instance = max(free, key=lambda each: not each.problem) if number is None else self._instances[number]
        if instance.child is None:
            for request in batch:
                self.outer.fail(request, Unavailable(instance.problem))
            return
        child, instance.batch, instance.batch_started = instance.child, batch, perf_counter()
        keyed = {next(self._keys): request for request in batch}
        for key, request in keyed.items():
            instance.owed[key] = request, instance.batch_started
            request.on_abandon = partial(_cancel, child, key)
        described = [
            (key, r.id, r.inputs, [w.tensor.name for w in r.wanted], dict(r.parameters)) for key, r in keyed.items()
        ]
        child.send("execute", described)

    async def close(self) -> None:
        self._closed = True
        for instance in self._instances:
            if instance.restarting:
                instance.restarting.cancel()
        await asyncio.gather(*(instance.child.stop() for instance in self._instances if instance.child))

    def _adopt(self, instance: _Instance, child: Child) -> None:
        instance.child, instance.problem = child, ""
        child.listen(self._loop, partial(self._heard, instance, child), partial(self._died, instance))

    def _heard(self, instance: _Instance, child: Child, kind: str, *details: Any) -> None:
        if kind == "reply":
            self._replied(instance, *details)
        elif kind == "call":
            number, name, version, inputs, outputs, parameters = details
            self._route(
                name, version, InternalRequest(inputs, outputs, parameters, partial(_answer_call, child, number))
            )
        else:
            self.pipeline.stats.record_batch(total_rows(instance.batch), perf_counter() - instance.batch_started)
            instance.batch = ()
            self.dispatch()

    def _replied(
        self, instance: _Instance, key: int, answers: Answers | None, error: tuple[str, str] | None, last: bool
    ) -> None:
        if key not in instance.owed:
            return None
        request, started = instance.owed[key]
        try:
            if error and not last:
                return self.outer.emit(request, request_error_class(error[0])(error[1]))
            if error:
                raise request_error_class(error[0])(error[1])
            self._check(request, answers or {})
            if answers is not None and self.pipeline.signature.decoupled:
                self.outer.emit(request, answers)
                answers = None
        except Exception as failure:
            self._settle(instance, key)
            return self.outer.fail(request, failure)
        if last:
            self._settle(instance, key)
            self.outer.succeed(request, answers, started, perf_counter())
        return None

    def _settle(self, instance: _Instance, key: int) -> None:
        instance.owed.pop(key)[0].on_abandon = None

    def _check(self, request: Request, answers: Answers) -> None:
        """As in Triton, a model may leave an output out, or give it another type than its config says."""
        missing = [wanted.name for wanted in request.wanted if wanted.tensor.name not in answers]
        for name, array in answers.items():
            if missing and name not in self._outputs:
                raise RequestError(f"the model gave an output '{name}', which its config lacks, and not '{missing[0]}'")
            if datatype_of(array.dtype) is None:
                raise RequestError(f"the model gave output '{name}' as {array.dtype}, which the protocol cannot carry")

    def _died(self, instance: _Instance, status: int) -> None:
        instance.child, instance.batch = None, ()
        if self._closed:
            return
        message = f"the process of model '{self.pipeline.signature.name}' ended with status {status}"
        log.error("%s; starting it again", message)
        for key, (request, _) in list(instance.owed.items()):
            self._settle(instance, key)
            self.outer.fail(request, RequestError(message))
        for stage in self.pipeline.stages:
            stage.lose_state(lambda slot: self._instances[slot % len(self._instances)] is instance)
        instance.restarting = asyncio.ensure_future(self._restart(instance))

    async def _restart(self, instance: _Instance) -> None:
        while instance.child is None:
            try:
                self._adopt(instance, await asyncio.to_thread(instance.spawn))
            except ModelError as error:
                instance.problem = f"the model cannot be started again: {error}"
            self.dispatch()
            if instance.problem:
                await asyncio.sleep(_RETRY_SECONDS)


def _cancel(child: Child, key: int, _: Request) -> None:
    child.send("cancel", key)


def _answer_call(
    child: Child, number: int, _: InternalRequest, outcome: Answers | RequestError | None, last: bool
) -> None:
    if isinstance(outcome, RequestError):
        child.send("answer", number, None, (outcome.grpc_code, str(outcome)), last)
    else:
        child.send("answer", number, outcome, None, last)
