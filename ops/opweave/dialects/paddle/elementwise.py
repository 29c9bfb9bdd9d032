"""Arithmetic on tensors, cell by cell."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.paddle.activations import activated
from opweave.dialects.paddle.schema import Values, dtype_of, operator
from opweave.families import arithmetic
from opweave.graph.ir import Value

Binary = Callable[[Value, Value], Value]


def _logical(function: Binary) -> Binary:
    return lambda x, y: function(cast(x, bool), cast(y, bool))


def _equal(x: Value, y: Value) -> Value:
    """Paddle takes floats that are within 1e-8 to be equal."""
    real = x.dtype is not None and x.dtype.kind == "f"
    return op.Or(op.Equal(x, y), op.Less(op.Abs(x - y), 1e-8)) if real else op.Equal(x, y)


_ARITHMETIC: dict[str, Binary] = {
    **{name.lower(): getattr(op, name) for name in ("Add", "Sub", "Mul", "Max", "Min", "Pow")},
    "div": arithmetic.divide,
}
_BINARY: dict[str, Binary] = {
    **{f"elementwise_{name}": function for name, function in _ARITHMETIC.items()},
    **{f"fusion_elementwise_{name}_activation": function for name, function in _ARITHMETIC.items()},
    "fusion_elementwise_mod_activation": arithmetic.floor_modulo,
    **{f"logical_{name.lower()}": _logical(getattr(op, name)) for name in ("And", "Or", "Xor")},
    **dict.fromkeys(("notequal", "not_equal"), lambda x, y: op.Not(_equal(x, y))),
    "bitwise_and": lambda x, y: op.And(x, y) if x.dtype == bool else op.BitwiseAnd(x, y),
    "bitwise_or": lambda x, y: op.Or(x, y) if x.dtype == bool else op.BitwiseOr(x, y),
    "equal": _equal,
    "less_than": op.Less,
    "less_equal": op.LessOrEqual,
    "greater_than": op.Greater,
    "greater_equal": op.GreaterOrEqual,
}


def aligned(x: Value, y: Value, axis: int) -> tuple[Value, Value]:
    """The tensor of lower rank starts at `axis` of the other. Its last axes may stick out if their size is 1."""
    if x.dtype != y.dtype and x.dtype is not None and y.dtype is not None:
        reals = [dtype for dtype in (x.dtype, y.dtype) if dtype.kind == "f"]
        x, y = (cast(value, np.result_type(*reals or (x.dtype, y.dtype))) for value in (x, y))
    if axis == -1 or x.rank == y.rank or not x.rank or not y.rank:
        return x, y
    if x.rank < y.rank:
        return aligned(y, x, axis)[::-1]
    spare = x.rank - y.rank - (axis if axis >= 0 else x.rank - y.rank + axis + 1)
    if spare < 0:
        return x, op.Squeeze(y, list(range(spare, 0)))
    return x, op.Unsqueeze(y, list(range(-spare, 0))) if spare else y


def _register(name: str, function: Binary) -> None:
    @operator(name, shares="X")
    def binary(X: Value, Y: Value, *, axis: int = -1, act_type: str = "", **fused: Any) -> Value:
        result = function(*aligned(X, Y, axis))
        if fused.get("fuse_scale"):
            result = _affine(result, fused.get("scale", 1), fused.get("bias", 0))
            act_type = fused.get("activation_type", act_type)
        return activated(result, act_type, fused)


for _name, _function in _BINARY.items():
    _register(_name, _function)


@operator(shares="X")
def elementwise_floordiv(X: Value, Y: Value, *, axis: int = -1, saved_by: int = 0) -> Value:
    """It rounded towards zero before Paddle 2.6."""
    return (arithmetic.floor_divide if saved_by >= 2006000 else arithmetic.divide)(*aligned(X, Y, axis))


@operator(shares="X")
def elementwise_mod(X: Value, Y: Value, *, axis: int = -1, saved_by: int = 0) -> Value:
    """In Paddle 1, a remainder of integers has the sign of X. A `.nb` file has no version."""
    x, y = aligned(X, Y, axis)
    if arithmetic.is_integer(x) and 0 < saved_by < 2000000:
        return x - arithmetic.divide(x, y) * y
    return arithmetic.floor_modulo(x, y)


def _affine(x: Value, factor: float, bias: float) -> Value:
    if arithmetic.is_integer(x):
        factor, bias = int(factor), int(bias)
    x = x if factor == 1 else x * factor
    return x + bias if bias else x


@operator(shares="X")
def scale(
    X: Value,
    ScaleTensor: Value | None = None,
    *,
    scale: float = 1,
    bias: float = 0,
    bias_after_scale: bool = True,
    activation_type: str = "",
    **fused: Any,
) -> Value:
    before, after = (0, bias) if bias_after_scale else (bias, 0)
    y = _affine(X, 1, before)
    if ScaleTensor:
        y, scale = y * cast(op.Squeeze(op.Reshape(ScaleTensor, [1]), [0]), X.dtype), 1
    y = activated(_affine(y, scale, after), activation_type, fused)
    return _affine(y, fused["scale1"], fused["bias1"]) if fused.get("fuse_scaleact") else y


@operator(shares="X")
def power(X: Value, *, scale: float = 1, shift: float = 0, power: float = 1) -> Value:
    y = _affine(X, scale, shift)
    return y if power == 1 else op.Pow(y, np.array(power, X.dtype))


@operator("pow", shares="X")
def pow_(X: Value, FactorTensor: Value | None = None, *, factor: float = 1) -> Value:
    return op.Pow(X, FactorTensor or np.array(factor, X.dtype))


@operator(shares="X")
def increment(X: Value, *, step: float = 1) -> Value:
    return _affine(X, 1, step)


@operator(shares="X")
def axpy(Scale: Value, X: Value, Bias: Value) -> Value:
    """There is one scale for each channel of each sample."""
    return X * op.Reshape(Scale, op.Concat(op.Shape(X, end=2), np.ones(X.rank - 2, np.int64), axis=0)) + Bias


@operator("cast", shares="X")
def cast_(X: Value, *, out_dtype: int) -> Value:
    return cast(X, dtype_of(out_dtype))


@operator("sum", shares="X")
def sum_(X: Values) -> Value:
    return sum(X[1:], X[0])


@operator(shares="X")
def where(Condition: Value, X: Value, Y: Value) -> Value:
    return op.Where(Condition, X, Y)


@operator(shares="X")
def dropout(X: Value, *, dropout_prob: float = 0.5, dropout_implementation: str = "downgrade_in_infer") -> Value:
    return X if dropout_implementation == "upscale_in_train" else _affine(X, 1 - dropout_prob, 0)
