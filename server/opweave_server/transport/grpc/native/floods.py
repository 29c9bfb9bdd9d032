"""The limits on a client's frames that ask for no work: gRPC's rule for pings, and a budget for floods of any kind."""

import math
from time import perf_counter

from opweave_server.transport.grpc.settings import GrpcSettings

MOST_IDLE_FRAMES = 10_000
IDLE_FRAMES_A_SECOND = 1_000
# A client acknowledges replies with window updates and pings, so each reply adds to its budget.
_FRAMES_PER_REPLY, _BYTES_PER_FRAME = 8, 1024
# gRPC's own servers expect this much between the pings of a connection that has no open call.
_PING_SECONDS_WITHOUT_CALLS = 7200


class FrameBudget:
    """A token bucket for resets, pings, settings, window updates, empty frames and the like."""

    def __init__(self) -> None:
        self.left = MOST_IDLE_FRAMES
        """The connection takes one for each such frame, and calls `refill` when none is left."""
        self._refilled, self._earned = perf_counter(), 0

    def refill(self, replies: int, sent_bytes: int) -> bool:
        """Takes the connection's totals so far. Returns whether the client is still within its budget."""
        now, earned = perf_counter(), replies * _FRAMES_PER_REPLY + sent_bytes // _BYTES_PER_FRAME
        self.left += min(int((now - self._refilled) * IDLE_FRAMES_A_SECOND) + earned - self._earned, MOST_IDLE_FRAMES)
        self._refilled, self._earned = now, earned
        return self.left >= 0


class PingStrikes:
    """Counts a client's pings that come too soon after one another. Any reply of ours clears the count."""

    def __init__(self, settings: GrpcSettings) -> None:
        self._settings = settings
        self._strikes, self._last_ping, self._last_output = 0, -math.inf, 0

    def is_one_too_many(self, output: int, has_calls: bool) -> bool:
        """Takes note of a ping. `output` is any number that changes when we send headers or data."""
        settings, now = self._settings, perf_counter()
        interval = (
            settings.min_ping_interval if has_calls or settings.permit_without_calls else _PING_SECONDS_WITHOUT_CALLS
        )
        self._strikes = 0 if output != self._last_output else self._strikes + (now - self._last_ping < interval)
        self._last_ping, self._last_output = now, output
        return 0 < settings.max_ping_strikes < self._strikes
