"""If and Loop, with bodies that are built by ordinary Python functions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from opweave.graph.ir import Container, Graph, GraphBuilder, Node, Value
from opweave.graph.limits import MOST_RESHAPING_LOOPS
from opweave.graph.types import common_shape

Body: TypeAlias = Callable[..., Sequence[Value]]


def trace(builder: GraphBuilder, body: Body, inputs: Sequence[Value] = ()) -> Graph:
    """The graph that `body` builds when it is called with values of the types of `inputs`."""
    with builder.body(inputs) as graph:
        # ONNX wants each output of a body to be made in it, and to be distinct.
        graph.outputs = [builder.alias(result) for result in body(*graph.inputs)]
    return graph


def branch(condition: Value, then_branch: Body, else_branch: Body) -> list[Value]:
    builder = condition.builder
    if condition.const is not None:
        return list(then_branch() if condition.const.item() else else_branch())
    first, second = trace(builder, then_branch), trace(builder, else_branch)
    if len(first.outputs) != len(second.outputs):
        raise ValueError(f"its branches have {len(first.outputs)} and {len(second.outputs)} results")
    results = [builder.value(_either(a, b)) for a, b in zip(first.outputs, second.outputs, strict=True)]
    return builder.append(
        Node("", "If", [condition], [*results], {"then_branch": first, "else_branch": second})
    ).results


def loop(
    builder: GraphBuilder, trips: Value | None, condition: Value | None, initial: Sequence[Value], body: Body
) -> list[Value]:
    """ONNX's Loop: `body(iteration, condition, *carried)` gives `(condition, *carried, *scanned)`."""
    counters = [Value(np.dtype(np.int64), ()), Value(np.dtype(bool), condition.shape if condition else ())]
    carried = list(initial)
    # A body is first built for the initial shapes. If it changes any, it is built again with those sizes free.
    while True:
        graph = trace(builder, body, [*counters, *carried])
        if len(graph.outputs) <= len(carried):
            raise ValueError(f"its body has {len(graph.outputs)} results for a condition and {len(carried)} variables")
        relaxed = list(map(_either, carried, graph.outputs[1:]))
        if all(before.shape == after.shape for before, after in zip(carried, relaxed, strict=True)):
            break
        if _loop_depth(graph) >= MOST_RESHAPING_LOOPS:
            raise ValueError(f"loops that change a shape nest deeper than the limit of {MOST_RESHAPING_LOOPS}")
        carried = relaxed
    scanned = [stacked(value, 0) for value in graph.outputs[1 + len(carried) :]]
    results = [builder.value(value) for value in (*relaxed, *scanned)]
    return builder.append(Node("", "Loop", [trips, condition, *initial], [*results], {"body": graph})).results


def _loop_depth(graph: Graph) -> int:
    inner = ((node.op == "Loop") + _loop_depth(body) for node in graph.nodes for body in node.bodies.values())
    return max(inner, default=0)


def while_loop(builder: GraphBuilder, initial: Sequence[Value], condition: Body, body: Body) -> list[Value]:
    """Replace the values by `body(*values)` for as long as `condition(*values)` gives a true flag."""

    def holds(values: Sequence[Value]) -> Value:
        (flag,) = condition(*values)
        return builder.add("Reshape", [flag, np.zeros(0, np.int64)])[0]

    def turn(_iteration: Value, _going: Value, *values: Value) -> list[Value]:
        results = body(*values)
        return [holds(results), *results]

    return loop(builder, None, holds(initial), initial, turn)


def stacked(value: Value, axis: int) -> Value:
    """The type of any number of such values, stacked on a new axis."""
    shape = value.shape
    if shape is not None:
        axis %= len(shape) + 1
        shape = (*shape[:axis], None, *shape[axis:])
    return Value(value.dtype, shape, quantization=value.quantization)


def _either(first: Value, second: Value) -> Value:
    if container := first.container or second.container:
        return Value(container=_unshaped(container))
    if first.dtype != second.dtype:
        raise TypeError(f"one value is {first} on one path and {second} on another")
    same = _same_quantization(first, second)
    return Value(
        first.dtype, common_shape(first.shape, second.shape), quantization=first.quantization if same else None
    )


def _same_quantization(first: Value, second: Value) -> bool:
    a, b = first.quantization, second.quantization
    return bool(a and b and np.array_equal(a.scale, b.scale) and np.array_equal(a.zero_point, b.zero_point))


def _unshaped(container: Container) -> Container:
    """A sequence or optional type that claims nothing about the shapes inside it."""
    item = container.item
    return replace(container, item=Value(item.dtype, container=item.container and _unshaped(item.container)))
