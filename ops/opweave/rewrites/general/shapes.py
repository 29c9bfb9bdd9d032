"""Gives the values of a plain file the shapes that rewrites read. Lowering has done that for any other graph."""

from opweave.analysis.symbolic import Sizes
from opweave.graph.ir import Graph, Value
from opweave.graph.types import Shape


def record_shapes(graph: Graph, opset: int) -> None:
    for value, shape in inferred_shapes(graph, opset).items():
        value.shape = shape


def inferred_shapes(graph: Graph, opset: int) -> dict[Value, Shape | None]:
    """The shapes of a graph's inputs and of its nodes' results. Free sizes that are equal get the same name."""
    known = Sizes(graph)
    return {value: known.shape(value) for value in (*graph.inputs, *(v for node in graph.nodes for v in node.results))}
