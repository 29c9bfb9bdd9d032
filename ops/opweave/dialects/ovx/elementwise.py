"""ovxlib's arithmetic, comparisons, activations and reductions."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.ovx.conventions import (
    Enum,
    alike,
    along,
    choice,
    in_floats,
    in_own_types,
    numpy_axis,
    older,
    real,
)
from opweave.families import arithmetic, sizes
from opweave.families.shapes import swap_last_axes
from opweave.graph.ir import Value

_UNARY: dict[str, Callable[[Value], Value]] = {
    "ACOSH": op.Acosh,
    "ATAN": op.Atan,
    "ATANH": op.Atanh,
    "CEIL": op.Ceil,
    "COS": op.Cos,
    "ERF": op.Erf,
    "EXP": op.Exp,
    "LOG": op.Log,
    "MISH": op.Mish,
    "RCP": op.Reciprocal,
    "RELU": op.Relu,
    "RELU1": lambda x: op.Clip(x, -1, 1),
    "RELU6": lambda x: op.Clip(x, 0, 6),
    "ROUND": op.Round,
    "RSQRT": lambda x: op.Reciprocal(op.Sqrt(x)),
    "SIGMOID": op.Sigmoid,
    "SIGN": op.Sign,
    "SIN": op.Sin,
    "SOFTRELU": op.Softplus,
    "SOFTSIGN": op.Softsign,
    "SQRT": op.Sqrt,
}
_EXACT_UNARY: dict[str, Callable[[Value], Value]] = {"ABS": op.Abs, "NEG": op.Neg, "SQUARE": lambda x: x * x}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "ADD": op.Add,
    "SUBTRACT": op.Sub,
    "MAXIMUM": op.Max,
    "MINIMUM": op.Min,
    "FLOORDIV": arithmetic.floor_divide,
}


def _widened(*values: Value) -> list[Value]:
    """Integers get room, so that a result saturates rather than wraps."""
    return [x if x.dtype is not None and x.dtype.kind == "f" else cast(x, np.int64) for x in alike(*values)]


def _register_tables() -> None:
    def unary(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
        return lambda x: function(*_widened(x))

    def binary(function: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
        return lambda a, b: function(*_widened(a, b))

    for name, function in (_UNARY | _EXACT_UNARY).items():
        (in_floats if name in _UNARY else in_own_types).named(name)(unary(function))
    for name, combine in _BINARY.items():
        in_own_types.named(name)(binary(combine))


_register_tables()


def _times(x: Value, factor: float) -> Value:
    return x if factor == 1 else real(x) * factor


@in_own_types
def MULTIPLY(a: Value, b: Value, *, scale: float = 0) -> Value:
    return _times(op.Mul(*_widened(a, b)), scale)


@in_floats
def DIVIDE(a: Value, b: Value, *, scale: float = 0) -> Value:
    return _times(a / b, scale)


@in_floats
def POW(a: Value, b: Value) -> Value:
    return op.Pow(a, b)


@in_own_types
def MOD(a: Value, b: Value, *, fmod: bool = False) -> Value:
    a, b = _widened(a, b)
    if not arithmetic.is_integer(a):
        return op.Mod(a, b, fmod=1)
    return a - arithmetic.divide(a, b) * b if fmod else arithmetic.floor_modulo(a, b)


@in_own_types
def ADDN(first: Value, *others: Value) -> Value:
    return functools.reduce(op.Add, _widened(first, *others))


@in_own_types
def A_TIMES_B_PLUS_C(a: Value, b: Value, c: Value) -> Value:
    a, b, c = _widened(a, b, c)
    return a * b + c


@in_floats
def SCALE(x: Value, factor: Value, offset: Value | None = None, *, axis: int = 0, bias: float = 0) -> Value:
    at = numpy_axis(x.rank, axis)

    def placed(parameter: Value) -> Value:
        return along(parameter, x, at) if parameter.shape == (sizes.extent(x, at),) else parameter

    return x * placed(factor) + placed(offset) if offset else x * placed(factor)


@in_floats
def MATRIXMUL(a: Value, b: Value, *, transpose: Sequence[int] = (), adjoint: Sequence[int] = ()) -> Value:
    swapped = [any([*transpose[side : side + 1], *adjoint[side : side + 1]]) for side in (0, 1)]
    return op.MatMul(*(swap_last_axes(x) if swap else x for x, swap in zip((a, b), swapped, strict=True)))


def _compared(a: Value, b: Value, kind: str) -> Value:
    if kind == "NOT_EQUAL":
        return op.Not(op.Equal(a, b))
    names = {"GREAT": "Greater", "GREAT_EQUAL": "GreaterOrEqual", "LESS_EQUAL": "LessOrEqual"}
    return a.builder.add(names.get(kind, kind.title()), [a, b])[0]


@in_own_types
def RELATIONAL_OPS(a: Value, b: Value, *, op: Enum = 0) -> Value:
    a, b = _widened(a, b)
    return _compared(a, b, choice(op, "VSI_NN_RELATIONAL_OPS_", "GREAT GREAT_EQUAL LESS LESS_EQUAL NOT_EQUAL EQUAL"))


@in_own_types
def LOGICAL_OPS(a: Value, b: Value, *, op: Enum = 0) -> Value:
    return a.builder.add(choice(op, "VSI_NN_LOGICAL_", "OR AND XOR").title(), [cast(a, bool), cast(b, bool)])[0]


@in_own_types
def LOGICAL_NOT(x: Value) -> Value:
    return op.Not(cast(x, bool))


@in_own_types
def SELECT(condition: Value, a: Value, b: Value) -> Value:
    return op.Where(cast(condition, bool), *alike(a, b))


@in_floats
def FLOOR(x: Value, *, type: Enum = 0) -> Value:
    return op.Floor(x)


@in_floats
def LEAKY_RELU(x: Value, *, leaky_ratio: float = 0) -> Value:
    return op.LeakyRelu(x, alpha=float(leaky_ratio))


@in_floats
def PRELU(x: Value, alpha: Value, *, axis: int = 2, graph_version: Sequence[int] = ()) -> Value:
    if older(graph_version, 1, 1, 20) and sum(size != 1 for size in alpha.shape or ()) <= 1:
        alpha = along(op.Reshape(alpha, [-1]), x, numpy_axis(x.rank, axis if axis < x.rank else 0))
    return op.PRelu(x, alpha)


@in_floats
def RELUN(x: Value, *, relu_clamp_top: float = 0, relu_clamp_bottom: float = 0) -> Value:
    return op.Clip(x, relu_clamp_bottom, relu_clamp_top)


@in_floats
def CLIP(x: Value, *, min: float = 0, max: float = 0) -> Value:
    return op.Clip(x, min, max)


@in_floats
def RELU_KERAS(x: Value, *, alpha: float = 0, max_value: float = 0, threshold: float = 0) -> Value:
    capped = op.Min(x, max_value)
    return op.Where(op.Less(capped, threshold), (capped - threshold) * alpha, capped)


@in_floats
def TANH(x: Value, *, scale_a: float = 0, scale_b: float = 0) -> Value:
    return _times(op.Tanh(_times(x, scale_b)), scale_a)


@in_floats
def DROPOUT(x: Value, *, ratio: float = 0) -> Value:
    return x * ratio


@in_floats
def LINEAR(x: Value, *, a: float = 0, b: float = 0) -> Value:
    return x * a + b


@in_floats
def ELU(x: Value, *, alpha: float = 1.0, graph_version: Sequence[int] = ()) -> Value:
    return op.Elu(x, alpha=1.0 if older(graph_version, 1, 1, 29) else alpha)


@in_floats
def SELU(x: Value, *, alpha: float = 1.67326319, gamma: float = 1.05070102) -> Value:
    return op.Selu(x, alpha=alpha, gamma=gamma)


@in_floats
def CELU(x: Value, *, alpha: float = 0) -> Value:
    return op.Celu(x, alpha=alpha) if alpha else op.Relu(x)


@in_floats
def GELU(x: Value, *, approximate: bool = False) -> Value:
    return op.Gelu(x, approximate="tanh" if approximate else "none")


@in_floats
def SWISH(x: Value, *, beta: float = 1, type: Enum = 0) -> Value:
    return op.HardSwish(x) if choice(type, "VSI_NN_", "SWISH HSWISH") == "HSWISH" else x * op.Sigmoid(_times(x, beta))


@in_floats
def HARD_SIGMOID(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return op.HardSigmoid(x, alpha=alpha, beta=beta)


@in_floats
def INVERSE_SIGMOID(x: Value, *, eps: float = 1e-5) -> Value:
    p = op.Clip(x, 0, 1)
    return op.Log(op.Max(p, eps) / op.Max(1 - p, eps))


@in_floats
def SOFTMAX(x: Value, *, beta: float = 1, axis: int = 0, graph_version: Sequence[int] = ()) -> Value:
    if older(graph_version, 1, 1, 7):
        axis = 0 if x.rank < 3 else 2
    return op.Softmax(_times(x, beta), axis=numpy_axis(x.rank, axis))


@in_floats
def LOG_SOFTMAX(x: Value, *, betaValue: float = 0, axis: int = 0) -> Value:
    return op.LogSoftmax(_times(x, betaValue), axis=numpy_axis(x.rank, axis))


def _axes(x: Value, axes: Sequence[int]) -> Value:
    return sizes.vector(x, [numpy_axis(x.rank, axis) for axis in axes])


@in_own_types
def REDUCE(x: Value, *, type: Enum = 0, axis: Sequence[int] = (), keep_dim: bool = False) -> Value:
    kind = choice(type, "VSI_NN_REDUCE_", "- MEAN MAX MIN SUM ALL ANY PROD")
    if kind in ("ALL", "ANY"):
        x, kind = cast(x, bool), "MIN" if kind == "ALL" else "MAX"
    elif kind not in ("MAX", "MIN"):
        x = real(x) if kind == "MEAN" else _widened(x)[0]
    return arithmetic.reduce(getattr(op, f"Reduce{kind.title()}"), x, _axes(x, axis), keep_dim)


@in_floats
def MOMENTS(x: Value, *, axis: Sequence[int] = (), keep_dim: bool = False) -> list[Value]:
    centred = x - arithmetic.mean(x, _axes(x, axis), True)
    return [arithmetic.mean(each, _axes(x, axis), keep_dim) for each in (x, centred * centred)]


@in_own_types
def ARGMAX(x: Value, *, axis: int = 2, keep_dims: bool = False) -> Value:
    return cast(op.ArgMax(*_widened(x), axis=numpy_axis(x.rank, axis), keepdims=keep_dims), np.int32)


@in_own_types
def ARGMIN(x: Value, *, axis: int = 2, keep_dims: bool = False) -> Value:
    return cast(op.ArgMin(*_widened(x), axis=numpy_axis(x.rank, axis), keepdims=keep_dims), np.int32)


@in_own_types
def CUMSUM(x: Value, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Value:
    return op.CumSum(*_widened(x), np.int64(numpy_axis(x.rank, axis)), exclusive=exclusive, reverse=reverse)
