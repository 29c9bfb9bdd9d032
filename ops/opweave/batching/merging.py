"""How requests become one batch, and how its answers go back to each."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweave.analysis.proof import MOST_GIVEN, Axis
from opweave.graph.types import Array

Tensors: TypeAlias = Mapping[str, Array]
Run: TypeAlias = Callable[[Tensors, Sequence[str]], Tensors]
"""A model: its inputs and the names of the outputs to compute, to those outputs."""
_PADDED = "padded"


@dataclass(frozen=True)
class Padding:
    """The axes that have the mask's length. They are padded with zeros, and trimmed again."""

    mask: str
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Mapping[str, tuple[int, ...]]
    lengths_input: str | None = None
    """Tells a packed model what is our padding. The mask cannot: a client's own padded tokens need their answers."""

    def length(self, inputs: Tensors) -> int:
        """The request's length, or 0 if it cannot be padded: each row's mask must be ones and then zeros."""
        mask = inputs[self.mask]
        length: int = mask.shape[1]
        ones = mask == 1
        if ones.all():
            return length
        ordered = ones[:, 0].all() and (ones[:, :-1] >= ones[:, 1:]).all()
        return length if ordered and (ones | (mask == 0)).all() else 0


class Merger:
    """Joins requests along their first axis."""

    def __init__(
        self,
        inputs: Sequence[str],
        uniform: bool,
        equal: Sequence[Sequence[Axis]] = (),
        padding: Padding | None = None,
        bounded: Sequence[str] = (),
        weights: Sequence[str] = (),
    ) -> None:
        """`uniform` says that the inputs have no other free axis, so that any two requests fit together.

        The proof took the axes in `equal` to have one size, the floats of the inputs in `bounded` to be ordinary, and
        the inputs in `weights` to be left out. Any other request runs alone.
        """
        self._inputs, self._uniform, self._equal, self.padding = inputs, uniform, equal, padding
        self._bounded, self._weights = bounded, weights

    def classify(self, inputs: Tensors) -> tuple[Hashable, int, int]:
        """A request's group, rows and padded length. Its group is None if it has to run alone."""
        rows = -1
        for array in inputs.values():
            if not array.ndim or (rows != len(array) and rows != -1):
                sizes = [len(each) for each in inputs.values() if each.ndim]
                return None, max(sizes, default=1) if all(sizes) else 0, 0
            rows = len(array)
        if rows < 1:
            return None, abs(rows), 0
        if self._uniform and not (self._equal or self._bounded):
            return (), rows, 0
        if not self._is_as_proved(inputs):
            return None, rows, 0
        length = self.padding.length(inputs) if self.padding else 0
        padded = self.padding.inputs if self.padding and length else {}
        shapes = (
            (name, _with_sizes(inputs[name].shape, padded.get(name, ()), _PADDED)[1:])
            for name in self._inputs
            if name in inputs
        )
        return tuple(shapes), rows, length

    def _is_as_proved(self, inputs: Tensors) -> bool:
        sizes = ({self._size(inputs, axis) for axis in axes} for axes in self._equal)
        if not (all(array.size for array in inputs.values()) and all(len(each) == 1 for each in sizes)):
            return False
        return inputs.keys().isdisjoint(self._weights) and all(_is_ordinary(inputs[name]) for name in self._bounded)

    def _size(self, inputs: Tensors, axis: Axis) -> int:
        return int(inputs[axis.tensor].shape[axis.axis])

    def run(self, run: Run, batch: Sequence[Tensors], outputs: Sequence[str]) -> list[Tensors]:
        """Each request's answers, from one run. The requests must be of one group."""
        if len(batch) == 1:
            return [run(batch[0], outputs)]
        padding = self.padding
        lengths = [inputs[padding.mask].shape[1] for inputs in batch] if padding else []
        if padding and min(lengths) != max(lengths):
            return self._run_padded(run, batch, outputs, padding, lengths)
        merged = {name: np.concatenate([inputs[name] for inputs in batch]) for name in batch[0]}
        return split_rows(run(merged, outputs), batch)

    def _run_padded(
        self, run: Run, batch: Sequence[Tensors], outputs: Sequence[str], padding: Padding, lengths: list[int]
    ) -> list[Tensors]:
        longest = max(lengths)
        merged = {
            name: _stacked([inputs[name] for inputs in batch], padding.inputs.get(name, ()), longest)
            for name in batch[0]
        }
        if padding.lengths_input:
            rows = [len(inputs[padding.mask]) for inputs in batch]
            merged[padding.lengths_input] = np.repeat(np.array(lengths, np.int64), rows)
        answers = run(merged, outputs)
        for name, array in answers.items():
            if any(array.shape[axis] != longest for axis in padding.outputs.get(name, ())):
                raise ValueError(f"output '{name}' does not have the padded length")
        return [
            {name: array[_leading(array, padding.outputs.get(name, ()), length)] for name, array in part.items()}
            for part, length in zip(split_rows(answers, batch), lengths, strict=True)
        ]


def _is_ordinary(array: Array) -> bool:
    """NaN fails both comparisons."""
    return float(array.min()) >= -MOST_GIVEN and float(array.max()) <= MOST_GIVEN


def split_rows(answers: Tensors, batch: Sequence[Tensors]) -> list[Tensors]:
    first, parts, start = next(iter(batch[0])), [], 0
    for inputs in batch:
        end = start + len(inputs[first])
        part = {}
        for name, array in answers.items():
            part[name] = array[start:end]
        parts.append(part)
        start = end
    for name, array in answers.items():
        if len(array) != start:
            raise ValueError(f"output '{name}' has {len(array)} rows for {start} rows of input")
    return list(parts)


def _stacked(arrays: Sequence[Array], axes: Sequence[int], length: int) -> Array:
    shape = (sum(map(len, arrays)), *_with_sizes(arrays[0].shape, axes, length)[1:])
    stacked, start = np.zeros(shape, arrays[0].dtype), 0
    for array in arrays:
        stacked[start:][tuple(map(slice, array.shape))] = array
        start += len(array)
    return stacked


def _leading(array: Array, axes: Sequence[int], length: int) -> tuple[slice, ...]:
    return tuple(map(slice, _with_sizes(array.shape, axes, length)))


def _with_sizes(shape: tuple[int, ...], axes: Sequence[int], size: Any) -> tuple[Any, ...]:
    return tuple(size if axis in axes else old for axis, old in enumerate(shape)) if axes else shape
