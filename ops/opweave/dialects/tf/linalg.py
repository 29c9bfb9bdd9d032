"""TensorFlow's linear algebra and special functions."""

from collections.abc import Callable

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT32, table, tf
from opweave.families import linalg
from opweave.families.shapes import swap_last_axes
from opweave.families.sizes import single
from opweave.graph.ir import Value
from opweave.graph.types import DType


def _unary(name: str) -> Callable[..., Value]:
    return lambda x: linalg.special(name, x)


table(
    {
        "Cholesky": linalg.cholesky,
        "MatrixDeterminant": linalg.determinant,
        "LogMatrixDeterminant": linalg.signed_log_determinant,
        "MatrixInverse": lambda a, *, adjoint=False: linalg.inverse(a, adjoint),
        "MatrixSolve": lambda a, b, *, adjoint=False: linalg.solve(a, b, adjoint),
        "MatrixTriangularSolve": lambda a, b, *, lower=True, adjoint=False: linalg.triangular_solve(
            a, b, lower, adjoint
        ),
        "Qr": lambda a, *, full_matrices=False: linalg.qr(a, full_matrices),
        "Lu": lambda a, *, output_idx_type=INT32: linalg.lu(a, output_idx_type),
        "Betainc": lambda a, b, x: linalg.special("betainc", a, b, x),
        "Polygamma": lambda n, x: linalg.special("polygamma", n, x),
        "Zeta": lambda x, q: linalg.special("zeta", x, q),
        "Digamma": _unary("digamma"),
        "Lgamma": _unary("gammaln"),
        "Erfinv": _unary("erfinv"),
        "Ndtri": _unary("ndtri"),
        "Erfc": _unary("erfc"),
        "Expm1": _unary("expm1"),
        "Log1p": _unary("log1p"),
    },
    "numpy",
)


@tf(runs="numpy")
def MatrixSolveLs(a: Value, b: Value, ridge: Value, *, fast: bool = True) -> Value:
    return linalg.least_squares(a, b, ridge, "normal" if fast else "least_norm")


@tf()
def MatrixBandPart(x: Value, below: Value, above: Value) -> Value:
    return linalg.band_part(x, single(below), single(above))


@tf()
def MatMul(a: Value, b: Value, *, transpose_a: bool = False, transpose_b: bool = False) -> Value:
    return op.MatMul(
        op.Transpose(a, perm=[1, 0]) if transpose_a else a, op.Transpose(b, perm=[1, 0]) if transpose_b else b
    )


@tf("BatchMatMulV2", "BatchMatMulV3")
def BatchMatMul(a: Value, b: Value, *, adj_x: bool = False, adj_y: bool = False, Tout: DType | None = None) -> Value:
    if Tout is not None:
        a, b = cast(a, Tout), cast(b, Tout)
    return op.MatMul(swap_last_axes(a) if adj_x else a, swap_last_axes(b) if adj_y else b)


@tf()
def Einsum(*inputs: Value, equation: str) -> Value:
    return op.Einsum(*inputs, equation=equation)
