"""SameDiff's matrix products, convolutions, pooling and batch normalisation.

A window's iargs are its sizes, strides, paddings and dilations, each for every axis, and then its padding mode.
"""

from collections.abc import Callable
from dataclasses import replace

from opweave.builder.op import op
from opweave.dialects.nd4j.arguments import Args, Arguments, nd4j
from opweave.families import sizes
from opweave.families.convolution import convolve
from opweave.families.pooling import average_pool, max_pool
from opweave.families.shapes import swap_last_axes
from opweave.families.window import Window
from opweave.graph.ir import Value

_VALID, _SAME, _CAUSAL = range(3)


@nd4j.lowering
def matmul(a: Value, b: Value, *, args: Args) -> Value:
    def turned(x: Value, index: int) -> Value:
        return swap_last_axes(x) if args.integer(index, 0) and x.rank > 1 else x

    y = turned(op.MatMul(turned(a, 0), turned(b, 1)), 2)
    return y if args.real(0, 1) == 1 else y * args.real(0)


def _window(x: Value, size: list[int], channels_last: int, args: Arguments) -> Window:
    count = len(size)
    *numbers, mode = args.integers(4 * count + 1)
    strides, pads, dilations = (numbers[start : start + count] for start in range(count, 4 * count, count))
    window = Window(strides, pads, pads, bool(channels_last), None if set(dilations) == {1} else dilations)
    if mode not in (_VALID, _SAME, _CAUSAL):
        raise ValueError(f"its padding mode is {mode}")
    if mode == _CAUSAL:
        return replace(window.unpadded(), before=[span - 1 for span in window.spans(size)])
    return window.same(window.lengths(x), size) if mode == _SAME else window


def _convolution(count: int, depthwise: bool = False) -> Callable[..., Value]:
    def lowering(x: Value, kernel: Value, bias: Value | None = None, *, args: Args) -> Value:
        # The weights are [*size, in, out], [out, in, *size] or [out, *size, in].
        orders = [count + 1, count, *range(count)], [*range(count + 2)], [0, count + 1, *range(1, count + 1)]
        if (layout := args.integer(4 * count + 2, 0)) not in (0, 1, 2):
            raise ValueError(f"its weights have the format {layout}")
        weights = op.Transpose(kernel, perm=orders[layout])
        size, groups = [weights.size(axis) for axis in range(2, count + 2)], weights.size(1) if depthwise else 1
        if depthwise:
            weights = sizes.reshape(op.Transpose(weights, perm=[1, 0, 2, 3]), [weights.size(0) * groups, 1, *size])
        window = _window(x, size, args.integer(4 * count + 1, 0), args)
        return convolve(x, weights, bias and op.Reshape(bias, [-1]), window, groups)

    return lowering


def _pooling(count: int, average: bool) -> Callable[..., Value]:
    def lowering(x: Value, *, args: Args) -> Value:
        size = args.integers(count)
        window = _window(x, size, args.integer(4 * count + 2, 0), args)
        if average:
            return average_pool(x, size, window, count_padding=bool(args.integer(4 * count + 1, 0)))
        return max_pool(x, size, window)

    return lowering


nd4j.lowerings(
    {
        "conv1d": _convolution(1),
        "conv2d": _convolution(2),
        "conv3dnew": _convolution(3),
        "depthwise_conv2d": _convolution(2, depthwise=True),
        "maxpool2d": _pooling(2, average=False),
        "maxpool3dnew": _pooling(3, average=False),
        "avgpool2d": _pooling(2, average=True),
        "avgpool3dnew": _pooling(3, average=True),
    }
)


@nd4j.lowering
def batchnorm(x: Value, mean: Value, variance: Value, *others: Value, args: Args) -> Value:
    """i0 and i1 say whether a scale and an offset follow. The other iargs are the axes that the statistics have."""
    scaled, shifted = map(bool, args.integers(2))
    if len(others) < scaled + shifted:
        raise TypeError(f"it needs {3 + scaled + shifted} inputs, and has {3 + len(others)}")
    axes = [x.axis(axis) for axis in args.iargs[2:] or [-1]]

    def placed(values: Value) -> Value:
        return op.Reshape(values, [-1, *[1] * (x.rank - 1 - axes[0])]) if len(axes) == 1 else values

    factor = placed((others[0] if scaled else 1) / op.Sqrt(variance + args.real(0)))
    return x * factor + ((placed(others[scaled]) if shifted else 0) - placed(mean) * factor)
