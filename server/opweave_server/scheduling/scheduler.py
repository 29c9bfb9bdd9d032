"""Queues a model's requests and decides when a batch starts.

By default nothing waits on a timer: a batch is whatever is there when there is room to run one.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter

from opweave_server.protocol.errors import BadRequest, Cancelled, Unavailable, shown
from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.pipeline import Stage
from opweave_server.scheduling.policy import Policy
from opweave_server.scheduling.queue import Queue

# Requests past their timeout may be kept, behind the others of their level and ahead of the next.
_BEHIND = 0.5
_LONGEST_TIMEOUT_MICROSECONDS = 1 << 50


class Scheduler(Stage):
    """A subclass says which requests may share a batch, how much room there is, and how a batch runs."""

    is_blocked: Callable[[Request], bool] | None = None
    """Whether a request has to wait although there is room."""

    def __init__(self, policy: Policy, cost: Cost) -> None:
        self.policy = self._policy = policy
        self._cost = cost
        if policy.shapes_batches:
            cost.ignore_sizes()
        self._queues: dict[float, Queue] = {}
        self._usual = self._queue_at(policy.default_level)
        self._timeouts: dict[Request, asyncio.TimerHandle] = {}
        self._wake: asyncio.Handle | None = None
        self._arrivals = 0
        """In this turn of the event loop."""
        self._came_alone = False
        """Whether the last request had its turn to itself, so that the next is unlikely to find company."""

    def classify(self, request: Request) -> None:
        raise NotImplementedError

    def room(self) -> int:
        """How many batches could start now. If none, call `dispatch` when that changes."""
        raise NotImplementedError

    def launch(self, batch: list[Request]) -> None:
        raise NotImplementedError

    def run_at_once(self, request: Request) -> bool:
        """Answer a request here and now, if that is quicker than queueing it."""
        return False

    def start(self, request: Request) -> None:
        self.classify(request)
        asks = request.parameters and ("priority" in request.parameters or "timeout" in request.parameters)
        if asks or self._policy.priority_levels or self._usual.policy.timeout:
            self._push_with_options(request)
        elif self._came_alone and not self._arrivals and not self.depth and self.run_at_once(request):
            return self._count_arrival()
        else:
            self._usual.push(request)
        self.depth += 1
        request.on_abandon = self._drop
        return self._count_arrival()

    def _count_arrival(self) -> None:
        if not self._arrivals:
            # Deferred to the end of this turn of the loop, so that requests that arrived together run together.
            asyncio.get_running_loop().call_soon(self._end_turn)
        self._arrivals += 1

    def _end_turn(self) -> None:
        self._came_alone, self._arrivals = self._arrivals == 1, 0
        self.dispatch()

    def dispatch(self) -> None:
        while self.depth and (room := self.room()) and (batch := self._take_batch(room)):
            self.launch(batch)

    def take_another(self, most_bytes: int) -> list[Request]:
        """The next batch before its turn, unless its first request is larger or a policy decides when it starts."""
        if self._policy.priority_levels or self._policy.shapes_batches or self._timeouts:
            return []
        group = self._usual.oldest_group(self.is_blocked)
        return self._take_batch(1) if group and group[0].size <= most_bytes else []

    def _take_batch(self, room: int) -> list[Request]:
        batch = self._next_batch(room)
        self.depth -= len(batch)
        for request in batch if self._timeouts else ():
            self._cancel_timeout(request)
        return batch

    def _next_batch(self, room: int) -> list[Request]:
        for queue in self._queues.values():
            if group := queue.oldest_group(self.is_blocked):
                if not self._policy.shapes_batches:
                    # Each idle worker gets a share.
                    return queue.take(group, self._policy.most_rows, -(-queue.depth // room))
                rows = self._rows_to_take(group)
                return queue.take(group, rows, queue.depth) if rows else []
        return []

    def _rows_to_take(self, group: deque[Request]) -> int:
        """A full batch or a preferred size at once; anything else once the oldest request has waited long enough."""
        policy, rows, preferred = self._policy, 0, 0
        for request in group:
            rows += request.rows
            if rows > policy.most_rows:
                break
            preferred = rows if rows in policy.preferred_rows else preferred
        left = group[0].decoded + policy.delay - perf_counter()
        if preferred or rows >= policy.most_rows or left <= 0 or group[0].group is None:
            return preferred or policy.most_rows
        if self._wake:
            self._wake.cancel()
        self._wake = asyncio.get_running_loop().call_later(left, self.dispatch)
        return 0

    def _push_with_options(self, request: Request) -> None:
        level, asked = (_whole_number(request, key) for key in ("priority", "timeout"))
        level = level if 1 <= level <= self._policy.priority_levels else self._policy.default_level
        queue = self._queue_at(level)
        if self._policy.priority_levels:
            # A request's level is only known once it is decoded, so admission could only bound all levels together.
            waiting = queue.depth + (behind.depth if (behind := self._queues.get(level + _BEHIND)) else 0)
            if waiting >= queue.policy.most_requests:
                raise Unavailable(f"Exceeds maximum queue size: {waiting} requests are waiting")
        queue.push(request)
        asked = min(asked, _LONGEST_TIMEOUT_MICROSECONDS) if queue.policy.takes_request_timeout else 0
        if timeout := min(filter(None, [queue.policy.timeout, asked / 1e6]), default=0):
            # Its wait in an earlier queue counts too.
            left = timeout - max(0, request.taken - request.decoded)
            self._timeouts[request] = asyncio.get_running_loop().call_later(left, self._expire, request, level)

    def _queue_at(self, level: float) -> Queue:
        if level not in self._queues:
            queue = Queue(self._policy.queues.get(int(level), self._policy.default_queue), self._cost)
            self._queues = dict(sorted({**self._queues, level: queue}.items()))
        return self._queues[level]

    def _expire(self, request: Request, level: int) -> None:
        if not self._queues[level].policy.delays:
            return self._withdraw(request, Unavailable("Request timeout expired"))
        self._cancel_timeout(request)
        self._queues[level].remove(request)
        return self._queue_at(level + _BEHIND).push(request)

    def _drop(self, request: Request) -> None:
        self._withdraw(request, Cancelled("the client has gone"))

    def _withdraw(self, request: Request, error: Exception) -> None:
        if any(queue.remove(request) for queue in self._queues.values()):
            self._cancel_timeout(request)
            self.depth -= 1
            self.fail(request, error)

    def _cancel_timeout(self, request: Request) -> None:
        if timer := self._timeouts.pop(request, None):
            timer.cancel()


def _whole_number(request: Request, key: str) -> int:
    value = request.parameters.get(key, 0)
    if type(value) is not int or value < 0:
        raise BadRequest(f"the parameter {key} is {shown(value)}, not a whole number")
    return value


def total_rows(batch: Sequence[Request]) -> int:
    return sum([request.rows for request in batch])


def record_batch(cost: Cost, batch: Sequence[Request], seconds: float) -> None:
    """Feed the estimate of cost with a batch that has succeeded."""
    rows, tokens = total_rows(batch), sum([request.rows * request.length for request in batch])
    cost.record(tokens or rows, seconds, rows * max([request.length for request in batch]) - tokens)
