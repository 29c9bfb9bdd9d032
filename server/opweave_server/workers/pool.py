"""The budget of compute threads that all models share."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias, TypeVar

from opweave_server.workers.threads import Mailbox, Threads

Result = TypeVar("Result")
_Job: TypeAlias = tuple[Callable[[], Any], Callable[[Any], None]]
# Once every running job is this old, a model that has none running goes past the budget rather than wait for them.
SLOW_SECONDS = 0.1


class Workers:
    """Only the event loop calls it."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._threads = Threads(budget, self._assign)
        self._started: dict[Mailbox, float] = {}
        """When each running job began, the oldest first."""
        self._backlog: deque[_Job] = deque()
        self._waiting: dict[Callable[[], None], None] = {}
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._threads.recall()

    def stop(self) -> None:
        """onnxruntime waits for its threads when the process exits."""
        self._threads.lend()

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

    def run(self, work: Callable[[], Result], done: Callable[[Result], None], wants_help: bool = False) -> None:
        """Call `work`, which must not raise, in a thread, and then `done` on the event loop.

        With `wants_help`, its onnxruntime sessions get the other cores until another job comes.
        """
        alone = not (self._started or self._backlog)
        self._backlog.append((work, done))
        self._assign()
        if alone and wants_help:
            self._threads.lend()

    def _assign(self) -> None:
        while self._backlog:
            over = len(self._started) >= self.budget
            if (over and not self._all_are_slow()) or not (mailbox := self._threads.take(over)):
                return self._look_again_in(SLOW_SECONDS)
            self._started[mailbox] = perf_counter()
            mailbox.put(partial(self._work, asyncio.get_running_loop(), mailbox, *self._backlog.popleft()))
        return None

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

    def _work(self, loop: asyncio.AbstractEventLoop, mailbox: Mailbox, work: Callable[[], Any], done: Any) -> None:
        loop.call_soon_threadsafe(self._finish, mailbox, done, work())

    def _finish(self, mailbox: Mailbox, done: Callable[[Result], None], result: Result) -> None:
        del self._started[mailbox]
        self._threads.give_back(mailbox)
        try:
            done(result)
        finally:
            self._offer()
            if self._threads.away and not self._started:
                self._threads.recall()

    def _offer(self) -> None:
        self._assign()
        waiting, self._waiting = self._waiting, {}
        for callback in waiting:
            callback()
