"""The last few minutes of one model or of the whole server, for the page at /ui.

There is no timer. A request's own timestamps say in which second it ended, so it can be filed long afterwards, when
its model's counters are summed anyway.
"""

import time
from typing import Any, NamedTuple

import numpy as np

from opweave import Array

SECONDS_KEPT = 300
MOST_FAILURES = 20
_LONGEST_MESSAGE = 500
_MINUTE, _RATE_SECONDS = 60, 5
_QUANTILES = np.array([0.5, 0.95, 0.99])
# Durations within 2% of each other share a bucket. Bucket 0 of each second holds its batches.
_BUCKET_RATIO, _SHORTEST_SECONDS, _BUCKETS = 1.02, 1e-6, 2048
_SUCCESSES, _STAGES, _BATCHES, _ROWS, _COLUMNS = 0, slice(1, 5), 5, 6, 7
_LEAST_MERGED_ROWS = 2048
_MOST_COUNTED_KEYS = 2 * _BUCKETS


class Histogram(NamedTuple):
    """Successes by the second in which they ended and by their duration. Only the buckets in use have a row."""

    keys: Array
    """second * _BUCKETS + bucket, rising."""
    sums: Array
    """For each key: the successes, their seconds in each stage, the batches, and the rows of those."""

    @classmethod
    def of(cls, ended: Array, durations: Array, batches: Array) -> "Histogram":
        """`durations` has a row for each stage and then the whole. `batches` has rows of a time and a size."""
        steps = np.log(np.maximum(durations[-1] / _SHORTEST_SECONDS, 1)) / np.log(_BUCKET_RATIO)
        keys = np.concatenate([ended, batches[:, 0]]).astype(np.int64) * _BUCKETS
        keys[: len(ended)] += 1 + steps.astype(np.int64)
        # A busy model's keys lie close together, and counting them takes a fraction of the time of a sort.
        first = keys.min()
        if keys.max() - first < _MOST_COUNTED_KEYS:
            is_used = np.bincount(keys - first) > 0
            used, rows = np.flatnonzero(is_used) + first, (is_used.cumsum() - 1)[keys - first]
        else:
            used, rows = np.unique(keys, return_inverse=True)
        columns = [np.bincount(rows[: len(ended)], each, len(used)) for each in (None, *durations[:-1])]
        columns += [np.bincount(rows[len(ended) :], each, len(used)) for each in (None, batches[:, 1])]
        return cls(used, np.array(columns, np.float32).T)

    @classmethod
    def merged(cls, parts: list["Histogram"]) -> "Histogram":
        """The sum of the parts, without the seconds that are too old to show."""
        keys, sums = np.concatenate([part.keys for part in parts]), np.concatenate([part.sums for part in parts])
        order = keys.argsort(kind="stable")
        order = order[keys[order].searchsorted((_now() - SECONDS_KEPT) * _BUCKETS) :]
        keys = keys[order]
        starts = np.flatnonzero(np.diff(keys, prepend=keys[:1] - 1))
        return cls(keys[starts], np.add.reduceat(sums[order], starts))

    def between(self, first: int, end: int) -> "Histogram":
        rows = slice(*self.keys.searchsorted([first * _BUCKETS, end * _BUCKETS]))
        return Histogram(self.keys[rows], self.sums[rows])

    def successes_by(self, groups: Array, count: int) -> Array:
        """The successes of each group, where `groups` has a number for each row."""
        return np.bincount(groups, self.sums[:, _SUCCESSES], count)


_EMPTY = Histogram(np.zeros(0, np.int64), np.zeros((0, _COLUMNS), np.float32))


class Failure(NamedTuple):
    model: str | None
    status: int
    outcome: str
    message: str
    """It may quote the request's data."""


class History:
    """Recent traffic and the latest failures. Only the event loop calls it."""

    def __init__(self) -> None:
        self._merged, self._unmerged, self._unmerged_rows = _EMPTY, list[Histogram](), 0
        self._failures_by_second: dict[int, int] = {}
        self._latest: dict[Failure, tuple[int, int]] = {}
        """How often each failure came and in which second it last did, oldest first."""

    def add(self, successes: Histogram) -> None:
        self._unmerged.append(successes)
        self._unmerged_rows += len(successes.keys) + 1
        if self._unmerged_rows > max(_LEAST_MERGED_ROWS, len(self._merged.keys) // 2):
            self._histogram()

    def add_failure(self, model: str | None, status: int, outcome: str, message: str) -> None:
        second, counts = _now(), self._failures_by_second
        counts[second] = counts.get(second, 0) + 1
        if len(counts) > SECONDS_KEPT + 1:
            del counts[next(iter(counts))]
        # Repeats share an entry, so that a flood of one error does not hide the others.
        failure = Failure(model, status, outcome, message[:_LONGEST_MESSAGE])
        self._latest[failure] = self._latest.pop(failure, (0, 0))[0] + 1, second
        if len(self._latest) > MOST_FAILURES:
            del self._latest[next(iter(self._latest))]

    def _histogram(self) -> Histogram:
        if self._unmerged:
            self._merged = Histogram.merged([self._merged, *self._unmerged])
            self._unmerged, self._unmerged_rows = [], 0
        return self._merged

    @property
    def is_active(self) -> bool:
        """Whether a request has ended in the last minute."""
        latest = [int(part.keys[-1]) // _BUCKETS for part in (self._merged, *self._unmerged[-1:]) if len(part.keys)]
        first = _now() - _MINUTE
        return max([*latest, next(reversed(self._failures_by_second), first)]) > first

    def minute(self) -> dict[str, Any]:
        """The figures of the last minute, this second included. Times are in milliseconds."""
        now, histogram = _now(), self._histogram()
        failures = sum(count for second, count in self._failures_by_second.items() if second > now - _MINUTE)
        rate = float(histogram.between(now - _RATE_SECONDS, now).sums[:, _SUCCESSES].sum()) / _RATE_SECONDS
        recent = histogram.between(now - _MINUTE + 1, now + 1)
        totals = recent.sums.sum(axis=0, dtype=np.float64)
        figures: dict[str, Any] = {"rate": rate, "successes": int(totals[_SUCCESSES]), "failures": failures}
        if totals[_BATCHES]:
            figures["batch"] = totals[_ROWS] / totals[_BATCHES]
        if totals[_SUCCESSES]:
            buckets = recent.keys % _BUCKETS
            counts, seconds = recent.successes_by(buckets, 0), np.bincount(buckets, recent.sums[:, _STAGES].sum(axis=1))
            chosen = counts.cumsum().searchsorted(_QUANTILES * totals[_SUCCESSES])
            figures["quantiles"] = (1000 * seconds[chosen] / counts[chosen]).tolist()
            figures["stages"] = (1000 * totals[_STAGES] / totals[_SUCCESSES]).tolist()
        return figures

    def points(self) -> list[dict[str, Any]]:
        """Each whole second that is kept, oldest first, with its Unix time."""
        first = (now := _now()) - SECONDS_KEPT
        kept, began = self._histogram().between(first, now), _unix_time(first)
        counts = kept.successes_by(kept.keys // _BUCKETS - first, SECONDS_KEPT).astype(np.int64)
        points: list[dict[str, Any]] = [
            {"time": began + at, "successes": count, "failures": self._failures_by_second.get(first + at, 0)}
            for at, count in enumerate(counts.tolist())
        ]
        busy = np.flatnonzero(counts)
        ranks = (counts.cumsum() - counts)[busy, None] + counts[busy, None] * _QUANTILES
        chosen = kept.sums[kept.sums[:, _SUCCESSES].cumsum(dtype=np.float64).searchsorted(ranks)].astype(np.float64)
        milliseconds = 1000 * chosen[..., _STAGES].sum(axis=-1) / chosen[..., _SUCCESSES]
        for at, quantiles in zip(busy, milliseconds.round(3).tolist(), strict=True):
            points[at]["quantiles"] = quantiles
        return points

    def failures(self) -> list[dict[str, Any]]:
        """The latest different failures, newest first, however old they are."""
        return [
            failure._asdict() | {"count": count, "time": _unix_time(second)}
            for failure, (count, second) in reversed(self._latest.items())
        ]


def _now() -> int:
    return int(time.perf_counter())


def _unix_time(second: int) -> int:
    return second + round(time.time() - time.perf_counter())
