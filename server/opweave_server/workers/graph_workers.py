"""The workers that hold graphs, as the front sees them: which model goes where, and how much memory each may take."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from opweave import ModelError
from opweave_server.workers import graph_host
from opweave_server.workers.graph_host import Batch, Execution, Load, PastLimit
from opweave_server.workers.program_memory import ProgramMemory
from opweave_server.workers.run_memory import RunMemory
from opweave_server.workers.supervisor import Process, Supervisor, WorkerDied

_Done: TypeAlias = Callable[[list[Execution] | Exception], None]

# A worker costs about ten megabytes, so small models share these once each of them has a model.
_MOST_SHARED = 6
# For large models and for models that have killed a worker. Past this number they share too.
_MOST_PRIVATE = 58
_LOADS_AT_ONCE = 4
_LARGE_BYTES = 16 << 20
# More threads gain one run little, and each session starts its own.
_MOST_THREADS_FOR_ONE_RUN = 8
# An empty worker waits this long for another model, which saves a fork for each of many tiny ones.
_LINGER_SECONDS = 1
_TRIM_BYTES, _TRIM_SECONDS = 32 << 20, 5
# A load may take this much, and so many times its files' size, since weights may be compressed and are copied.
_LOAD_BYTES, _LOAD_GROWTH = 2 << 30, 16


class GraphWorker:
    """One child that holds any number of models. Only the event loop calls it."""

    def __init__(self, process: Process, memory: RunMemory, is_shared: bool) -> None:
        self.process, self.is_shared = process, is_shared
        self.tenants: dict[int, Callable[[int], None] | None] = {}
        """For each model's key, what to tell the exit status if the worker dies. None while the model loads."""
        self._memory = memory
        self._calls: dict[int, tuple[Callable[[Any], None], int]] = {}
        """What waits for each reply, and the bytes by which that call raises the limit."""
        self._numbers = itertools.count()
        self._data_bytes = self._at_rest = self._kept = self._allowed = 0
        """Its size at its last reply, and with its models alone; what earlier runs left; what its calls may add."""
        self._trim_timer: asyncio.TimerHandle | None = None
        process.on_message = self._on_reply

    @property
    def grown_bytes(self) -> int:
        """What it held beside its models, at its last reply."""
        return max(self._data_bytes - self._at_rest, 0)

    async def load(self, key: int, load: Load, threads: int, disk_bytes: int) -> Any:
        answered: asyncio.Future[Any] = asyncio.get_running_loop().create_future()

        def on_reply(result: Any) -> None:
            self._settle()
            if not answered.done():
                (answered.set_exception if isinstance(result, Exception) else answered.set_result)(result)

        self._call(on_reply, self._memory.limit + _LOAD_BYTES + _LOAD_GROWTH * disk_bytes, "load", key, load, threads)
        return await answered

    async def unload(self, key: int) -> None:
        answered = asyncio.Event()

        def on_reply(_: object) -> None:
            self._settle()
            answered.set()

        self._call(on_reply, 0, "unload", key)
        await answered.wait()

    def run(
        self, key: int, batches: Sequence[Batch], input_bytes: int, wanted_bytes: int, done: _Done
    ) -> tuple[int, int]:
        """Returns the number that `cancel` takes, and the bytes that the run may use."""
        grant = self._memory.grant(max(wanted_bytes, 2 * input_bytes))
        allowed, after = grant + self._kept, partial(self._after_run, grant, done)
        if input_bytes > grant:
            # A worker that cannot even read a message has to exit.
            asyncio.get_running_loop().call_soon(after, PastLimit())
            return next(self._numbers), allowed
        return self._call(after, grant, "run", key, batches, allowed), allowed

    def cancel(self, number: int, index: int) -> None:
        if number in self._calls:
            self.process.send("cancel", number, index)

    def on_death(self, status: int) -> None:
        tenants, self.tenants, calls, self._calls = self.tenants, {}, self._calls, {}
        self._keep(0)
        for tell in filter(None, tenants.values()):
            tell(status)
        was_alone = sum(1 for _, size in calls.values() if size) == 1
        for done, _ in calls.values():
            done(PastLimit() if status == graph_host.OUT_OF_MEMORY_STATUS else WorkerDied(status, was_alone))

    def _call(self, done: Callable[[Any], None], more_bytes: int, kind: str, *arguments: Any) -> int:
        self._calls[number := next(self._numbers)] = done, more_bytes
        if more_bytes:
            self._allowed += more_bytes
            self.process.limit_memory(self._at_rest + self._kept + self._allowed)
        self.process.send(kind, number, *arguments)
        return number

    def _on_reply(self, number: int, result: Any, data_bytes: int) -> None:
        done, more_bytes = self._calls.pop(number)
        self._allowed -= more_bytes
        self._data_bytes = data_bytes
        # While other calls go on, the growth may be theirs. To count it as kept would raise their limit without end.
        self._keep(min(self._kept, self.grown_bytes) if self._allowed else self.grown_bytes)
        done(result)

    def _keep(self, size: int) -> None:
        self._memory.kept += size - self._kept
        self._kept = size

    def _settle(self) -> None:
        """After a load or an unload, whatever runs do not account for belongs to the worker's models."""
        if not self._allowed:
            self._keep(0)
        self._at_rest = self._data_bytes - self._kept

    def _after_run(self, grant: int, done: _Done, result: Any) -> None:
        self._memory.granted -= grant
        if self._kept > _TRIM_BYTES and self._memory.keeps_too_much:
            self._trim()
        elif self.grown_bytes > _TRIM_BYTES and not self._trim_timer:
            self._trim_timer = asyncio.get_running_loop().call_later(_TRIM_SECONDS, self._trim)
        done(result)

    def _trim(self) -> None:
        if self._trim_timer:
            self._trim_timer.cancel()
        self._trim_timer = None
        if self.tenants:
            # It counts as free at once, since the worker trims before it reads anything else.
            self._keep(0)
            self.process.channel.release_pages()
            self._call(self._on_trimmed, 0, "trim")

    def _on_trimmed(self, _: object) -> None:
        if not self._allowed:
            self._settle()


@dataclass(frozen=True)
class Placement:
    """Where a loaded model is."""

    worker: GraphWorker
    key: int
    resident_bytes: int


class GraphWorkers:
    """Gives each model a worker: one to itself while there are few, and otherwise a share of one."""

    def __init__(self, supervisor: Supervisor, threads: int, run_memory: int, load_seconds: float) -> None:
        self.memory = RunMemory(run_memory, threads)
        self.program_memory = ProgramMemory(self.memory)
        self.first_loads = asyncio.Semaphore(_LOADS_AT_ONCE)
        """Held for a version's first load. A restart does not wait for it."""
        self._supervisor, self._load_seconds = supervisor, load_seconds
        self._threads = min(threads, _MOST_THREADS_FOR_ONE_RUN)
        self._workers: list[GraphWorker] = []
        self._keys = itertools.count()
        self._choosing = asyncio.Lock()

    async def load(
        self, load: Load, disk_bytes: int, alone: bool, on_death: Callable[[int], None], preload: Sequence[str] = ()
    ) -> tuple[Placement, Any]:
        """Load a model in a worker. `on_death` gets that worker's exit status, if it dies before `unload`."""
        try:
            with suppress(WorkerDied):
                return await self._load(load, disk_bytes, alone, on_death, preload)
            # Another model, or a signal from outside, may have been the cause.
            return await self._load(load, disk_bytes, True, on_death, preload)
        except WorkerDied as death:
            raise ModelError(f"the process that was loading it {death}") from None
        except MemoryError:
            raise ModelError("there is not enough memory to load it") from None

    async def unload(self, placement: Placement) -> None:
        """Returns once the model's memory is back with the system."""
        await self._evict(placement.worker, placement.key)

    async def _load(
        self, load: Load, disk_bytes: int, alone: bool, on_death: Callable[[int], None], preload: Sequence[str]
    ) -> tuple[Placement, Any]:
        async with self._choosing:
            worker = await self._choose(alone or disk_bytes >= _LARGE_BYTES, preload)
        # Threads for each of many small models would be thousands.
        key, threads = next(self._keys), 1 if worker.tenants else self._threads
        worker.tenants[key] = None
        try:
            async with asyncio.timeout(self._load_seconds):
                facts, resident_bytes = await worker.load(key, load, threads, disk_bytes)
        except TimeoutError:
            await worker.process.wait()
            raise ModelError(f"it did not load within {self._load_seconds:g} seconds (--max-run-seconds)") from None
        except BaseException:
            await self._evict(worker, key)
            raise
        if key not in worker.tenants:
            raise WorkerDied(worker.process.ended.result(), was_alone=False)
        worker.tenants[key] = on_death
        return Placement(worker, key, resident_bytes), facts

    async def _choose(self, wants_own: bool, preload: Sequence[str]) -> GraphWorker:
        shared = [worker for worker in self._workers if worker.is_shared]
        is_private = wants_own and len(self._workers) - len(shared) < _MOST_PRIVATE
        emptiest = min(shared, key=lambda worker: len(worker.tenants), default=None)
        if emptiest and not is_private and (len(shared) >= _MOST_SHARED or not emptiest.tenants):
            return emptiest
        process = await self._supervisor.spawn(graph_host.__name__, preload)
        if process.ended.done():
            raise WorkerDied(process.ended.result(), was_alone=False)
        self._workers.append(worker := GraphWorker(process, self.memory, is_shared=not is_private))
        process.on_end = partial(self._on_death, worker)
        return worker

    async def _evict(self, worker: GraphWorker, key: int) -> None:
        if key not in worker.tenants:
            return
        del worker.tenants[key]
        if worker.is_shared:
            await worker.unload(key)
            asyncio.get_running_loop().call_later(_LINGER_SECONDS, self._stop_if_empty, worker)
        else:
            await worker.process.wait()

    def _stop_if_empty(self, worker: GraphWorker) -> None:
        if not worker.tenants and worker in self._workers:
            self._workers.remove(worker)
            worker.process.kill()

    def _on_death(self, worker: GraphWorker, status: int) -> None:
        if worker in self._workers:
            self._workers.remove(worker)
        worker.on_death(status)
