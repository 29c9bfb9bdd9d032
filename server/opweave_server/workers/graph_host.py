"""The inside of a worker that holds graphs. `graph_workers.py` is the front's end.

The front sends `(kind, call number, *arguments)`, and each kind but `cancel` gets one reply:

    load, key, Load, threads     run, key, [Batch], most bytes     cancel, index of a batch     unload, key     trim

A reply is `(call number, result, bytes)`. A result may be an exception. The bytes are what RLIMIT_DATA counts.
"""

import ctypes
import gc
import mmap
import os
import re
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

from opweave.batching.merging import Tensors
from opweave.errors import EngineError, Error, InputError, ModelError, one_line
from opweave.runtime.arena import release_unused_memory
from opweave.runtime.cancel import Cancellation
from opweave_server.workers.channel import Channel
from opweave_server.workers.pool import MOST_THREADS

RunBatch: TypeAlias = Callable[[Sequence[Tensors], Sequence[str]], Sequence[Tensors]]
"""A loaded model: from each request's inputs, and the names of the outputs, to each request's answers."""
Load: TypeAlias = Callable[[int], tuple[RunBatch, Any]]
"""Loads a model whose runs may use so many threads. Its second result goes to the front. It must be picklable."""
Batch: TypeAlias = tuple[Sequence[Tensors], Sequence[str]]

OUT_OF_MEMORY_STATUS = 12
"""The exit status of a worker that had no memory left to take a message or to answer it."""
_FAILED_ALLOCATION = re.compile(r"Failed to allocate memory|std::bad_alloc|Available memory of \d+ is smaller")
# From <malloc.h>.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAPPED_WHILE_LOADING, _MAPPED_WHILE_RUNNING = 64 << 10, 16 << 20
_libc = ctypes.CDLL(None)


class Execution(NamedTuple):
    """What became of one batch. The times are `perf_counter`'s, which all processes share."""

    outcome: Sequence[Tensors] | Exception
    started: float
    ended: float


def serve(connection: int, shared_memory: int) -> None:
    _Host(Channel.of_child(connection, shared_memory)).listen()


class _Host:
    """The main thread reads messages. Loads take turns on one more thread, and each run has a thread to itself."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self._models: dict[int, RunBatch] = {}
        self._cancellations: dict[int, list[Cancellation]] = {}
        self._loader = ThreadPoolExecutor(1, "opweave-load", _yield_to_other_threads)
        self._runners = ThreadPoolExecutor(MOST_THREADS, "opweave-run")
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        # The arena never gives its first block back, so this small run must be the one that makes it.
        release_unused_memory()

    def listen(self) -> None:
        try:
            with suppress(EOFError, ConnectionError):
                while True:
                    self._take(*self._channel.receive())
        except (MemoryError, RuntimeError):
            # The second is a thread that cannot start, for want of memory for its stack.
            os._exit(OUT_OF_MEMORY_STATUS)

    def _take(self, kind: str, number: int, *arguments: Any) -> None:
        match kind, *arguments:
            case "run", key, batches, most_bytes:
                self._cancellations[number] = [Cancellation() for _ in batches]
                self._runners.submit(self._reply, number, self._run, number, key, batches, most_bytes)
            case "cancel", _:
                if cancellations := self._cancellations.get(number):
                    cancellations[arguments[0]].cancel()
            case "load", key, load, threads:
                self._loader.submit(self._reply, number, self._load, key, load, threads)
            case "unload", key:
                self._loader.submit(self._reply, number, self._unload, key)
            case _:
                self._reply(number, self._trim)

    def _reply(self, number: int, work: Callable[..., Any], *arguments: Any) -> None:
        try:
            try:
                result = work(*arguments)
            except Exception as error:
                result = _portable(error)
            with self._sending:
                self._channel.send((number, result, self._statm_bytes(5)))
                # Freed before the lock is, so that a trim which follows this reply finds the memory unused.
                del result
        except MemoryError:
            os._exit(OUT_OF_MEMORY_STATUS)
        except ConnectionError:
            os._exit(0)
        except BaseException:
            # The front would wait for the reply for ever. It does notice a death.
            traceback.print_exc()
            os._exit(1)

    def _run(self, number: int, key: int, batches: Sequence[Batch], most_bytes: int) -> list[Execution]:
        executions = []
        for (inputs, outputs), cancellation in zip(batches, self._cancellations[number], strict=True):
            started = perf_counter()
            outcome: Sequence[Tensors] | Exception
            try:
                with cancellation:
                    outcome = self._models[key](inputs, outputs)
                # The front's copy of the answers exists at the same time as ours.
                if 2 * sum([getattr(a, "nbytes", 0) for answers in outcome for a in answers.values()]) > most_bytes:
                    outcome = MemoryError()
            except Exception as error:
                outcome = _portable(error)
            executions.append(Execution(outcome, started, perf_counter()))
        del self._cancellations[number]
        return executions

    def _load(self, key: int, load: Load, threads: int) -> tuple[Any, int]:
        """Returns what `load` has for the front, and the resident bytes that the model takes."""
        before = self._resident_bytes() if self._models else 0
        # Weights and the reader's garbage get mappings of their own, which go back to the system as they are freed.
        # The arrays of a run are better off in the heap, where they cause no page faults.
        _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_WHILE_LOADING)
        _libc.mallopt(_M_TRIM_THRESHOLD, _MAPPED_WHILE_LOADING)
        try:
            self._models[key], facts = load(threads)
        finally:
            gc.collect()
            release_unused_memory()
            _libc.mallopt(_M_MMAP_THRESHOLD, _MAPPED_WHILE_RUNNING)
            _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAPPED_WHILE_RUNNING)
        return facts, self._resident_bytes() - before

    def _unload(self, key: int) -> None:
        self._models.pop(key, None)
        gc.collect()
        self._trim()

    def _trim(self) -> None:
        with self._sending:
            self._channel.release_pages()
        release_unused_memory()

    def _statm_bytes(self, field: int) -> int:
        return int(os.pread(self._statm, 256, 0).split()[field]) * mmap.PAGESIZE

    def _resident_bytes(self) -> int:
        """Only its own pages, without those that it shares with the fork server."""
        with Path("/proc/self/smaps_rollup").open("rb") as sizes:
            return sum(int(line.split()[1]) << 10 for line in sizes if line.startswith(b"Private_"))


def _yield_to_other_threads() -> None:
    """A thread with this policy takes an idle core at once, and never preempts a running thread when it wakes.

    That suits a load, and also onnxruntime's helper threads, which inherit it from the load that starts them.
    """
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _portable(error: Exception) -> Exception:
    """An error of the same meaning that can be pickled, and holds on to no tensors."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, MemoryError) or (isinstance(cause, EngineError) and _FAILED_ALLOCATION.search(str(cause))):
            return MemoryError()
        cause = cause.__cause__
    for kind in InputError, EngineError, ModelError, Error, OSError:
        if isinstance(error, kind):
            return kind(str(error))
    unexpected = RuntimeError(one_line(error))
    unexpected.add_note("".join(traceback.format_exception(error)))
    return unexpected
