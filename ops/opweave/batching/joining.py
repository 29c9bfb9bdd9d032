"""Batches for a model with LoD companions: requests are joined sequence after sequence, with no padding."""

import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from opweave.analysis.proof import Axis
from opweave.batching import trial_data
from opweave.batching.merging import Merger, Run, Tensors
from opweave.graph.companions import companions
from opweave.graph.types import Array, TensorSpec
from opweave.kernels.sequential import lod

# The lengths of the sequences of each trial request. No two ways of counting them agree in all three.
_LENGTHS = ([3], [2, 4, 1], [5, 2])


def has_companions(specs: Sequence[TensorSpec]) -> bool:
    return any(companions([spec.name for spec in specs]).values())


class SequenceMerger(Merger):
    """Joins the rows of each input and the offsets of each level, and cuts the answers by their own offsets."""

    def __init__(
        self,
        inputs: Mapping[str, Sequence[str]],
        outputs: Mapping[str, Sequence[str]],
        counts: Mapping[str, Axis],
        equal: Sequence[Sequence[Axis]],
    ) -> None:
        """`counts` says what an output has one top-level sequence for, or one row if it has no LoD."""
        super().__init__(list(inputs), False, equal)
        self._levels, self._outputs, self._counts = inputs, outputs, counts
        self._units = Axis(next(itertools.chain(*inputs.values(), inputs)))
        self._names = {*inputs, *itertools.chain(*inputs.values())}

    def classify(self, inputs: Tensors) -> tuple[Hashable, int, int]:
        given = [[level in inputs for level in levels] for levels in self._levels.values()]
        whole = all(all(each) or each == [False] for each in given) and self._names.issuperset(inputs)
        if not (whole and all(array.ndim for array in inputs.values()) and self._is_as_proved(inputs)):
            return None, 1, 0
        return tuple(inputs[name].shape[1:] for name in self._levels), max(self._size(inputs, self._units), 1), 0

    def _size(self, inputs: Tensors, axis: Axis) -> int:
        if axis.tensor in self._levels:
            return len(inputs[axis.tensor])
        return len(inputs[axis.tensor]) - 1 if axis.tensor in inputs else 1

    def run(self, run: Run, batch: Sequence[Tensors], outputs: Sequence[str]) -> list[Tensors]:
        if len(batch) == 1:
            return [run(batch[0], outputs)]
        merged = {name: np.concatenate([inputs[name] for inputs in batch]) for name in self._levels}
        for name, levels in self._levels.items():
            # Each request is checked alone, since two faults can cancel out once they are joined.
            packed = (
                lod.from_companions(inputs[name], *map(inputs.get, levels), name=name, declared=True)
                for inputs in batch
            )
            merged.update(zip(levels, lod.unpack(lod.chained(*packed)), strict=True))
        wanted = {name: levels for name, levels in self._outputs.items() if {name, *levels} & set(outputs)}
        answers = run(merged, [*wanted, *itertools.chain(*wanted.values())])
        parts: list[dict[str, Array]] = [{} for _ in batch]
        for name, levels in wanted.items():
            edges = lod.from_lengths([self._size(inputs, self._counts[name]) for inputs in batch])
            for level in levels:
                offsets = answers[level]
                lod.check(edges, len(offsets) - 1, level, "sequences")
                for part, (start, end) in zip(parts, itertools.pairwise(edges), strict=True):
                    part[level] = offsets[start : end + 1] - offsets[start]
                edges = offsets[edges]
            for part, rows in zip(parts, np.split(answers[name], edges[1:-1]), strict=True):
                part[name] = rows
            lod.check(edges, len(answers[name]), name)
        return list(parts)

    def trial_requests(self, specs: Sequence[TensorSpec], size: int) -> list[Tensors]:
        """Unlike requests, with `size` on their other free axes. The first relies on the default of one sequence."""
        tokens = {Axis(name) for name, levels in self._levels.items() if levels}
        tokens.update(*(axes for axes in self._equal if not tokens.isdisjoint(axes)))
        tops = {Axis(levels[0]) for levels in self._levels.values() if len(levels) > 1}
        tops.update(*(axes for axes in self._equal if not tops.isdisjoint(axes)))
        requests: list[Tensors] = []
        for seed, lengths in enumerate(_LENGTHS, 1):
            request: dict[str, Array] = {}
            for index, spec in enumerate(spec for spec in specs if spec.name in self._levels):
                levels = self._levels[spec.name]
                rows = sum(lengths) if Axis(spec.name) in tokens else 1 if Axis(spec.name) in tops else len(lengths)
                request |= trial_data.generate_inputs([spec], rows, size, seed + 6 * index)
                if len(levels) > 1 or (levels and len(lengths) > 1):
                    request |= dict.fromkeys(levels, np.array([0, len(lengths)]))
                    request |= dict.fromkeys(levels[:-2], np.array([0, 1])) | {levels[-1]: lod.from_lengths(lengths)}
            requests.append(request)
        return requests
