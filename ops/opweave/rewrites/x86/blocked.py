"""Restates layers, so that onnxruntime runs them in its blocked layout and fills each block."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.rewrites.rewriting import Editor, constant, count_readers, fixed, operand, rewrite

# Past this many, copying the channels by a product costs more than leaving the layout does.
_MOST_COPIED_CHANNELS = 256
_KEEP_LAYOUT = ("Relu", "Clip", "Sigmoid", "HardSigmoid", "HardSwish", "Add", "Mul", "MaxPool", "Resize")
_DEEPEST_SEARCH = 4


def stay_blocked(graph: Graph, block: int) -> None:
    for rule in _project_before_enlarging, _shortcut_as_convolution, _shortcut_into_gate:
        rewrite(graph, partial(rule, count_readers(graph)))
    rewrite(graph, _gate_at_full_size)
    rewrite(graph, partial(_one_channel_as_depthwise, block))


def fuse_clipped_sums(graph: Graph) -> None:
    """A convolution's kernel can add a tensor and then clip, but onnxruntime only finds that for Relu.

    This comes last, since other rules do not know the fused op.
    """
    rewrite(graph, partial(_clipped_sum, count_readers(graph)))


def _channels(value: Value) -> int:
    """The number of channels of a float32 image, or 0 for any other value."""
    count = value.shape[1] if value.dtype == np.float32 and value.shape and value.rank == 4 else None
    return count if isinstance(count, int) else 0


def _convolution(editor: Editor, value: Value | None) -> Node | None:
    """The node that makes the value, if that is a float32 convolution of an image, with constant weights."""
    maker = editor.maker(value, "Conv")
    return maker if maker and _has_float_weights(maker) else None


def _has_float_weights(node: Node) -> bool:
    return bool(_channels(node.results[0])) and all(value.const is not None for value in node.reads()[1:])


def is_blocked(editor: Editor, value: Value, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether a convolution is near enough above the value for it to be in the blocked layout."""
    if _convolution(editor, value) or editor.maker(value, "com.microsoft.FusedConv"):
        return True
    maker = editor.maker(value, *_KEEP_LAYOUT) if depth else None
    return maker is not None and any(is_blocked(editor, each, depth - 1) for each in maker.reads())


def _project_before_enlarging(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    """A 1x1 convolution commutes with a resize whose weights sum to 1, and is cheaper on the smaller image."""
    if node.op != "Conv" or not _has_float_weights(node) or not (resize := editor.maker(node.inputs[0], "Resize")):
        return None
    weights, scales, options, small = fixed(node, 1), fixed(resize, 2), resize.attributes, resize.reads()[0]
    pointwise = weights.shape[2:] == (1, 1) and max(node.attributes.get("strides", [1])) == 1
    if not pointwise or any(node.attributes.get("pads", ())) or readers[resize.results[0]] != 1:
        return None
    if np.shape(scales) != (4,) or "axes" in options or (scales[:2] != 1).any() or (scales < 1).any():
        return None
    crops = options.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not small.shape or len(weights) > _channels(small):
        return None
    (projected,) = editor.again(node, small, shape=(small.shape[0], len(weights), *small.shape[2:]))
    return editor.again(resize, projected, shape=node.results[0].shape)


def _shortcut_as_convolution(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    """A shortcut that is padded with channels of zeros becomes a 1x1 convolution that copies."""
    for shortcut, branch in (node.reads(), node.reads()[::-1]) if node.op == "Add" else ():
        pad = editor.maker(shortcut, "Pad")
        if not pad or readers[shortcut] != 1 or not _convolution(editor, branch) or operand(pad, 3):
            continue
        x, amounts, filler = pad.reads()[0], fixed(pad, 1), fixed(pad, 2, 0)
        before, after = _channels(x), _channels(shortcut)
        zeros = pad.attributes.get("mode", "constant") == "constant" and filler is not None and not np.any(filler)
        at_end = np.array_equal(amounts, [0, 0, 0, 0, 0, after - before, 0, 0])
        if zeros and at_end and 0 < before < after <= _MOST_COPIED_CHANNELS:
            copying = constant(np.eye(after, before, dtype=np.float32)[:, :, None, None])
            copied = editor.add("Conv", [x, copying], shortcut.shape)
            return [editor.add("Add", [branch, copied], node.results[0].shape)]
    return None


def _shortcut_into_gate(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    """x + x * gate is x * (gate + 1), which passes over the image once."""
    for x, gated in (node.reads(), node.reads()[::-1]) if node.op == "Add" else ():
        product = editor.maker(gated, "Mul")
        if product and readers[gated] == 1 and x in product.inputs:
            gate = product.reads()[product.inputs[0] is x]
            if _is_gate(gate, x):
                raised = editor.add("Add", [gate, constant(1, np.float32)], gate.shape)
                return [editor.add("Mul", [x, raised], node.results[0].shape)]
    return None


def _is_gate(gate: Value, x: Value) -> bool:
    """Whether it holds one factor for each channel of the image."""
    return bool(x.shape and _channels(x) and gate.shape == (*x.shape[:2], 1, 1))


def _gate_at_full_size(editor: Editor, node: Node) -> Sequence[Value] | None:
    """The blocked Mul does not broadcast. Repeating one factor for each channel is cheaper than leaving the layout."""
    for x, gate in (node.reads(), node.reads()[::-1]) if node.op == "Mul" else ():
        sizes = [size for size in (x.shape or ())[2:] if isinstance(size, int) and size > 1]
        if _is_gate(gate, x) and len(sizes) == 2 and is_blocked(editor, x) and is_blocked(editor, gate):
            scales = constant([1, 1, *sizes], np.float32)
            options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return [editor.add("Mul", [x, editor.add("Resize", [gate, None, scales], x.shape, **options)], x.shape)]
    return None


def _one_channel_as_depthwise(block: int, editor: Editor, node: Node) -> Sequence[Value] | None:
    """A convolution to one channel costs as much as one to a whole block. A depthwise one and a sum cost less."""
    if node.op != "Conv" or not _has_float_weights(node) or not (shape := node.results[0].shape):
        return None
    x, weights = node.reads()[0], fixed(node, 1)
    made, channels, height, width = weights.shape
    if made != 1 or height * width < 9 or channels < block // 2 or not is_blocked(editor, x):
        return None
    options = node.attributes | {"group": channels}
    each = editor.add("Conv", [x, constant(weights.swapaxes(0, 1))], (shape[0], channels, *shape[2:]), **options)
    return [editor.add("Conv", [each, constant(np.ones((1, channels, 1, 1), np.float32)), *node.inputs[2:]], shape)]


def _clipped_sum(readers: Counter[Value], editor: Editor, node: Node) -> Sequence[Value] | None:
    added = editor.maker(node.inputs[0], "Add") if node.op == "Clip" else None
    limits = np.finfo(np.float32)
    bounds = [fixed(node, 1, limits.min), fixed(node, 2, limits.max)]
    if not added or readers[added.results[0]] != 1 or any(bound is None for bound in bounds):
        return None
    for branch, other in added.reads(), added.reads()[::-1]:
        convolution = _convolution(editor, branch)
        if not convolution or readers[branch] != 1 or not is_blocked(editor, other):
            continue
        if branch.shape and branch.shape == other.shape and None not in branch.shape:
            bias = operand(convolution, 2) or constant(np.zeros(_channels(branch), np.float32))
            clip = {"activation": "Clip", "activation_params": [float(np.ravel(bound)[0]) for bound in bounds]}
            inputs, result = [*convolution.inputs[:2], bias, other], Value(branch.dtype, branch.shape)
            options = convolution.attributes | clip
            return editor.append(Node("com.microsoft", "FusedConv", inputs, [result], options, convolution.label))
    return None
