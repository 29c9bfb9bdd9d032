"""Reductions, sorting and norms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.op import cast, multi_op, op
from opweave.dialects.paddle.schema import Values, dtype_of, keeps_rank_zero, listed, operator
from opweave.dialects.paddle.shapes import fixed
from opweave.families import shapes, sizes
from opweave.graph.ir import Value


def _ranked(y: Value, saved_by: int) -> Value:
    return y if keeps_rank_zero(saved_by) else shapes.at_least_1d(y)


def _register(name: str, reduction: Callable[..., Value]) -> None:
    @operator(f"reduce_{name}", shares="X")
    def reduce(
        X: Value,
        dim_tensor: Values = (),
        *,
        dim: Sequence[int] = (0,),
        keep_dim: bool = False,
        reduce_all: bool = False,
        out_dtype: int = -1,
        saved_by: int = 0,
    ) -> Value:
        x = cast(X, dtype_of(out_dtype)) if out_dtype >= 0 else X
        if name == "sum" and (x.dtype == bool or (x.dtype == np.int32 and out_dtype < 0 and saved_by >= 2006000)):
            x = cast(x, np.int64)
        if not x.rank:
            return _ranked(x, saved_by)
        axes = sorted(set(map(x.axis, fixed(listed(dim, dim_tensor)))))
        axes = axes if axes and not reduce_all else list(range(x.rank))
        y = reduction(cast(x, np.uint8) if x.dtype == bool else x, axes, keepdims=keep_dim)
        return _ranked(cast(y, x.dtype), saved_by)


for _name in ("sum", "mean", "max", "min", "prod"):
    _register(_name, getattr(op, f"Reduce{_name.title()}"))
_register("any", op.ReduceMax)
_register("all", op.ReduceMin)


@operator()
def mean(X: Value, *, saved_by: int = 0) -> Value:
    return _ranked(op.ReduceMean(X, keepdims=0), saved_by)


@operator()
def logsumexp(
    X: Value, *, axis: Sequence[int] = (), keepdim: bool = False, reduce_all: bool = False, saved_by: int = 0
) -> Value:
    if not X.rank:
        return X
    axes = sorted(set(map(X.axis, axis))) if axis and not reduce_all else list(range(X.rank))
    return _ranked(op.ReduceLogSumExp(X, axes, keepdims=keepdim), saved_by)


def _register_search(name: str, search: Callable[..., Value]) -> None:
    @operator(name, shares="X")
    def find(
        X: Value, *, axis: int = -1, keepdims: bool = False, flatten: bool = False, dtype: int = 3, saved_by: int = 0
    ) -> Value:
        y = search(op.Reshape(X, [-1]) if flatten else X, axis=0 if flatten else axis, keepdims=keepdims)
        y = op.Reshape(y, [1] * X.rank) if flatten and keepdims and keeps_rank_zero(saved_by) else y
        return _ranked(cast(y, np.int32) if dtype == 2 else y, saved_by)


_register_search("arg_max", op.ArgMax)
_register_search("arg_min", op.ArgMin)


@operator("top_k", "top_k_v2", gives="Out Indices", shares="X")
def top_k(X: Value, K: Value | None = None, *, k: int = 1, axis: int = -1, largest: bool = True) -> Values:
    return multi_op(2).TopK(X, sizes.vector(X, listed([k], K)), axis=axis, largest=largest)


@operator(gives="Out Indices", shares="X")
def argsort(X: Value, *, axis: int = -1, descending: bool = False) -> Values:
    return multi_op(2).TopK(X, sizes.vector(X, [sizes.extent(X, axis)]), axis=axis, largest=descending)


@operator(shares="X")
def cumsum(X: Value, *, axis: int = -1, flatten: bool = False, exclusive: bool = False, reverse: bool = False) -> Value:
    x = op.Reshape(X, [-1]) if flatten else X
    return op.CumSum(x, np.int64(0 if flatten else axis), exclusive=exclusive, reverse=reverse)


@operator(gives="Out Norm", shares="X")
def norm(X: Value, *, axis: int = 1, epsilon: float = 1e-10) -> Values:
    length = op.Sqrt(op.ReduceSum(X * X, [axis]) + epsilon)
    return X / length, length


@operator()
def p_norm(
    X: Value, *, porder: float = 2, axis: int = -1, keepdim: bool = False, asvector: bool = False, saved_by: int = 0
) -> Value:
    axes, size = list(range(X.rank)) if asvector else [axis], op.Abs(X)
    if math.isinf(porder):
        y = (op.ReduceMax if porder > 0 else op.ReduceMin)(size, axes, keepdims=keepdim)
    elif porder == 0:
        y = op.ReduceSum(op.Sign(size), axes, keepdims=keepdim)
    else:
        total = op.ReduceSum(op.Pow(size, np.array(porder, X.dtype)), axes, keepdims=keepdim)
        y = op.Pow(total, np.array(1 / porder, X.dtype))
    return _ranked(y, saved_by)
