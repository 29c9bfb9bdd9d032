"""The builder's evaluator. Constants are folded by the same runtime that runs the model, so both agree."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from opweave.compiler.compile import compile_graph
from opweave.compiler.legalize import legalize
from opweave.errors import InputError, ModelError
from opweave.graph.ir import Node, Value
from opweave.graph.names import name_values
from opweave.graph.protos import lone_node_graph
from opweave.graph.types import Array
from opweave.rewrites.passes import rewrite_for_folding
from opweave.runtime.executor import Executor
from opweave.runtime.session import Session, Settings, Source

_SETTINGS = Settings(optimize=False)


class RuntimeEvaluator:
    """Runs or inspects one node at a time, each in a small plan of its own."""

    def __init__(self, opsets: Mapping[str, int]) -> None:
        self._opsets = opsets
        self._plans: dict[Any, tuple[Executor, str]] = {}

    def evaluate(self, node: Node) -> Sequence[Array]:
        plan, label = self._plan(node)
        feeds = {f"i{index}": value.const for index, value in enumerate(node.inputs) if value}
        try:
            return plan.run([f"o{index}" for index, value in enumerate(node.outputs) if value], feeds)
        except InputError as error:
            raise InputError(str(error).replace(label, node.label, 1)) from error

    def infer(self, node: Node) -> Sequence[Value]:
        source = Source.of(lone_node_graph(node, keep_shapes=True), self._opsets)
        try:
            specs = {spec.name: spec for spec in Session(source, _SETTINGS).outputs}
        except ModelError:
            # Some ops only load with constant weights. Their results then have the types that the file declares.
            return [Value() for _ in node.outputs]
        found = (specs.get(f"o{index}") for index in range(len(node.outputs)))
        return [Value(spec.dtype, spec.dims) if spec else Value() for spec in found]

    def _plan(self, node: Node) -> tuple[Executor, str]:
        """A plan for the node, and the label in its errors. Nodes that differ only in their inputs share one."""
        unshared = node.kernel or ": " in node.label or any(isinstance(a, np.ndarray) for a in node.attributes.values())
        types = tuple(value and value.dtype for value in (*node.inputs, *node.outputs))
        key = node if unshared else (node.qualified_op, repr(node.attributes), len(node.inputs), repr(types))
        if key not in self._plans:
            graph = lone_node_graph(node)
            rewrite_for_folding(graph, self._opsets[""])
            legalize(graph, self._opsets)
            name_values(graph, {value.name: value for value in graph.outputs})
            self._plans[key] = Executor(compile_graph(graph, self._opsets), _SETTINGS), node.label
        return self._plans[key]
