"""Linear algebra on the last two axes, and special functions."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.families import sizes
from opweave.families.arithmetic import as_real
from opweave.families.calls import call, typed
from opweave.families.sizes import Size, count_to, extent
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType
from opweave.kernels.numeric import linalg


def _stack_of(a: Value, *last: Size | None) -> Value:
    return typed(a.dtype, None if a.shape is None else [*a.shape[:-2], *last])


def _solution(kernel: Callable[..., Array], a: Value, b: Value, *more: Value, **attributes: Any) -> Value:
    a, shape = as_real(a), None
    if a.shape and b.shape:
        batch = a.shape[:-2] if a.shape[:-2] == b.shape[:-2] else [None] * (max(a.rank, b.rank) - 2)
        shape = [*batch, a.shape[-1], b.shape[-1]]
    return call(kernel, [a, b, *more], typed(a.dtype, shape), rows="matrices", **attributes)[0]


def solve(a: Value, b: Value, adjoint: bool) -> Value:
    return _solution(linalg.solve, a, b, adjoint=adjoint)


def triangular_solve(a: Value, b: Value, lower: bool, adjoint: bool) -> Value:
    import_module("scipy.linalg")
    return _solution(linalg.triangular_solve, a, b, lower=lower, adjoint=adjoint)


def least_squares(a: Value, b: Value, ridge: Value, method: str) -> Value:
    return _solution(linalg.least_squares, a, b, ridge, method=method)


def inverse(a: Value, adjoint: bool = False) -> Value:
    return call(linalg.inverse, [a := as_real(a)], a, adjoint=adjoint, rows="matrices")[0]


def cholesky(a: Value) -> Value:
    return call(linalg.cholesky, [a := as_real(a)], a, rows="matrices")[0]


def determinant(a: Value) -> Value:
    return call(linalg.determinant, [a := as_real(a)], _stack_of(a), rows="matrices")[0]


def signed_log_determinant(a: Value) -> list[Value]:
    return call(linalg.signed_log_determinant, [a := as_real(a)], _stack_of(a), _stack_of(a), rows="matrices")


def qr(a: Value, full: bool) -> list[Value]:
    a = as_real(a)
    rows, columns = extent(a, -2), extent(a, -1)
    inner = rows if full else sizes.smaller(rows, columns)
    return call(linalg.qr, [a], _stack_of(a, rows, inner), _stack_of(a, inner, columns), full=full, rows="matrices")


def lu(a: Value, index_type: Any) -> list[Value]:
    import_module("scipy.linalg")
    factors, rows = call(linalg.lu, [a := as_real(a)], a, typed(np.int64, a.shape and a.shape[:-1]), rows="matrices")
    return [factors, cast(rows, index_type)]


def band_part(x: Value, below: Size, above: Size) -> Value:
    """Zeros outside so many diagonals below and above the main one. A negative number keeps them all."""
    rows, columns = extent(x, -2), extent(x, -1)
    offsets = count_to(x, columns) - op.Unsqueeze(count_to(x, rows), [1])
    below, above = (sizes.choose(sizes.less(n, 0), rows + columns, n) for n in (below, above))
    inside = op.And(op.LessOrEqual(-offsets, below), op.LessOrEqual(offsets, above))
    return op.Where(inside, x, np.zeros((), x.dtype))


def special(name: str, *inputs: Value) -> Value:
    """The function of that name in `scipy.special`, element by element."""
    function, reals = getattr(import_module("scipy.special"), name), list(map(as_real, inputs))
    shape = op.Sum(*(cast(x, np.float32) for x in reals)).shape
    result = typed(reals[-1].dtype, shape)
    return call(_special, reals, result, evaluate=function, dtype=result.dtype, rows="elementwise")[0]


def _special(*inputs: Array, evaluate: Callable[..., Any], dtype: DType) -> Array:
    return np.asarray(evaluate(*(x.astype(np.float64, copy=False) for x in inputs)), dtype)
