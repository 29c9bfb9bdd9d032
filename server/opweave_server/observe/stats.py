"""What one model version has done. Requests only append numbers; they are summed when someone looks."""

import time
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opweave_server.observe.history import Histogram, History

STAGES = ("decode", "queue", "compute", "encode")
OUTCOMES = ("success", "invalid", "denied", "rejected", "cancelled", "error")
LATENCY_BUCKETS = (50e-6, *(round(m * 10.0**e, 6) for e in range(-4, 1) for m in (1, 2.5, 5)), 10, 20, 30, 60)
Moments = tuple[float, float, float, float, float]
"""When a request arrived, and when each stage ended."""
FIRST_REPLY_BUCKETS_MS = (100, 500, 2000, 5000)
_MOMENTS = len(STAGES) + 1
_MOST_UNSUMMED = 1024 * _MOMENTS


class ModelStats:
    """The counters and latencies of one model version. Only the event loop uses them, so there is no lock."""

    def __init__(self, name: str, version: str) -> None:
        self.name, self.version = name, version
        self.tags: Mapping[str, str] = {}
        self.queue_depth: Callable[[], int] = int
        self.histories: Sequence[History] = ()
        """Those of its model and of the server."""
        self.load_seconds = 0.0
        self.restarts = 0
        """How often a process that held it has died."""
        self.rows = self.tokens = 0
        self.failures = Counter[str]()
        self.batches = Counter[int]()
        """How many batches there were of each number of rows."""
        self.bucket_counts = np.zeros((_MOMENTS, len(LATENCY_BUCKETS) + 1), np.int64)
        self.seconds = np.zeros(_MOMENTS)
        """Total seconds. Like `bucket_counts`, it has a row for each stage and then one for the whole request."""
        self.recent = np.zeros((_MOMENTS, 0))
        """The durations of the latest requests, with the same rows and a column for each request."""
        self.first_replies = [0] * (len(FIRST_REPLY_BUCKETS_MS) + 1)
        self.first_reply_ms = 0.0
        self.cache_lookups = {"hit": 0, "miss": 0}
        self.cache_seconds = {"hit": 0.0, "miss": 0.0}
        self._batch_seconds: defaultdict[int, float] = defaultdict(float)
        self._failed_seconds = 0.0
        self._last_inference = 0.0
        self._moments: list[float] = []
        self._runs: list[float] = []
        """The time and the rows of each batch that the histories do not have yet."""

    def record_success(self, rows: int, moments: Moments) -> None:
        self.rows += rows
        self._moments += moments
        if len(self._moments) >= _MOST_UNSUMMED:
            self.settle()

    def record_failure(self, status: int, outcome: str, message: str, seconds: float) -> None:
        self.failures[outcome] += 1
        for history in self.histories:
            history.add_failure(self.name, status, outcome, message)
        self._failed_seconds += seconds

    def record_batch(self, rows: int, seconds: float) -> None:
        self.batches[rows] += 1
        self._batch_seconds[rows] += seconds
        self._runs += time.perf_counter(), rows
        if len(self._runs) >= _MOST_UNSUMMED:
            self.settle()

    def record_first_reply(self, seconds: float) -> None:
        self.first_replies[bisect_left(FIRST_REPLY_BUCKETS_MS, seconds * 1000)] += 1
        self.first_reply_ms += seconds * 1000

    def record_cache_lookup(self, hit: bool, seconds: float) -> None:
        self.cache_lookups["hit" if hit else "miss"] += 1
        self.cache_seconds["hit" if hit else "miss"] += seconds

    def settle(self) -> None:
        """Bring `bucket_counts`, `seconds` and the histories up to date."""
        if not (self._moments or self._runs):
            return
        moments = np.fromiter(self._moments, float, len(self._moments)).reshape(-1, _MOMENTS).T
        if self._moments:
            self._last_inference = time.time() - (time.perf_counter() - self._moments[-1])
        durations = np.vstack([np.diff(moments, axis=0), moments[-1] - moments[0]])
        histogram = Histogram.of(moments[-1], durations, np.array(self._runs).reshape(-1, 2))
        for history in self.histories:
            history.add(histogram)
        self._moments.clear()
        self._runs.clear()
        self.recent = np.hstack([self.recent, durations])[:, -_MOST_UNSUMMED // _MOMENTS :]
        self.seconds += durations.sum(axis=1)
        for counts, buckets in zip(self.bucket_counts, np.searchsorted(LATENCY_BUCKETS, durations), strict=True):
            counts += np.bincount(buckets, minlength=len(counts))

    @property
    def successes(self) -> int:
        self.settle()
        return int(self.bucket_counts[-1].sum())

    def statistics(self) -> dict[str, Any]:
        """The protocol's statistics extension."""

        def duration(count: int, seconds: float = 0) -> dict[str, int]:
            return {"count": count, "ns": round(seconds * 1e9)}

        successes = self.successes
        keys = ("compute_input", "queue", "compute_infer", "compute_output", "success")
        return {
            "name": self.name,
            "version": self.version,
            "last_inference": round(self._last_inference * 1000),
            "inference_count": self.rows,
            "execution_count": self.batches.total(),
            "inference_stats": {
                **{key: duration(successes, seconds) for key, seconds in zip(keys, self.seconds.tolist(), strict=True)},
                "fail": duration(self.failures.total(), self._failed_seconds),
                **{f"cache_{k}": duration(count, self.cache_seconds[k]) for k, count in self.cache_lookups.items()},
            },
            "batch_stats": [
                {
                    "batch_size": rows,
                    "compute_input": duration(count),
                    "compute_infer": duration(count, self._batch_seconds[rows]),
                    "compute_output": duration(count),
                }
                for rows, count in sorted(self.batches.items())
            ],
            "response_stats": {},
            "memory_usage": [],
        }
