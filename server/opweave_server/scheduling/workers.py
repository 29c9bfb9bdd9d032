"""The compute threads that all models share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")
# The budget is kept by `Workers`. The pool only has to reuse idle threads and never make a job wait.
_UNLIMITED = 1 << 16


class Workers:
    """Only the event loop calls it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._busy = 0
        self._waiting: dict[Callable[[], None], None] = {}
        self._pool = ThreadPoolExecutor(_UNLIMITED, "opweave-compute")

    @property
    def free(self) -> int:
        return self.budget - self._busy

    def run(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """Call `work`, which must not raise, in a thread, and then `done` on the event loop."""
        loop = asyncio.get_running_loop()
        self._busy += 1
        self._pool.submit(lambda: loop.call_soon_threadsafe(self._finish, done, work()))

    def when_free(self, callback: Callable[[], None]) -> None:
        self._waiting[callback] = None

    def _finish(self, done: Callable[[Result], None], result: Result) -> None:
        self._busy -= 1
        done(result)
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()
