"""Names for a graph's values, which ONNX and a plan refer to them by."""

from collections.abc import Mapping

from opweave.graph.ir import Graph, Value


def name_values(root: Graph, outputs: Mapping[str, Value]) -> None:
    """Give every value a name of its own. Inputs keep theirs, and so do the others where they can."""
    names = {value.name: value for value in (*root.inputs, *root.defaults)}
    for name, value in outputs.items():
        if name not in names and names.get(value.name) is not value:
            value.name, names[name] = name, value
    for graph in root.graphs():
        used = (value for node in graph.nodes for value in (*node.inputs, *node.outputs) if value)
        for value in (*graph.inputs, *used, *graph.outputs):
            while names.get(value.name) is not value:
                if value.name and value.name not in names and value.name not in outputs:
                    names[value.name] = value
                else:
                    value.name = f"{value.name or 'v'}_{len(names)}"
