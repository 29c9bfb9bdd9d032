"""Scatters, segment reductions, partitions and sets, as kernels.

`indexing` says some of these in standard ONNX, which can be exported and is several times slower.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.families.sizes import Size
from opweave.graph.ir import Runs, Value
from opweave.kernels.extension import HAS_C
from opweave.kernels.indexing import segments
from opweave.kernels.indexing.rows import Combiner
from opweave.kernels.indexing.segments import Reduction

RUNS: Runs = "c" if HAS_C else "numpy"
_call = partial(call, runs=RUNS, mixes_rows=True)


def _slices(data: Value, ids: Value, count: Size | None = None) -> Value:
    """The type of any number of the slices of `data` that one id stands for."""
    return typed(data.dtype, None if data.shape is None or ids.shape is None else [count, *data.shape[ids.rank :]])


def scatter(x: Value, indices: Value, updates: Value, combiner: Combiner) -> Value:
    """`x` with the updates folded into the slices of its first axis."""
    return _call(segments.scatter, [x, indices, updates], x, combiner=combiner)[0]


def scatter_nd(x: Value, indices: Value, updates: Value, combiner: Combiner) -> Value:
    """`scatter` for coordinates along the last axis of `indices`."""
    return _call(segments.scatter_nd, [x, indices, updates], x, combiner=combiner)[0]


def scatter_into_zeros(indices: Value, updates: Value, shape: Value) -> Value:
    return _call(segments.scatter_into_zeros, [indices, updates, shape], typed(updates.dtype, sizes.listed(shape)))[0]


def reduce(data: Value, ids: Value, count: Size | None, reduction: Reduction, drop_negative: bool = False) -> Value:
    """Reduce the slices of `data` that share a segment id. Without a count of segments, the ids must be sorted."""
    inputs = [data, ids, None if count is None else sizes.scalar(data, count)]
    result = _slices(data, ids, count)
    return _call(segments.segment_reduce, inputs, result, reduction=reduction, drop_negative=drop_negative)[0]


def partition(data: Value, ids: Value, count: int) -> list[Value]:
    return _call(segments.partition, [data, ids], *[_slices(data, ids)] * count, count=count)


def stitch(inputs: Sequence[Value]) -> Value:
    """TensorFlow's DynamicStitch. The inputs are tensors of indices, and then as many tensors of data."""
    if not inputs or len(inputs) % 2:
        raise TypeError(f"it has {len(inputs)} inputs, and needs indices and data in pairs")
    return _call(segments.stitch, inputs, _slices(inputs[len(inputs) // 2], inputs[0]))[0]


def unique(x: Value, counted: bool) -> list[Value]:
    """The distinct values in order of first appearance, each element's place among them, and perhaps their counts."""
    places = typed(np.int64, x.shape if x.shape is not None and x.rank == 1 else [None])
    counts = [typed(np.int64, [None])] * counted
    return _call(segments.unique, [x], typed(x.dtype, [None]), places, *counts, counted=counted)


def difference(x: Value, unwanted: Value) -> list[Value]:
    """The elements that are not among the unwanted, and their int64 indices."""
    return call(segments.difference, [x, unwanted], typed(x.dtype, [None]), typed(np.int64, [None]), mixes_rows=True)


def bincount(x: Value, length: Size, weights: Value | None, dtype: Any) -> Value:
    return _call(segments.bincount, [x, sizes.scalar(x, length), weights], typed(dtype, [length]), dtype=dtype)[0]
