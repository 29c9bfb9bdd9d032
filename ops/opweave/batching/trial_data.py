"""Inputs for trying a model at load."""

from collections.abc import Sequence

import numpy as np

from opweave.analysis import proof
from opweave.batching.merging import Padding, Tensors
from opweave.graph.types import Array, TensorSpec

_WORDS = np.array(["a", "b", "0", "1", "one word", "two more words"], object)


def is_mask(spec: TensorSpec) -> bool:
    return proof.is_mask(spec.name, len(spec.dims or ()))


def generate_inputs(specs: Sequence[TensorSpec], rows: int, size: int, seed: int) -> dict[str, Array]:
    """Random inputs with `rows` on a free first axis and `size` on the other free axes. Integers are 0 and 1.

    Odd seeds give positive floats, which more ops accept, and each seed has its own scale.
    """
    rng, inputs = np.random.default_rng(seed), {}
    for spec in specs:
        assert spec.shape is not None and spec.dtype is not None
        shape = [n if n is not None else size if axis else rows for axis, n in enumerate(spec.shape)]
        if is_mask(spec):
            array: Array = np.ones(shape)
        elif spec.dtype.kind == "O":
            array = rng.choice(_WORDS, shape)
        elif spec.quantization and spec.dtype.itemsize == 1:
            array = rng.integers(0, 256, shape)
        elif spec.dtype.kind in "biu":
            array = rng.integers(0, 2, shape)
        else:
            array = (rng.uniform(0.1, 1, shape) if seed % 2 else rng.standard_normal(shape)) * (1 + seed % 3)
        inputs[spec.name] = np.asarray(array).astype(spec.dtype)
    return inputs


def unlike_rows(samples: Tensors, rows: Sequence[int]) -> list[Tensors]:
    """Requests of so many rows each from a model's own sample data, if that has at least two different rows."""
    counts = {len(array) if array.ndim else 0 for array in samples.values()}
    if len(counts) != 1 or all((array == array[:1]).all() for array in samples.values()):
        return []
    picks = np.split(np.arange(sum(rows)) % counts.pop(), np.cumsum(rows)[:-1])
    return [{name: array[pick] for name, array in samples.items()} for pick in picks]


def shortened(inputs: Tensors, padding: Padding, by: int, hidden: int) -> Tensors:
    """A request that is `by` positions shorter, and whose mask hides `hidden` more."""
    length = max(1, inputs[padding.mask].shape[1] - by)
    short = dict(inputs)
    for name, axes in padding.inputs.items():
        for axis in axes:
            short[name] = short[name].take(range(length), axis)
    short[padding.mask][:, max(1, length - hidden) :] = 0
    return short
