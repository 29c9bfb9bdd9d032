"""Removes the nodes that no output depends on."""

from opweave.builder.registry import find_op
from opweave.graph.ir import Graph, Kernel, Node
from opweave.runtime.session import DOMAINS


def prune(graph: Graph) -> None:
    needed, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.results) or any(map(_has_effect, node.walk())):
            for body in node.bodies.values():
                prune(body)
            needed.update(node.reads())
            kept.append(node)
    graph.nodes = kept[::-1]


def _has_effect(node: Node) -> bool:
    definition = node.kernel if node.domain in DOMAINS else find_op(node.domain, node.op)
    if definition is None and node.domain not in DOMAINS:
        # An unknown op without results can only be there for its effect.
        return not node.results
    return isinstance(definition, Kernel) and not definition.pure
