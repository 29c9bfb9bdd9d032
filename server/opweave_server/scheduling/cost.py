"""One running estimate of what a model's batches cost, learned from the batches that it really runs.

A batch's *load* is its rows. For a padded model it is its true tokens, and a share of a token for each padded position.
"""

import math
from dataclasses import dataclass

# What it costs to hand a batch to a worker and get it back, which the run's own time leaves out.
_HOP_SECONDS = 1e-4
# Sizes whose costs for each row are within this factor count as alike.
_NOISE = 1.03
_SETTLED_RUNS = 4
# How much of an estimate each further run replaces. The estimate trusts a quick run more: delays only ever add time.
_FASTER, _SLOWER = 0.3, 0.05
# One batch in so many may be twice the best size, and one is half of it, in case either was slow by chance.
_RETRY_EVERY = 32
# Small batches that cost so much more than the best ones were not slow by chance.
_CLEARLY_SLOWER = 1.5
# The first runs of a large batch are slow and take much memory, so sizes grow in steps, unless the run is short anyway.
_MOST_GROWTH, _HARMLESS_SECONDS = 8, 0.01
# What a run costs beyond its tokens is a small difference of noisy times, so it is held within these bounds.
_LEAST_FREE_PADDING, _FIRST_FREE_PADDING, _MOST_FREE_PADDING = 4, 6, 8
_SHARE_RATE, _LEAST_SHARE, _LEAST_VARIANCE = 0.02, 0.02, 0.01


@dataclass
class _Size:
    """The batches whose loads are nearest to one power of two."""

    load: float
    seconds_per_load: float
    useful: float
    """The share of the load that is not padding. Larger batches take in more unlike lengths."""
    runs: int = 1

    @property
    def seconds_per_unit(self) -> float:
        return self.seconds_per_load / self.useful


class Cost:
    """Learns how long one model's batches take, and from that their best size. It starts with no limit on size."""

    def __init__(
        self, steady: bool = False, comparable: bool = False, packed: bool = False, inline_rows: int = 0
    ) -> None:
        self.inline_rows = inline_rows
        """Up to this many rows run on the event loop. This follows from the graph alone, and is not learned."""
        self.steady = steady
        """Whether every row takes the same time."""
        self._comparable = comparable or steady
        """Whether equal loads take about equal times. That is not so if, for example, pictures vary in size."""
        self._packed = packed
        self.best_load = math.inf
        """The most load that a batch should have."""
        self.free_padding: float = _FIRST_FREE_PADDING
        """How many tokens cost as much as one more run would."""
        self._padding_share = 0.5 if packed else 1.0
        self._usual_padding, self._padding_variance = 0.0, _LEAST_VARIANCE
        self._sizes: dict[int, _Size] = {}
        self._choices = self._last_step = 0

    def of_padding(self, positions: int) -> float:
        """The load of so many padded positions."""
        return positions * self._padding_share

    def seconds(self, load: float) -> float:
        """About how long a batch takes, by the nearest size that has run. 0 before any has."""
        if not self._sizes:
            return 0
        size = self._sizes.get(step := _step(load)) or self._sizes[min(self._sizes, key=lambda n: abs(n - step))]
        return size.seconds_per_load * load

    def record(self, units: int, seconds: float, padded_positions: int = 0) -> None:
        """Learn from a batch that has succeeded. `units` are its rows, or its tokens without the padding."""
        load = max(units + self.of_padding(padded_positions), 1)
        taken, useful = (seconds + _HOP_SECONDS) / load, max(units, 1) / load
        if (size := self._sizes.get(step := _step(load))) is None:
            self._sizes[step] = _Size(load, taken, useful)
        else:
            if self._packed and size.runs >= _SETTLED_RUNS:
                self._learn_share(padded_positions / load, taken / size.seconds_per_load - 1)
            size.runs += 1
            # The first runs of a shape are slow, as onnxruntime plans its memory, so a quicker one replaces them.
            rate = _SLOWER if taken > size.seconds_per_load else 1 if size.runs <= _SETTLED_RUNS else _FASTER
            change = 1 + rate * (taken / size.seconds_per_load - 1)
            # From one run of a size to the next, it is the machine that changes, and so it does for all sizes.
            is_drift = step == self._last_step and size.runs > _SETTLED_RUNS
            for each in self._sizes.values() if is_drift else [size]:
                each.seconds_per_load *= change
            size.useful += max(_SLOWER, 1 / size.runs) * (useful - size.useful)
            size.load += _SLOWER * (load - size.load)
        self._last_step = step
        if self._comparable:
            self._choose()

    def ignore_sizes(self) -> None:
        """Set no limit on a batch's load from now on, since the config chooses the sizes."""
        self._comparable, self.best_load = False, math.inf

    def _learn_share(self, padding: float, excess: float) -> None:
        """If batches with more padding than usual take less than their load says, padding is cheaper than thought."""
        more = padding - self._usual_padding
        self._usual_padding += _SLOWER * more
        self._padding_variance += _SLOWER * (more * more - self._padding_variance)
        slope = more * max(-0.5, min(excess, 0.5)) / max(self._padding_variance, _LEAST_VARIANCE)
        self._padding_share = max(_LEAST_SHARE, min(self._padding_share + _SHARE_RATE * slope, 1))

    def _choose(self) -> None:
        settled = {step: size for step, size in self._sizes.items() if size.runs >= _SETTLED_RUNS}
        if not settled:
            self.best_load = self._largest_to_try(min(self._sizes))
            return
        least = min([size.seconds_per_unit for size in settled.values()])
        alike = [step for step, size in settled.items() if size.seconds_per_unit <= _NOISE * least]
        # A steady model's batches go to its worker several at a time, so small ones cost no more trips.
        best = min(alike) if self.steady else max(alike)
        cheapest = min(settled, key=lambda step: settled[step].seconds_per_unit)
        smallest, (cycle, turn) = settled[min(settled)], divmod(self._choices, _RETRY_EVERY)
        batches_pay = smallest.seconds_per_unit >= _CLEARLY_SLOWER * least
        # The sizes of a step reach half a step past its power of two.
        self.best_load = 2 ** (best + 0.5)
        self._choices += 1
        # Under a long queue every batch is full, and nothing else would show that a smaller one is cheaper.
        may_look_down = turn <= _SETTLED_RUNS and cheapest > 0
        if may_look_down and cycle % 2 == 0 and not batches_pay:
            # One row may fit a cache that no batch does, which the neighbours of a large size would never show.
            self.best_load = 1
        elif may_look_down and cheapest - 1 not in settled:
            self.best_load = 2 ** (cheapest - 0.5)
        elif turn == _RETRY_EVERY // 2 and best > 0:
            self.best_load = 2 ** (best - 0.5)
        elif best == max(settled) and (batches_pay or len(settled) == 1):
            self.best_load = self._largest_to_try(best)
        elif turn == _RETRY_EVERY - 1 or best + 1 not in settled:
            self.best_load *= 2
        if smallest is not settled[best]:
            overhead = smallest.load * (smallest.seconds_per_load / settled[best].seconds_per_load - 1)
            self.free_padding = max(_LEAST_FREE_PADDING, min(overhead, _MOST_FREE_PADDING))

    def _largest_to_try(self, step: int) -> float:
        # A load of tokens says little of how many requests it holds.
        if not self.steady:
            return math.inf
        return max(_MOST_GROWTH * 2 ** (step + 0.5), _HARMLESS_SECONDS / self._sizes[step].seconds_per_load)


def _step(load: float) -> int:
    return round(math.log2(max(load, 1)))
