"""Short pauses that end together.

A refusal that wakes the event loop by itself finds the caches cold, and costs the model several times what one among
many does. A pause also slows down a client that retries at once.
"""

import asyncio
import math
from collections.abc import Callable

# So that health checks get their turns while a whole queue is being refused.
_MOST_IN_A_TURN = 32


class Pauses:
    def __init__(self) -> None:
        self._paused: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._end = math.inf

    def call_within(self, seconds: float, resume: Callable[[], None]) -> None:
        self._paused.append(resume)
        loop = asyncio.get_running_loop()
        if (end := loop.time() + seconds) < self._end:
            if self._timer:
                self._timer.cancel()
            self._timer, self._end = loop.call_later(seconds, self._resume), end

    def _resume(self) -> None:
        paused, self._paused = self._paused[:_MOST_IN_A_TURN], self._paused[_MOST_IN_A_TURN:]
        if self._paused:
            self._timer = asyncio.get_running_loop().call_later(0.001, self._resume)
        else:
            self._timer, self._end = None, math.inf
        for resume in paused:
            resume()
