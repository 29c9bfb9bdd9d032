"""Functions of one tensor, alone or fused into another op."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.builder.quantization import round_half_away
from opweave.dialects.paddle.schema import keeps_rank_zero, operator
from opweave.families import sizes
from opweave.graph.ir import Value

_UNARY: dict[str, Callable[[Value], Value]] = {
    **{name.lower(): getattr(op, name) for name in ("Relu", "Sigmoid", "Tanh", "Log", "Exp", "Floor", "Ceil", "Sqrt")},
    **{name.lower(): getattr(op, name) for name in ("Softsign", "Abs", "Sin", "Cos", "Tan", "Atan", "Erf", "Sign")},
    "reciprocal": op.Reciprocal,
    "negative": op.Neg,
    "logical_not": lambda x: op.Not(cast(x, bool)),
    "bitwise_not": lambda x: op.Not(x) if x.dtype == bool else op.BitwiseNot(x),
    "square": lambda x: x * x,
    "rsqrt": lambda x: op.Reciprocal(op.Sqrt(x)),
    "silu": lambda x: x * op.Sigmoid(x),
    "log2": lambda x: op.Log(x) / math.log(2),
    "isnan_v2": op.IsNaN,
    "isinf_v2": op.IsInf,
}


def _register(name: str, function: Callable[[Value], Value]) -> None:
    @operator(name, shares="X")
    def unary(X: Value) -> Value:
        return function(X)


for _name, _function in _UNARY.items():
    _register(_name, _function)


@operator("round", shares="X")
def round_(X: Value, *, saved_by: int = 0, decimals: int = 0) -> Value:
    """Ties went away from zero until Paddle 3."""
    rounded = op.Round if saved_by >= 3000000 else round_half_away
    return rounded(X * 10.0**decimals) / 10.0**decimals if decimals else rounded(X)


@operator(shares="X")
def relu6(X: Value, *, threshold: float = 6, saved_by: int = 0) -> Value:
    """The releases that have rank 0 also ignore the threshold, and the beta of `swish`."""
    return op.Clip(X, 0, 6 if keeps_rank_zero(saved_by) else threshold)


@operator(shares="X")
def swish(X: Value, *, beta: float = 1, saved_by: int = 0) -> Value:
    return X * op.Sigmoid(X if beta == 1 or keeps_rank_zero(saved_by) else X * beta)


@operator(shares="X")
def relu_clipped(X: Value, *, Relu_clipped_coef: float = 6) -> Value:
    return op.Clip(X, 0, Relu_clipped_coef)


@operator(shares="X")
def brelu(X: Value, *, t_min: float = 0, t_max: float = 24) -> Value:
    return op.Clip(X, t_min, t_max)


@operator(shares="X")
def leaky_relu(X: Value, *, alpha: float = 0.02) -> Value:
    return op.LeakyRelu(X, alpha=alpha)


@operator(shares="X")
def elu(X: Value, *, alpha: float = 1) -> Value:
    return op.Elu(X, alpha=alpha)


@operator(shares="X")
def selu(X: Value, *, scale: float = 1.0507009873554805, alpha: float = 1.6732632423543772) -> Value:
    return op.Selu(X, alpha=alpha, gamma=scale)


@operator(shares="X")
def hard_sigmoid(X: Value, *, slope: float = 0.2, offset: float = 0.5) -> Value:
    return op.HardSigmoid(X, alpha=slope, beta=offset)


@operator(shares="X")
def hard_swish(X: Value, *, threshold: float = 6, scale: float = 6, offset: float = 3) -> Value:
    gate = op.HardSigmoid(X, alpha=1 / threshold, beta=offset / threshold)
    return X * (gate if threshold == scale else gate * (threshold / scale))


@operator(shares="X")
def gelu(X: Value, *, approximate: bool = False) -> Value:
    return op.Gelu(X, approximate="tanh" if approximate else "none")


@operator(shares="X")
def softplus(X: Value, *, beta: float = 1, threshold: float = 20) -> Value:
    return op.Where(op.Greater(X * beta, threshold), X, op.Softplus(X * beta) / beta)


@operator(shares="X")
def mish(X: Value, *, threshold: float = 20) -> Value:
    return X * op.Tanh(softplus(X, threshold=threshold))


@operator(shares="X")
def prelu(X: Value, Alpha: Value, *, mode: str = "all", data_format: str = "NCHW") -> Value:
    if mode == "element":
        return op.PRelu(X, sizes.reshape(Alpha, sizes.extents(X)[1:]))
    trailing = X.rank - 2 if mode == "channel" and data_format.startswith("NC") else 0
    return op.PRelu(X, op.Reshape(Alpha, [-1, *[1] * trailing]))


@operator(shares="X")
def softmax(X: Value, *, axis: int = -1) -> Value:
    return op.Softmax(X, axis=axis)


@operator(shares="X")
def log_softmax(X: Value, *, axis: int = -1) -> Value:
    return op.LogSoftmax(X, axis=axis)


@operator(shares="X")
def clip(
    X: Value, Min: Value | None = None, Max: Value | None = None, *, min: float = -math.inf, max: float = math.inf
) -> Value:
    def bound(tensor: Value | None, number: float) -> Any:
        if tensor:
            return cast(op.Squeeze(op.Reshape(tensor, [1]), [0]), X.dtype)
        if X.dtype is None or X.dtype.kind == "f":
            return number
        return int(number) if np.iinfo(X.dtype).min <= number <= np.iinfo(X.dtype).max else None

    return op.Clip(X, bound(Min, min), bound(Max, max))


def activated(x: Value, name: str, fused: Mapping[str, Any], slopes: Value | None = None) -> Value:
    """An activation that is fused into an op, whose attributes are `fused`. Each op names them in its own way."""

    def number(default: float, *names: str) -> float:
        return float(next((fused[name] for name in names if name in fused), default))

    match name:
        case "" | "identity":
            return x
        case "relu6":
            return relu6(x, threshold=number(6, "fuse_brelu_threshold", "alpha", "threshold"))
        case "leaky_relu":
            return leaky_relu(x, alpha=number(0.02, "leaky_relu_alpha", "alpha", "fuse_alpha"))
        case "swish":
            return swish(x, beta=number(1, "swish_scale"))
        case "hard_sigmoid":
            return hard_sigmoid(x, slope=number(0.2, "slope"), offset=number(0.5, "offset"))
        case "hard_swish":
            defaults = {"threshold": 6, "scale": 6, "offset": 3}
            return hard_swish(x, **{key: number(value, f"hard_swish_{key}") for key, value in defaults.items()})
        case "gelu":
            return gelu(x, approximate=bool(fused.get("approximate")))
        case "prelu" if slopes:
            return prelu(x, slopes, mode=fused.get("prelu_mode", "all"))
    if name not in _UNARY:
        raise ValueError(f"its fused activation '{name}' is unknown")
    return _UNARY[name](x)
