"""Colour adjustments, drawn boxes and patches, as TensorFlow defines them."""

from collections.abc import Sequence

from opweave.builder.op import cast, op
from opweave.families import shapes, sizes
from opweave.families.arithmetic import as_real
from opweave.families.calls import call
from opweave.families.window import Window
from opweave.graph.ir import Value
from opweave.kernels.images import colors


def _by_picture(image: Value, axis: int) -> str | None:
    return "n -> n" if image.shape and image.axis(axis) else None


def adjust_hue(image: Value, turns: Value, axis: int = -1) -> Value:
    return call(colors.adjust_hue, [image, turns], image, axis=axis, rows=_by_picture(image, axis))[0]


def adjust_saturation(image: Value, factor: Value, axis: int = -1) -> Value:
    return call(colors.adjust_saturation, [image, factor], image, axis=axis, rows=_by_picture(image, axis))[0]


def adjust_contrast(image: Value, factor: Value, axes: Sequence[int] = (-3, -2)) -> Value:
    image = as_real(image)
    mean = op.ReduceMean(image, list(axes))
    return (image - mean) * cast(sizes.reshape(factor, []), image.dtype) + mean


def draw_boxes(images: Value, boxes: Value, palette: Value | None = None) -> Value:
    return call(colors.draw_boxes, [images, boxes, palette], images, rows="n, n -> n")[0]


def patches(x: Value, size: Sequence[int], window: Window) -> Value:
    """The cells under each position of the window, along the channels of a channels-last image."""
    x = shapes.pad(x, [0, *window.before, 0], [0, *window.after, 0])
    batch, *lengths, channels = sizes.extents(x)
    axes = zip(lengths, size, window.spans(size), window.strides, window.dilations or [1, 1], strict=True)
    counts = []
    for axis, (length, cells, span, stride, gap) in zip((1, 3), axes, strict=True):
        counts.append(sizes.quotient(sizes.larger(length - span + stride, 0), stride))
        starts = op.Unsqueeze(sizes.count_to(x, counts[-1]) * stride, [1])
        x = op.Gather(x, starts + sizes.count_to(x, sizes.allowed_count(cells)) * gap, axis=axis)
    return sizes.reshape(op.Transpose(x, perm=[0, 1, 3, 2, 4, 5]), [batch, *counts, size[0] * size[1] * channels])
