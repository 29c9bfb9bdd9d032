"""Runs a graph's batches: in its worker or, if the graph proves them harmless, on the event loop."""

import asyncio
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

from opweave import EngineError
from opweave_server.backends.engine.hosting import Reloader
from opweave_server.backends.version import LoadRequest
from opweave_server.protocol.errors import Unavailable
from opweave_server.protocol.request import Request
from opweave_server.scheduling.pipeline import Answers
from opweave_server.scheduling.runner import Run, Runner, is_unwanted
from opweave_server.workers.graph_host import Batch, Execution, Load, PastLimit, RunBatch
from opweave_server.workers.graph_workers import GraphWorker, Placement
from opweave_server.workers.instance import Instance
from opweave_server.workers.supervisor import describe_exit
from opweave_server.workers.tensors import Packed, has_many_strings, is_slow_to_unpack, pack, unpack

# A batch that goes on this long after one of its clients has left may be held up by that client's request.
_ABANDONED_SECONDS = 1
# onnxruntime only stops between two nodes. An overdue run that does not stop within this time takes its worker with it.
_STOP_SECONDS = 1
# After a run has needed more than its share of memory, the next ones ask for as much at once, and do not fail first.
_HUNGRY_SECONDS = 10
# Such a run waits this long for other runs to give their memory back. Then it tries with what there is.
_MEMORY_WAIT_SECONDS, _RECHECK_SECONDS = 2, 0.01


class _Sent(NamedTuple):
    """A run that is in a worker."""

    worker: GraphWorker
    number: int
    allowed_bytes: int


class GraphRunner(Runner):
    """Sends one graph's batches to its worker. If the worker dies, the model is loaded again from its snapshot."""

    _reloader: Reloader

    def __init__(self, request: LoadRequest, folder: Path) -> None:
        """`folder` is where the snapshot goes."""
        resources = request.resources
        self._budget, self._workers = resources.workers, resources.graph_workers
        self._folder, self._disk_bytes = folder, request.disk_bytes
        self._is_on_cpu = resources.engine.only_cpu
        self._most_running = request.config.scheduling.most_running or self._budget.budget
        self._instance = Instance[Placement](request.name, None, self._reload, self._resume)
        self._inline: RunBatch | None = None
        self._sent: dict[Run, _Sent] = {}
        self._unsent: dict[Run, Callable[[], None]] = {}
        """The runs that wait for memory or for a worker. A model on the event loop only gets a worker on demand."""
        self._has_killed = self._is_serving = False
        self._early_death: int | None = None
        self._recent_need, self._recent_need_until = 0, 0.0
        self._preload: Sequence[str] = ()

    async def load(self, load: Load, preload: Sequence[str]) -> tuple[Any, int]:
        """The first load. Returns what `load` has for the front, and the bytes that the model takes."""
        placement, facts = await self._workers.load(load, self._disk_bytes, False, self._on_death, preload)
        self._instance.running, self._preload = placement, preload
        return facts, placement.resident_bytes

    async def prepare(self, reloader: Reloader, inline_rows: int) -> None:
        """With `inline_rows`, the model moves from its worker, where it has shown that it loads, to the front."""
        self._reloader = reloader
        if inline_rows:
            await self._leave_worker()
            self._inline, _ = await asyncio.to_thread(reloader, 1)
            self.inline_rows = inline_rows

    def begin_serving(self) -> None:
        """Call this once it has its batcher and pipeline."""
        self._is_serving = True
        if self._early_death is not None and not self._inline:
            self._on_death(self._early_death)

    def classify(self, request: Request) -> None:
        if merger := self._reloader.merger:
            request.group, request.rows, request.length = merger.classify(request.inputs)
        elif self.batcher.pipeline.signature.most_rows:
            # Without a batch axis in its config, a request to a model that runs alone counts as one row.
            request.rows = request.first_size()

    def room(self, running: int) -> int:
        if self._inline and not running:
            return 1
        if not self._instance.running:
            # While the model cannot be restarted, there is room for its requests, so that they fail and do not wait.
            return int(bool(self._instance.problem))
        allowed = self._most_running - running
        return allowed and min(allowed, self._budget.room(running > 0, self.batcher.dispatch))

    def run_inline(self, batch: Sequence[Request]) -> Sequence[Answers]:
        assert self._inline
        return self._inline([request.inputs for request in batch], _outputs(batch))

    def start(self, run: Run) -> None:
        arrays = [array for batch in run.batches for request in batch for array in request.inputs.values()]
        send = partial(self._send, run, sum([array.nbytes for array in arrays]))
        if any(map(has_many_strings, arrays)):
            self._budget.run(partial(_packed, run), send)
        else:
            send(_packed(run))

    def _send(self, run: Run, size: int, batches: list[Batch]) -> None:
        if not (placement := self._instance.running):
            self._unsent[run] = partial(self._send, run, size, batches)
            return self._send_unsent() if self._instance.problem else self._instance.start()
        may_wait = run.needs_memory and perf_counter() < run.began + _MEMORY_WAIT_SECONDS
        if may_wait and not self._workers.memory.is_mostly_free:
            asyncio.get_running_loop().call_later(_RECHECK_SECONDS, self._resume)
            self._unsent[run] = partial(self._send, run, size, batches)
            return None
        wanted = self._recent_need if perf_counter() < self._recent_need_until else 0
        wanted = self._workers.memory.limit if run.needs_memory else wanted
        self._budget.occupy(run)
        worker, done = placement.worker, partial(self._on_done, run)
        self._sent[run] = _Sent(worker, *worker.run(placement.key, batches, size, wanted, done))
        for index, batch in enumerate(run.batches):
            on_abandon = partial(self._on_abandon, run, index)
            for request in batch:
                request.on_abandon = on_abandon
        return None

    def interrupt(self, run: Run) -> None:
        if self._unsent.pop(run, None):
            self._refuse(run)
            return self.batcher.dispatch()
        for index in range(len(run.batches)):
            self._cancel(run, index)
        asyncio.get_running_loop().call_later(_STOP_SECONDS, self._kill_for, run)
        return None

    def is_broken(self) -> bool:
        return bool(self._instance.problem) and not self._inline

    async def why_not_ready(self) -> str | None:
        return None if self._inline else self._instance.why_down

    async def close(self) -> None:
        self._is_serving, self._inline = False, None
        self._instance.stop_restarting()
        await self._leave_worker()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _leave_worker(self) -> None:
        placement, self._instance.running = self._instance.running, None
        if placement:
            await self._workers.unload(placement)

    async def _reload(self) -> Placement:
        loading = self._workers.load(self._reloader, self._disk_bytes, self._has_killed, self._on_death, self._preload)
        return (await loading)[0]

    def _resume(self) -> None:
        if self._is_serving:
            self._send_unsent()
            self.batcher.dispatch()

    def _send_unsent(self) -> None:
        if self._instance.running or self._instance.problem:
            runs, self._unsent = self._unsent, {}
            for run, send in runs.items():
                if self._instance.running:
                    send()
                else:
                    self._refuse(run)

    def _refuse(self, run: Run) -> None:
        self.batcher.finish(run)
        for batch in run.batches:
            for request in batch:
                self.batcher.outer.fail(request, Unavailable(self._instance.why_down or "other runs hold the memory"))

    def _on_death(self, status: int) -> None:
        if not self._is_serving:
            self._instance.running, self._early_death = None, status
            return
        self._has_killed |= bool(self._sent)
        self.batcher.pipeline.stats.restarts += 1
        self._instance.restart(describe_exit(status))

    def _on_abandon(self, run: Run, index: int, gone: Request) -> None:
        if all(map(is_unwanted, run.batches[index])):
            self._cancel(run, index)
        elif is_unwanted(gone):
            asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, self._cancel, run, index)

    def _cancel(self, run: Run, index: int) -> None:
        if sent := self._sent.get(run):
            sent.worker.cancel(sent.number, index)

    def _kill_for(self, run: Run) -> None:
        if sent := self._sent.get(run):
            sent.worker.process.kill()

    def _on_done(self, run: Run, executions: list[Execution] | Exception) -> None:
        worker, _, allowed_bytes = self._sent.pop(run)
        self.batcher.finish(run)
        if isinstance(executions, Exception):
            executions = [(executions, 0, 0, 0)] * len(run.batches)
        try:
            for batch, (outcome, started, ended, cpu_seconds) in zip(run.batches, executions, strict=True):
                if isinstance(outcome, PastLimit) and run.needs_memory:
                    outcome = self._workers.memory.refusal(allowed_bytes)
                elif isinstance(outcome, MemoryError) and run.needs_memory:
                    outcome = EngineError(f"the model raised MemoryError with {allowed_bytes} bytes (--max-memory)")
                if isinstance(outcome, Exception):
                    self.batcher.recover(run, batch, outcome)
                    continue
                if run.needs_memory:
                    self._recent_need, self._recent_need_until = (
                        worker.grown_bytes * 5 // 4,
                        perf_counter() + _HUNGRY_SECONDS,
                    )
                # Time spent waiting for a core, as while the front decodes on it, says nothing about the batch's size.
                self._answer(batch, outcome, started, ended, cpu_seconds if self._is_on_cpu else ended - started)
        finally:
            # Models that were already waiting for a thread come first.
            self._budget.when_free(self.batcher.dispatch)
            self._budget.release(run)

    def _answer(
        self, batch: Sequence[Request], packed: Sequence[Packed], started: float, ended: float, busy: float
    ) -> None:
        def unpack_all() -> list[Answers]:
            return list(map(unpack, packed))

        if any(map(is_slow_to_unpack, packed)):
            self._budget.run(unpack_all, lambda answers: self.batcher.answer(batch, answers, started, ended, busy))
        else:
            self.batcher.answer(batch, unpack_all(), started, ended, busy)


def _packed(run: Run) -> list[Batch]:
    return [([pack(request.inputs) for request in batch], _outputs(batch)) for batch in run.batches]


def _outputs(batch: Sequence[Request]) -> list[str]:
    return list({wanted.tensor.name for request in batch for wanted in request.wanted})
