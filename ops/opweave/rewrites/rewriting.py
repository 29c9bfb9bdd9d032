"""Applies a rule to each node of a graph, in running order."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import Shape
from opweave.rewrites.prune import prune


def constant(array: Any, dtype: Any = None) -> Value:
    array = np.asarray(array, dtype)
    return Value(array.dtype, array.shape, array)


def operand(node: Node, index: int) -> Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def fixed(node: Node, index: int, default: Any = None) -> Any:
    """An input's constant value: `default` if it is absent, and None if it is only known at run time."""
    value = operand(node, index)
    return default if value is None else value.const


def count_readers(root: Graph) -> Counter[Value]:
    readers = Counter(value for node in root.walk() for value in node.inputs if value)
    readers.update(value for graph in root.graphs() for value in graph.outputs)
    return readers


class Editor:
    """Collects the nodes of a graph as it is rebuilt. A rule adds to them, and whatever ends up unused is pruned."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.label = ""
        self.memo: dict[Any, Value] = {}
        """Values that a rule has made, under keys of its own, so that it can reuse them for later nodes."""
        self._makers: dict[Value, Node] = {}

    def maker(self, value: Value | None, *ops: str) -> Node | None:
        """The node of this graph that makes the value, if it is one of these standard ops."""
        node = self._makers.get(value) if value else None
        return node if node and not node.kernel and node.qualified_op in ops else None

    def append(self, node: Node) -> list[Value]:
        self.nodes.append(node)
        self._makers.update(dict.fromkeys(node.results, node))
        return node.results

    def add(
        self, op: str, inputs: Sequence[Value | None], shape: Shape | None, dtype: Any = None, /, **attributes: Any
    ) -> Value:
        """Add a node and return its result, which has the dtype of its first input unless one is given."""
        assert inputs[0]
        domain, _, name = op.rpartition(".")
        result = Value(inputs[0].dtype if dtype is None else np.dtype(dtype), shape)
        return self.append(Node(domain, name, list(inputs), [result], attributes, self.label))[0]

    def again(self, node: Node, first: Value, dtype: Any = None, shape: Shape | None = None) -> list[Value]:
        """A copy of a node on another first input. Its results keep their dtype and shape unless these are given."""
        outputs = [
            value and Value(value.dtype if dtype is None else dtype, value.shape if shape is None else shape)
            for value in node.outputs
        ]
        return self.append(replace(node, inputs=[first, *node.inputs[1:]], outputs=outputs))


Rule: TypeAlias = Callable[[Editor, Node], Sequence[Value] | None]
"""Gives the values that replace a standard node's results, or None to keep the node."""


def rewrite(root: Graph, rule: Rule) -> None:
    grew = False
    for graph in root.graphs():
        editor = Editor()
        replaced: dict[Value, Value] = {}
        for node in graph.nodes:
            node.inputs = [value and replaced.get(value, value) for value in node.inputs]
            editor.label = node.label
            results = None if node.kernel or node.domain or node.bodies else rule(editor, node)
            if results is None:
                editor.append(node)
                continue
            for old, new in zip(node.results, results, strict=True):
                # Outputs and bodies go on reading the old value.
                editor.append(Node("", "Identity", [new], [old], label=node.label))
                replaced[old] = new
        grew, graph.nodes = grew or len(editor.nodes) > len(graph.nodes), editor.nodes
    if grew:
        prune(root)
