"""Whether a model that was exported for one row is served with its first axis free."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from opweave.batching import joining, trial, trial_data
from opweave.batching.merging import Tensors
from opweave.batching.trial import Subject, Unequal, Verdict
from opweave_server.config.spec import ModelSpec
from opweave_server.config.tensors import has_batch_axis
from opweave_server.scheduling.cost import HOP_SECONDS

# A slower run has too little overhead to share, and is not worth the second load that it takes to find that out.
_SLOWEST_SECONDS = 1e-3
_TIMED_ROWS, _ROUNDS = 8, 2
# The margins are wide, so that noise seldom decides what a model's shapes are.
_MOST_PER_ROW, _MOST_ALONE = 0.8, 1.25
_FREE_SIZE = 32


def is_candidate(config: ModelSpec, subject: Subject, asked: bool) -> bool:
    """Whether every input is fixed at one row, and the config leaves room for more."""
    shapes = [spec.shape or () for spec in subject.inputs]
    if config.sequences or config.is_ragged:
        return False
    if has_batch_axis(config, [*subject.inputs, *subject.outputs]) is False or joining.has_companions(subject):
        return False
    # A lone number is more often a setting than a row.
    one_row = all(shape[:1] == (1,) for shape in shapes) and (any if asked else all)(len(s) > 1 for s in shapes)
    tensors = all(spec.dtype is not None for spec in (*subject.inputs, *subject.outputs))
    return (
        one_row and tensors and all(spec.shape is None or spec.shape[:1] in ((1,), (None,)) for spec in subject.outputs)
    )


class Freeing:
    """The check, in two steps, of which the first needs no second load. Each raises Unequal, with its reason.

    A config that asks for batches is `pinned`, and then no timing counts.
    """

    def __init__(self, fixed: Subject, samples: Tensors | None, pinned: bool) -> None:
        if fixed.mixes_rows:
            raise Unequal(f"{fixed.mixes_rows} mixes rows")
        self._fixed, self._pinned = fixed, pinned
        self._rows = _trial_rows(fixed, samples or {})
        first = self._rows[:1]
        # A first run also plans its memory.
        if not pinned and all(_seconds(lambda: trial.each_alone(fixed, first)) > _SLOWEST_SECONDS for _ in range(3)):
            raise Unequal("one row takes too long for a batch to gain much")
        self._answers = trial.each_alone(fixed, self._rows)

    def judge(self, freed: Subject, trusted: bool) -> Verdict:
        if obstacle := trial.obstacle(freed):
            raise Unequal(obstacle)
        merger = freed.merger()
        trial.compare(freed, merger, self._rows[:1], self._answers[:1])
        trial.compare(freed, merger, self._rows, self._answers)
        samples = {name: np.concatenate([row[name] for row in self._rows]) for name in self._rows[0]}
        # Being trusted only excuses answers that are all alike.
        unproven = trusted and not freed.mixes_rows and not trial.rows_differ(self._answers)
        verdict = trial.judge(replace(freed, samples=samples), trusted=unproven)
        if verdict.merger is None:
            raise Unequal(verdict.reason)
        if not self._pinned and not self._gains(freed):
            raise Unequal("a batch gains too little")
        return replace(verdict, reason=f"its first axis was freed, and {verdict.reason}")

    def _gains(self, freed: Subject) -> bool:
        def run(subject: Subject, rows: int) -> float:
            batch: Sequence[Tensors] = self._rows[:1] * rows
            # The first of these also refills the caches.
            return min(
                _seconds(lambda: subject.merger().run(subject.run, batch, subject.output_names)) for _ in range(3)
            )

        rounds = [(run(self._fixed, 1), run(freed, 1), run(freed, _TIMED_ROWS)) for _ in range(_ROUNDS)]
        fixed, alone, together = np.min(rounds, axis=0) + HOP_SECONDS
        return bool(alone <= _MOST_ALONE * fixed and together / _TIMED_ROWS <= _MOST_PER_ROW * fixed)


def _trial_rows(fixed: Subject, samples: Tensors) -> list[Tensors]:
    """Four requests of one row and one shape: the model's own samples, and generated data if it has fewer than two."""
    count = min([len(array) for array in samples.values()], default=0)
    own: list[Tensors] = [{name: array[at : at + 1] for name, array in samples.items()} for at in range(min(count, 4))]
    if count > 1:
        return (own * 2)[:4]
    specs = (
        [replace(spec, dims=own[0][spec.name].shape) for spec in fixed.inputs if spec.name in own[0]] if own else None
    )
    return [*own, *(trial_data.generate(specs or fixed.inputs, 1, _FREE_SIZE, seed) for seed in range(1 + count, 5))]


def _seconds(work: Callable[[], object]) -> float:
    began = time.thread_time()
    work()
    return time.thread_time() - began
