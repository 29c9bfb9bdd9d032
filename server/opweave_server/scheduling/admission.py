"""The one rule for refusing a request that would wait too long. It applies as the request arrives, and never later."""

import math

from opweave_server.protocol.errors import Unavailable
from opweave_server.protocol.request import Request

DEFAULT_MAX_QUEUE_SECONDS = 30
# An estimate from a few answers can be far off, so a queue shorter than one batch is never judged by its delay.
_LEAST_WAITING = 32
# Under overload a long queue only adds delay. A queue of this length is enough to keep the model busy.
_OVERLOADED_SECONDS, _LEAST_WAITING_OVERLOADED = 0.25, 4
_CALM_SECONDS = 5
# A request that would end just at its deadline is as likely to miss it.
_DEADLINE_MARGIN = 1.5
# The totals behind the expected wait are halved whenever both pass these values, so that old answers fade.
_WINDOW_SECONDS, _WINDOW_ANSWERS = 2, 8


class Admission:
    """Refuses a request if too many wait for its model, or if its expected wait passes its deadline or a limit.

    The limit is generous, so that bursts are served. Reaching it shows that the model is overloaded, and the limit
    then stays short until nobody has been refused for a while. Only answers count as progress, so a model that works
    for clients who have already left looks as slow as it is to them.
    """

    def __init__(self, most_waiting: int, most_seconds: float | None) -> None:
        """With no `most_seconds`, only the number of requests is bounded."""
        self._most_waiting, self._most_seconds = most_waiting, most_seconds
        self._busy_seconds, self._answers, self._counted_until = 0.0, float(_WINDOW_ANSWERS), 0.0
        self._overloaded_seconds, self._overloaded_until = _OVERLOADED_SECONDS, -math.inf

    def note_idle(self, now: float) -> None:
        """A request has found the model with nothing to do."""
        self._counted_until = now
        if now < self._overloaded_until:
            # Clients were refused and yet the queue ran dry, so it was too short.
            self._overloaded_seconds *= 2

    def note_end(self, now: float, answered: bool) -> None:
        """A request has been answered, or its client has left once work on it had begun."""
        self._busy_seconds += now - self._counted_until
        self._counted_until = now
        self._answers += answered
        if self._busy_seconds > _WINDOW_SECONDS and self._answers > _WINDOW_ANSWERS:
            self._busy_seconds /= 2
            self._answers /= 2

    def check(self, request: Request, waiting: int) -> None:
        """Raise Unavailable to refuse the request. `waiting` counts the model's requests in all of its queues."""
        now = request.arrived
        if waiting >= self._most_waiting:
            raise self._overload(now, f"Exceeds maximum queue size: {waiting} requests are waiting")
        if self._most_seconds is None or waiting < _LEAST_WAITING_OVERLOADED:
            return
        wait = waiting * self._busy_seconds / self._answers
        too_long = wait > self._most_seconds and waiting >= _LEAST_WAITING
        if too_long or (now < self._overloaded_until and wait > self._overloaded_seconds):
            raise self._overload(now, f"the model is overloaded: {waiting} requests are waiting")
        if now + wait * _DEADLINE_MARGIN > request.deadline:
            raise Unavailable(f"the request would wait about {wait:.2g} s for the model, and miss its deadline")

    def _overload(self, now: float, message: str) -> Unavailable:
        if now >= self._overloaded_until:
            self._overloaded_seconds = _OVERLOADED_SECONDS
        self._overloaded_until = now + _CALM_SECONDS
        return Unavailable(message)
