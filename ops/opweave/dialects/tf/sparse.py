"""TensorFlow's ops on sparse and ragged tensors, which a graph holds as their dense parts."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from opweave.builder.op import cast
from opweave.dialects.tf.registration import INT64, table, tf
from opweave.families import arithmetic, indexing, segments, sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import Dim, DType
from opweave.kernels.indexing import ragged, sparse
from opweave.kernels.strings import buckets

# The values of all rows lie on one axis.


def sparse_types(dtype: Any, rank: Dim) -> list[Value]:
    """The types of a sparse tensor's indices, values and shape."""
    return [typed(np.int64, [None, rank]), typed(dtype, [None]), typed(np.int64, [rank])]


def _length(vector: Value) -> Dim:
    return vector.shape[0] if vector.shape else None


def _combining(combiner: str) -> Callable[..., list[Value]]:
    def lowering(data: Value, indices: Value, ids: Value, count: Value | None = None) -> list[Value]:
        result = typed(data.dtype, data.shape and [count and sizes.single(count), *data.shape[1:]])
        return call(sparse.combine_rows, [data, indices, ids, count], result, combiner=combiner)

    return lowering


table(
    {
        f"SparseSegment{name} SparseSegment{name}WithNumSegments": _combining(name.lower())
        for name in ("Sum", "Mean", "SqrtN")
    },
    "numpy",
)


@tf()
def SparseToDense(indices: Value, shape: Value, values: Value, default: Value) -> Value:
    if values.dtype != object and isinstance(_length(shape), int):
        return indexing.sparse_to_dense(indices, shape, values, default)
    return call(sparse.to_dense, [indices, shape, values, default], typed(values.dtype, sizes.listed(shape)))[0]


@tf(runs="numpy")
def SparseReshape(indices: Value, shape: Value, new_shape: Value) -> list[Value]:
    return call(sparse.reshape, [indices, shape, new_shape], *sparse_types(bool, _length(new_shape))[::2])


@tf(runs="numpy")
def SparseReorder(indices: Value, values: Value, shape: Value) -> list[Value]:
    return call(sparse.reorder, [indices, values], indices, values)


@tf(runs="numpy")
def SparseSlice(indices: Value, values: Value, shape: Value, start: Value, size: Value) -> list[Value]:
    return call(sparse.cut, [indices, values, shape, start, size], *sparse_types(values.dtype, _length(shape)))


@tf(runs="numpy")
def SparseConcat(*inputs: Value, concat_dim: int) -> list[Value]:
    types = sparse_types(inputs[len(inputs) // 3].dtype, _length(inputs[-1]))
    return call(sparse.concatenate, inputs, *types, axis=concat_dim)


@tf(runs="numpy")
def SparseFillEmptyRows(indices: Value, values: Value, shape: Value, default: Value) -> list[Value]:
    types = *sparse_types(values.dtype, _length(shape))[:2], typed(bool, [None]), typed(np.int64, [None])
    return call(sparse.fill_empty_rows, [indices, values, shape, default], *types)


@tf(runs="numpy")
def SparseTensorDenseMatMul(
    indices: Value, values: Value, shape: Value, b: Value, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> list[Value]:
    result = typed(b.dtype, [None, b.shape[not adjoint_b] if b.shape else None])
    return call(sparse.times_dense, [indices, values, shape, b], result, adjoint_a=adjoint_a, adjoint_b=adjoint_b)


@tf(runs="numpy")
def SparseCross(*inputs: Value, hashed_output: bool, num_buckets: int, hash_key: int, N: int = 0) -> list[Value]:
    if not hashed_output:
        return SparseCrossV2(*inputs, inputs[0].builder.constant(np.array("_X_", object)), N=N)
    return call(buckets.hashed_crosses, inputs, *sparse_types(np.int64, 2), sparse=N, count=num_buckets, key=hash_key)


@tf(runs="numpy")
def SparseCrossV2(*inputs: Value, N: int = 0) -> list[Value]:
    return call(buckets.joined_crosses, [inputs[-1], *inputs[:-1]], *sparse_types(object, 2), sparse=N)


@tf(runs="numpy")
def DenseBincount(x: Value, size: Value, weights: Value, *, binary_output: bool = False) -> list[Value]:
    batch = None if x.shape is None else x.shape[:-1]
    result = typed(weights.dtype, None if batch is None else [*batch, sizes.single(size)])
    rows = "n -> n" if batch else None
    return call(sparse.dense_bincount, [x, size, weights], result, rows=rows, binary=binary_output)


@tf(runs="numpy")
def RaggedBincount(splits: Value, x: Value, size: Value, weights: Value, *, binary_output: bool = False) -> list[Value]:
    result = typed(weights.dtype, [None, sizes.single(size)])
    return call(sparse.ragged_bincount, [splits, x, size, weights], result, binary=binary_output)


@tf(runs="numpy")
def SparseBincount(
    indices: Value, x: Value, shape: Value, size: Value, weights: Value, *, binary_output: bool = False
) -> list[Value]:
    rank = _length(shape)
    result = typed(weights.dtype, [*[None] * (rank > 1), sizes.single(size)] if isinstance(rank, int) else None)
    return call(sparse.sparse_bincount, [indices, x, shape, size, weights], result, binary=binary_output)


@tf(runs="numpy")
def RaggedTensorToTensor(
    shape: Value,
    values: Value,
    default: Value,
    *partitions: Value,
    row_partition_types: Sequence[Literal["FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"]],
) -> list[Value]:
    result = typed(values.dtype, None)
    if values.shape is not None:
        ragged_axes = sum(kind != "FIRST_DIM_SIZE" for kind in row_partition_types)
        needed = [*[None] * (ragged_axes + 1), *values.shape[1:]]
        # A scalar -1 leaves every size to the values.
        wanted = [-1] * len(needed) if shape.shape == () else sizes.listed(shape) or [None] * len(needed)
        result = typed(values.dtype, [a if b == -1 else b for a, b in zip(needed, wanted, strict=True)])
    return call(ragged.to_dense, [shape, values, default, *partitions], result, kinds=row_partition_types)


@tf(runs="numpy")
def RaggedTensorToSparse(*inputs: Value) -> list[Value]:
    *nested, values = inputs
    rank = None if values.shape is None else len(nested) + values.rank
    return call(ragged.to_sparse, inputs, *sparse_types(values.dtype, rank))


@tf(runs="numpy")
def RaggedRange(starts: Value, limits: Value, steps: Value, *, Tsplits: DType = INT64) -> list[Value]:
    splits, values = call(ragged.ranges, [starts, limits, steps], typed(np.int64, [None]), typed(starts.dtype, [None]))
    return [cast(splits, Tsplits), values]


@tf(runs="numpy")
def RaggedGather(*inputs: Value, OUTPUT_RAGGED_RANK: int) -> list[Value]:
    splits, values = typed(inputs[0].dtype, [None]), inputs[-2]
    rows = typed(values.dtype, values.shape and [None, *values.shape[1:]])
    return call(ragged.gather, inputs, *[splits] * OUTPUT_RAGGED_RANK, rows)


@tf(runs="numpy")
def RaggedCross(
    *inputs: Value, input_order: str, hashed_output: bool, num_buckets: int, hash_key: int, out_row_splits_type: DType
) -> list[Value]:
    types = typed(np.int64 if hashed_output else object, [None]), typed(np.int64, [None])
    key = hash_key if hashed_output else None
    values, splits = call(buckets.ragged_crosses, inputs, *types, order=input_order, count=num_buckets, key=key)
    return [values, cast(splits, out_row_splits_type)]


@tf(runs=segments.RUNS)
def SparseTensorDenseAdd(indices: Value, values: Value, shape: Value, b: Value) -> Value:
    return segments.scatter_nd(b, indices, values, "add")


@tf(runs=segments.RUNS)
def SparseReduceSum(indices: Value, values: Value, shape: Value, axes: Value, *, keep_dims: bool = False) -> Value:
    dense = segments.scatter_into_zeros(indices, values, shape)
    return arithmetic.reduce(arithmetic.exact_sum, dense, axes, keep_dims)
