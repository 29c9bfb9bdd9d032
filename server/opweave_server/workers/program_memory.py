"""Keeps the processes of all Python models, together, within the half of `--max-memory` that is for runs."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from opweave_server.observe.logs import log
from opweave_server.workers.run_memory import RunMemory
from opweave_server.workers.supervisor import Process

_LOOK_SECONDS = 0.02


@dataclass
class _Usage:
    name: str
    at_rest: int
    grown: int = 0


class ProgramMemory:
    """Measures the processes that have requests, and ends the one that has grown most if their sum is too large.

    A graph's run gets a share, and tries again if that is too little. A program cannot be run twice without harm, so
    each may ask for the whole half, and only the sum is watched. Only the event loop calls it.
    """

    def __init__(self, memory: RunMemory) -> None:
        self._memory = memory
        self._usage: dict[Process, _Usage] = {}
        self._watched: dict[Process, Callable[[], bool]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, process: Process, name: str) -> None:
        """From here on, what the process grows by counts. The kernel refuses it more than the whole half."""
        process.limit_memory(process.data_bytes() + self._memory.limit)
        self._usage[process] = _Usage(name, process.resident_bytes())
        process.ended.add_done_callback(lambda _: self._forget(process))

    def watch(self, process: Process, is_busy: Callable[[], bool]) -> None:
        if process in self._usage:
            self._watched[process] = is_busy
            self._timer = self._timer or asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)

    def _forget(self, process: Process) -> None:
        self._watched.pop(process, None)
        if usage := self._usage.pop(process, None):
            self._memory.in_programs -= usage.grown

    def _look(self) -> None:
        self._measure(list(self._watched))
        if self._memory.in_programs > self._memory.limit:
            # An idle process may have given memory back since it was last measured.
            self._measure(list(self._usage))
        if self._memory.in_programs > self._memory.limit:
            largest = max(self._usage, key=lambda process: self._usage[process].grown)
            log.error("Python models take more than half of --max-memory, and '%s' most", self._usage[largest].name)
            largest.kill()
            self._forget(largest)
        # What an idle process seems to hold is denied to graphs, so a large figure must not go stale.
        self._watched = {
            process: is_busy
            for process, is_busy in self._watched.items()
            if is_busy() or self._usage[process].grown > self._memory.limit // 16
        }
        self._timer = asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look) if self._watched else None

    def _measure(self, processes: list[Process]) -> None:
        for process in processes:
            usage = self._usage[process]
            grown = max(process.resident_bytes() - usage.at_rest, 0)
            self._memory.in_programs += grown - usage.grown
            usage.grown = grown
