"""libnd4j's arithmetic, comparisons and activations."""

import functools
import operator
from collections.abc import Callable

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.nd4j.arguments import Args, coded_dtype, nd4j, unary
from opweave.families import arithmetic, generators
from opweave.families.arithmetic import as_real
from opweave.graph.ir import Value

_SAME_TYPE: dict[str, Callable[[Value], Value]] = {
    "identity": lambda x: x,
    "stop_gradient": lambda x: x,
    "square": lambda x: x * x,
    "cube": lambda x: x * x * x,
    "abs": op.Abs,
    "neg": op.Neg,
    "sign": op.Sign,
    "floor": op.Floor,
    "ceil": op.Ceil,
    "boolean_not": op.Not,
}
_REAL: dict[str, Callable[[Value], Value]] = {
    "rint": op.Round,
    "exp": op.Exp,
    "log": op.Log,
    "sqrt": op.Sqrt,
    "rsqrt": lambda x: op.Reciprocal(op.Sqrt(x)),
    "reciprocal": op.Reciprocal,
    "sin": op.Sin,
    "cos": op.Cos,
    "erf": op.Erf,
    "tanh": op.Tanh,
    "sigmoid": op.Sigmoid,
    "softplus": arithmetic.softplus,
    "softsign": op.Softsign,
    "selu": arithmetic.selu,
    "swish": lambda x: x * op.Sigmoid(x),
    "mish": lambda x: x * op.Tanh(arithmetic.softplus(x)),
    "hardtanh": lambda x: op.Clip(x, -1, 1),
    "hardsigmoid": lambda x: op.Clip(x * 0.2 + 0.5, 0, 1),
    "logsigmoid": lambda x: -arithmetic.softplus(-x),
    # libnd4j means this approximation by the name.
    "gelu": lambda x: x * op.Sigmoid(x * 1.702),
}
_BINARY: dict[str, Callable[[Value, Value], Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": arithmetic.divide,
    "realdiv": arithmetic.divide,
    "reversesubtract": lambda a, b: b - a,
    "reversedivide": lambda a, b: arithmetic.divide(b, a),
    "floordiv": arithmetic.floor_divide,
    "floormod": arithmetic.floor_modulo,
    "squaredsubtract": arithmetic.squared_difference,
    "maximum": op.Max,
    "minimum": op.Min,
    "Pow": arithmetic.power,
    "equals": op.Equal,
    "not_equals": lambda a, b: op.Not(op.Equal(a, b)),
    "less": op.Less,
    "less_equal": op.LessOrEqual,
    "greater": op.Greater,
    "greater_equal": op.GreaterOrEqual,
    "boolean_and": op.And,
    "boolean_or": op.Or,
}


def _real(function: Callable[[Value], Value]) -> Callable[..., Value]:
    return unary(lambda x: function(as_real(x)))


def _binary(function: Callable[[Value, Value], Value]) -> Callable[..., Value]:
    def lowering(a: Value, b: Value | None = None, *, args: Args) -> Value:
        """A legacy scalar op has its operand in t0. Of two types, the declared one wins, else a float."""
        b = b or args.number(None, 0, dtype=a.dtype)
        dtype = b.dtype if as_real(b) is b and as_real(a) is not a else a.dtype
        if (declared := args.site.result.dtype) is not None and declared.kind != "b" and declared in (a.dtype, b.dtype):
            dtype = declared
        return function(cast(a, dtype), cast(b, dtype))

    return lowering


nd4j.lowerings({name: unary(function) for name, function in _SAME_TYPE.items()})
nd4j.lowerings({name: _real(function) for name, function in _REAL.items()})
nd4j.lowerings({name: _binary(function) for name, function in _BINARY.items()})


@nd4j.lowering
def identity_n(*values: Value, args: Args) -> list[Value]:
    return list(values)


@nd4j.lowering
def noop(*values: Value, args: Args) -> Value:
    return args.constant(True)


@nd4j.lowering
def assign(target: Value, value: Value, *, args: Args) -> Value:
    return generators.full_like(target, cast(value, target.dtype))


@nd4j.lowering(name="cast")
def cast_(x: Value, *, args: Args) -> Value:
    return cast(x, args.dtype(None) if args.dargs else coded_dtype(args.integer(0)))


@nd4j.lowering
def mergeadd(first: Value, *others: Value, args: Args) -> Value:
    return functools.reduce(operator.add, others, first)


@nd4j.lowering
def relu(x: Value, *, args: Args) -> Value:
    """t0 is the least result."""
    return op.Max(x, args.real(0)) if args.real(0, 0) else op.Relu(x)


@nd4j.lowering
def relu6(x: Value, *, args: Args) -> Value:
    return op.Clip(x, args.real(0, 0), 6)


@nd4j.lowering
def lrelu(x: Value, *, args: Args) -> Value:
    slope = args.real(0, 0.01)
    return op.Where(op.Less(x, 0), x * slope, x) if x.dtype == np.float64 else op.LeakyRelu(x, alpha=slope)


@nd4j.lowering
def elu(x: Value, *, args: Args) -> Value:
    return op.Elu(x, alpha=args.real(0, 1.0))


@nd4j.lowering
def softmax(x: Value, *, args: Args) -> Value:
    return op.Softmax(x, axis=args.integer(0, -1))


@nd4j.lowering
def log_softmax(x: Value, *, args: Args) -> Value:
    return op.LogSoftmax(x, axis=args.integer(0, -1))
