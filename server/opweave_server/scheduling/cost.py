"""Times a model at load, to learn what size of batch pays and whether a run is worth a thread."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass

from opweave import Error
from opweave.batching import trial_data
from opweave.batching.merging import Tensors
from opweave.batching.trial import Subject, Verdict

_BUDGET_SECONDS = 0.18
# What it costs to hand a batch to a thread and get it back.
HOP_SECONDS = 60e-6
# A run this short stays on the event loop, where it delays other requests less than the hop would.
_INLINE_SECONDS = 150e-6
_NOISE = 1.03
# How far past the largest size that there was time to measure a gain is taken to go on.
_UNMEASURED_GROWTH = 4
_TYPICAL_LENGTH = 32
# In a packed encoder, padding only goes through attention, whose share of a token's cost grows with the length.
# These follow MiniLM's profile. In wider models the share is smaller.
_PACKED_SHARE, _PACKED_SHARE_PER_POSITION = 0.05, 1 / 700


@dataclass(frozen=True)
class Cost:
    best_load: float = math.inf
    """The most rows that a batch should have; for a padded model, the most tokens, padding included."""
    free_padding: float = 16
    """How many tokens cost as much as one more run would."""
    inline_rows: int = 0
    """Up to this many rows run on the event loop."""
    packed: bool = False
    steady: bool = False
    """Whether every row takes the same time."""

    def of_padding(self, positions: int, length: int) -> float:
        """What so many padded positions, in rows of this length, cost in true tokens."""
        return positions * min(1, _PACKED_SHARE + length * _PACKED_SHARE_PER_POSITION) if self.packed else positions


# A run of an encoder reads all its weights, which costs about the same number of tokens whatever their size. On
# MiniLM, larger batches gain nothing more, and their activations leave the cache.
_PACKED = Cost(best_load=256, free_padding=6, packed=True)


def measure(subject: Subject, verdict: Verdict, most_rows: int) -> Cost:
    """The cost of a model whose time follows from its input shapes."""
    if verdict.merger and verdict.merger.padding and verdict.merger.padding.lengths_input:
        return _PACKED
    padded = bool(verdict.merger and verdict.merger.padding)
    if not (padded or (subject.uniform and all(spec.dtype != object for spec in subject.inputs))):
        return Cost()
    if verdict.merger is None and any(None in (spec.shape or ()) for spec in subject.inputs):
        return Cost()
    length = _TYPICAL_LENGTH if padded else 1
    row = verdict.example if verdict.example and not padded else trial_data.generate(subject.inputs, 1, length, seed=1)
    seconds: dict[int, float] = {}
    with suppress(Error, ValueError):
        _time_batches(subject, verdict, row, most_rows if verdict.merger else 1, seconds)
    if not seconds or (verdict.merger and len(seconds) == 1 < most_rows):
        return Cost()
    per_row = {rows: (taken + HOP_SECONDS) / rows for rows, taken in seconds.items()}
    # A larger batch delays its first request and takes more memory, so it has to gain something.
    best = min(rows for rows, taken in per_row.items() if taken <= _NOISE * min(per_row.values()))
    best_load = length * best * (_UNMEASURED_GROWTH if best == max(per_row) else 1)
    if not padded:
        return Cost(
            best_load, inline_rows=max((n for n, taken in seconds.items() if taken < _INLINE_SECONDS), default=0)
        )
    return Cost(best_load, free_padding=max(2, length * (per_row[1] / per_row[best] - 1)))


def _time_batches(subject: Subject, verdict: Verdict, row: Tensors, most_rows: int, seconds: dict[int, float]) -> None:
    """Double the rows until that clearly loses, or the next size would not fit in the budget."""
    deadline, rows, expected = time.perf_counter() + _BUDGET_SECONDS, 1, verdict.row_seconds
    while rows <= most_rows:
        times: list[float] = []
        # The first run of a shape also plans its memory, so a size needs two runs to count.
        while len(times) < 5 and time.perf_counter() + expected * (1 if times else 2) < deadline:
            # The thread's own clock, which does not count the time that other work takes from it.
            began = time.thread_time()
            if verdict.merger:
                verdict.merger.run(subject.run, [row] * rows, subject.output_names)
            else:
                subject.run(row, subject.output_names)
            times.append(time.thread_time() - began)
            expected = min(times)
            if len(times) >= 3 and expected > _BUDGET_SECONDS / 40:
                break
        if len(times) < 2:
            return
        seconds[rows] = expected
        if (expected + HOP_SECONDS) / rows > _NOISE * min((t + HOP_SECONDS) / n for n, t in seconds.items()):
            return
        rows, expected = rows * 2, expected * 2
