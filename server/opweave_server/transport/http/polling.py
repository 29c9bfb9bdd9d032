"""Keeps the event loop awake between the requests of a client that calls in a tight loop.

Waking a core that has gone to sleep takes longer than a tiny model does.
"""

import asyncio
import os
from time import perf_counter

_PROMPT_SECONDS = 300e-6
# Requests that come at random seldom make such a streak, so they cost no polling.
_STREAK, _LOST_FOR_A_LATE_ONE = 8, 4


class Poller:
    """One connection's."""

    def __init__(self) -> None:
        self._answered = 0.0
        self._streak = 0
        self._polling = False

    def note_answered_at_once(self, began: float) -> None:
        prompt, self._answered = began - self._answered < _PROMPT_SECONDS, perf_counter()
        self._streak = min(self._streak + 1, 2 * _STREAK) if prompt else max(self._streak - _LOST_FOR_A_LATE_ONE, 0)
        if self._streak >= _STREAK and not self._polling:
            self._poll()

    def _poll(self) -> None:
        """While a callback is due, the loop looks at its sockets without sleeping."""
        self._polling = perf_counter() - self._answered < _PROMPT_SECONDS
        if self._polling:
            # The client itself may be waiting for this core.
            os.sched_yield()
            asyncio.get_running_loop().call_soon(self._poll)
