"""Work on a request's inputs that must be done before it can join a batch, and is too slow for the event loop."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Generic, TypeVar

from opweave import Array
from opweave_server.protocol.errors import Cancelled, RequestError
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.scheduler import Scheduler
from opweave_server.workers.pool import Workers

Prepare = Callable[[Answers], dict[str, Array]]
"""From the inputs that a client sent to those that the model takes. It runs in a worker thread."""
Prepared = TypeVar("Prepared")

# It keeps a worker for several requests in a row, since they could never share a batch otherwise.
_TURN_SECONDS = 0.03


class PreparingQueue(Scheduler, Layer, Generic[Prepared]):
    """Requests wait here as they do for the model, by its priorities and timeouts."""

    def __init__(self, inner: Stage, policy: Policy, workers: Workers) -> None:
        Layer.__init__(self, inner)
        Scheduler.__init__(self, replace(policy, delay=0, preferred_rows=()), Cost())
        self._workers = workers
        self._running, self._turn_seconds = 0, 0.0

    def prepare(self, request: Request) -> Prepared:
        """The slow work, in a worker thread."""
        raise NotImplementedError

    def proceed(self, request: Request, prepared: Prepared) -> None:
        """Send a prepared request on to the model."""
        raise NotImplementedError

    def start(self, request: Request) -> None:
        try:
            super().start(request)
        except Exception as error:
            self.fail(request, error)

    def classify(self, request: Request) -> None:
        """Requests are prepared one by one, so their shapes do not matter here."""

    def room(self) -> int:
        return self._workers.room(self._running > 0, self.dispatch)

    def launch(self, batch: list[Request]) -> None:
        (request,) = batch
        self._running += 1
        request.on_abandon = None
        self._workers.run(partial(self._prepared, request), partial(self._finish, request))

    def _prepared(self, request: Request) -> Prepared | Exception:
        try:
            return self.prepare(request)
        except Exception as error:
            return error

    def _finish(self, request: Request, outcome: Prepared | Exception) -> None:
        self._running -= 1
        self._turn_seconds += perf_counter() - request.taken
        if self._turn_seconds > _TURN_SECONDS:
            self._turn_seconds = 0
            self._workers.give_way(self.dispatch)
        if request.abandoned:
            outcome = Cancelled("the client has gone")
        if isinstance(outcome, Exception):
            return self.fail(request, outcome)
        return self.proceed(request, outcome)


class Preparing(PreparingQueue[dict[str, Array]]):
    """Replaces a request's inputs with those that the model takes."""

    def __init__(self, inner: Stage, prepare: Prepare, policy: Policy, workers: Workers) -> None:
        super().__init__(inner, policy, workers)
        self._prepare = prepare

    def start(self, request: Request) -> None:
        return Layer.start(self, request) if request.prepared else super().start(request)

    def prepare(self, request: Request) -> dict[str, Array]:
        return self._prepare(request.inputs)

    def proceed(self, request: Request, prepared: dict[str, Array]) -> None:
        request.inputs, request.size = prepared, sum(array.nbytes for array in prepared.values())
        try:
            self.pipeline.hold(request, request.size, "the prepared request")
        except RequestError as error:
            return self.fail(request, error)
        return Layer.start(self, request)
