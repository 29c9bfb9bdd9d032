"""Keeps one copy of a model running: when its process dies, it is started again, for as long as that takes."""

import asyncio
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Generic, TypeVar

from opweave import Error
from opweave.errors import one_line
from opweave_server.observe.logs import log

Running = TypeVar("Running")

_FIRST_PAUSE_SECONDS = 0.025
# Between deaths the pause stays short, because the model's other clients wait. It only has to bound the CPU time.
_MOST_SECONDS_AFTER_DEATH = 0.25
_MOST_SECONDS_AFTER_FAILURE = 10
_CALM_SECONDS = 5
"""A process that has lived this long is replaced with no pause."""


class Instance(Generic[Running]):
    """A model's place in a process, which outlives the processes that fill it. Only the event loop calls it."""

    def __init__(
        self, name: str, running: Running | None, start: Callable[[], Awaitable[Running]], on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called after each attempt to start it, whether that worked or not."""
        self.running = running
        self.problem = ""
        """Why the last attempt to start it failed. While there is one, requests fail rather than wait."""
        self._name, self._start, self._on_change = name, start, on_change
        self._starting: asyncio.Task[None] | None = None
        self._pause, self._started_at = 0.0, monotonic()

    @property
    def why_down(self) -> str | None:
        return None if self.running else self.problem or "its process has ended, and is being started again"

    def restart(self, how_it_ended: str) -> None:
        log.error("the process of model '%s' %s; starting it again", self._name, how_it_ended)
        self.running = None
        if monotonic() - self._started_at > _CALM_SECONDS:
            self._pause = 0
        self.start()

    def start(self) -> None:
        """Start it, unless it runs or is starting."""
        if not (self.running or self._starting):
            self._starting = asyncio.ensure_future(self._keep_trying())

    def stop_restarting(self) -> None:
        if self._starting:
            self._starting.cancel()

    async def _keep_trying(self) -> None:
        while not self.running:
            self._pause = min(self._pause, _MOST_SECONDS_AFTER_FAILURE if self.problem else _MOST_SECONDS_AFTER_DEATH)
            await asyncio.sleep(self._pause)
            self._pause = max(2 * self._pause, _FIRST_PAUSE_SECONDS)
            try:
                self.running = await self._start()
            except Exception as error:
                problem = f"the model cannot be started again: {one_line(error)}"
                if problem != self.problem:
                    unexpected = None if isinstance(error, Error | OSError) else error
                    log.error("model '%s': %s", self._name, problem, exc_info=unexpected)
                self.problem = problem
            else:
                self.problem, self._starting, self._started_at = "", None, monotonic()
            # Not at once, since the callback may start or stop this very task.
            asyncio.get_running_loop().call_soon(self._on_change)
