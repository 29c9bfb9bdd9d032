"""Turns a lowered graph into a plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opweave.compiler.partition import partition
from opweave.graph.ir import Graph, Node, Value
from opweave.runtime.plan import KernelStep, Plan, SessionStep
from opweave.runtime.session import Source


def compile_graph(graph: Graph, opsets: Mapping[str, int]) -> Plan:
    """The plan of a graph whose values are named."""
    parts = partition(graph)
    reads = [Graph(nodes=part if isinstance(part, list) else [part]).captures() for part in parts]
    wanted = {*graph.outputs, *(value for values in reads for value in values)}
    steps = [
        _session(part, values, wanted, opsets) if isinstance(part, list) else _kernel(part, values, opsets)
        for part, values in zip(parts, reads, strict=True)
    ]
    # A session has its own copy of the constants that it reads.
    held = [value for part in parts if isinstance(part, Node) for value in part.inputs] + graph.outputs
    constants = {value.name: _owned(value.const) for value in held if value and value.const is not None}
    constants |= {value.name: array for value, array in graph.defaults.items()}
    return Plan(steps, constants, _names(graph.outputs))


def _session(nodes: list[Node], reads: list[Value], wanted: set[Value], opsets: Mapping[str, int]) -> SessionStep:
    inputs = [value for value in reads if value.const is None]
    outputs = [value for node in nodes for value in node.results if value in wanted]
    return SessionStep(Source.of(Graph(inputs, outputs, nodes), opsets, lowered=True), _names(inputs), _names(outputs))


def _kernel(node: Node, reads: list[Value], opsets: Mapping[str, int]) -> KernelStep:
    assert node.kernel
    bodies = {name: compile_graph(body, opsets) for name, body in node.bodies.items()}
    direct = set(node.inputs)
    inputs = [value for value in reads if value.const is None or value in direct]
    edges = {name: Graph([*map(_bare, body.inputs)], [*map(_bare, body.outputs)]) for name, body in node.bodies.items()}
    operands, results = ([value and _bare(value) for value in values] for values in (node.inputs, node.outputs))
    kernel = replace(node.kernel, returns=(), ignored=())
    attributes = {name: _owned(value) for name, value in node.attributes.items()}
    bare = replace(node, inputs=operands, outputs=results, attributes=attributes | edges, kernel=kernel)
    return KernelStep(bare, bodies, _names(inputs), _names(node.results))


def _owned(value: Any) -> Any:
    """An array may be a view of the model's file, which can be overwritten while the model is served."""
    if isinstance(value, np.ndarray) and not value.flags.owndata:
        value = value.copy()
        value.flags.writeable = False
    return value


def _bare(value: Value) -> Value:
    return Value(value.dtype, value.shape, name=value.name)


def _names(values: list[Value]) -> list[str]:
    return [value.name for value in values]
