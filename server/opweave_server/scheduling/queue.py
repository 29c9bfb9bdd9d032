"""One model's waiting requests, and the choice of which of them form the next batch."""

from collections import deque
from collections.abc import Callable, Hashable
from itertools import islice
from time import perf_counter

from opweave_server.protocol.request import Request
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.policy import QueuePolicy

# How far down a long queue to look for requests of a similar length.
_LOOKAHEAD = 128


class Queue:
    """The waiting requests of one priority level, in groups whose members may share a batch."""

    def __init__(self, policy: QueuePolicy, cost: Cost) -> None:
        self.policy, self._cost = policy, cost
        self._groups: dict[Hashable, deque[Request]] = {}
        self.depth = 0

    def push(self, request: Request) -> None:
        try:
            self._groups[request.group].append(request)
        except KeyError:
            self._groups[request.group] = deque([request])
        self.depth += 1

    def remove(self, request: Request) -> bool:
        """Take a request out, if it is still waiting."""
        group = self._groups.get(request.group)
        if group is None or request not in group:
            return False
        group.remove(request)
        self._account_for([request])
        return True

    def oldest_group(self, is_blocked: Callable[[Request], bool] | None) -> deque[Request] | None:
        """The group of the request that has waited longest, so that none starves."""
        groups = [group for group in self._groups.values() if not (is_blocked and is_blocked(group[0]))]
        return groups[0] if len(groups) == 1 else min(groups, key=lambda group: group[0].decoded, default=None)

    def take(self, group: deque[Request], most_rows: int, most_requests: int) -> list[Request]:
        """A group's first request, and those that are worth running with it."""
        batch = [group.popleft()]
        if batch[0].length:
            self._add_similar_lengths(batch, group, most_rows, most_requests)
        elif batch[0].group is not None:
            room = min(most_rows, self._cost.best_load) - batch[0].rows
            while group and group[0].rows <= room and len(batch) < most_requests:
                room -= group[0].rows
                batch.append(group.popleft())
        self._account_for(batch)
        now = perf_counter()
        for request in batch:
            request.taken = now
        return batch

    def _add_similar_lengths(self, batch: list[Request], group: deque[Request], most_rows: int, most: int) -> None:
        """Add requests, nearest length first, while the padding that each brings costs less than its own run would."""
        rows, longest, cost = batch[0].rows, batch[0].length, self._cost
        tokens, waste = rows * longest, 0.0
        for request in sorted(islice(group, _LOOKAHEAD), key=lambda request: abs(request.length - batch[0].length)):
            new_rows, new_longest = rows + request.rows, max(longest, request.length)
            new_tokens = tokens + request.rows * request.length
            new_waste = cost.of_padding(new_rows * new_longest - new_tokens)
            fits = new_rows <= most_rows and new_tokens + new_waste <= cost.best_load and len(batch) < most
            if fits and new_waste - waste <= cost.free_padding:
                rows, longest, tokens, waste = new_rows, new_longest, new_tokens, new_waste
                batch.append(request)
                group.remove(request)

    def _account_for(self, gone: list[Request]) -> None:
        self.depth -= len(gone)
        if not self._groups[gone[0].group]:
            del self._groups[gone[0].group]
