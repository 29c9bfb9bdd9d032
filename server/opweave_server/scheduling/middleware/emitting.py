"""The replies of a decoupled model, of which the large ones are encoded in a thread."""

import copy
from functools import partial
from typing import Any

from opweave_server.protocol.errors import RequestError, as_request_error
from opweave_server.protocol.request import Request
from opweave_server.scheduling.offloading import SMALL_ELEMENTS, Offloader, expense_of_encoding
from opweave_server.scheduling.pipeline import Answers, Layer, Stage
from opweave_server.workers.pool import Workers


class Emitting(Layer):
    """The outermost stage of a decoupled model. Nothing overtakes a reply that is being encoded."""

    def __init__(self, inner: Stage, workers: Workers) -> None:
        super().__init__(inner)
        self._encoding = Offloader(workers, keeps_order=True)

    def emit(self, request: Request, answers: Answers | RequestError) -> None:
        if isinstance(answers, RequestError):
            return self._encoding.in_turn(partial(self.outer.emit, request, answers))
        memory, is_slow = expense_of_encoding(request, dict(answers))
        is_slow &= sum([array.size for array in answers.values()]) > SMALL_ELEMENTS
        if not (is_slow or self._encoding.pending):
            return self.outer.emit(request, answers)
        self.pipeline.hold(request, request.held + memory, "the reply")
        self.pipeline.note_emitted(request)
        # A copy, because the model's next reply changes the request's `response_parameters`.
        encode = partial(copy.copy(request).encode, self.pipeline.signature, answers)
        return self._encoding.run(object(), encode, partial(self._send, request, memory))

    def _send(self, request: Request, memory: int, reply: Any) -> None:
        self.pipeline.hold(request, request.held - memory)
        request.send_more(as_request_error(reply) if isinstance(reply, Exception) else reply)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        self._encoding.in_turn(partial(self.outer.succeed, request, answers, started, computed))

    def fail(self, request: Request, error: Exception) -> None:
        self._encoding.in_turn(partial(self.outer.fail, request, error))
