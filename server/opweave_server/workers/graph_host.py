"""The inside of a worker that holds graphs. `graph_workers.py` is the front's end.

The front sends `(kind, call number, *arguments)`, and each kind but `cancel` gets one reply:

    load, key, Load, threads     run, key, [Batch], most bytes     cancel, index of a batch     unload, key     trim

A reply is `(call number, result, bytes)`. A result may be an exception. The bytes are what RLIMIT_DATA counts.
"""

import gc
import mmap
import os
import re
import select
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import perf_counter, thread_time
from typing import Any, NoReturn, TypeAlias

from opweave.batching import Tensors
from opweave.errors import EngineError, Error, InputError, ModelError, one_line
from opweave.runtime import Cancellation, release_unused_memory, share_one_arena
from opweave_server.workers.channel import Channel
from opweave_server.workers.heap import suit_heap_to_loading, suit_heap_to_serving
from opweave_server.workers.tensors import Packed, pack, unpack

RunBatch: TypeAlias = Callable[[Sequence[Tensors], Sequence[str]], Sequence[Tensors]]
"""A loaded model: from each request's inputs, and the names of the outputs, to each request's answers."""
Load: TypeAlias = Callable[[int], tuple[RunBatch, Any]]
"""Loads a model whose runs may use so many threads. Its second result goes to the front. It must be picklable."""
Batch: TypeAlias = tuple[Sequence[Packed], Sequence[str]]
Execution: TypeAlias = tuple[Sequence[Packed] | Exception, float, float, float]
"""What became of a batch, when it started and ended by `perf_counter`, which all processes share, and its CPU time."""

OUT_OF_MEMORY_STATUS = 12
"""The exit status of a worker that had no memory left to take a message or to answer it."""
_FAILED_ALLOCATION = re.compile(r"Failed to allocate memory|std::bad_alloc|Available memory of \d+ is smaller")
_ONE_READER = select.EPOLLIN | select.EPOLLONESHOT
# Reading its own size costs as much as a small run, and in this time a worker cannot touch much new memory.
_MEASURE_SECONDS = 0.01


class PastLimit(MemoryError):
    """A run's tensors did not fit in what it was allowed. A plain MemoryError may have another cause."""


def serve(connection: int, shared_memory: int) -> None:
    _Host(Channel.of_child(connection, shared_memory, borrows=True)).listen()


class _Host:
    """Several threads wait for a message. The one that gets a run does it itself, and leaves the channel to the others.

    That saves each run a hand-over between threads. Loads take turns on a thread of their own.
    """

    def __init__(self, channel: Channel) -> None:
        self._channel, self._sending = channel, threading.Lock()
        self._models: dict[int, RunBatch] = {}
        self._cancellations: dict[int, list[Cancellation]] = {}
        """One for each batch of each run that is going on."""
        self._loader = ThreadPoolExecutor(1, "opweave-load", _yield_to_other_threads)
        self._readable, self._listeners = select.epoll(), 1
        self._readable.register(channel.socket, _ONE_READER)
        self._statm = os.open("/proc/self/statm", os.O_RDONLY)
        self._data_bytes, self._measured = 0, 0.0
        share_one_arena(grows_exactly=True)

    def listen(self) -> None:
        try:
            while True:
                if self._readable.poll(maxevents=1):
                    self._take_message()
        except BaseException as error:
            _exit(error)

    def _take_message(self) -> None:
        """No other thread reads until the channel is armed again, so a `cancel` always finds its run."""
        kind, number, *arguments = self._channel.receive()
        if kind == "run":
            self._cancellations[number] = [Cancellation() for _ in arguments[1]]
            if len(self._cancellations) >= self._listeners:
                self._add_listener()
        elif kind == "cancel":
            if cancellations := self._cancellations.get(number):
                cancellations[arguments[0]].cancel()
        elif kind == "trim":
            self._reply(number, self._trim)
        else:
            self._loader.submit(
                self._reply, number, partial(self._load if kind == "load" else self._unload, *arguments)
            )
        self._readable.modify(self._channel.socket, _ONE_READER)
        if kind == "run":
            self._reply(number, partial(self._run, number, *arguments), _MEASURE_SECONDS)

    def _add_listener(self) -> None:
        try:
            threading.Thread(target=self.listen, name="opweave-run").start()
        except RuntimeError as error:
            # Its stack counts against the limit.
            raise MemoryError from error
        self._listeners += 1

    def _reply(self, number: int, work: Callable[[], Any], measure_seconds: float = 0) -> None:
        try:
            try:
                result = work()
            except Exception as error:
                result = _portable(error)
            with self._sending:
                if (now := perf_counter()) >= self._measured + measure_seconds:
                    self._data_bytes = int(os.pread(self._statm, 256, 0).split()[5]) * mmap.PAGESIZE
                    self._measured = now
                self._channel.send((number, result, self._data_bytes))
                # Freed before the lock is, so that a trim which follows this reply finds the memory unused.
                del result
        except BaseException as error:
            _exit(error)

    def _run(self, number: int, key: int, batches: list[Batch], most_bytes: int) -> list[Execution]:
        executions: list[Execution] = []
        for (inputs, outputs), cancellation in zip(batches, self._cancellations[number], strict=True):
            started, cpu_before = perf_counter(), thread_time()
            try:
                with cancellation:
                    answers = self._models[key](list(map(unpack, inputs)), outputs)
                # The front's copy of the answers exists at the same time as ours.
                if 2 * sum([getattr(a, "nbytes", 0) for each in answers for a in each.values()]) > most_bytes:
                    raise PastLimit
                outcome: Sequence[Packed] | Exception = list(map(pack, answers))
            except Exception as error:
                outcome = _portable(error)
            executions.append((outcome, started, perf_counter(), thread_time() - cpu_before))
        del self._cancellations[number]
        # The reply can then tell the front that the inputs' shared memory is free for the next run's.
        batches.clear()
        return executions

    def _load(self, key: int, load: Load, threads: int) -> tuple[Any, int]:
        """Returns what `load` has for the front, and the resident bytes that the model takes."""
        before = self._resident_bytes() if self._models else 0
        suit_heap_to_loading()
        try:
            self._models[key], facts = load(threads)
        finally:
            gc.collect()
            release_unused_memory()
            suit_heap_to_serving()
        return facts, self._resident_bytes() - before

    def _unload(self, key: int) -> None:
        self._models.pop(key, None)
        gc.collect()
        self._trim()

    def _trim(self) -> None:
        with self._sending:
            self._channel.release_pages()
        release_unused_memory()

    def _resident_bytes(self) -> int:
        """Only its own pages, without those that it shares with the fork server."""
        with Path("/proc/self/smaps_rollup").open("rb") as sizes:
            return sum(int(line.split()[1]) << 10 for line in sizes if line.startswith(b"Private_"))


def _exit(error: BaseException) -> NoReturn:
    """The front would wait for ever for a reply that a thread failed to send. It does notice a death."""
    if not isinstance(error, EOFError | ConnectionError | MemoryError):
        traceback.print_exception(error)
    os._exit(OUT_OF_MEMORY_STATUS if isinstance(error, MemoryError) else 1)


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
        if isinstance(cause, MemoryError):
            # NumPy raises a subclass for an array that it cannot allocate.
            return MemoryError() if type(cause) is MemoryError else PastLimit()
        if isinstance(cause, EngineError) and _FAILED_ALLOCATION.search(str(cause)):
            return PastLimit()
        cause = cause.__cause__
    for kind in InputError, EngineError, ModelError, Error, OSError:
        if isinstance(error, kind):
            return kind(str(error))
    unexpected = RuntimeError(one_line(error))
    unexpected.add_note("".join(traceback.format_exception(error)))
    return unexpected
