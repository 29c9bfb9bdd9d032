"""Keeps a model's queue shorter than its clients' patience.

In a longer queue, each request starts just before its client gives up, and the model works for nobody. A loss is such
a request.
"""

import math

# Losses are a sign only once in this time, so that a client that leaves with many requests running is a single one.
_APART_SECONDS = 0.1
_SIGNS = 4
# While nobody is refused, a few impatient clients are no reason to start refusing the others.
_LEAST_DEPTH = 16
_ANSWERS_FOR_A_LOSS, _ANSWERS_FOR_A_LOSS_WHILE_REFUSING = 1, 20
_SHARE_KEPT = 0.25
_GROWTH_SECONDS = 30
"""In each such time, the queue gains as many places as it kept."""
_DOUBLING_SECONDS = 1
"""A queue that runs dry is too short. It then doubles, at most this often."""
_MOST_KEPT = 1 << 30
_CALM_SECONDS = 5
"""This long after the last refusal, it has all of its places again."""


class LoadShedder:
    def __init__(self) -> None:
        self.answers = 0
        self.last_refusal = -math.inf
        """The caller keeps these two up to date."""
        self.kept = 0
        """The places left by the last cut or doubling, or 0 if no cut holds."""
        self._losses = self._signs = 0
        self._last_sign = self._resized = -math.inf

    def note_loss(self, depth: int, now: float) -> bool:
        """Returns whether the queue must now shrink to `kept`."""
        refusing = now - self.last_refusal < _CALM_SECONDS
        if self.answers > self._losses * (_ANSWERS_FOR_A_LOSS_WHILE_REFUSING if refusing else _ANSWERS_FOR_A_LOSS):
            self.answers = self._losses = self._signs = 0
        self._losses += 1
        if now - self._last_sign >= _APART_SECONDS:
            self._signs, self._last_sign = self._signs + 1, now
        if self._signs < _SIGNS or not (refusing or depth >= _LEAST_DEPTH):
            return False
        self.answers = self._losses = self._signs = 0
        self.kept, self._resized, self.last_refusal = max(1, int(depth * _SHARE_KEPT)), now, now
        return True

    def has_room(self, depth: int, now: float) -> bool:
        if now - self.last_refusal >= _CALM_SECONDS:
            self.kept = 0
        places = self.kept and self.kept * (1 + (now - self._resized) / _GROWTH_SECONDS)
        if not depth and now - self._resized >= _DOUBLING_SECONDS:
            self.kept, self._resized = min(int(2 * places), _MOST_KEPT), now
        return not self.kept or depth + 1 <= places
