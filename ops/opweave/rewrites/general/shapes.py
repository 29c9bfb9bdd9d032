"""Gives the values of a plain file the shapes that rewrites read. Lowering has done that for any other graph."""

from opweave.analysis.effects import Items
from opweave.analysis.shapes import infer
from opweave.analysis.symbols import Sizes
from opweave.graph.ir import Graph, Value
from opweave.graph.types import Shape


def record_shapes(graph: Graph, opset: int) -> None:
    for value, shape in inferred_shapes(graph, opset).items():
        value.shape = shape


def inferred_shapes(graph: Graph, opset: int) -> dict[Value, Shape | None]:
    """The shapes of a graph's inputs and of its nodes' results. Free sizes that are equal get the same name."""
    known = infer(graph, opset)
    results = (value for node in graph.nodes for value in node.results)
    named = {
        value: None if isinstance(known.content(value), Items) else _named(known.shape(value)) for value in results
    }
    return {value: value.shape for value in graph.inputs} | named


def _named(shape: Sizes | None) -> Shape | None:
    return None if shape is None else tuple(size if isinstance(size, int) else str(size) for size in shape)
