"""A model's variables as inputs and outputs, so that the server can carry them through a sequence."""

from collections.abc import Callable
from dataclasses import replace

from opweave.formats import SourceModel
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.types import common_shape
from opweave.loading.compiled import Compiled
from opweave.model import Model, Variable


def compile_with_variables(
    source: SourceModel, compiled: Callable[[SourceModel], Compiled], load: Callable[[SourceModel], Model]
) -> Compiled:
    states = [state for state in source.state if state.final is not state.initial]
    if not states:
        return compiled(source)
    graph = source.graph
    starts, naming = _named([state.initial for state in states], "initial")
    initializer = load(replace(source, graph=Graph([], starts, [*graph.nodes, *naming])))
    initial = initializer.run({}).values()
    inputs = [
        Value(spec.dtype, spec.shape, quantization=spec.quantization, name=f"variable {index}")
        for index, spec in enumerate(initializer.outputs)
    ]
    fed: dict[Value | None, Value] = dict(zip((state.initial for state in states), inputs, strict=True))
    for node in graph.walk():
        node.inputs = [fed.get(value, value) for value in node.inputs]
    outputs, naming = _named([state.final for state in states], "final")
    # A run may change a variable's shape. If so, the model is compiled again with those sizes free.
    while True:
        whole = Graph(graph.inputs + inputs, graph.outputs + outputs, graph.nodes + naming)
        model = compiled(replace(source, graph=whole))
        finals = model.report.outputs[len(graph.outputs) :]
        shapes = [common_shape(value.shape, final.shape) for value, final in zip(inputs, finals, strict=True)]
        if shapes == [value.shape for value in inputs]:
            break
        for value, shape in zip(inputs, shapes, strict=True):
            value.shape = shape
    variables = [Variable(i.name, o.name, array) for i, o, array in zip(inputs, outputs, initial, strict=True)]
    return replace(model, report=replace(model.report, variables=variables))


def _named(values: list[Value], moment: str) -> tuple[list[Value], list[Node]]:
    """The values under names of their own, and the nodes that make those."""
    named = [Value(name=f"variable {i}, {moment}", quantization=v.quantization) for i, v in enumerate(values)]
    return named, [Node("", "Identity", [old], [new], label=new.name) for old, new in zip(values, named, strict=True)]
