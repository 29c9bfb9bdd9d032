"""ovxlib's gathers, scatters, lookups and hashing."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, multi_op, op
from opweave.builder.quantization import dequantize
from opweave.dialects.ovx.conventions import (
    Definer,
    Enum,
    alike,
    choice,
    fixed_shape,
    in_own_types,
    moving,
    numpy_axis,
    ovx,
    real,
    whole,
)
from opweave.families import indexing, lookup, shapes, sizes
from opweave.families.calls import call
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array
from opweave.kernels.indexing.hashing import projected_bits
from opweave.kernels.numeric import random


def _combiner(reduction: Enum) -> Any:
    return choice(reduction, "VSI_NN_REDUCTION_TYPE_", "NONE ADD MUL MAX MIN").lower()


@moving
def GATHER(x: Value, indices: Value, *, axis: int = 0, batch_dims: int = 0) -> Value:
    at = numpy_axis(x.rank, axis)
    return indexing.gather(x, whole(indices), at, batch_dims) if batch_dims else op.Gather(x, whole(indices), axis=at)


@moving
def GATHER_ELEMENTS(x: Value, indices: Value, *, axis: int = 0) -> Value:
    return op.GatherElements(x, whole(indices), axis=numpy_axis(x.rank, axis))


@moving
def GATHER_ND(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return op.GatherND(x, shapes.flip(whole(indices), [indices.rank - 1]), batch_dims=batch_dims)


@in_own_types
def EMBEDDING_LOOKUP(ids: Value, table: Value) -> Value:
    return indexing.gather(table, whole(ids), axis=0)


@in_own_types
def SCATTER_ND(indices: Value, updates: Value, *, shape: Sequence[int]) -> Value:
    return indexing.scatter_nd(whole(indices), updates, shape[::-1], 0, "add")


@in_own_types
def SCATTER_ND_UPDATE(
    x: Value, indices: Value, updates: Value, *, use_locking: bool = False, reduction: Enum = 0
) -> Value:
    x, updates = alike(x, updates)
    shape, depth = sizes.extents(x), indices.size(-1)
    rows, inner = indexing.flat_indices(whole(indices), shape[:depth]), sizes.product(shape[depth:])
    block = [sizes.extent(rows, 0), inner]
    at, flat = sizes.expand(op.Unsqueeze(rows, [1]), block), sizes.reshape(x, [sizes.product(shape[:depth]), inner])
    y = op.ScatterElements(flat, at, sizes.reshape(updates, block), reduction=_combiner(reduction))
    return sizes.reshape(y, shape)


@in_own_types
def SCATTER_ELEMENTS(x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Enum = 0) -> Value:
    x, updates = alike(x, updates)
    return op.ScatterElements(x, whole(indices), updates, axis=numpy_axis(x.rank, axis), reduction=_combiner(reduction))


@moving
def TENSORSTACKCONCAT(x: Value, index: Value, *, axis: int = 1, site: Site) -> Value:
    """No run keeps state, so the other slots are zero."""
    shape = fixed_shape(site.result)
    if shape is None:
        raise ValueError("its output must declare its shape")
    at, slot = numpy_axis(len(shape), axis), sizes.single(whole(index))
    slot = sizes.checked(slot, sizes.less(sizes.smaller(slot, shape[at] - 1 - slot), 0), "its index is out of range")
    before = [slot if each == at else 0 for each in range(len(shape))]
    after = [shape[at] - 1 - slot if each == at else 0 for each in range(len(shape))]
    return sizes.sized(shapes.pad(op.Reshape(x, [*shape[:at], 1, *shape[at + 1 :]]), before, after), shape)


@moving
def REPEAT(
    x: Value, repeats: Value | None = None, *, axis: int = -1, maxlen: int = -1, repeat_host: Sequence[int] = ()
) -> Value:
    if axis == -1 or x.rank == 1:
        x, at = op.Reshape(x, [-1]), 0
    else:
        at = numpy_axis(x.rank, 1 - axis if axis in (0, 1) else axis)
    counts = sizes.vector(x, repeat_host) if repeat_host or repeats is None else op.Reshape(whole(repeats), [-1])
    counts = sizes.expand(sizes.require(counts, op.Less(counts, 0), "a count is negative"), [sizes.extent(x, at)])
    ends, total = op.CumSum(counts, np.int64(0)), sizes.single(op.ReduceSum(counts))
    if maxlen > 0 and not repeat_host:
        wrong = op.Not(op.Equal(sizes.scalar(x, total), maxlen))
        ends, total = sizes.require(ends, wrong, "its counts do not add up to maxlen"), maxlen
    # The source moves on by one wherever a run ends.
    steps = indexing.scatter_nd(op.Unsqueeze(ends, [1]), ends * 0 + 1, [total + 1], 0, "add")
    return op.Gather(x, op.Slice(op.CumSum(steps, np.int64(0)), [0], [-1]), axis=at)


@in_own_types
def ONE_HOT(indices: Value, *, depth: int, on_value: float = 0, off_value: float = 0, axis: int = 0) -> Value:
    on, off = (indices.builder.constant(np.float32(value)) for value in (on_value, off_value))
    return indexing.one_hot(whole(indices), depth, on, off, numpy_axis(indices.rank + 1, max(axis, 0)))


@in_own_types
def SEQUENCE_MASK(lengths: Value, limit: Value | None = None, *, maxlen: int = 0) -> Value:
    count = sizes.single(whole(limit)) if limit and maxlen <= 0 else maxlen
    return op.Less(sizes.count_to(lengths, count), op.Unsqueeze(cast(lengths, np.int64), [-1]))


@in_own_types
def BUCKETIZE(x: Value, boundaries: Value, *, right: bool = False) -> Value:
    x, boundaries = alike(x, boundaries)
    passed = (op.GreaterOrEqual if right else op.Greater)(op.Unsqueeze(x, [-1]), op.Reshape(boundaries, [-1]))
    return op.ReduceSum(cast(passed, np.int32), [-1], keepdims=0)


@moving
def TOPK(x: Value, *, k: int, axis: int = 0) -> list[Value]:
    values, indices = multi_op(2).TopK(x, [k], axis=numpy_axis(x.rank, axis))
    return [values, cast(indices, np.int32)]


@Definer(floats=False, runs="numpy")
def HASHTABLE_LOOKUP(queries: Value, keys: Value, values: Value) -> list[Value]:
    return lookup.rows_by_key(queries, keys, values)


def _hashed(seeds: Array, items: Array, weights: Array | None = None, *, sparse: bool) -> Array:
    bits = projected_bits(seeds, items, weights)
    return np.asarray(bits @ (1 << np.arange(seeds.shape[1])[::-1]) if sparse else bits.ravel()).astype(np.int32)


@ovx.lowering(quantized="stored", runs="numpy")
def LSH_PROJECTION(seeds: Value, items: Value, weights: Value | None = None, *, type: Enum = 0) -> Value:
    """It hashes the items' bytes as they are stored."""
    sparse = choice(type, "VSI_NN_LSH_PROJECTION_", "- SPARSE DENSE") == "SPARSE"
    if seeds.rank != 2 or seeds.size(1) > 32:
        raise ValueError(f"its seeds are {seeds}, not a matrix with at most 32 in a row")
    operands = [real(dequantize(seeds)), items, *([real(dequantize(weights))] if weights else [])]
    result = Value(np.dtype(np.int32), (seeds.size(0) * (1 if sparse else seeds.size(1)),))
    return call(_hashed, operands, result, mixes_rows=True, sparse=sparse)[0]


def _drawn(logits: Array, seeds: Array, *, count: int) -> Array:
    first, second = np.resize(seeds, 2).tolist()
    return random.categorical(logits, count, first, second).astype(np.int32)


@Definer(floats=False, runs="numpy")
def RANDOM_MULTINOMIAL(logits: Value, seeds: Value, *, sample_num: int) -> Value:
    kernel, result = Kernel(_drawn, mixes_rows=True, pure=False), Value(np.dtype(np.int32))
    (y,) = logits.builder.call(kernel, [cast(logits, np.float32), whole(seeds)], {"count": sample_num}, [result])
    return sizes.sized(y, [sizes.extent(logits, 0), sample_num])
