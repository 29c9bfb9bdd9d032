"""Batches for a model with LoD companions: requests are joined sequence after sequence, with no padding."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from opweave.batching import trial, trial_data
from opweave.batching.merging import Merger, Run, Tensors
from opweave.graph.types import Array, TensorSpec
from opweave.kernels.sequential import lod

# The lengths of the sequences of each trial request. No two ways of counting them agree in all three.
_LENGTHS = ([3], [2, 4, 1], [5, 2])
_FREE_SIZE = 32
# A tagger may give every sequence of the ids 0 and 1 the same tags, so more ids are tried first.
_VOCABULARIES = (1000, 10, 2)


def companions(specs: Sequence[TensorSpec]) -> dict[str, list[str]]:
    """Each tensor that is not itself a companion, with the names of its levels."""
    names = {spec.name for spec in specs}
    found = {
        spec.name: list(
            itertools.takewhile(names.__contains__, (lod.companion_name(spec.name, n) for n in itertools.count()))
        )
        for spec in specs
    }
    return {name: levels for name, levels in found.items() if not any(name in each for each in found.values())}


def has_companions(subject: trial.Subject) -> bool:
    return any(levels for side in (subject.inputs, subject.outputs) for levels in companions(side).values())


@dataclass(frozen=True)
class _Count:
    """A way to count a request: the sequences at one level of an input, or its rows."""

    tensor: str
    level: str | None

    def of(self, tensors: Tensors) -> int:
        if self.level is None:
            return len(tensors[self.tensor])
        return len(tensors[self.level]) - 1 if self.level in tensors else 1


class SequenceMerger(Merger):
    def __init__(
        self, inputs: Mapping[str, list[str]], outputs: Mapping[str, list[str]], counts: Mapping[str, _Count]
    ) -> None:
        """`counts` says what an output has one top-level sequence for, or one row if it has no LoD."""
        super().__init__(list(inputs), uniform=False)
        self._levels, self._outputs, self._counts = inputs, outputs, counts
        self._units = next(_counts(inputs))
        self._names = {*inputs, *itertools.chain(*inputs.values())}

    def classify(self, inputs: Tensors) -> tuple[Hashable, int, int]:
        given = [[level in inputs for level in levels] for levels in self._levels.values()]
        whole = all(all(each) or each == [False] for each in given) and self._names.issuperset(inputs)
        if not whole or not all(array.ndim and len(array) for array in inputs.values()):
            return None, 1, 0
        return tuple(inputs[name].shape[1:] for name in self._levels), max(self._units.of(inputs), 1), 0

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
        # Likewise for inputs that must have equally many sequences or rows: in a batch only their sums are compared.
        self._check_proportions(batch)
        wanted = {name: levels for name, levels in self._outputs.items() if {name, *levels} & set(outputs)}
        answers = run(merged, [*wanted, *itertools.chain(*wanted.values())])
        parts: list[dict[str, Array]] = [{} for _ in batch]
        for name, levels in wanted.items():
            edges = lod.from_lengths([self._counts[name].of(inputs) for inputs in batch])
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

    def _check_proportions(self, batch: Sequence[Tensors]) -> None:
        counted = {tuple(count.of(inputs) for inputs in batch) for count in _counts(self._levels)}
        if len(self._levels) > 1 and len(set(map(sum, counted))) < len(counted):
            raise ValueError("two inputs agree in size as a batch, and not in each request")


def _counts(inputs: Mapping[str, list[str]]) -> Iterator[_Count]:
    yield from (_Count(name, level) for name, levels in inputs.items() for level in levels)
    yield from (_Count(name, None) for name in inputs)


def _requests(
    specs: Sequence[TensorSpec], inputs: Mapping[str, list[str]], by_token: bool, words: int
) -> list[Tensors]:
    """An input with no LoD has a row for each sequence, or for each token. The first request relies on the default."""
    requests: list[Tensors] = []
    for seed, lengths in enumerate(_LENGTHS, 1):
        request: dict[str, Array] = {}
        for index, spec in enumerate(spec for spec in specs if spec.name in inputs):
            levels = inputs[spec.name]
            rows = sum(lengths) if levels or by_token else len(lengths)
            request |= trial_data.generate([spec], rows, _FREE_SIZE, seed + 6 * index)
            if levels and spec.dtype == np.int64:
                request[spec.name] = np.random.default_rng(seed + 6 * index).integers(
                    0, words, request[spec.name].shape
                )
            if len(levels) > 1 or (levels and len(lengths) > 1):
                request |= dict.fromkeys(levels, np.array([0, len(lengths)])) | {levels[-1]: lod.from_lengths(lengths)}
                request |= dict.fromkeys(levels[:-2], np.array([0, 1]))
        requests.append(request)
    return requests


def _tried(
    subject: trial.Subject, inputs: Mapping[str, list[str]], requests: list[Tensors], answers: list[Tensors]
) -> trial.Verdict:
    outputs, counts = companions(subject.outputs), {}
    for name, levels in outputs.items():
        made = [_Count(name, levels[0] if levels else None).of(a) if a[name].ndim else -1 for a in answers]
        fitting = (count for count in _counts(inputs) if list(map(count.of, requests)) == made)
        if (count := next(fitting, None)) is None:
            raise trial.Unequal(f"output '{name}' does not follow the sequences or the rows of an input")
        counts[name] = count
    if not trial.rows_differ([{name: answer[name] for name in outputs} for answer in answers]):
        raise trial.Unequal("its answers to the trial sequences are all alike, which shows nothing")
    merger = SequenceMerger(inputs, outputs, counts)
    trial.compare(subject, merger, requests, answers)
    data = replace(subject, inputs=[spec for spec in subject.inputs if spec.name in inputs])
    trial.compare_larger_integers(data, merger, requests)
    return trial.Verdict(merger, "joined and solo sequences give the same answers")


def judge(subject: trial.Subject) -> trial.Verdict:
    inputs = companions(subject.inputs)
    if reason := trial.obstacle(replace(subject, outputs=())):
        return trial.Verdict(None, reason)
    if subject.mixes_rows:
        return trial.Verdict(None, f"{subject.mixes_rows} mixes rows")
    if any(spec.shape is None for spec in subject.inputs):
        return trial.Verdict(None, "an input has no fixed rank; `dims` in config.pbtxt would give it one")
    # A `.nb` file does not say how many levels it has, so more than one is tried only if the model rejects one.
    reason = ""
    for depth in 1, None:
        for by_token, words in itertools.product((False, True), _VOCABULARIES):
            kept = {name: levels[:depth] for name, levels in inputs.items()}
            requests = _requests(subject.inputs, kept, by_token, words)
            try:
                answers = trial.each_alone(subject, requests)
            except trial.Unequal as rejected:
                reason = str(rejected)
                continue
            try:
                return _tried(subject, kept, requests, answers)
            except trial.Unequal as unequal:
                return trial.Verdict(None, str(unequal))
    return trial.Verdict(None, reason)
