"""Builds a graph. Every value's dtype, shape and constant value are worked out as its node is added."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import numpy as np

from opweave.builder.weights import movement, rearranged_weights
from opweave.errors import Error
from opweave.graph import inference
from opweave.graph.ir import Graph, GraphBuilder, Kernel, Node, Value
from opweave.graph.protos import INLINE_BYTES
from opweave.graph.tensors import dtype_code
from opweave.graph.types import Array, Quantization, refined_shape

OPSET = 21
# A constant may grow by folding only up to this many elements, so that a small file cannot claim a huge one.
FOLD_GROWTH_LIMIT = 1 << 20
_MOST_ENTRIES = 32
_SIZE_TYPES = {np.dtype(np.int32), np.dtype(np.int64)}
_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
# onnxruntime picks its integer kernels by finding DequantizeLinear in front of the weights.
_NEVER_FOLDED = {*_RANDOM, "Dropout", "DequantizeLinear"}


class Evaluator(Protocol):
    """Runs single nodes for the builder, which lies below the runtime and cannot import it."""

    def evaluate(self, node: Node) -> Sequence[Array]:
        """The results of a node whose inputs are all constants."""

    def infer(self, node: Node) -> Sequence[Value]:
        """The result types of a node that only onnxruntime has a schema for."""


class Builder(GraphBuilder):
    """Adds nodes to a graph. It infers the types of their results, and folds those whose inputs are constants."""

    def __init__(self, opsets: Mapping[str, int], evaluator: Evaluator) -> None:
        self.opsets = opsets
        self.graph = self._root = Graph()
        self.label = ""
        """The source node that is being lowered."""
        self._evaluator = evaluator

    def value(self, like: Value) -> Value:
        """A new value of this builder, with the type of another."""
        value = Value(like.dtype, like.shape, quantization=like.quantization, container=like.container)
        value.builder = self
        return value

    def constant(self, array: Any, quantization: Quantization | None = None) -> Value:
        array = np.asarray(array)
        # A small view of a file's bytes would keep the whole file in memory.
        array = array.copy() if array.nbytes <= INLINE_BYTES else array.view()
        array.flags.writeable = False
        value = self.value(Value(array.dtype, array.shape, quantization=quantization))
        value.const = array
        return value

    def cast(self, x: Value, dtype: Any) -> Value:
        return x if x.dtype == np.dtype(dtype) else self.add("Cast", [x], {"to": dtype_code(dtype)})[0]

    def add(
        self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any] | None = None, count: int = 1
    ) -> list[Value]:
        """Add a standard op. An operand is a Value, an array, a Python number or list, or None if absent."""
        given = {name: value for name, value in (attributes or {}).items() if value is not None}
        node = Node("", op, [], [Value() for _ in range(count)], given)
        schema = inference.find_schema(node, self.opsets)
        if schema is None:
            raise TypeError(f"ONNX has no op {op} at opset {self.opsets['']}")
        for index, operand in enumerate(operands):
            if isinstance(operand, np.ndarray | np.generic):
                operand = self.constant(operand)
            elif operand is not None and not isinstance(operand, Value):
                dtype = inference.literal_dtype(schema, operands, index)
                operand = self.constant(inference.literal_array(operand, dtype))
            node.inputs.append(operand)
        # onnxruntime mistakes an empty last input for a present one. It then skips fusions, and some kernels crash.
        while node.inputs and node.inputs[-1] is None:
            node.inputs.pop()
        return self.infer_and_append(node).results

    def call(
        self, kernel: Kernel, inputs: Sequence[Value | None], attributes: Mapping[str, Any], results: Sequence[Value]
    ) -> list[Value]:
        """Add a kernel whose results have the types of `results`."""
        outputs: list[Value | None] = list(map(self.value, results))
        node = Node("", kernel.function.__name__, list(inputs), outputs, dict(attributes), kernel=kernel)
        return self.append(node).results

    def infer_and_append(self, node: Node) -> Node:
        """Add an op that onnxruntime knows. Its outputs only say which are present, and are replaced."""
        schema = inference.find_schema(node, self.opsets)
        if schema:
            node.attributes = inference.typed_attributes(schema, node.attributes)
        results = inference.infer(schema, node, self.opsets) if schema else self._evaluator.infer(node)
        node.outputs = [output and self.value(result) for output, result in zip(node.outputs, results, strict=True)]
        return self.append(node)

    def append(self, node: Node) -> Node:
        """Add a node whose outputs are typed, or make them constants if they can be worked out now."""
        node.label = self.label
        if weights := rearranged_weights(node):
            node.outputs = [weights]
        elif (arrays := self._fold(node)) is None:
            self.graph.nodes.append(node)
            if node.op in ("Shape", "Concat", "Cast", "Identity", "Slice") and not (node.kernel or node.domain):
                node.results[0].entries = _known_entries(node)
        else:
            constants = map(self.constant, arrays)
            node.outputs = [output and next(constants) for output in node.outputs]
        return node

    @contextmanager
    def body(self, inputs: Sequence[Value] = ()) -> Iterator[Graph]:
        """Send the nodes that are added meanwhile to a new graph, whose inputs have the types of `inputs`."""
        outer, self.graph = self.graph, Graph(list(map(self.value, inputs)))
        try:
            yield self.graph
        finally:
            self.graph = outer

    def alias(self, value: Value, declared: Value | None = None) -> Value:
        """The same tensor as a new value, made in the current graph, with gaps in its shape filled from `declared`."""
        alias = self.value(value)
        alias.shape = refined_shape(value.shape, declared.shape if declared else None)
        self.graph.nodes.append(Node("", "Identity", [value], [alias], label=self.label))
        return alias

    def close(self) -> None:
        """Let go of the graph and the evaluator. Every value refers to its builder, so they would outlive the load."""
        del self.graph, self._root, self._evaluator

    def _fold(self, node: Node) -> Sequence[Array] | None:
        inputs = [value for value in node.inputs if value]
        if node.op == "Shape" and not node.kernel and inputs[0].shape is not None:
            sizes = inputs[0].shape[node.attributes.get("start") : node.attributes.get("end")]
            return [np.array(sizes, np.int64)] if all(isinstance(size, int) for size in sizes) else None
        arrays = [value.const for value in inputs if value.const is not None]
        repeatable = node.kernel.pure if node.kernel else node.op not in _NEVER_FOLDED
        if len(arrays) < len(inputs) or not repeatable or node.bodies or any(r.dtype is None for r in node.results):
            return None
        # NumPy rearranges and widens weights here, because folding them in onnxruntime would make more copies.
        if move := movement(node):
            return [move(arrays[0])]
        widens = node.op == "Cast" and arrays[0].dtype == np.float16 and node.results[0].dtype == np.float32
        if widens and not node.kernel:
            return [arrays[0].astype(np.float32)]
        limit = max(FOLD_GROWTH_LIMIT, 4 * sum(array.size for array in arrays))
        if any(math.prod(dim for dim in r.shape or () if isinstance(dim, int)) > limit for r in node.results):
            return None
        try:
            return self._evaluator.evaluate(node)
        except Error:
            if self.graph is self._root:
                raise
            # A branch or a loop body may never run, so the error is left for a run that reaches this node.
            return None


def _known_entries(node: Node) -> tuple[int | None, ...] | None:
    result, inputs = node.results[0], node.reads()
    count = result.shape[0] if result.shape and len(result.shape) == 1 else None
    if not (isinstance(count, int) and count <= _MOST_ENTRIES):
        return None
    if node.op == "Shape":
        sizes = (inputs[0].shape or ())[node.attributes.get("start") : node.attributes.get("end")]
        return tuple(size if isinstance(size, int) else None for size in sizes) or None
    if node.op == "Slice":
        bounds = [value.const.item() for value in inputs[1:] if value.const is not None and value.const.size == 1]
        if not inputs[0].entries or len(bounds) < len(node.inputs) - 1 or bounds[3:] not in ([], [1]):
            return None
        return inputs[0].entries[bounds[0] : bounds[1]]
    entries: list[int | None] = []
    for value in inputs:
        if not {value.dtype, result.dtype} <= _SIZE_TYPES or not (value.shape and isinstance(value.shape[0], int)):
            return None
        entries += value.const.tolist() if value.const is not None else value.entries or [None] * value.shape[0]
    return tuple(entry if entry is not None and abs(entry) < 2**31 else None for entry in entries)
