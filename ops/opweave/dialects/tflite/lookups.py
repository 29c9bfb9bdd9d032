"""TFLite's embeddings, hash tables and hashing."""

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.builder.registry import tensor
from opweave.dialects.tflite.options import tflite
from opweave.families import indexing, lookup, sizes
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array
from opweave.kernels.indexing.hashing import projected_bits
from opweave.kernels.indexing.lookup import Index


@tflite.lowering(quantized="stored")
def EMBEDDING_LOOKUP(ids: Value, table: Value, *, site: Site) -> Value:
    rows = indexing.gather(table, ids, axis=0)
    if table.quantization is None or site.result.dtype == table.dtype:
        return rows
    # The table stays small, and only the rows that are read become floats. They are symmetric int8, even as uint8.
    scale = table.builder.constant(table.quantization.scale)
    return cast(cast(rows, np.int8), np.float32) * (op.Gather(scale, ids) if table.quantization.axes == [0] else scale)


@tflite.lowering
def EMBEDDING_LOOKUP_SPARSE(
    ids: Value, indices: Value, dense_shape: Value, weights: Value, table: Value, *, combiner: str
) -> Value:
    bags, row = sizes.entries(dense_shape)[:-1], sizes.extents(table)[1:]
    # Checked before they are multiplied, since the product could wrap around.
    bags = sizes.bounded([*bags, *row])[: len(bags)]
    count = sizes.product(bags)
    bag_of = indexing.flat_indices(op.Slice(indices, [0], [-1], [1]), bags) if bags else ids * 0
    weights = op.Reshape(weights, [-1, *[1] * (table.rank - 1)])
    totals = indexing.segment_reduce(indexing.gather(table, ids, axis=0) * weights, bag_of, count, "add")
    if combiner != "SUM":
        summed = indexing.segment_reduce(weights if combiner == "MEAN" else weights * weights, bag_of, count, "add")
        empty = op.Equal(indexing.segment_reduce(weights * 0 + 1, bag_of, count, "add"), 0)
        totals = totals / op.Where(empty, 1, summed if combiner == "MEAN" else op.Sqrt(summed))
    return sizes.reshape(totals, [*bags, *row])


def _count_keys(keys: Array) -> Array:
    return np.array([len(Index(keys))], np.int64)


@tflite.lowering(quantized="kept", runs="numpy")
def HASHTABLE_LOOKUP(queries: Value, keys: Value, values: Value) -> list[Value]:
    return lookup.rows_by_key(queries, keys, values)


@tflite.lowering(runs="numpy")
def HASHTABLE_FIND(keys: Value, values: Value, queries: Value, default: Value) -> Value:
    # The position -1 of a miss picks the last value.
    listed = op.Concat(op.Reshape(values, [-1]), op.Slice(op.Reshape(default, [-1]), [0], [1]), axis=0)
    return op.Gather(listed, lookup.positions(keys, queries))


@tflite.lowering
def HASHTABLE_SIZE(keys: Value | None = None, _values: Value | None = None) -> Value | Array:
    if keys is None:
        return np.zeros(1, np.int64)
    return keys.builder.call(Kernel(_count_keys), [keys], {}, [Value(np.dtype(np.int64), (1,))])[0]


@tflite.kernel(returns=tensor(np.int32, rank=1), quantized="stored", mixes_rows=True)
def LSH_PROJECTION(seeds: Array, items: Array, weights: Array | None = None, *, type: str) -> Array:
    if seeds.ndim != 2 or seeds.shape[1] > 32 or items.dtype.kind == "O" or type == "UNKNOWN":
        raise ValueError("it needs a type, numbers to hash, and a matrix of seeds with at most 32 in a row")
    bits, (count, width) = projected_bits(seeds, items, weights), seeds.shape
    buckets: Array = bits @ (1 << np.arange(width)[::-1]) + (np.arange(count) << width)
    return (buckets if type == "SPARSE" else bits.ravel()).astype(np.int32)
