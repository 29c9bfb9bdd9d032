"""Products, convolutions, pools, resizing, recurrent layers and attention."""

import math
from collections.abc import Sequence

import numpy as np

from opweave.analysis.effects import Call, Effect, Link, Links, NoRule, Use, aligned, broadcast, kept, resized, rule
from opweave.analysis.symbols import Size, Sizes, opaque, product
from opweave.graph.ir import Value

_OPSET_WITH_RESIZE_ROI = 11


@rule("MatMul MatMulInteger QLinearMatMul")
@rule("FusedMatMul MatMulIntegerToFloat", "com.microsoft")
def matmul(call: Call) -> Effect:
    if call.get("transBatchA") or call.get("transBatchB"):
        raise NoRule("transposes its batch axes")
    second = 3 if call.node.op == "QLinearMatMul" else 1
    a, b = call.shape(), call.shape(second)
    stack = broadcast(a[:-2], b[:-2])
    result, links = list(stack), list[tuple[Value | None, Links]]()
    for index, shape, free_is_last in (0, a, bool(call.get("transA"))), (second, b, not call.get("transB")):
        own: list[Link] = [Use.SUMMED]
        if len(shape) > 1:
            own.insert(free_is_last, len(result))
            result.append(shape[-1 if free_is_last else -2])
        links.append((call.input(index), [*aligned(shape[:-2], len(stack)), *own]))
    if call.node.op not in ("MatMul", "FusedMatMul"):
        # With a zero point, a stored 0 does not vanish from a sum. Scales may be one for each row or column.
        links = [(value, [Use.MIXED if link is Use.SUMMED else link for link in own]) for value, own in links]
        for index, value in enumerate(call.node.inputs):
            if value and index not in (0, second) and (shape := call.shape(index)):
                links.append((value, aligned(shape, len(result))))
                if len(shape) == 1 and shape != (1,) and len(a) > 1 and shape[0] != b[-1]:
                    raise NoRule("has a scale for each row")
    return Effect([tuple(result)], links)


@rule("Gemm")
@rule("FusedGemm", "com.microsoft")
def gemm(call: Call) -> Effect:
    a, b = call.shape(), call.shape(1)
    left: Links = (Use.SUMMED, 0) if call.get("transA") else (0, Use.SUMMED)
    right: Links = (1, Use.SUMMED) if call.get("transB") else (Use.SUMMED, 1)
    bias = aligned(call.shape(2), 2) if call.input(2) else []
    return Effect(
        [(a[left.index(0)], b[right.index(1)])], [(call.input(0), left), (call.input(1), right), (call.input(2), bias)]
    )


@rule("MatMulNBits MatMulBnb4", "com.microsoft")
def packed_matmul(call: Call) -> Effect:
    stack = call.shape()[:-1]
    return Effect([(*stack, call.get("N"))], [(call.input(0), [*range(len(stack)), Use.MIXED])])


@rule("Einsum")
def einsum(call: Call) -> Effect:
    left, arrow, right = _text(call.get("equation")).replace(" ", "").partition("->")
    shapes = [call.shape(index) for index in range(len(call.node.inputs))]
    terms = [_spelled(term, len(shape)) for term, shape in zip(left.split(","), shapes, strict=True)]
    letters = [letter for term in terms for letter in term]
    dots = sorted({letter for letter in letters if not letter.isalpha()}, reverse=True)
    if not arrow:
        right = "..." + "".join(sorted(each for each in letters if each.isalpha() and letters.count(each) == 1))
    result = list(right.replace("...", "".join(dots)))
    sizes: dict[str, Sizes] = {}
    links: list[tuple[Value | None, Links]] = []
    for value, term, shape in zip(call.node.inputs, terms, shapes, strict=True):
        if len(set(term)) < len(term):
            raise NoRule("takes a diagonal")
        own: list[Link] = []
        for letter, size in zip(term, shape, strict=True):
            sizes[letter] = broadcast(sizes.get(letter, ()), (size,))
            own.append(Use.BROADCAST if size == 1 else result.index(letter) if letter in result else Use.SUMMED)
        links.append((value, own))
    if len({letter for letter in letters if letter not in result}) > 1:
        links = [(value, [Use.MIXED if link is Use.SUMMED else link for link in own]) for value, own in links]
    return Effect([tuple(sizes[letter][0] for letter in result)], links)


def _spelled(term: str, rank: int) -> list[str]:
    """A term's axes, with digits for those of its ellipsis, counted from the back."""
    return list(term.replace("...", "".join(map(str, reversed(range(rank - len(term) + 3))))))


def _text(attribute: str | bytes) -> str:
    return attribute.decode() if isinstance(attribute, bytes) else attribute


def _windows(call: Call, sizes: Sizes, kernel: Sequence[Size]) -> list[Size]:
    """The spatial sizes of the result of a convolution or a pool."""
    rank, mode = len(sizes), _text(call.get("auto_pad", "NOTSET"))
    strides, dilations = (_listed(call, name, [1] * rank) for name in ("strides", "dilations"))
    pads, extra = _listed(call, "pads", [0] * 2 * rank), _listed(call, "output_padding", [0] * rank)
    transposed, ceil = call.node.op == "ConvTranspose", call.get("ceil_mode", 0)
    result: list[Size] = []
    for axis, (size, taps) in enumerate(zip(sizes, kernel, strict=True)):
        stride, before, after = strides[axis], pads[axis], pads[rank + axis]
        found: Size = opaque("window", size, taps, stride, dilations[axis], before, after, mode, ceil)
        if transposed or (mode.startswith("SAME") and dilations[axis] > 1):
            found = opaque("window", call.node, axis, size)
        if mode.startswith("SAME") and not transposed and dilations[axis] == 1:
            found = size if stride == 1 else -(-size // stride) if isinstance(size, int) else found
        elif isinstance(taps, int) and not mode.startswith("SAME") and not (mode == "VALID" and before + after):
            spare = before + after - (taps - 1) * dilations[axis] - 1
            if transposed:
                found = (size - 1) * stride - spare + extra[axis] if isinstance(size, int) else found
            elif (stride, spare) == (1, -1):
                found = size
            elif isinstance(size, int) and size + spare >= 0:
                found = (math.ceil if ceil else math.floor)((size + spare) / stride) + 1
                found -= bool(ceil and (found - 1) * stride >= size + before)
        result.append(found)
    return list(_listed(call, "output_shape", [])[-rank:]) or result


def _listed(call: Call, name: str, default: list[int]) -> list[int]:
    return [int(each) for each in call.get(name, ())] or default


@rule("Conv ConvInteger ConvTranspose QLinearConv")
@rule("FusedConv", "com.microsoft")
def convolution(call: Call) -> Effect:
    shape, weights = call.shape(), call.shape(3 if call.node.op == "QLinearConv" else 1)
    if call.node.op == "FusedConv" and call.input(3):
        raise NoRule("adds a tensor")
    channels = product([weights[1], call.get("group", 1)]) if call.node.op == "ConvTranspose" else weights[0]
    links: list[Link] = [0, *[Use.MIXED] * (len(shape) - 1)]
    return Effect([(shape[0], channels, *_windows(call, shape[2:], weights[2:]))], [(call.input(0), links)])


@rule("AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool GlobalMaxPool")
@rule("QLinearAveragePool QLinearGlobalAveragePool", "com.microsoft")
def pool(call: Call) -> Effect:
    shape = call.shape()
    if call.get("channels_last"):
        raise NoRule("has its channels last")
    whole = "Global" in call.node.op
    spatial = [1] * (len(shape) - 2) if whole else _windows(call, shape[2:], _listed(call, "kernel_shape", []))
    # MaxPool's indices count through the whole batch.
    leading: list[Link] = [0, 1] if len(call.node.results) == 1 else [Use.MIXED] * 2
    return Effect([(*shape[:2], *spatial)] * 2, [(call.input(0), [*leading, *[Use.MIXED] * len(spatial)])])


@rule("Resize Upsample")
def resize(call: Call) -> Effect:
    shape = call.shape()
    axes = [axis % len(shape) for axis in _listed(call, "axes", list(range(len(shape))))]
    mode = _text(call.get("coordinate_transformation_mode", ""))
    if mode == "tf_crop_and_resize" or _text(call.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        raise NoRule("crops, or keeps an aspect ratio")
    sizes: dict[int, Size] = {}
    if call.input(3) and (given := call.sizes(3, natural=True)):
        for axis, size in zip(axes, given, strict=True):
            if size != shape[axis]:
                sizes[axis] = size if isinstance(size, int) else opaque("resized", size)
    else:
        index = 2 if call.node.op == "Resize" and call.facts.opset >= _OPSET_WITH_RESIZE_ROI else 1
        scales = call.constant(index) if call.input(index) else call.get("scales")
        if scales is None:
            raise NoRule("has scales that are only known at run time")
        for axis, scale in zip(axes, scales, strict=True):
            size = shape[axis]
            if isinstance(size, int) and scale != 1:
                sizes[axis] = int(np.float32(size) * np.float32(scale))
            elif scale != 1:
                sizes[axis] = product([size, int(scale)]) if scale % 1 == 0 else opaque("scaled", size, float(scale))
    uses = dict.fromkeys(sizes, Use.MIXED)
    if mode == "tf_half_pixel_for_nn":
        # This mode shifts every axis by half a place, also those that keep their size.
        uses = dict.fromkeys(range(len(shape)), Use.MIXED)
    elif sizes and _text(call.get("mode", "nearest")) != "nearest":
        # onnxruntime takes two or three axes for one picture or volume. Along one that keeps its size, it still adds
        # the next place with a weight of 0, which lets NaN and infinities through.
        uses |= dict.fromkeys(range(0 if len(shape) < 4 else 1, len(shape)), Use.MIXED)
    return Effect([resized(shape, sizes)], [(call.input(0), kept(len(shape), uses))])


@rule("RNN GRU LSTM")
def recurrent(call: Call) -> Effect:
    shape, directions, width = call.shape(), call.shape(1)[0], call.shape(2)[2]
    # The links number the axes as time, direction, row and width.
    rows_first = call.get("layout", 0)
    steps, rows = shape[1::-1] if rows_first else shape[:2]
    x: Links = (2, Use.MIXED, Use.MIXED) if rows_first else (Use.MIXED, 2, Use.MIXED)
    layouts = [(2, 0, 1, 3), (2, 1, 3), (2, 1, 3)] if rows_first else [(0, 1, 2, 3), (1, 2, 3), (1, 2, 3)]
    shapes = [tuple((steps, directions, rows, width)[axis] for axis in layout) for layout in layouts]
    links = [(call.input(0), x), (call.input(4), [2]), (call.input(5), x), (call.input(6), x)]
    return Effect(shapes, links, layouts)


@rule("Attention")
def attention(call: Call) -> Effect:
    q, v = call.shape(), call.shape(2)
    if len(call.node.results) > 1 or any(call.node.inputs[4:]):
        raise NoRule("has a cache")
    shape = (*q[:3], v[3]) if len(q) == 4 else (*q[:2], opaque("heads", call.node, v[2]))
    own: list[Link] = [0, *[Use.MIXED] * (len(q) - 1)]
    mask = aligned(call.shape(3), 4) if call.input(3) else []
    masked = [link if link in (0, Use.BROADCAST) else Use.MIXED for link in mask]
    return Effect([shape], [*((value, own) for value in call.node.inputs[:3]), (call.input(3), masked)])


@rule("Attention", "com.microsoft")
def fused_attention(call: Call) -> Effect:
    shape = call.shape()
    mask = call.shape(3) if call.input(3) else shape[:2]
    if len(call.node.results) > 1 or any(call.node.inputs[4:]) or mask[0] != shape[0]:
        raise NoRule("has a cache, a bias, or a mask that is not one for each row")
    widths = _listed(call, "qkv_hidden_sizes", [])
    own: list[Link] = [0, Use.MIXED, Use.MIXED, Use.MIXED]
    width = widths[2] if widths else _third(call.shape(1)[1])
    return Effect([(*shape[:2], width)], [(call.input(0), own[:3]), (call.input(3), own[: len(mask)])])


def _third(size: Size) -> Size:
    return size // 3 if isinstance(size, int) else opaque("third", size)


@rule("EmbedLayerNormalization", "com.microsoft")
def embedding_layer(call: Call) -> Effect:
    shape = (*call.shape(), call.shape(2)[1])
    links: list[tuple[Value | None, Links]] = [(call.input(index), [0, Use.MIXED]) for index in (0, 1, 7)]
    if call.input(8):
        links.append((call.input(8), [aligned(call.shape(8), 2)[0], Use.MIXED]))
    return Effect([shape, shape[:1], shape], links)
