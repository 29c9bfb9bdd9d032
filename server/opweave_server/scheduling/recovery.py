"""Retries the requests of a failed run one by one, so that only the request that caused the failure gets it."""

import hashlib
import pickle
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from time import monotonic
from weakref import WeakKeyDictionary

from opweave_server.protocol.errors import Cancelled, RequestError
from opweave_server.protocol.request import Request
from opweave_server.scheduling.runner import Run, is_unwanted
from opweave_server.workers.supervisor import WorkerDied

# One death proves nothing, since an earlier request may have damaged the process. A SIGKILL proves even less.
_CRASHES, _KILLS = 2, 3
# In a worker that other models share, a request may never run alone. It then fails after this many deaths.
_DEATHS_IN_COMPANY = 6
# A request that has crashed a graph is refused for a while without running, so that the model's other clients go on.
_REMEMBERED_SECONDS, _MOST_REMEMBERED, _MOST_REMEMBERED_BYTES = 60, 64, 1 << 18


@dataclass
class Attempts:
    """What has gone wrong for one request so far."""

    deaths: int = 0
    needs_memory: bool = False

    @property
    def needs_isolation(self) -> bool:
        return bool(self.deaths or self.needs_memory)


class Recovery:
    """One model's requests that must run again, and the requests that are known to crash it."""

    def __init__(self, is_graph: bool, max_run_seconds: float) -> None:
        self.waiting = deque[tuple[Request, Attempts]]()
        self.crashers: dict[tuple[Hashable, bytes], tuple[str, float]] = {}
        """For each request that crashed the model, by shapes and digest: its error, and when that expires."""
        self._is_graph, self._max_run_seconds = is_graph, max_run_seconds
        self._attempts = WeakKeyDictionary[Request, Attempts]()

    def retry(self, request: Request, run: Run, error: Exception, was_merged: bool, name: str) -> Exception | None:
        """Put a request in `waiting`, or return the error that it must get."""
        attempts = self._attempts.setdefault(request, Attempts())
        had_the_run = run.batches == [[request]]
        if is_unwanted(request):
            return Cancelled("the client has gone")
        if run.is_overdue:
            if had_the_run:
                return self.loss(run, error, name)
        elif isinstance(error, WorkerDied):
            attempts.deaths += 1
            is_cause = had_the_run and error.was_alone
            if attempts.deaths >= ((_CRASHES if error.crashed else _KILLS) if is_cause else _DEATHS_IN_COMPANY):
                message = f"this request crashed model '{name}': its process {error}, also when the request ran again"
                if is_cause and error.crashed and self._is_graph:
                    self._remember(request, message)
                return RequestError(message)
        elif isinstance(error, MemoryError) and not was_merged:
            attempts.needs_memory = True
        elif not was_merged:
            return error
        self.waiting.append((request, attempts))
        return None

    def loss(self, run: Run, error: Exception, name: str) -> RequestError:
        """The error for a request that was cut short, and does not run again."""
        if run.is_overdue:
            return RequestError(f"model '{name}' was stopped after {self._max_run_seconds:g} s (--max-run-seconds)")
        return RequestError(f"the process of model '{name}' {error} while it had this request")

    def refuse_if_it_crashes(self, request: Request) -> None:
        now, shapes = monotonic(), _shapes(request)
        self.crashers = {key: known for key, known in self.crashers.items() if known[1] > now}
        if any(key[0] == shapes for key in self.crashers) and (known := self.crashers.get((shapes, _digest(request)))):
            raise RequestError(known[0])

    def _remember(self, request: Request, message: str) -> None:
        is_small = sum(array.nbytes for array in request.inputs.values()) <= _MOST_REMEMBERED_BYTES
        if is_small and len(self.crashers) < _MOST_REMEMBERED:
            self.crashers[_shapes(request), _digest(request)] = message, monotonic() + _REMEMBERED_SECONDS


def _shapes(request: Request) -> Hashable:
    return tuple((name, array.shape) for name, array in request.inputs.items())


def _digest(request: Request) -> bytes:
    outputs = [wanted.tensor.name for wanted in request.wanted]
    return hashlib.sha256(pickle.dumps((list(request.inputs.values()), outputs), 4)).digest()
