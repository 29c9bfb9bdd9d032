"""Ends slow, idle and old connections. One timer looks at them all, so that a request pays nothing for it."""

import asyncio
import math
from collections.abc import Collection
from time import perf_counter

from opweave_server.transport.http.connection import HttpConnection, Progress
from opweave_server.transport.timeouts import Timeouts

LEAST_BYTES_A_SECOND = 1024


class IdleReaper:
    def __init__(self, connections: Collection[HttpConnection], timeouts: Timeouts) -> None:
        self._connections, self._timeouts = connections, timeouts
        self.most_age = timeouts.age or math.inf
        self._seen: dict[HttpConnection, tuple[Progress, float]] = {}
        """What each was last seen doing, and since when."""
        self._due = math.inf
        self._look()

    def _look(self) -> None:
        now, interval = perf_counter(), min(1, self._timeouts.handshake / 4)
        asyncio.get_running_loop().call_later(interval, self._look)
        # If the loop has been held up, clients' bytes are waiting for us and not the other way round.
        held_up, self._due = now > self._due + 1, now + interval
        if held_up:
            return
        before, self._seen = self._seen, {}
        for connection in list(self._connections):
            progress = connection.progress()
            last, since = before.get(connection, (None, now))
            self._seen[connection] = progress, since = progress, since if progress == last else now
            if now - connection.opened > self.most_age:
                connection.close_after_next_reply()
            if progress.pending_replies and not progress.unsent:
                continue
            allowed = self._timeouts.handshake + progress.in_body * progress.received / LEAST_BYTES_A_SECOND
            is_slow = progress.received and not progress.unsent and now - progress.began > allowed
            if is_slow or now - since > self._timeouts.idle:
                connection.time_out()
