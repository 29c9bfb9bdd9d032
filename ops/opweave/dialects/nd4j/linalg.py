"""libnd4j's linear algebra and special functions."""

from collections.abc import Callable
from functools import partial

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.nd4j.arguments import Args, coded_dtype, nd4j, on_numpy, unary
from opweave.families import indexing, linalg, sizes
from opweave.families.arithmetic import as_real
from opweave.graph.ir import Value


def _digamma(x: Value) -> Value:
    x = as_real(x)
    return op.Where(op.And(op.LessOrEqual(x, 0), op.Equal(x, op.Floor(x))), np.inf, linalg.special("digamma", x))


def _logdet(x: Value) -> Value:
    return op.ReduceSum(op.Log(indexing.diagonal_of(linalg.cholesky(x))), [-1], keepdims=0) * 2


_ON_NUMPY: dict[str, Callable[[Value], Value]] = {
    "cholesky": linalg.cholesky,
    "matrix_inverse": linalg.inverse,
    "matrix_determinant": linalg.determinant,
    "log_matrix_determinant": lambda x: linalg.signed_log_determinant(x)[1],
    "logdet": _logdet,
    "lgamma": partial(linalg.special, "gammaln"),
    "digamma": _digamma,
    "erfc": partial(linalg.special, "erfc"),
}
for _name, _function in _ON_NUMPY.items():
    nd4j.lowering(name=_name, runs="numpy")(unary(_function))
nd4j.lowerings({"matrix_diag": unary(indexing.diagonal_matrices), "matrix_diag_part": unary(indexing.diagonal_of)})


@on_numpy
def betainc(a: Value, b: Value, x: Value, *, args: Args) -> Value:
    return linalg.special("betainc", a, b, x)


@on_numpy
def zeta(x: Value, q: Value, *, args: Args) -> Value:
    return linalg.special("zeta", x, q)


@on_numpy
def polygamma(n: Value, x: Value, *, args: Args) -> Value:
    return linalg.special("polygamma", n, x)


@on_numpy
def solve(a: Value, b: Value, *, args: Args) -> Value:
    return linalg.solve(a, b, adjoint=args.flag(0))


@on_numpy
def triangular_solve(a: Value, b: Value, *, args: Args) -> Value:
    return linalg.triangular_solve(a, b, lower=args.flag(0, True), adjoint=args.flag(1))


@on_numpy
def lstsq(a: Value, b: Value, *, args: Args) -> Value:
    return linalg.least_squares(a, b, args.number(None, 0, 0), "normal" if args.flag(0, True) else "back_substitution")


@on_numpy
def solve_ls(a: Value, b: Value, *, args: Args) -> Value:
    return linalg.least_squares(a, b, args.number(None, 0, 0), "normal" if args.flag(0, True) else "least_norm")


@on_numpy
def qr(a: Value, *, args: Args) -> list[Value]:
    return linalg.qr(a, full=args.flag(0))


@on_numpy
def lu(a: Value, *, args: Args) -> list[Value]:
    return linalg.lu(a, coded_dtype(args.integer(0)) if args.iargs else args.dtype(np.int32))


@nd4j.lowering
def matrix_band_part(x: Value, below: Value | None = None, above: Value | None = None, *, args: Args) -> Value:
    return linalg.band_part(x, args.size(below, 0), args.size(above, 1))


@nd4j.lowering
def matrix_set_diag(x: Value, diagonal: Value, *, args: Args) -> Value:
    length, given = sizes.smaller(sizes.extent(x, -2), sizes.extent(x, -1)), sizes.extent(diagonal, -1)
    length = sizes.checked(length, sizes.less(0, (length - given) * (length - given)), "its diagonal does not fit")
    return indexing.with_diagonal(x, sizes.reshape(cast(diagonal, x.dtype), [*sizes.extents(x)[:-2], length]))


@nd4j.lowering
def diag(x: Value, *, args: Args) -> Value:
    matrix = indexing.diagonal_matrices(op.Reshape(x, [-1]))
    if x.rank < 2 or (x.rank == 2 and 1 in (x.shape or ())):
        return matrix
    shape = sizes.vector(x, sizes.extents(x) * 2)
    if x.rank == 2 and shape.const is None:
        # A row or a column counts as a vector, and with a free size only a request shows that it is one.
        is_vector = op.Equal(op.ReduceMin(shape, keepdims=0), 1)
        shape = op.Slice(op.Where(is_vector, op.Size(x), shape), [0], op.Unsqueeze(op.Where(is_vector, 2, 4), [0]))
    return op.Reshape(matrix, shape, allowzero=1)


@nd4j.lowering
def diag_part(x: Value, *, args: Args) -> Value:
    shape = sizes.extents(x)
    if not shape or len(shape) % 2:
        raise ValueError(f"its input is {x}, and must have an even rank")
    half = [
        sizes.checked(m, sizes.less(0, (m - n) * (m - n)), "the two halves of its shape differ")
        for m, n in zip(shape, shape[len(shape) // 2 :], strict=False)
    ]
    return sizes.reshape(indexing.diagonal_of(sizes.reshape(x, [sizes.product(half)] * 2)), half)


@nd4j.lowering
def cross(a: Value, b: Value, *, args: Args) -> Value:
    def turned(x: Value, order: list[int]) -> Value:
        return op.Gather(sizes.reshape(x, [*sizes.extents(x)[:-1], 3]), np.array(order), axis=-1)

    return turned(a, [1, 2, 0]) * turned(b, [2, 0, 1]) - turned(a, [2, 0, 1]) * turned(b, [1, 2, 0])
