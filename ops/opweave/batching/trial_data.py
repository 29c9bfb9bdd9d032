"""Inputs for trying a model at load."""

from collections.abc import Iterator, Sequence

import numpy as np

from opweave.analysis import traits
from opweave.batching.merging import Padding, Tensors
from opweave.graph.types import Array, TensorSpec

_WORDS = np.array(["a", "b", "0", "1", "one word", "two more words"], object)


def is_mask(spec: TensorSpec) -> bool:
    return traits.is_mask(spec.name, len(spec.dims or ()))


def generate(specs: Sequence[TensorSpec], rows: int, size: int, seed: int) -> dict[str, Array]:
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


def outliers(specs: Sequence[TensorSpec], request: Tensors) -> Iterator[Tensors]:
    """The request with far larger floats and a mask that hides all but one position. Then with larger integers."""
    masks = {spec.name for spec in specs if is_mask(spec)}
    kinds = {name: "mask" if name in masks else array.dtype.kind for name, array in request.items()}
    with np.errstate(over="ignore"):
        floats = {name: request[name] * 1000 for name in request if kinds[name] == "f"}
    hidden = {name: request[name] * (np.arange(request[name].shape[1]) == 0) for name in request.keys() & masks}
    integers = {name: np.full_like(request[name], 101) for name in request if kinds[name] in ("i", "u")}
    return ({**request, **changed} for changed in (floats | hidden, integers) if changed)


def unlike_rows(samples: Tensors) -> list[Tensors]:
    """Requests of one or two rows from a model's own sample data, if that has at least two different rows."""
    counts = {len(array) if array.ndim else 0 for array in samples.values()}
    if len(counts) != 1 or all((array == array[:1]).all() for array in samples.values()):
        return []
    count = counts.pop()
    spans = [(0, 1), (1, 3), (count - 1, count)]
    return [{name: array[start:end] for name, array in samples.items()} for start, end in spans]


def shortened(inputs: Tensors, padding: Padding, by: int, hidden: int) -> Tensors:
    """A request that is `by` positions shorter, and whose mask hides `hidden` more."""
    length = max(1, inputs[padding.mask].shape[1] - by)
    short = dict(inputs)
    for name, axes in padding.inputs.items():
        for axis in axes:
            short[name] = short[name].take(range(length), axis)
    short[padding.mask][:, max(1, length - hidden) :] = 0
    return short
