"""MIR's arithmetic, comparisons and activations."""

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.builder.quantization import quantize
from opweave.builder.registry import Dialect
from opweave.families.activations import capped_relu
from opweave.families.arithmetic import divide
from opweave.graph.ir import Value
from opweave.graph.types import Quantization, shapes_agree

mir = Dialect("mir")


@mir.lowering
def add(a: Value, b: Value) -> Value:
    return a + b


@mir.lowering
def sub(a: Value, b: Value) -> Value:
    return a - b


@mir.lowering
def mul(a: Value, b: Value) -> Value:
    return a * b


@mir.lowering
def div(a: Value, b: Value) -> Value:
    return divide(a, b)


@mir.lowering(name="max")
def maximum(a: Value, b: Value) -> Value:
    return op.Max(a, b)


@mir.lowering
def equal(a: Value, b: Value) -> Value:
    return _flags(op.Equal(a, b), a)


@mir.lowering
def greater(a: Value, b: Value) -> Value:
    return _flags(op.Greater(a, b), a)


@mir.lowering
def less(a: Value, b: Value) -> Value:
    return _flags(op.Less(a, b), a)


def _flags(comparison: Value, a: Value) -> Value:
    # MIR has no bool, and its comparisons broadcast only their second input.
    if a.shape is not None and comparison.shape is not None and not shapes_agree(a.shape, comparison.shape):
        raise ValueError(f"its second input does not broadcast to the shape of its first, {a}")
    return cast(comparison, np.uint8)


@mir.lowering(name="abs")
def absolute(x: Value) -> Value:
    return op.Abs(x)


@mir.lowering
def sqrt(x: Value) -> Value:
    return op.Sqrt(x)


@mir.lowering
def ReLU(x: Value) -> Value:
    return op.Relu(x)


@mir.lowering
def cappedReLU(x: Value, *, cap: float, site: Site) -> Value:
    y = capped_relu(x, cap)
    # Unlike MIR's other quantised ops, this one truncates.
    return quantize(y, site.result.quantization, "down") if site.result.quantization else y


@mir.lowering
def leakyReLU(x: Value, *, alpha: float) -> Value:
    return op.LeakyRelu(x, alpha=alpha)


@mir.lowering
def ELU(x: Value, *, alpha: float) -> Value:
    return op.Elu(x, alpha=alpha)


@mir.lowering
def hardswish(x: Value) -> Value:
    # ONNX defines HardSwish with a float32 sixth, which is too coarse for float64.
    return op.HardSwish(x) if x.dtype == np.float32 else x * capped_relu(x + 3, 6) / 6


@mir.lowering
def sigmoid(x: Value) -> Value:
    return op.Sigmoid(x)


@mir.lowering
def tanh(x: Value) -> Value:
    return op.Tanh(x)


@mir.lowering
def softmax(x: Value, *, axis: int, site: Site) -> Value:
    y = op.Softmax(x, axis=axis)
    # MIR ignores the zero point of a quantised result.
    declared = site.result.quantization
    return quantize(y, Quantization.of(declared.scale, 0, declared.dtype)) if declared else y
