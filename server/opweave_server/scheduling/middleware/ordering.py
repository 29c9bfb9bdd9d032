"""The `preserve_ordering` of a config."""

from collections.abc import Callable
from functools import partial

from opweave_server.protocol.request import Request
from opweave_server.scheduling.pipeline import Answers, Layer, Stage


class InOrder(Layer):
    """Replies leave in the order in which the requests came."""

    keeps_order = True

    def __init__(self, inner: Stage) -> None:
        super().__init__(inner)
        self._endings: dict[Request, Callable[[], None] | None] = {}

    def start(self, request: Request) -> None:
        self._endings[request] = None
        super().start(request)

    def succeed(self, request: Request, answers: Answers | None, started: float, computed: float) -> None:
        self._end(request, partial(self.outer.succeed, request, answers, started, computed))

    def fail(self, request: Request, error: Exception) -> None:
        self._end(request, partial(self.outer.fail, request, error))

    def _end(self, request: Request, ending: Callable[[], None]) -> None:
        self._endings[request] = ending
        while self._endings and (ready := self._endings[first := next(iter(self._endings))]):
            del self._endings[first]
            ready()
