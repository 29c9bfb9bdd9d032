"""The last few minutes, second by second, for the page at /ui. It is only kept while someone looks."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from opweave.graph.types import Array
from opweave_server.observe.stats import ModelStats

SECONDS_KEPT = 300
_QUANTILES = (0.5, 0.95, 0.99)


class _Counts(NamedTuple):
    successes: int = 0
    failures: int = 0
    batches: int = 0
    rows: int = 0

    @classmethod
    def of(cls, stats: ModelStats) -> "_Counts":
        rows = sum(size * count for size, count in stats.batches.items())
        return cls(stats.successes, stats.failures.total(), stats.batches.total(), rows)


class _Activity(NamedTuple):
    """What one model version did between two points."""

    counts: _Counts
    queued: int
    durations: Array
    """The durations of its successes, laid out as `ModelStats.recent`. If there were very many, only the latest."""


class History:
    """Samples every model's counters once a second, as the points of the charts. Only the event loop calls it."""

    def __init__(self, models: Callable[[], Iterable[ModelStats]], unrouted: Callable[[], int]) -> None:
        self._models, self._unrouted = models, unrouted
        self._points = deque[orjson.Fragment](maxlen=SECONDS_KEPT)
        self._counts: dict[ModelStats, _Counts] = {}
        self._lost = self._made = 0
        self._run = ""
        """A random id of the current recording, which goes into cursors. It is empty while nobody is looking."""
        self._last_point = self._last_look = 0.0

    def since(self, cursor: str) -> dict[str, Any]:
        """The points after the cursor of an earlier answer, or all of them if it is from another recording."""
        self._last_look = time.monotonic()
        if not self._run:
            self._run = os.urandom(4).hex()
            self._counts = {stats: _Counts.of(stats) for stats in self._models()}
            self._lost, self._last_point = self._unrouted(), self._last_look
            asyncio.get_running_loop().call_later(1, self._tick)
        run, _, seen = cursor.partition("-")
        continues = run == self._run and seen.isdecimal() and len(seen) < 20
        skipped = max(0, len(self._points) - self._made + int(seen)) if continues else 0
        return {"cursor": f"{self._run}-{self._made}", "continues": continues, "points": list(self._points)[skipped:]}

    def _tick(self) -> None:
        if time.monotonic() - self._last_look > SECONDS_KEPT:
            self._run, self._counts = "", {}
            self._points.clear()
            return
        asyncio.get_running_loop().call_later(1, self._tick)
        self._points.append(orjson.Fragment(orjson.dumps(self._point())))
        self._made += 1

    def _point(self) -> dict[str, Any]:
        before, self._counts = self._counts, {stats: _Counts.of(stats) for stats in self._models()}
        active: dict[str, list[_Activity]] = {}
        for stats, counts in self._counts.items():
            old, queued = before.get(stats, _Counts()), stats.queue_depth()
            if counts != old or queued:
                new = _Counts(*(now - then for now, then in zip(counts, old, strict=True)))
                latest = stats.recent[:, max(0, stats.recent.shape[1] - new.successes) :]
                active.setdefault(stats.name, []).append(_Activity(new, queued, latest))
        began, self._last_point = self._last_point, time.monotonic()
        lost, self._lost = self._lost, self._unrouted()
        everything = _summary([each for versions in active.values() for each in versions])
        everything["failures"] += self._lost - lost
        return {
            "time": round(time.time(), 3),
            "seconds": round(self._last_point - began, 4),
            "all": everything,
            "models": [(name, _summary(versions)) for name, versions in active.items()],
        }


def _summary(parts: Sequence[_Activity]) -> dict[str, Any]:
    counts = _Counts(*map(sum, zip(*(part.counts for part in parts), strict=True)))
    summary: dict[str, Any] = counts._asdict() | {"queued": sum(part.queued for part in parts)}
    if timed := [part for part in parts if part.counts.successes]:
        durations = np.hstack([part.durations for part in timed]) * 1000
        sizes = [part.durations.shape[1] for part in timed]
        # Only a busy model's latest durations are kept, so each of them counts for several requests.
        weights = np.repeat([part.counts.successes / size for part, size in zip(timed, sizes, strict=True)], sizes)
        order = durations[-1].argsort()
        ranks = weights[order].cumsum().searchsorted([counts.successes * quantile for quantile in _QUANTILES])
        summary["quantiles"] = durations[-1, order[ranks]].round(3).tolist()
        summary["stages"] = (durations[:-1] @ weights / counts.successes).round(4).tolist()
    return summary
