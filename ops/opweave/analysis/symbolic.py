"""Follows the named sizes of an outline's inputs through its nodes, and through the shapes that they compute.

It knows the ops that encoders are made of. After any other, a value's shape is unknown.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import zip_longest

from opweave.analysis.draft import CODES, Draft, integer, op_of
from opweave.graph.types import Dim, Shape
from opweave.runtime.outline import Outline

ELEMENTWISE = {
    *("Add", "Sub", "Mul", "Div", "Pow", "Min", "Max", "Neg", "Abs", "Sqrt", "Reciprocal", "Exp", "Log", "Clip"),
    *("Relu", "LeakyRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "Softplus", "Swish", "Sin", "Cos", "Cast", "Identity"),
    *("Where", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Not", "And", "Or", "IsNaN"),
    *("com.microsoft.Gelu", "com.microsoft.FastGelu", "com.microsoft.BiasGelu", "com.microsoft.QuickGelu"),
}
NORMALIZATIONS = {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
REDUCTIONS = {"ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2"}
_KEEP_SHAPE = {*NORMALIZATIONS, "Softmax", "CumSum", "Trilu", "Dropout", "CastLike", "RotaryEmbedding"}
_KEEP_CONTENT = {"Identity", "Unsqueeze", "Squeeze", "Reshape"}
_LONGEST_SHAPE = 8


def declared_shape(info: Outline) -> Shape | None:
    tensor = info.type.tensor_type
    dims = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in tensor.shape.dim)
    return dims if tensor.HasField("shape") else None


class Sizes:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self.shapes: dict[str, Shape] = {name: tuple(tensor.dims) for name, tensor in draft.tensors.items()}
        self.contents: dict[str, Shape] = {}
        """The elements of the scalars and short lists that shapes are made of."""
        for name, tensor in draft.tensors.items():
            short = len(tensor.dims) < 2 and math.prod(tensor.dims) <= _LONGEST_SHAPE
            if short and tensor.data_type == CODES["int64"] and (array := draft.array(name)) is not None:
                self.contents[name] = tuple(map(int, array.flat))
        self.shapes |= {info.name: shape for info in draft.graph.input if (shape := declared_shape(info)) is not None}
        for node in draft.graph.node:
            for known, rule in (self.shapes, self._shape), (self.contents, self._content):
                # A rule simply looks up what it needs. Whether the node is valid is for onnxruntime to say.
                with suppress(LookupError, TypeError, ValueError, ZeroDivisionError):
                    if (found := rule(node)) is not None:
                        known.update(dict.fromkeys(node.output[: None if op_of(node) == "Split" else 1], found))

    def _shape(self, node: Outline) -> Shape | None:
        op, shapes = op_of(node), self.shapes
        if op == "Constant":
            forms: dict[str, Shape] = {"value_int": (), "value_float": (), "value_ints": (len(node.attribute[0].ints),)}
            return forms.get(node.attribute[0].name)
        if op in ELEMENTWISE:
            return _broadcast(*(shapes[name] for name in node.input if name))
        if op in ("Range", "ConstantOfShape"):
            return (None,) if op == "Range" else self._listed(node.input[0])
        if op == "Reshape":
            return _reshaped(shapes.get(node.input[0]), self._listed(node.input[1]), integer(node, "allowzero", 0))
        shape, axis = shapes[node.input[0]], integer(node, "axis", 0)
        if op in REDUCTIONS:
            return _resized(shape, self._axes(node), 1) if integer(node, "keepdims", 1) else None
        match op:
            case "Shape":
                return (len(self._content(node) or ()),)
            case "MatMul":
                right = shapes[node.input[1]]
                return (*_broadcast(shape[:-2], right[:-2]), shape[-2], right[-1]) if len(right) > 1 else None
            case "Gemm":
                return shape[integer(node, "transA", 0)], shapes[node.input[1]][1 - integer(node, "transB", 0)]
            case "Transpose":
                return tuple(shape[n] for n in node.attribute[0].ints) if node.attribute else shape[::-1]
            case "Gather":
                axis %= len(shape)
                return (*shape[:axis], *shapes[node.input[1]], *shape[axis + 1 :])
            case "GatherElements":
                return shapes[node.input[1]]
            case "Expand":
                return _broadcast(shape, self._listed(node.input[1]))
            case "Unsqueeze":
                axes, rest = self._axes(node), list(shape)
                rank = len(shape) + len(axes)
                return tuple(1 if n in axes or n - rank in axes else rest.pop(0) for n in range(rank))
            case "Squeeze":
                axes = self._axes(node) if node.attribute or node.input[1:] or shape != (1,) else [0]
                return tuple(dim for n, dim in enumerate(shape) if n not in axes and n - len(shape) not in axes)
            case "Concat":
                sizes = [shapes[name][axis] for name in node.input]
                return _resized(shape, [axis], _if_fixed(sum, sizes))
            case "Split":
                return _resized(shape, [axis], None)
            case "Slice":
                axes = self._axes(node, 3) if node.input[3:] else list(range(len(self._listed(node.input[1]))))
                return _resized(shape, axes, None)
        return shape if op in _KEEP_SHAPE else None

    def _content(self, node: Outline) -> Shape | None:
        op, contents = op_of(node), self.contents
        if op == "Constant":
            given = node.attribute[0]
            return {"value_int": (given.i,), "value_ints": tuple(given.ints)}.get(given.name)
        if op == "Shape":
            shape = self.shapes[node.input[0]]
            return shape[integer(node, "start", 0) : integer(node, "end", len(shape))]
        if len(self.shapes[node.output[0]]) > 1:
            return None
        if op == "Concat":
            return tuple(dim for name in node.input for dim in self._listed(name))
        content = contents[node.input[0]]
        if op == "Gather":
            return tuple(content[index] for index in self._fixed(node.input[1]))
        if op == "Slice" and (len(node.input) < 5 or self._fixed(node.input[4]) == [1]):
            return content[self._fixed(node.input[1])[0] : self._fixed(node.input[2])[0]]
        return content if op in _KEEP_CONTENT or (op == "Cast" and integer(node, "to", 0) == CODES["int64"]) else None

    def _listed(self, name: str) -> Shape:
        """The elements of a list, or at least as many unknowns."""
        if name in self.contents:
            return self.contents[name]
        count = _if_fixed(math.prod, self.shapes[name])
        if count is None or count > _LONGEST_SHAPE:
            raise ValueError("the rank is unknown")
        return (None,) * count

    def _fixed(self, name: str) -> list[int]:
        numbers = [dim for dim in self.contents[name] if isinstance(dim, int)]
        if len(numbers) != len(self.contents[name]):
            raise ValueError("it is only known at run time")
        return numbers

    def _axes(self, node: Outline, position: int = 1) -> list[int]:
        return self._draft.axes(node, position) or self._fixed(node.input[position])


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
