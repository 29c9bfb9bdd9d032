"""TFLite's ops that read or write by index."""

from collections.abc import Callable

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.dialects.tflite.options import tflite
from opweave.families import indexing, shapes, sizes
from opweave.families.sizes import entries, single
from opweave.graph.ir import Value


@tflite.lowering(quantized="kept")
def GATHER(data: Value, indices: Value, *, axis: int, batch_dims: int) -> Value:
    return indexing.gather(data, indices, axis, batch_dims + indices.rank if batch_dims < 0 else batch_dims)


@tflite.lowering(quantized="kept")
def GATHER_ND(data: Value, indices: Value) -> Value:
    return indexing.gather_nd(data, indices)


@tflite.lowering(quantized="kept")
def SCATTER_ND(indices: Value, updates: Value, shape: Value) -> Value:
    summable = cast(updates, np.int32) if updates.dtype == bool else updates
    return cast(indexing.scatter_nd(indices, summable, entries(shape), 0, "add"), updates.dtype)


@tflite.lowering(quantized="kept")
def SPARSE_TO_DENSE(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    return indexing.sparse_to_dense(indices, shape, values, default)


@tflite.lowering(quantized="kept")
def DYNAMIC_UPDATE_SLICE(x: Value, update: Value, starts: Value) -> Value:
    return indexing.update_slice(x, update, entries(starts))


@tflite.lowering
def SEGMENT_SUM(data: Value, ids: Value) -> Value:
    return indexing.segment_reduce(data, ids, single(indexing.sorted_segment_count(ids)), "add")


def _unsorted(combiner: indexing.Combiner) -> Callable[..., Value]:
    return lambda data, ids, count: indexing.segment_reduce(data, ids, single(count), combiner)


_COMBINERS: dict[str, indexing.Combiner] = {"SUM": "add", "PROD": "mul", "MAX": "max", "MIN": "min"}
tflite.lowerings({f"UNSORTED_SEGMENT_{name}": _unsorted(combiner) for name, combiner in _COMBINERS.items()})


@tflite.lowering(quantized="kept")
def ONE_HOT(indices: Value, depth: Value, on: Value, off: Value, *, axis: int) -> Value:
    return indexing.one_hot(indices, single(depth), sizes.reshape(on, []), sizes.reshape(off, []), axis)


@tflite.lowering(quantized="kept")
def MATRIX_DIAG(diagonal: Value) -> Value:
    return indexing.diagonal_matrices(diagonal)


@tflite.lowering(quantized="kept")
def MATRIX_SET_DIAG(matrices: Value, diagonal: Value) -> Value:
    return indexing.with_diagonal(matrices, diagonal)


@tflite.lowering(quantized="stored")
def WHERE(condition: Value) -> Value:
    return shapes.swap_last_axes(op.NonZero(cast(condition, bool)))


@tflite.lowering(quantized="stored")
def UNIQUE(x: Value, *, site: Site) -> list[Value]:
    values, places = indexing.unique(x)
    return [values, cast(places, _second_type(site))]


@tflite.lowering(quantized="stored")
def TOPK_V2(x: Value, k: Value, *, site: Site) -> list[Value]:
    values, places = indexing.top_k(x, single(k))
    return [values, cast(places, _second_type(site))]


def _second_type(site: Site) -> object:
    return (site.results[1] or Value(np.dtype(np.int32))).dtype
