"""Ragged batches: inputs of any shapes are flattened and joined, and the model is told where each one lies."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.batching.merging import Merger, Run, Tensors, split_rows
from opweave.errors import InputError
from opweave.graph.types import Array, DType


def _counts(arrays: Sequence[Array]) -> Array:
    return np.asarray(_shapes(arrays).prod(axis=1))


def _shapes(arrays: Sequence[Array]) -> Array:
    return np.array([array.shape[1:] for array in arrays for _ in array], np.int64).reshape(-1, arrays[0].ndim - 1)


DESCRIPTIONS: dict[str, Callable[[Sequence[Array]], Array]] = {
    "BATCH_ELEMENT_COUNT": _counts,
    "BATCH_ACCUMULATED_ELEMENT_COUNT": lambda arrays: _counts(arrays).cumsum(),
    "BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO": lambda arrays: np.append(0, _counts(arrays).cumsum()),
    "BATCH_MAX_ELEMENT_COUNT_AS_SHAPE": lambda arrays: np.zeros(_counts(arrays).max(initial=0)),
    "BATCH_ITEM_SHAPE": _shapes,
    "BATCH_ITEM_SHAPE_FLATTEN": lambda arrays: _shapes(arrays).ravel(),
}


@dataclass(frozen=True)
class BatchInput:
    name: str
    kind: str
    dtype: DType
    source: str


class RaggedMerger(Merger):
    def __init__(
        self, inputs: Sequence[str], ragged: Sequence[str], added: Sequence[BatchInput], scattered: Mapping[str, str]
    ) -> None:
        """`scattered` gives, for each flat output, the input whose shape it takes."""
        super().__init__([name for name in inputs if name not in ragged], uniform=False)
        self._ragged, self._added, self._scattered = ragged, added, scattered

    def classify(self, inputs: Tensors) -> tuple[Hashable, int, int]:
        group, rows, _ = super().classify(inputs)
        return None if group is None else (group, frozenset(inputs)), rows, 0

    def run(self, run: Run, batch: Sequence[Tensors], outputs: Sequence[str]) -> list[Tensors]:
        columns = {name: [inputs[name] for inputs in batch] for name in batch[0]}
        merged = {name: np.concatenate(arrays, None if name in self._ragged else 0) for name, arrays in columns.items()}
        merged |= {each.name: DESCRIPTIONS[each.kind](columns[each.source]).astype(each.dtype) for each in self._added}
        answers = dict(run(merged, outputs))
        flat = {name: answers.pop(name).ravel() for name in self._scattered if name in answers}
        parts = [dict(part) for part in split_rows(answers, batch)] if len(batch) > 1 else [answers]
        for name, array in flat.items():
            sources = columns[self._scattered[name]]
            *cuts, total = np.cumsum([source.size for source in sources])
            if array.size != total:
                raise InputError(f"output '{name}' has {array.size} elements for {total} of '{self._scattered[name]}'")
            for part, piece, source in zip(parts, np.split(array, cuts), sources, strict=True):
                part[name] = piece.reshape(source.shape)
        return list(parts)
