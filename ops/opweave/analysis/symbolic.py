"""Follows the named sizes of a graph's inputs through its nodes, and through the shapes that they compute.

It knows the ops that encoders and conv nets are made of. After any other, a value has the shape that it declares.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest

import numpy as np

from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_code
from opweave.graph.types import Dim, Shape

ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Clip"),
    *("Relu", "LeakyRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "Softplus", "Swish", "Sin", "Cos", "Cast", "Identity"),
    *("Where", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "IsNaN"),
    *("HardSigmoid", "HardSwish", "PRelu", "Elu", "Sum"),
    *("com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu", "com.microsoft.QuickGelu"),
}
NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"}
_KEEP_SHAPE = {*NORMALIZATIONS, "Softmax", "CumSum", "Trilu", "Dropout", "CastLike", "RotaryEmbedding"}
_KEEP_SHAPE |= {"BatchNormalization", "InstanceNormalization", "LRN", "QuantizeLinear", "DequantizeLinear"}
_KEEP_CONTENT = {"Identity", "Unsqueeze", "Squeeze", "Reshape"}
_LONGEST_SHAPE = 8


class Sizes:
    def __init__(self, graph: Graph) -> None:
        known = [*graph.inputs, *graph.defaults, *graph.captures()]
        self.shapes = {value: value.shape for value in known if value.shape is not None}
        self.contents: dict[Value, Shape] = {}
        """The elements of the scalars and short lists that shapes are made of."""
        for value in known:
            array = value.const
            if array is not None and array.ndim < 2 and array.size <= _LONGEST_SHAPE and array.dtype.kind == "i":
                self.contents[value] = tuple(map(int, array.flat))
        for node in graph.nodes:
            self.shapes.update((value, value.shape) for value in node.results if value.shape is not None)
            for table, rule in () if node.kernel else ((self.shapes, self._shape), (self.contents, self._content)):
                # A rule simply looks up what it needs. Whether the node is valid is for onnxruntime to say.
                with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
                    if (found := rule(node)) is not None:
                        table.update(dict.fromkeys(node.results[: None if node.op == "Split" else 1], found))
            for value in node.results:
                if value.shape and len(value.shape) == len(shape := self.shapes[value]):
                    pairs = zip(shape, value.shape, strict=True)
                    self.shapes[value] = tuple(declared if dim is None else dim for dim, declared in pairs)

    def shape(self, value: Value) -> Shape | None:
        return self.shapes.get(value)

    def _shape(self, node: Node) -> Shape | None:
        op, shapes = node.qualified_op, self.shapes
        if op in ELEMENTWISE:
            return _broadcast(*(shapes[name] for name in node.reads()))
        if op in ("Range", "ConstantOfShape"):
            return (None,) if op == "Range" else self._listed(node.reads()[0])
        if op == "Reshape":
            return _reshaped(
                shapes.get(node.reads()[0]), self._listed(node.reads()[1]), node.attributes.get("allowzero", 0)
            )
        shape, axis = shapes[node.reads()[0]], node.attributes.get("axis", 0)
        if op in REDUCTIONS:
            return _resized(shape, self._axes(node), 1) if node.attributes.get("keepdims", 1) else None
        match op:
            case "Shape":
                return (len(self._content(node) or ()),)
            case "MatMul":
                right = shapes[node.reads()[1]]
                return (*_broadcast(shape[:-2], right[:-2]), shape[-2], right[-1]) if len(right) > 1 else None
            case "Gemm":
                return shape[node.attributes.get("transA", 0)], shapes[node.reads()[1]][
                    1 - node.attributes.get("transB", 0)
                ]
            case "Transpose":
                return tuple(shape[n] for n in node.attributes["perm"]) if node.attributes else shape[::-1]
            case "Gather":
                axis %= len(shape)
                return (*shape[:axis], *shapes[node.reads()[1]], *shape[axis + 1 :])
            case "GatherElements":
                return shapes[node.reads()[1]]
            case "Expand":
                return _broadcast(shape, self._listed(node.reads()[1]))
            case "Unsqueeze":
                axes, rest = self._axes(node), list(shape)
                rank = len(shape) + len(axes)
                return tuple(1 if n in axes or n - rank in axes else rest.pop(0) for n in range(rank))
            case "Squeeze":
                axes = self._axes(node) if node.attributes or node.reads()[1:] or shape != (1,) else [0]
                return tuple(dim for n, dim in enumerate(shape) if n not in axes and n - len(shape) not in axes)
            case "Concat":
                sizes = [shapes[name][axis] for name in node.reads()]
                return _resized(shape, [axis], _if_fixed(sum, sizes))
            case "GlobalAveragePool" | "GlobalMaxPool":
                return (*shape[:2], *[1] * len(shape[2:]))
            case "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool":
                return self._windowed(node, shape)
            case "Resize" if (scales := node.inputs[2]) and (factors := scales.const) is not None and factors.size:
                return tuple(dim if factor == 1 else None for dim, factor in zip(shape, np.ravel(factors), strict=True))
            case "Flatten" if node.attributes.get("axis", 1) == 1:
                return shape[0], _if_fixed(math.prod, shape[1:])
            case "Split":
                return _resized(shape, [axis], None)
            case "Slice":
                axes = self._axes(node, 3) if node.reads()[3:] else list(range(len(self._listed(node.reads()[1]))))
                return _resized(shape, axes, None)
        return shape if op in _KEEP_SHAPE else None

    def _windowed(self, node: Node, shape: Shape) -> Shape:
        channels, window = shape[1], tuple(node.attributes.get("kernel_shape", ()))
        if node.op.startswith("Conv"):
            made, read, *sizes = self.shapes[node.reads()[1]]
            window, groups = tuple(sizes), node.attributes.get("group", 1)
            channels = made if node.op == "Conv" else _if_fixed(math.prod, [read, groups])
        steps, pads = node.attributes.get("strides", [1]), node.attributes.get("pads", ())
        pointwise = node.op == "Conv" and {*window, *steps} == {1} and not any(pads)
        return (shape[0], channels, *(shape[2:] if pointwise else [None] * len(shape[2:])))

    def _content(self, node: Node) -> Shape | None:
        op, contents = node.qualified_op, self.contents
        if op == "Shape":
            shape = self.shapes[node.reads()[0]]
            return shape[node.attributes.get("start", 0) : node.attributes.get("end", len(shape))]
        if len(self.shapes[node.results[0]]) > 1:
            return None
        if op == "Concat":
            return tuple(dim for name in node.reads() for dim in self._listed(name))
        content = contents[node.reads()[0]]
        if op == "Gather":
            return tuple(content[index] for index in self._fixed(node.reads()[1]))
        if op == "Slice" and (len(node.reads()) < 5 or self._fixed(node.reads()[4]) == [1]):
            return content[self._fixed(node.reads()[1])[0] : self._fixed(node.reads()[2])[0]]
        return (
            content
            if op in _KEEP_CONTENT or (op == "Cast" and node.attributes.get("to", 0) == dtype_code(np.int64))
            else None
        )

    def _listed(self, name: Value) -> Shape:
        """The elements of a list, or at least as many unknowns."""
        if name in self.contents:
            return self.contents[name]
        count = _if_fixed(math.prod, self.shapes[name])
        if count is None or count > _LONGEST_SHAPE:
            raise ValueError("the rank is unknown")
        return (None,) * count

    def _fixed(self, name: Value) -> list[int]:
        numbers = [dim for dim in self.contents[name] if isinstance(dim, int)]
        if len(numbers) != len(self.contents[name]):
            raise ValueError("it is only known at run time")
        return numbers

    def _axes(self, node: Node, position: int = 1) -> list[int]:
        return list(node.attributes.get("axes", ())) or self._fixed(node.reads()[position])


def _if_fixed(combine: Callable[[list[int]], int], dims: Sequence[Dim]) -> int | None:
    numbers = [dim for dim in dims if isinstance(dim, int)]
    return combine(numbers) if len(numbers) == len(dims) else None


def _resized(shape: Shape, axes: Sequence[int], size: Dim) -> Shape:
    return tuple(size if n in axes or n - len(shape) in axes else dim for n, dim in enumerate(shape))


def _broadcast(*shapes: Shape) -> Shape:
    """A named size wins over an unknown one. That is certain wherever it is not 1 at run time."""
    result: list[Dim] = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        wide = {dim for dim in dims if dim != 1}
        known: list[Dim] = [dim for dim in wide if isinstance(dim, int)]
        known = known or list(wide - {None})
        result.append(known[0] if len(known) == 1 else None if wide else 1)
    return tuple(reversed(result))


def _reshaped(shape: Shape | None, target: Shape, allows_zero: int) -> Shape:
    dims = [(shape[n] if shape else None) if dim == 0 and not allows_zero else dim for n, dim in enumerate(target)]
    if -1 in dims:
        others = [dim for dim in dims if dim != -1]
        dims[dims.index(-1)] = None if shape is None or None in (*shape, *others) else _quotient(shape, others)
    return tuple(dims)


def _quotient(dims: Sequence[Dim], divisors: Sequence[Dim]) -> Dim:
    names, divided = (Counter(dim for dim in side if isinstance(dim, str)) for side in (dims, divisors))
    number, divisor = (math.prod(dim for dim in side if isinstance(dim, int)) for side in (dims, divisors))
    left = list((names - divided).elements())
    if divided - names or number % divisor:
        return None
    return number // divisor if not left else left[0] if len(left) == 1 and number == divisor else None
