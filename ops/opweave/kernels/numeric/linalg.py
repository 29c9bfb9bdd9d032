"""Linear algebra on stacks of matrices, by LAPACK. The work is done in float64, and results have the input's type."""

from typing import Literal

import numpy as np

from opweave.graph.types import Array

_SINGULAR = "its matrix is singular"
# From this condition number on, a solution in float64 has no correct digit to speak of.
_WORST_CONDITION = 1e15


def _matrices(x: Array, square: bool = True) -> Array:
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise ValueError(f"its input {list(x.shape)} is not made of {'square ' * square}matrices")
    return x.astype(np.float64, copy=False)


def _right_sides(a: Array, b: Array) -> Array:
    if _matrices(b, square=False).shape[-2] != a.shape[-2]:
        raise ValueError(f"its matrices {list(a.shape)} and right sides {list(b.shape)} differ in their rows")
    return np.broadcast_to(b, (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


def _solved(a: Array, b: Array) -> Array:
    """Solve, and refuse a singular matrix.

    Rounding often leaves such a matrix a tiny pivot, so one more right-hand side is solved to estimate the condition
    number.
    """
    b = _right_sides(a, b)
    scales = np.abs(a).max(axis=-2, keepdims=True, initial=0)
    probe = (np.abs(a) / scales).sum(axis=-1, keepdims=True) * np.cos(np.arange(a.shape[-1])[:, None] ** 2 + 1.0)
    try:
        solved = np.linalg.solve(a, np.concatenate([b, np.broadcast_to(probe, (*b.shape[:-1], 1))], axis=-1))
    except np.linalg.LinAlgError:
        raise ValueError(_SINGULAR) from None
    if (np.abs(solved[..., -1:]) * scales.mT > _WORST_CONDITION).any():
        raise ValueError(_SINGULAR)
    return solved[..., :-1]


def solve(a: Array, b: Array, *, adjoint: bool) -> Array:
    return _solved(_matrices(a).mT if adjoint else _matrices(a), b).astype(a.dtype)


def inverse(a: Array, *, adjoint: bool = False) -> Array:
    return solve(a, np.eye(_matrices(a).shape[-1]), adjoint=adjoint)


def triangular_solve(a: Array, b: Array, *, lower: bool, adjoint: bool) -> Array:
    from scipy.linalg import solve_triangular

    matrices = _matrices(a)
    sides = _right_sides(matrices, b)
    if not matrices.diagonal(0, -2, -1).all():
        raise ValueError(_SINGULAR)
    matrices, result = np.broadcast_to(matrices, (*sides.shape[:-2], *a.shape[-2:])), np.empty(sides.shape, a.dtype)
    for at in np.ndindex(sides.shape[:-2] if sides.size else (0,)):
        result[at] = solve_triangular(matrices[at], sides[at], int(adjoint), lower, check_finite=False)
    return result


def least_squares(
    a: Array, b: Array, ridge: Array, *, method: Literal["normal", "least_norm", "back_substitution"]
) -> Array:
    """Least squares. The ridge only applies to the normal equations. Back-substitution leaves surplus unknowns at 0."""
    matrices = _matrices(a, square=False)
    sides, (rows, columns) = _right_sides(matrices, b), a.shape[-2:]
    result: Array
    if method == "normal":
        damping = ridge.item() * np.eye(min(rows, columns))
        if rows >= columns:
            result = _solved(matrices.mT @ matrices + damping, matrices.mT @ sides)
        else:
            result = matrices.mT @ _solved(matrices @ matrices.mT + damping, sides)
    elif method == "back_substitution" and rows < columns:
        result = np.zeros((*sides.shape[:-2], columns, sides.shape[-1]))
        result[..., :rows, :] = _solved(matrices[..., :rows], sides)
    else:
        precision = np.finfo(np.promote_types(a.dtype, np.float32)).eps
        result = np.linalg.pinv(matrices, precision * min(rows, columns)) @ sides
    return result.astype(a.dtype)


def cholesky(a: Array) -> Array:
    return np.linalg.cholesky(_matrices(a)).astype(a.dtype)


def determinant(a: Array) -> Array:
    return _unless_nan(np.linalg.det(_matrices(a)), a)


def signed_log_determinant(a: Array) -> list[Array]:
    return [_unless_nan(part, a) for part in np.linalg.slogdet(_matrices(a))]


def _unless_nan(result: Array, a: Array) -> Array:
    """Give NaN for a matrix that holds one. LAPACK can take a NaN pivot for 0."""
    return np.where(np.isnan(a).any(axis=(-2, -1)), np.nan, result).astype(a.dtype)


def qr(a: Array, *, full: bool) -> list[Array]:
    return [
        part.astype(a.dtype) for part in np.linalg.qr(_matrices(a, square=False), "complete" if full else "reduced")
    ]


def lu(a: Array) -> list[Array]:
    """Both factors in one matrix, and for each of its rows the int64 row of the input."""
    from scipy.linalg import lu as factorize

    if not _matrices(a).size:
        return [a, np.zeros(a.shape[:-1], np.int64)]
    places, lower, upper = factorize(_matrices(a), p_indices=True, check_finite=False)
    if not upper.diagonal(0, -2, -1).all():
        raise ValueError(_SINGULAR)
    return [(np.tril(lower, -1) + upper).astype(a.dtype), np.argsort(places, axis=-1).reshape(a.shape[:-1])]
