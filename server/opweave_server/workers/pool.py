"""`--threads`: the one budget for all that computes, in the front's own threads and in the workers."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

Result = TypeVar("Result")
_Job: TypeAlias = tuple[Callable[[], Any], Callable[[Any], None]]
# Once every running job is this old, a model that has none running goes past the budget rather than wait for them.
SLOW_SECONDS = 0.1
# Threads are only started on demand, and the budget bounds that.
_MOST_THREADS = 1024


class Workers:
    """Counts the jobs that run, and says when another may start. Only the event loop calls it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "opweave-compute")
        self._started: dict[object, float] = {}
        """When each running job began, the oldest first."""
        self._backlog: deque[_Job] = deque()
        self._waiting: dict[Callable[[], None], None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def room(self, has_one_running: bool, retry: Callable[[], None]) -> int:
        """How many jobs a model may start now. If none, `retry` is called when that may have changed."""
        free = self.budget - len(self._started) - len(self._backlog)
        if free > 0:
            return free
        if not has_one_running and not self._backlog and self._all_are_slow():
            return 1
        self.when_free(retry)
        return 0

    def when_free(self, callback: Callable[[], None]) -> None:
        self._waiting[callback] = None

    def give_way(self, callback: Callable[[], None]) -> None:
        """Put it behind all others that wait."""
        self._waiting.pop(callback, None)
        self.when_free(callback)

    def occupy(self, job: object) -> None:
        """Count a job that runs in a worker process, until `release`."""
        self._started[job] = perf_counter()

    def release(self, job: object) -> None:
        del self._started[job]
        self._offer()

    def run(self, work: Callable[[], Result], done: Callable[[Result], None]) -> None:
        """Call `work`, which must not raise, in a thread of the front, and then `done` on the event loop."""
        self._backlog.append((work, done))
        self._assign()

    def _assign(self) -> None:
        while self._backlog and (len(self._started) < self.budget or self._all_are_slow()):
            self.occupy(job := object())
            self._threads.submit(self._work, asyncio.get_running_loop(), job, *self._backlog.popleft())
        if self._backlog:
            self._look_again_in(SLOW_SECONDS)

    def _all_are_slow(self) -> bool:
        left = next(reversed(self._started.values())) + SLOW_SECONDS - perf_counter()
        if left > 0:
            self._look_again_in(left)
        return left <= 0

    def _look_again_in(self, seconds: float) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(seconds, self._look_again)

    def _look_again(self) -> None:
        self._timer = None
        self._offer()

    def _work(self, loop: asyncio.AbstractEventLoop, job: object, work: Callable[[], Any], done: Any) -> None:
        loop.call_soon_threadsafe(self._finish, job, done, work())

    def _finish(self, job: object, done: Callable[[Result], None], result: Result) -> None:
        del self._started[job]
        try:
            done(result)
        finally:
            self._offer()

    def _offer(self) -> None:
        self._assign()
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()
