"""Ops that take each element by itself, and ops that work along some axes and leave the others apart."""

from collections.abc import Iterable

from opweave.analysis.effects import (
    Call,
    Effect,
    Link,
    Mixes,
    NoRule,
    Use,
    aligned,
    broadcast,
    kept,
    resized,
    rule,
)
from opweave.analysis.symbols import opaque

_OPSET_WITH_ONE_SOFTMAX_AXIS = 13
_REDUCTIONS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceL2", "ReduceSumSquare"), Use.SUMMED),
    **dict.fromkeys(("ReduceMean", "ReduceMin", "ReduceProd", "ReduceLogSum", "ReduceLogSumExp"), Use.MIXED),
    "ReduceMax": Use.MAXIMUM,
}


@rule("Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Cast CastLike Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu")
@rule("HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Log Mish Neg Not Reciprocal RegexFullMatch Relu Round Selu")
@rule("Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu")
@rule("Gelu QuickGelu QLinearSigmoid QLinearLeakyRelu MurmurHash3", "com.microsoft")
@rule("Binarizer CategoryMapper LabelEncoder", "ai.onnx.ml")
def unary(call: Call) -> Effect:
    shape = call.shape()
    if call.node.op == "CastLike":
        call.account_for(1)
    return Effect([shape], [(call.input(0), range(len(shape)))], pointwise=True)


@rule("Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min")
@rule("Mod Mul Or Pow PRelu StringConcat Sub Sum Where Xor")
@rule("BiasGelu FastGelu QLinearAdd QLinearMul", "com.microsoft")
def elementwise(call: Call) -> Effect:
    if call.get("broadcast"):
        raise NoRule("broadcasts as ONNX did before opset 7")
    operands = [(value, call.shape(index)) for index, value in enumerate(call.node.inputs) if value]
    result = broadcast(*[shape for _, shape in operands])
    return Effect([result], [(value, aligned(shape, len(result))) for value, shape in operands], pointwise=True)


@rule("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
def random(call: Call) -> Effect:
    raise Mixes("draws random numbers for the whole batch")


@rule("DynamicQuantizeLinear")
@rule("DynamicQuantizeLSTM DynamicQuantizeMatMul", "com.microsoft")
def dynamic_quantization(call: Call) -> Effect:
    raise Mixes("picks one scale for the whole batch")


@rule("Dropout")
def dropout(call: Call) -> Effect:
    if call.input(2) and ((training := call.constant(2)) is None or training.any()):
        return random(call)
    effect = unary(call)
    effect.shapes = [call.shape()] * 2
    return effect


@rule("QuantizeLinear DequantizeLinear")
@rule("QuantizeLinear DequantizeLinear", "com.microsoft")
def quantization(call: Call) -> Effect:
    shape, scales = call.shape(), call.shape(1)
    if all(size == 1 for size in scales):
        return unary(call)
    axis = call.axis(1)
    if call.get("block_size"):
        links = kept(len(shape), {axis: Use.MOVED})
        return Effect([shape], [(value, links) for value in call.node.inputs])
    return Effect([shape], [(call.input(0), kept(len(shape))), (call.input(1), [axis]), (call.input(2), [axis])])


def along(call: Call, axes: Iterable[int], use: Use = Use.MIXED) -> Effect:
    """The effect of an op that keeps its input's shape."""
    shape = call.shape()
    return Effect([shape], [(call.input(0), kept(len(shape), dict.fromkeys(axes, use)))])


def _reduced(call: Call, axes: list[int], use: Use) -> Effect:
    shape = call.shape()
    if call.get("keepdims", 1):
        effect = along(call, axes, use)
        effect.shapes = [resized(shape, dict.fromkeys(axes, 1))]
        return effect
    left = [axis for axis in range(len(shape)) if axis not in axes]
    links: list[Link] = [left.index(axis) if axis in left else use for axis in range(len(shape))]
    return Effect([tuple(shape[axis] for axis in left)], [(call.input(0), links)])


@rule(" ".join(_REDUCTIONS))
def reduction(call: Call) -> Effect:
    rank = len(call.shape())
    axes = call.axes(1, rank) or ([] if call.get("noop_with_empty_axes") else list(range(rank)))
    return _reduced(call, axes, _REDUCTIONS[call.node.op])


@rule("ArgMax ArgMin")
def argument(call: Call) -> Effect:
    return _reduced(call, [call.axis(0)], Use.MIXED)


@rule("Softmax LogSoftmax Hardmax")
def softmax(call: Call) -> Effect:
    if call.facts.opset >= _OPSET_WITH_ONE_SOFTMAX_AXIS:
        axes = [call.axis(-1)]
    else:
        axes = list(range(call.axis(1), len(call.shape())))
    return along(call, axes, Use.SOFTMAX if call.node.op == "Softmax" and len(axes) == 1 else Use.MIXED)


@rule("CumSum")
def running_sum(call: Call) -> Effect:
    return along(call, call.axes(1, len(call.shape())) or [], Use.MIXED if call.get("reverse") else Use.PREFIX)


@rule("TopK")
def top(call: Call) -> Effect:
    axis, (k,) = call.axis(-1), call.sizes(1, "k", natural=True) or []
    effect = along(call, [axis])
    effect.shapes = [resized(call.shape(), {axis: k})] * 2
    return effect


@rule("LpNormalization")
def lp_normalization(call: Call) -> Effect:
    return along(call, [call.axis(-1)])


@rule("MeanVarianceNormalization")
def mean_variance_normalization(call: Call) -> Effect:
    return along(call, call.axes(1, len(call.shape())) or [0, 2, 3])


@rule("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_normalization(call: Call) -> Effect:
    shape = call.shape()
    axes = range(call.axis(-1), len(shape))
    effect = along(call, axes)
    weights = [(value, aligned(call.shape(n), len(shape))) for n, value in enumerate(call.node.inputs) if n and value]
    statistics = resized(shape, dict.fromkeys(axes, 1))
    return Effect([shape, statistics, statistics], [*effect.links, *weights])


@rule("SkipLayerNormalization SkipSimplifiedLayerNormalization", "com.microsoft")
def skip_layer_normalization(call: Call) -> Effect:
    shape = call.shape()
    last = len(shape) - 1
    skip = [*aligned(call.shape(1), len(shape))[:-1], Use.MIXED]
    statistics = resized(shape, {last: 1})
    return Effect([shape, statistics, statistics, shape], [*along(call, [last]).links, (call.input(1), skip)])


@rule("InstanceNormalization GroupNormalization LRN")
def sample_normalization(call: Call) -> Effect:
    return along(call, range(1, len(call.shape())))


@rule("BatchNormalization")
def batch_normalization(call: Call) -> Effect:
    if call.get("training_mode") or len(call.node.results) > 1:
        raise Mixes("takes statistics over the whole batch")
    return along(call, [1] if call.get("spatial", 1) else range(1, len(call.shape())), Use.MOVED)


@rule("Trilu")
def triangle(call: Call) -> Effect:
    rank = len(call.shape())
    return along(call, [rank - 2, rank - 1], Use.PREFIX)


@rule("ReverseSequence")
def reverse_sequence(call: Call) -> Effect:
    effect = along(call, [call.get("time_axis", 0)])
    return Effect(effect.shapes, [*effect.links, (call.input(1), [call.get("batch_axis", 1)])])


@rule("Det")
def determinant(call: Call) -> Effect:
    stack = call.shape()[:-2]
    return Effect([stack], [(call.input(0), [*range(len(stack)), Use.MIXED, Use.MIXED])])


@rule("STFT")
def short_time_fourier(call: Call) -> Effect:
    rows, samples, _ = call.shape()
    shape = rows, opaque("frames", call.node, samples), opaque("bins", call.node), 2
    return Effect([shape], [(call.input(0), [0, Use.MIXED, Use.MIXED])])


@rule("DFT")
def fourier(call: Call) -> Effect:
    shape = call.shape()
    rank, default = len(shape), call.get("axis", 1 if call.facts.opset < 20 else -2)
    (axis,) = call.axes(2, rank) or [default % rank]
    effect = along(call, [axis, rank - 1])
    parts = 1 if call.get("inverse") and call.get("onesided") else 2
    effect.shapes = [resized(shape, {axis: opaque("bins", call.node, shape[axis]), rank - 1: parts})]
    return effect
