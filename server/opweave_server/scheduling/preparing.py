"""Work on a request's inputs that must be done before it can join a batch, and is too slow for the event loop."""

from collections.abc import Callable
from functools import partial

from opweave.graph.types import Array
from opweave_server.protocol.errors import Cancelled
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.scheduling.policy import QueuePolicy
from opweave_server.scheduling.queue import Queue
from opweave_server.scheduling.workers import Workers

Prepare = Callable[[Answers], dict[str, Array]]
"""From the inputs that a client sent to those that the model takes. It runs in a worker thread."""


class Preparing(Layer):
    def __init__(self, inner: Stage, prepare: Prepare, policy: QueuePolicy, workers: Workers) -> None:
        super().__init__(inner)
        self._prepare, self._workers = prepare, workers
        self._queue = Queue(policy, Cost())
        self._running = 0

    def admit(self, request: Request) -> None:
        self._queue.check_room(request)
        super().admit(request)

    def start(self, request: Request) -> None:
        self._queue.push(request)
        self._dispatch()

    def _dispatch(self) -> None:
        while (waiting := self._queue.oldest_group(None)) and self._workers.room(self._running > 0, self._dispatch):
            (request,) = self._queue.take(waiting, most_rows=1, most_requests=1)
            self._running += 1
            self._workers.run(partial(self._prepared, request), partial(self._finish, request))
        self.depth = self._queue.depth

    def _prepared(self, request: Request) -> dict[str, Array] | Exception:
        try:
            return Cancelled("the client has gone") if request.abandoned else self._prepare(request.inputs)
        except Exception as error:
            return error

    def _finish(self, request: Request, outcome: dict[str, Array] | Exception) -> None:
        self._running -= 1
        if isinstance(outcome, Exception):
            return self.fail(request, outcome)
        request.inputs, request.size = outcome, sum(array.nbytes for array in outcome.values())
        return super().start(request)
