"""TensorFlow's arithmetic, comparisons, activations, casts and reductions."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.tf.registration import INT64, table, tf
from opweave.families import arithmetic, indexing, numbers, sizes
from opweave.graph.ir import Value
from opweave.graph.types import DType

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
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    **{name: getattr(op, name) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor", "Equal", "Greater", "Less")},
    **{name: getattr(op, name) for name in ("Mul", "Sub")},
    "Add AddV2": op.Add,
    "Atan2": arithmetic.atan2,
    "Div RealDiv": arithmetic.divide,
    "DivNoNan": lambda a, b: op.Where(op.Equal(b, 0), 0, a / b),
    "FloorDiv": arithmetic.floor_divide,
    "FloorMod": arithmetic.floor_modulo,
    "GreaterEqual": op.GreaterOrEqual,
    "LessEqual": op.LessOrEqual,
    "LogicalAnd": op.And,
    "LogicalOr": op.Or,
    "Maximum": op.Max,
    "Minimum": op.Min,
    "NotEqual": lambda a, b: op.Not(op.Equal(a, b)),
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


@tf("FakeQuantWithMinMaxVarsPerChannel")
def FakeQuantWithMinMaxVars(
    x: Value, low: Value, high: Value, *, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    return arithmetic.fake_quantize_between(x, low, high, num_bits, narrow_range, by_inverse=True)


@tf()
def FakeQuantWithMinMaxArgs(
    x: Value, *, min: float = -6, max: float = 6, num_bits: int = 8, narrow_range: bool = False
) -> Value:
    low, high = (x.builder.constant(np.float32(bound)) for bound in (min, max))
    return arithmetic.fake_quantize_between(x, low, high, num_bits, narrow_range, by_inverse=True)
