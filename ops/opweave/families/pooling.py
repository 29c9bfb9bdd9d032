"""Max and average pooling."""

from collections.abc import Sequence

import numpy as np

from opweave.builder.op import cast, op
from opweave.families import sizes
from opweave.families.window import Window, pad_spatial
from opweave.graph.ir import Value


def max_pool(x: Value, size: Sequence[int], window: Window) -> Value:
    """Max pooling, in which padding never wins."""
    x = window.enter(x)
    if _pads_past(size, window):
        assert x.dtype is not None
        lowest = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else np.finfo(x.dtype).min
        x, window = pad_spatial(x, window.before, window.after, np.array(lowest, x.dtype)), window.unpadded()
    return window.leave(op.MaxPool(x, kernel_shape=size, **window.attributes))


def average_pool(x: Value, size: Sequence[int], window: Window, count_padding: bool) -> Value:
    x = window.enter(x)
    if not _pads_past(size, window):
        return window.leave(op.AveragePool(x, kernel_shape=size, count_include_pad=count_padding, **window.attributes))

    def pooled(image: Value) -> Value:
        padded = pad_spatial(image, window.before, window.after)
        return op.AveragePool(padded, kernel_shape=size, **window.unpadded().attributes)

    if count_padding:
        return window.leave(pooled(x))
    real = x.dtype if x.dtype is not None and x.dtype.kind == "f" else np.float64
    ones = op.Expand(np.ones((1,) * (len(size) + 2), real), op.Shape(x, start=2))
    return window.leave(cast(pooled(cast(x, real)) / pooled(ones), x.dtype))


def _pads_past(size: Sequence[int], window: Window) -> bool:
    """Whether the padding needs a Pad of its own.

    onnxruntime's pools refuse padding that is as wide as the window, and take none that is worked out at run time.
    """
    return window.pads is None or any(pad >= n for pad, n in zip(window.pads, [*size, *size], strict=True))


def adaptive_pool(x: Value, counts: Sequence[int], largest: bool) -> Value:
    """Pool a channels-first image to these sizes. Bin i of n spans floor(i * size / n) to ceil((i + 1) * size / n)."""
    if all(count == 1 for count in counts):
        return op.GlobalMaxPool(x) if largest else op.GlobalAveragePool(x)
    lengths = sizes.known(sizes.extents(x)[2:])
    if lengths and all(n % count == 0 for n, count in zip(lengths, counts, strict=True)):
        size = [n // count for n, count in zip(lengths, counts, strict=True)]
        return (op.MaxPool if largest else op.AveragePool)(x, kernel_shape=size, strides=size)
    for axis, count in enumerate(counts, 2):
        length, bins = sizes.scalar(x, sizes.extent(x, axis)), np.arange(count)[:, None]
        starts, ends = bins * length / count, ((bins + 1) * length + (count - 1)) / count
        cells = starts + op.Range(0, op.ReduceMax(ends - starts, keepdims=0), 1)
        picked = op.Gather(x, op.Min(cells, ends - 1), axis=axis)
        if not largest:
            shares = cast(op.Less(cells, ends), x.dtype) / cast(ends - starts, x.dtype)
            picked = picked * op.Reshape(shares, [count, -1, *[1] * (x.rank - 1 - axis)])
        x = (op.ReduceMax if largest else op.ReduceSum)(picked, [axis + 1], keepdims=0)
    return x
