"""A model whose file does not give the ranks of its inputs is lowered for the ranks that each call brings."""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from opweave.analysis.traits import Traits
from opweave.errors import InputError, ModelError
from opweave.formats import SourceModel
from opweave.model import MissingOpsError, Model

_LIKELY_RANKS = (4, 2, 3, 1, 5)
_MOST_GUESSES = 125
_MOST_KEPT = 4


class _ByRanks:
    """Runs a call on the model that was lowered for its ranks, and keeps the latest few of those."""

    def __init__(self, source: SourceModel, load: Callable[[SourceModel], Model]) -> None:
        self.unranked = [value for value in source.graph.inputs if value.shape is None and value.dtype is not None]
        self._source, self._load, self._lock = source, load, threading.Lock()
        self._models: dict[tuple[int, ...], Model] = {}

    def model(self, ranks: tuple[int, ...]) -> Model:
        with self._lock:
            if ranks not in self._models:
                for value, rank in zip(self.unranked, ranks, strict=True):
                    value.shape = (None,) * rank
                self._models[ranks] = self._load(self._source)
                if len(self._models) > _MOST_KEPT:
                    del self._models[next(iter(self._models))]
            return self._models[ranks]

    def __call__(self, outputs: Sequence[str], feeds: Mapping[str, Any]) -> Sequence[Any]:
        ranks = tuple(feeds[value.name].ndim for value in self.unranked)
        try:
            model = self.model(ranks)
        except ModelError as error:
            raise InputError(f"the model cannot run on inputs of rank {list(ranks)}: {error}") from error
        return list(model.run_checked(feeds, outputs).values())


def load_for_any_ranks(source: SourceModel, load: Callable[[SourceModel], Model]) -> Model:
    """The first ranks that lower show that the model is sound, and give the types of its outputs."""
    run, failures = _ByRanks(source, load), []
    for ranks in itertools.islice(itertools.product(_LIKELY_RANKS, repeat=len(run.unranked)), _MOST_GUESSES):
        try:
            report = run.model(ranks).report
        except MissingOpsError:
            raise
        except ModelError as error:
            failures.append(error)
            continue
        free = {value.name for value in run.unranked}
        inputs = [replace(spec, dims=None) if spec.name in free else spec for spec in report.inputs]
        outputs = [replace(spec, dims=None) for spec in report.outputs]
        # What was found for the guessed ranks need not hold for a request's.
        return Model(run, replace(report, inputs=inputs, outputs=outputs, traits=Traits()))
    raise failures[0]
