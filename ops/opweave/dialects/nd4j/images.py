"""libnd4j's ops on images, and its fake quantisation."""

import numpy as np

from opweave.builder.op import cast, op
from opweave.dialects.nd4j.arguments import Args, nd4j, on_numpy
from opweave.families import arithmetic, images, sizes
from opweave.families.calls import call, typed
from opweave.families.window import Window
from opweave.graph.ir import Value


@on_numpy
def adjust_hue(image: Value, turns: Value | None = None, *, args: Args) -> Value:
    return images.adjust_hue(image, args.number(turns, 0), args.integer(0, -1))


@on_numpy
def adjust_saturation(image: Value, factor: Value | None = None, *, args: Args) -> Value:
    return images.adjust_saturation(image, args.number(factor, 0), args.integer(0, -1))


@nd4j.lowering
def adjust_contrast(image: Value, factor: Value | None = None, *, args: Args) -> Value:
    # The mean runs over the batch too.
    return images.adjust_contrast(image, args.number(factor, 0), range(image.rank - 1))


@nd4j.lowering
def adjust_contrast_v2(image: Value, factor: Value | None = None, *, args: Args) -> Value:
    return images.adjust_contrast(image, args.number(factor, 0))


@on_numpy
def draw_bounding_boxes(pictures: Value, boxes: Value, colors: Value | None = None, *, args: Args) -> Value:
    return images.draw_boxes(pictures, boxes, colors)


@nd4j.lowering
def extract_image_patches(x: Value, *, args: Args) -> Value:
    *numbers, same = args.integers(7)
    window = Window(numbers[2:4], [0, 0], [0, 0], True, numbers[4:])
    return images.patches(x, numbers[:2], window.same(window.lengths(x), numbers[:2]) if same else window)


@nd4j.lowering(name="fake_quant_with_min_max_vars_per_channel")
@nd4j.lowering
def fake_quant_with_min_max_vars(x: Value, low: Value | None = None, high: Value | None = None, *, args: Args) -> Value:
    low, high = low or args.number(None, 0), high or args.number(None, 1)
    y = arithmetic.fake_quantize_between(x, low, high, args.integer(0, 8), args.flag(0), by_inverse=False)
    return sizes.reshape(y, sizes.extents(x))


@on_numpy
def compare_and_bitpack(x: Value, threshold: Value, *, args: Args) -> Value:
    bits = x if x.dtype == bool else op.Greater(x, cast(sizes.reshape(threshold, []), x.dtype))
    *outer, last = sizes.extents(x)
    count = sizes.quotient(last, 8)
    shape = [*outer, sizes.checked(count, sizes.less(count * 8, last), "its last axis is not a multiple of 8")]
    (packed,) = call(np.packbits, [bits], typed(np.uint8, [None]))
    return sizes.reshape(packed, shape)
