"""TensorFlow's ops that read or write by index."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT32, table, tf
from opweave.families import indexing, segments, shapes, sizes
from opweave.families.calls import call, typed
from opweave.families.sizes import entries, single
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType
from opweave.kernels.indexing.rows import Combiner
from opweave.kernels.indexing.segments import Reduction

_REDUCTIONS: list[Reduction] = ["sum", "prod", "max", "min"]
_SCATTERS: dict[str, Combiner] = {
    "Update": "assign",
    "Add": "add",
    "Sub": "subtract",
    "Max": "maximum",
    "Min": "minimum",
}


def _sorted(reduction: Reduction) -> Callable[..., Value]:
    return lambda data, ids: segments.reduce(data, ids, None, reduction)


def _unsorted(reduction: Reduction) -> Callable[..., Value]:
    return lambda data, ids, count: segments.reduce(data, ids, single(count), reduction, drop_negative=True)


def _scattering(combiner: Combiner) -> Callable[..., Value]:
    return lambda x, indices, updates: segments.scatter_nd(x, indices, updates, combiner)


def _insertion_points(rows: Array, values: Array, *, side: Literal["left", "right"]) -> Array:
    points = [np.searchsorted(row, wanted, side) for row, wanted in zip(rows, values, strict=True)]
    return np.array(points, np.int64).reshape(values.shape)


def _searching(side: str) -> Callable[..., Value]:
    def lowering(rows: Value, values: Value, *, out_type: DType = INT32) -> Value:
        (points,) = call(_insertion_points, [rows, values], typed(np.int64, values.shape), rows="n, n -> n", side=side)
        return cast(points, out_type)

    return lowering


def _indexed(results: list[Value], dtype: DType) -> list[Value]:
    return [results[0], *(cast(indices, dtype) for indices in results[1:])]


table(
    {
        **{f"Segment{reduction.title()}": _sorted(reduction) for reduction in _REDUCTIONS},
        **{f"UnsortedSegment{reduction.title()}": _unsorted(reduction) for reduction in _REDUCTIONS},
        **{f"TensorScatter{name}": _scattering(combiner) for name, combiner in _SCATTERS.items()},
        "SegmentMean": _sorted("mean"),
        "ScatterNd": segments.scatter_into_zeros,
        "DynamicPartition": lambda data, ids, *, num_partitions: segments.partition(data, ids, num_partitions),
        "DynamicStitch ParallelDynamicStitch": lambda *inputs: segments.stitch(inputs),
        "Unique": lambda x, *, out_idx=INT32: _indexed(segments.unique(x, counted=False), out_idx),
        "UniqueWithCounts": lambda x, *, out_idx=INT32: _indexed(segments.unique(x, counted=True), out_idx),
        "Bincount": lambda x, size, weights: segments.bincount(x, single(size), weights, weights.dtype),
    },
    segments.RUNS,
)
table(
    {
        "ListDiff": lambda x, unwanted, *, out_idx=INT32: _indexed(segments.difference(x, unwanted), out_idx),
        "LowerBound": _searching("left"),
        "UpperBound": _searching("right"),
        "InTopKV2": lambda scores, targets, k: indexing.in_top_k(scores, targets, single(k)),
        "NthElement": lambda x, n, *, reverse=False: indexing.nth_element(x, single(n), reverse),
    },
    "numpy",
)
table(
    {
        "Gather": lambda data, indices: indexing.gather(data, indices, 0),
        "GatherNd": indexing.gather_nd,
        "XlaDynamicUpdateSlice": lambda x, update, starts: indexing.update_slice(x, update, entries(starts)),
        "MatrixDiag": indexing.diagonal_matrices,
        "MatrixDiagPart": indexing.diagonal_of,
        "MatrixSetDiag": indexing.with_diagonal,
        "Where": lambda condition: shapes.swap_last_axes(op.NonZero(cast(condition, bool))),
        "TopK": lambda x, *, k: _indexed(indexing.top_k(x, k), INT32),
        "TopKV2": lambda x, k, *, index_type=INT32: _indexed(indexing.top_k(x, single(k)), index_type),
    }
)


@tf()
def GatherV2(data: Value, indices: Value, axis: Value, *, batch_dims: int = 0) -> Value:
    batch_dims += indices.rank if batch_dims < 0 else 0
    if not batch_dims:
        return shapes.for_axis(data, single(axis), lambda x, axis: [indexing.gather(x, indices, axis)])[0]
    return indexing.gather(data, indices, sizes.fixed(single(axis), "axis"), batch_dims)


@tf()
def OneHot(indices: Value, depth: Value, on: Value, off: Value, *, axis: int = -1) -> Value:
    return indexing.one_hot(indices, single(depth), on, off, axis)


def _main_diagonal(offset: Value) -> None:
    if offset.const is None or offset.const.any():
        raise ValueError("it only takes the main diagonal")


@tf("MatrixDiagV2")
def MatrixDiagV3(diagonal: Value, offset: Value, rows: Value, columns: Value, filler: Value) -> Value:
    _main_diagonal(offset)
    side = sizes.extent(diagonal, -1)
    shape = [*sizes.extents(diagonal)[:-1], *(sizes.larger(single(size), side) for size in (rows, columns))]
    return indexing.with_diagonal(sizes.expand(filler, sizes.bounded(shape)), diagonal)


@tf("MatrixDiagPartV2")
def MatrixDiagPartV3(matrices: Value, offset: Value, filler: Value) -> Value:
    _main_diagonal(offset)
    return indexing.diagonal_of(matrices)


@tf("MatrixSetDiagV2")
def MatrixSetDiagV3(matrices: Value, diagonal: Value, offset: Value) -> Value:
    _main_diagonal(offset)
    return indexing.with_diagonal(matrices, diagonal)
