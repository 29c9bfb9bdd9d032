"""TensorFlow's arithmetic, comparisons, activations, casts and reductions."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT64, table, tf
from opweave.dialects.tf.strings import each_element
from opweave.families import arithmetic, indexing, linalg, numbers, sizes
from opweave.families.calls import call
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType
from opweave.kernels.strings import editing


def _equal(a: Value, b: Value) -> Value:
    return each_element(editing.equal, [a, b], bool) if a.dtype == object else op.Equal(a, b)


def _truncated_quotient(a: Value, b: Value) -> Value:
    quotient = arithmetic.divide(a, b)
    return quotient if arithmetic.is_integer(a) else op.Sign(quotient) * op.Floor(op.Abs(quotient))


def _minimum(a: Value, b: Value) -> Value:
    """Keras's encoders size their counts as min(depth, max(depth, largest value + 1)), which is always the depth.

    Knowing that fixes their width, and shows that no row's answer depends on the largest value of the batch.
    """
    if a.const is not None and a.shape == b.shape == () and arithmetic.is_integer(a):
        maker = next((node for node in reversed(b.builder.graph.nodes) if b in node.outputs), None)
        bounds = [x.const for x in maker.reads()] if maker and maker.qualified_op == "Max" else []
        if any(bound is not None and bound >= a.const for bound in bounds):
            return a
    return op.Min(a, b)


def _shifted_left(x: Value, bits: Value) -> Value:
    amount = op.Clip(cast(bits, np.int64), 0, 8 * np.dtype(x.dtype).itemsize - 1)
    return cast(op.BitShift(cast(x, np.uint64), cast(amount, np.uint64), direction="LEFT"), x.dtype)


_AS_IN_ONNX = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Elu Erf Exp Floor IsInf Log LogSoftmax Neg Reciprocal Relu"
)
_AS_IN_ONNX += " Sigmoid Sign Sin Sinh Softmax Softsign Sqrt Tan Tanh"
_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name: getattr(op, name) for name in _AS_IN_ONNX.split()},
    "IsNan": op.IsNaN,
    "LogicalNot": op.Not,
    "Relu6": lambda x: op.Clip(x, 0, 6),
    "Round Rint": lambda x: x if arithmetic.is_integer(x) else op.Round(x),
    "Rsqrt": lambda x: op.Reciprocal(op.Sqrt(x)),
    "Selu": arithmetic.selu,
    "Softplus": arithmetic.softplus,
    "Square": lambda x: x * x,
    "Inv": op.Reciprocal,
    "Invert": op.BitwiseNot,
    "IsFinite": lambda x: op.Not(op.Or(op.IsInf(x), op.IsNaN(x))),
    "L2Loss": lambda x: op.ReduceSumSquare(x, keepdims=0) / 2,
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: getattr(op, name) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Greater", "Less")},
    **{name: getattr(op, name) for name in ("Mul", "Sub")},
    "Add AddV2": lambda a, b: each_element(editing.join, [a, b], separator="") if a.dtype == object else a + b,
    "Equal": _equal,
    "Atan2": arithmetic.atan2,
    "Div RealDiv": arithmetic.divide,
    "TruncateDiv": _truncated_quotient,
    "DivNoNan": lambda a, b: op.Where(op.Equal(b, 0), 0, a / b),
    "FloorDiv": arithmetic.floor_divide,
    "FloorMod": arithmetic.floor_modulo,
    "GreaterEqual": op.GreaterOrEqual,
    "LessEqual": op.LessOrEqual,
    "LogicalAnd": op.And,
    "LogicalOr": op.Or,
    "Maximum": op.Max,
    "Minimum": _minimum,
    "Mod TruncateMod": lambda a, b: (
        a - arithmetic.divide(a, b) * b if arithmetic.is_integer(a) else op.Mod(a, b, fmod=1)
    ),
    "MulNoNan": lambda a, b: op.Where(op.Equal(b, 0), 0, a * b),
    "NotEqual": lambda a, b: op.Not(_equal(a, b)),
    "Xdivy": lambda a, b: op.Where(op.Equal(a, 0), 0, a / b),
    "Xlogy": lambda a, b: op.Where(op.Equal(a, 0), 0, a * op.Log(b)),
    "Xlog1py": lambda a, b: op.Where(op.Equal(a, 0), 0, a * linalg.special("log1p", b)),
    "LeftShift": _shifted_left,
    "Pow": arithmetic.power,
    "RightShift": arithmetic.shift_right,
    "SquaredDifference": arithmetic.squared_difference,
}
_REDUCTIONS: dict[str, Callable[[Value, Value, bool], Value]] = {
    "Sum": functools.partial(arithmetic.reduce, arithmetic.exact_sum),
    "Prod": functools.partial(arithmetic.reduce, arithmetic.exact_product),
    "Max Any": functools.partial(arithmetic.extreme, op.ReduceMax),
    "Min All": functools.partial(arithmetic.extreme, op.ReduceMin),
    "Mean": arithmetic.mean_or_nan,
    "EuclideanNorm": functools.partial(arithmetic.reduce, op.ReduceL2),
}


def _unary(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x: function(x)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: function(a, b)


def _reducing(reduce: Callable[[Value, Value, bool], Value]) -> Callable[..., Value]:
    return lambda x, axes, *, keep_dims=False: reduce(x, axes, keep_dims)


def _finding(best: Callable[..., Value]) -> Callable[..., Value]:
    return lambda x, axis, *, output_type=INT64: cast(arithmetic.index_of(best, x, sizes.single(axis)), output_type)


table({names: _unary(function) for names, function in _UNARY.items()})
table({names: _binary(function) for names, function in _BINARY.items()})
table({names: _reducing(reduce) for names, reduce in _REDUCTIONS.items()})
table(
    {
        "ArgMax": _finding(op.ArgMax),
        "ArgMin": _finding(op.ArgMin),
        "AddN": lambda first, *others: functools.reduce(operator.add, others, first),
        "ClipByValue": lambda x, low, high: op.Max(op.Min(x, high), low),
        "Select": indexing.select_rows,
        "SelectV2": lambda condition, a, b: op.Where(condition, a, b),
    }
)
table({"RFFT2D": numbers.rfft2d, "Real": numbers.real, "Imag": numbers.imaginary}, "numpy")
table({"ComplexAbs": numbers.magnitude, "Bitcast": lambda x, *, type: numbers.bitcast(x, type)}, "numpy")


@tf()
def Cast(x: Value, *, DstT: DType) -> Value:
    return numbers.convert(x, DstT)


@tf()
def LeakyRelu(x: Value, *, alpha: float = 0.2) -> Value:
    return op.LeakyRelu(x, alpha=alpha)


@tf()
def Bucketize(x: Value, *, boundaries: Sequence[float]) -> Value:
    return indexing.bucketize(x, boundaries)


@tf()
def Cumsum(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> Value:
    return op.CumSum(x, sizes.reshape(axis, []), exclusive=exclusive, reverse=reverse)


def _accumulated(x: Array, axis: Array, *, combine: np.ufunc, exclusive: bool, reverse: bool) -> Array:
    rows = np.moveaxis(x, axis.item(), 0)[:: -1 if reverse else 1]
    rows = np.concatenate([np.full_like(rows[:1], combine.identity), rows[:-1]]) if exclusive else rows
    return np.moveaxis(combine.accumulate(rows, dtype=x.dtype)[:: -1 if reverse else 1], 0, axis.item())


def _accumulating(combine: np.ufunc) -> Callable[..., list[Value]]:
    def lowering(x: Value, axis: Value, *, exclusive: bool = False, reverse: bool = False) -> list[Value]:
        within_rows = axis.const is not None and x.shape is not None and x.axis(axis.const.item()) > 0
        rows = "n -> n" if within_rows else None
        return call(_accumulated, [x, axis], x, rows=rows, combine=combine, exclusive=exclusive, reverse=reverse)

    return lowering


table({"Cumprod": _accumulating(np.multiply), "CumulativeLogsumexp": _accumulating(np.logaddexp)}, "numpy")


def _complex(real: Array, imaginary: Array) -> Array:
    z = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, np.complex64))
    z.real, z.imag = real, imaginary
    return z


@tf(runs="numpy")
def Complex(real: Value, imaginary: Value) -> Value:
    return each_element(_complex, [real, imaginary], np.result_type(real.dtype, np.complex64))


@tf(runs="numpy")
def Conj(x: Value) -> Value:
    return Complex(numbers.real(x), -numbers.imaginary(x))


@tf(runs="numpy")
def Angle(x: Value) -> Value:
    return arithmetic.atan2(numbers.imaginary(x), numbers.real(x))
