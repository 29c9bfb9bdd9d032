"""Turns a lowered graph into a plan."""

from collections.abc import Mapping

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.protos import model_proto
from opweave.passes.partition import partition
from opweave.runtime.plan import KernelCall, Plan, Step
from opweave.runtime.session import Session, Settings, Source


def name_values(root: Graph, outputs: Mapping[str, Value]) -> None:
    """Give every value a name of its own. Inputs keep theirs, and so do the others where they can."""
    names = {value.name: value for value in root.inputs}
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


class Compiler:
    def __init__(self, opsets: Mapping[str, int], settings: Settings) -> None:
        self._opsets, self._settings = opsets, settings
        self.sessions = 0

    def compile(self, graph: Graph) -> Plan:
        """The plan of a graph whose values are named."""
        parts = partition(graph)
        reads = [Graph(nodes=part if isinstance(part, list) else [part]).captures() for part in parts]
        wanted = {*graph.outputs, *(value for values in reads for value in values)}
        steps = [
            self._session(part, values, wanted) if isinstance(part, list) else self._kernel(part, values)
            for part, values in zip(parts, reads, strict=True)
        ]
        # A session has its own copy of the constants that it reads.
        held = [value for part in parts if isinstance(part, Node) for value in part.inputs] + graph.outputs
        constants = {value.name: value.const for value in held if value and value.const is not None}
        return Plan(steps, constants, _names(graph.outputs))

    def _session(self, nodes: list[Node], reads: list[Value], wanted: set[Value]) -> Step:
        inputs = [value for value in reads if value.const is None]
        outputs = [value for node in nodes for value in node.results if value in wanted]
        model, constants = model_proto(Graph(inputs, outputs, nodes), self._opsets)
        session = Session(Source(model, constants=constants, lowered=True), self._settings)
        self.sessions += 1
        return Step(session.run, _names(inputs), _names(outputs))

    def _kernel(self, node: Node, reads: list[Value]) -> Step:
        bodies = {name: self.compile(body) for name, body in node.bodies.items()}
        inputs = [value for value in reads if value.const is None or value in node.inputs]
        return Step(KernelCall(node, bodies, self._settings.profiler), _names(inputs), _names(node.results))


def _names(values: list[Value]) -> list[str]:
    return [value.name for value in values]
