"""Rounds the channel counts inside a conv net up to whole blocks, which onnxruntime's fast kernels need.

The tensors that pooling, depthwise and elementwise ops connect must keep one count, so they are widened together,
and only if full convolutions make and read them all. Those give the new channels zero weights, so that no other
value changes.
"""

from collections import defaultdict
from dataclasses import dataclass, field, replace

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Array
from opweave.rewrites.rewriting import constant, fixed, operand, rewrite

_INTEGER_BLOCK = 16
_OF_ONE_TENSOR = {
    *("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Identity"),
    *("MaxPool", "AveragePool", "GlobalAveragePool"),
}


@dataclass(eq=False)
class _Region:
    values: set[Value] = field(default_factory=set)
    closed: bool = True
    """Whether every node that touches these values can be widened."""
    zeros: bool = True
    """Whether the added channels stay zero."""


def widen_channels(graph: Graph, block: int) -> None:
    """`block` is how many float32 channels the CPU's kernels take at once."""
    makers = {value: node for node in graph.nodes for value in node.results}
    regions = _regions(graph, makers)
    integer_depthwise = {
        regions[node.results[0]] for node in graph.nodes if _is_depthwise(node, makers) and fixed(node, 1) is None
    }
    added: dict[Value, int] = {}
    for region in set(regions.values()):
        counts = {value.shape[1] if value.shape and value.rank == 4 else None for value in region.values}
        if region.closed and len(counts) == 1 and isinstance(count := counts.pop(), int):
            floats = all(
                value.dtype == np.float32 and makers[value].op != "DequantizeLinear" for value in region.values
            )
            if floats and count >= block // 2:
                added.update(dict.fromkeys(region.values, -count % block))
            elif region in integer_depthwise and count == _INTEGER_BLOCK // 2:
                added.update(dict.fromkeys(region.values, -count % _INTEGER_BLOCK))
    copies = {node for node in graph.nodes if _only_adds_zeros(node, added, regions)}
    graph.nodes = [new for node in graph.nodes for new in _widened(node, added, makers)]
    for node in copies:
        node.op, node.inputs, node.attributes = "Identity", node.inputs[:1], {}
    for value, count in added.items():
        assert value.shape
        value.shape = (value.shape[0], value.size(1) + count, *value.shape[2:])
    rewrite(graph, lambda _, node: node.reads() if node in copies else None)


def _only_adds_zeros(node: Node, added: dict[Value, int], regions: dict[Value, _Region]) -> bool:
    """Whether a convolution copies its input and appends the very channels of zeros that widening gives that."""
    if node.qualified_op != "Conv" or node.attributes or len(node.inputs) > 2 or (weights := fixed(node, 1)) is None:
        return False
    x, y = node.reads()[0], node.results[0]
    if not (x in added and y in added and regions[x].zeros and x.size(1) + added[x] == y.size(1) + added[y]):
        return False
    return x.size(1) <= y.size(1) and np.array_equal(weights, np.eye(y.size(1), x.size(1))[:, :, None, None])


def _regions(graph: Graph, makers: dict[Value, Node]) -> dict[Value, _Region]:
    regions: dict[Value, _Region] = defaultdict(_Region)
    blocked = [*graph.inputs, *graph.outputs]
    for node in graph.nodes:
        tied = _tied(node, makers)
        groups = [tied] if tied else [[node.reads()[0]], node.results] if _is_full(node, makers) else []
        for group in groups:
            merged = max((regions[value] for value in group), key=lambda region: len(region.values))
            for value in group:
                if regions[value] is not merged or value not in merged.values:
                    members = regions[value].values | {value}
                    merged.values |= members
                    regions.update(dict.fromkeys(members, merged))
        free = {value for group in groups for value in group if value in makers}
        blocked += [value for value in (*node.reads(), *node.results) if value not in free]
    for value in blocked:
        regions[value].closed = False
    for node in graph.nodes:
        if node.results and not _keeps_zeros(node):
            regions[node.results[0]].zeros = False
    return regions


def _keeps_zeros(node: Node) -> bool:
    if node.op in ("Add", "Sub"):
        return all(value.const is None for value in node.reads())
    return node.op in ("Conv", "Relu", "MaxPool", "AveragePool", "Identity")


def _tied(node: Node, makers: dict[Value, Node]) -> list[Value]:
    """The node's tensors, if it treats each channel alone and keeps it finite."""
    if node.kernel or node.domain or len(node.results) != 1:
        return []
    if node.op in ("Add", "Sub", "Mul"):
        scalars = [value for value in node.reads() if value.const is not None and value.const.size == 1]
        return [value for value in (*node.reads(), *node.results) if value not in scalars]
    by_scales = node.op == "Resize" and "axes" not in node.attributes and np.size(fixed(node, 2)) == 4
    per_tensor = node.op in ("QuantizeLinear", "DequantizeLinear") and node.reads()[1].shape == ()
    alone = node.op in _OF_ONE_TENSOR or by_scales or per_tensor or _is_depthwise(node, makers)
    return [node.reads()[0], *node.results] if alone else []


def _has_fixed_weights(node: Node, makers: dict[Value, Node]) -> bool:
    def is_fixed(value: Value) -> bool:
        maker = makers.get(value)
        if maker and maker.op == "DequantizeLinear" and len(maker.inputs) == 3 and maker.attributes.get("axis", 0) == 0:
            return all(part.const is not None for part in maker.reads()) and "block_size" not in maker.attributes
        return value.const is not None

    return node.qualified_op == "Conv" and not node.kernel and all(map(is_fixed, node.reads()[1:]))


def _is_full(node: Node, makers: dict[Value, Node]) -> bool:
    return _has_fixed_weights(node, makers) and node.attributes.get("group", 1) == 1


def _is_depthwise(node: Node, makers: dict[Value, Node]) -> bool:
    group = node.attributes.get("group", 1)
    return _has_fixed_weights(node, makers) and group != 1 and (node.reads()[1].shape or ())[:2] == (group, 1)


def _widened(node: Node, added: dict[Value, int], makers: dict[Value, Node]) -> list[Node]:
    more_in, more_out = (added.get(node.reads()[0], 0), added.get(node.results[0], 0)) if node.op == "Conv" else (0, 0)
    if not more_in and not more_out:
        return [node]
    if node.attributes.get("group", 1) > 1:
        node.attributes, more_in = node.attributes | {"group": node.attributes["group"] + more_out}, 0
    before = []
    for index, amounts in (1, [more_out, more_in, 0, 0]), (2, [more_out]):
        if (value := operand(node, index)) is None:
            continue
        if value.const is not None:
            node.inputs[index] = constant(_extended(value.const, amounts, np.zeros(())))
            continue
        stored, scale, zero_point = (fixed(makers[value], position) for position in range(3))
        if scale.ndim:
            scale, zero_point = (np.pad(array, (0, more_out), "edge") for array in (scale, zero_point))
        stored = _extended(stored, amounts, zero_point.reshape(-1, *[1] * (stored.ndim - 1)))
        node.inputs[index] = wider = Value(value.dtype, stored.shape)
        before.append(replace(makers[value], inputs=[*map(constant, (stored, scale, zero_point))], outputs=[wider]))
    return [*before, node]


def _extended(array: Array, amounts: list[int], filler: Array) -> Array:
    result = np.full(np.add(array.shape, amounts), filler, array.dtype)
    result[tuple(map(slice, array.shape))] = array
    return result
