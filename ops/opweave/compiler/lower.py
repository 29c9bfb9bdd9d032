"""Rebuilds a graph of source ops as ONNX ops and kernel nodes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opweave.builder.binding import Site, bind
from opweave.builder.builder import Builder
from opweave.builder.quantization import annotated, dequantize, quantize
from opweave.builder.registry import SourceOp, find_op
from opweave.compiler.standard import StandardOps
from opweave.errors import Error, ModelError, one_line
from opweave.graph.ir import Graph, Kernel, Node, Value
from opweave.graph.types import refined_shape
from opweave.runtime.session import DOMAINS


def lower(source: Graph, builder: Builder, standard: StandardOps) -> Graph:
    """The lowered graph. Its inputs and outputs correspond to the source's, one to one."""
    graph = builder.graph
    graph.inputs = list(map(builder.value, source.inputs))
    for value, declared in zip(graph.inputs, source.inputs, strict=True):
        value.name = declared.name
    graph.outputs = _Lowerer(builder, standard).replay(source, graph.inputs)
    return graph


class _Lowerer:
    """Walks a source graph, builds each node through its op's definition, and maps source values to built ones."""

    def __init__(self, builder: Builder, standard: StandardOps) -> None:
        self._builder, self._standard = builder, standard
        self._built: dict[Value, Value] = {}

    def replay(self, source: Graph, arguments: Sequence[Value]) -> list[Value]:
        """Build a source graph's nodes, on these arguments, in the builder's current graph."""
        if len(arguments) != len(source.inputs):
            raise TypeError(f"its body has {len(source.inputs)} inputs, and is given {len(arguments)}")
        self._built.update(zip(source.inputs, arguments, strict=True))
        outer_label = self._builder.label
        for node in source.nodes:
            self._builder.label = node.label
            try:
                self._lower(node)
            except ModelError:
                raise
            except Error as error:
                raise ModelError(str(error)) from error
            except Exception as error:
                raise ModelError(f"{node.label}: {one_line(error)}") from error
        self._builder.label = outer_label
        return list(map(self._operand, source.outputs))

    def _body(self, source: Graph, *arguments: Value) -> list[Value]:
        # Where inference loses a size from one turn to the next, the body's declaration still has it.
        refined = list(map(self._as_declared, arguments, source.inputs))
        return self.replay(source, [*refined, *arguments[len(refined) :]])

    def _as_declared(self, value: Value, declared: Value) -> Value:
        if value.const is None and refined_shape(value.shape, declared.shape) != value.shape:
            value = self._builder.alias(value, declared)
        return annotated(value, declared.quantization) if declared.quantization else value

    def _operand(self, value: Value) -> Value:
        if value not in self._built:
            assert value.const is not None, f"nothing makes the tensor '{value.name}'"
            self._built[value] = self._builder.constant(value.const, value.quantization)
        return self._built[value]

    def _lower(self, node: Node) -> None:
        inputs = [value and self._operand(value) for value in node.inputs]
        attributes = node.attributes | {name: partial(self._body, body) for name, body in node.bodies.items()}
        definition = None if node.kernel or node.domain in DOMAINS else find_op(node.domain, node.op)
        if node.kernel:
            results: Sequence[Value | None] = self._builder.call(node.kernel, inputs, attributes, node.results)
        elif definition:
            results = self._source_op(definition, inputs, attributes, Site(self._builder, node.outputs))
        else:
            results = self._standard.build(node, inputs, attributes)
        if any(node.outputs[len(results) :]):
            raise TypeError(f"it has {len(node.outputs)} outputs, and the op gives {len(results)}")
        for declared, result in zip(node.outputs, results, strict=False):
            if declared and result:
                result = _typed(result, declared, inputs, definition)
                result.name = result.name or declared.name
                self._built[declared] = result

    def _source_op(
        self, definition: SourceOp, inputs: list[Value | None], attributes: dict[str, Any], site: Site
    ) -> Sequence[Value | None]:
        if definition.quantized != "stored":
            inputs = [value and dequantize(value) for value in inputs]
        arguments = partial(bind, definition.function, attributes=attributes, site=site, ignored=definition.ignored)
        if isinstance(definition, Kernel):
            bound = arguments(inputs)
            returns = [definition.returns] if callable(definition.returns) else definition.returns
            types = [value for describe in returns for value in _listed(describe(bound.arguments))]
            # Inputs that were left out took their defaults, which need not be tensors.
            operands = [value if isinstance(value, Value) else None for value in bound.args[: len(inputs)]]
            return self._builder.call(definition, operands, bound.kwargs, types)

        def lowered(operands: Sequence[Value | None]) -> Any:
            bound = arguments(operands)
            return definition.function(*bound.args, **bound.kwargs)

        results = _listed(definition.around(lowered, inputs, site))
        return [r if r is None or isinstance(r, Value) else self._builder.constant(r) for r in results]


def _listed(returned: Any) -> Sequence[Any]:
    return returned if isinstance(returned, list | tuple) else [returned]


def _typed(result: Value, declared: Value, inputs: Sequence[Value | None], definition: SourceOp | None) -> Value:
    """An op's result with the type that the file declares for it, which may mean quantising it."""
    if result.dtype is None and result.container is None:
        result.dtype, result.container = declared.dtype, declared.container
    if result.shape is None and declared.shape is not None:
        # Declared sizes are often stale, so only the rank is believed.
        result.shape = (None,) * declared.rank
    real = result.dtype is not None and result.dtype.kind == "f"
    quantization = declared.quantization
    given = next((value.quantization for value in inputs if value and value.quantization), None)
    wants_real = declared.dtype is not None and declared.dtype.kind == "f"
    if definition and definition.quantized != "stored" and real and given and not (quantization or wants_real):
        if definition.quantized == "real" or given.axes:
            raise TypeError(f"its input is quantised, so its result '{declared.name}' needs a scale and a zero point")
        quantization = given
    if quantization is None or quantization is result.quantization:
        return result
    if real:
        return quantize(result, quantization) if definition else result
    return annotated(result, quantization)
