"""Ragged batches: inputs of any shapes are flattened and joined, and the model is told where each one lies."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from opweave.batching.merging import Merger, Run, Tensors, split_rows
from opweave.errors import InputError
from opweave.graph.types import Array, DType


def _counts(arrays: Sequence[Array]) -> Array:
    """Triton counts elements for each request, although it gives a shape for each row."""
    return np.array([array.size for array in arrays], np.int64)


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
    """An input that describes the input `source` of each request in the batch, in the way that `kind` names."""

    name: str
    kind: str
    dtype: DType
    source: str


@dataclass(frozen=True)
class BatchOutput:
    """A flat output, of which each request gets a piece."""

    name: str
    source: str
    dims: Sequence[int] | None
    """The shape of a piece. A free size, -1, is that of the same axis of the input `source`."""

    def shape_for(self, source: Array) -> tuple[int, ...]:
        if self.dims is None:
            return source.shape
        if -1 in self.dims[source.ndim :]:
            raise InputError(f"output '{self.name}' has a free size on an axis that '{self.source}' lacks")
        return tuple(source.shape[axis] if size < 0 else size for axis, size in enumerate(self.dims))


class RaggedMerger(Merger):
    def __init__(
        self,
        inputs: Sequence[str],
        ragged: Sequence[str],
        added: Sequence[BatchInput],
        scattered: Sequence[BatchOutput],
    ) -> None:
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
        flat = [(each, answers.pop(each.name).ravel()) for each in self._scattered if each.name in answers]
        parts = [dict(part) for part in split_rows(answers, batch)] if len(batch) > 1 else [answers]
        for output, array in flat:
            shapes = [output.shape_for(source) for source in columns[output.source]]
            *cuts, total = np.cumsum([math.prod(shape) for shape in shapes])
            if array.size != total:
                raise InputError(f"output '{output.name}' has {array.size} elements, and its dims need {total}")
            for part, piece, shape in zip(parts, np.split(array, cuts), shapes, strict=True):
                part[output.name] = piece.reshape(shape)
        return list(parts)
