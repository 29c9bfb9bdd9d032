"""TFLite's arithmetic, comparisons, activations and changes of type."""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.builder.quantization import folded
from opweave.dialects.tflite.options import ACTIVATIONS, Fused, tflite
from opweave.families import arithmetic, indexing, numbers
from opweave.graph.ir import Value

_UNARY: dict[str, Callable[[Value], Value]] = {
    "ABS": op.Abs,
    "CEIL": op.Ceil,
    "COS": op.Cos,
    "ELU": op.Elu,
    "EXP": op.Exp,
    "FLOOR": op.Floor,
    "HARD_SWISH": op.HardSwish,
    "LOG": op.Log,
    "LOGICAL_NOT": op.Not,
    "LOGISTIC": op.Sigmoid,
    "LOG_SOFTMAX": op.LogSoftmax,
    "NEG": op.Neg,
    "RELU_0_TO_1": lambda x: op.Clip(x, 0, 1),
    "ROUND": op.Round,
    "RSQRT": lambda x: op.Reciprocal(op.Sqrt(x)),
    "SIGN": op.Sign,
    "SIN": op.Sin,
    "SQRT": op.Sqrt,
    "SQUARE": lambda x: x * x,
    **{name: ACTIVATIONS[name] for name in ("RELU", "RELU6", "RELU_N1_TO_1", "TANH")},
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ATAN2": arithmetic.atan2,
    "BITWISE_XOR": op.BitwiseXor,
    "EQUAL": op.Equal,
    "FLOOR_DIV": arithmetic.floor_divide,
    "FLOOR_MOD": arithmetic.floor_modulo,
    "GREATER": op.Greater,
    "GREATER_EQUAL": op.GreaterOrEqual,
    "LESS": op.Less,
    "LESS_EQUAL": op.LessOrEqual,
    "LOGICAL_AND": op.And,
    "LOGICAL_OR": op.Or,
    "MAXIMUM": op.Max,
    "MINIMUM": op.Min,
    "NOT_EQUAL": lambda a, b: op.Not(op.Equal(a, b)),
    "POW": op.Pow,
    "RIGHT_SHIFT": arithmetic.shift_right,
}
_FUSING = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul, "DIV": arithmetic.divide}


def _unary(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return lambda x: function(x)


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    return lambda a, b: function(a, b)


def _fusing(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lowering(a: Value, b: Value, *, activate: Fused) -> Value:
        return activate(function(a, b))

    return lowering


tflite.lowerings({name: _unary(function) for name, function in _UNARY.items()})
tflite.lowerings({name: _binary(function) for name, function in _BINARY.items()})
tflite.lowerings({name: _fusing(function) for name, function in _FUSING.items()})


@tflite.lowering
def ADD_N(first: Value, *others: Value) -> Value:
    return functools.reduce(operator.add, others, first)


@tflite.lowering
def SQUARED_DIFFERENCE(a: Value, b: Value) -> Value:
    return arithmetic.squared_difference(a, b)


@tflite.lowering
def LEAKY_RELU(x: Value, *, alpha: float) -> Value:
    return op.LeakyRelu(x, alpha=alpha)


@tflite.lowering
def PRELU(x: Value, alpha: Value) -> Value:
    return op.PRelu(x, alpha)


@tflite.lowering
def GELU(x: Value, *, approximate: bool) -> Value:
    return op.Gelu(x, approximate="tanh" if approximate else "none")


@tflite.lowering
def SOFTMAX(x: Value, *, beta: float) -> Value:
    return op.Softmax(x if beta == 1 else x * beta)


@tflite.lowering(quantized="kept")
def SELECT_V2(condition: Value, a: Value, b: Value) -> Value:
    return op.Where(condition, a, b)


@tflite.lowering(quantized="kept")
def SELECT(condition: Value, a: Value, b: Value) -> Value:
    return indexing.select_rows(condition, a, b)


@tflite.lowering
def BUCKETIZE(x: Value, *, boundaries: Sequence[float]) -> Value:
    return indexing.bucketize(x, boundaries)


@tflite.lowering
def FAKE_QUANT(x: Value, *, min: float, max: float, num_bits: int, narrow_range: bool) -> Value:
    return arithmetic.fake_quantize(x, min, max, num_bits, narrow_range)


@tflite.lowering(quantized="stored")
def CAST(x: Value, *, site: Site) -> Value:
    return numbers.convert(x, site.result.dtype)


@tflite.lowering
def QUANTIZE(x: Value, *, site: Site) -> Value:
    if site.result.quantization is None:
        raise ValueError("its result has no scale and zero point")
    return x


@tflite.lowering
def DEQUANTIZE(x: Value) -> Value:
    if arithmetic.is_integer(x):
        raise ValueError("its input has no scale and zero point")
    # From here on the numbers are plain floats, which a layer must not take for quantised ones.
    real = folded(x)
    return x.builder.alias(real) if real.stored else cast(real, np.float32)


@tflite.lowering(quantized="stored")
def DENSIFY(x: Value) -> Value:
    """Sparse tensors are made dense as they are read."""
    return x
