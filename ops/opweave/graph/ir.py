"""The one graph type. Readers fill it with source ops; lowering rebuilds it from ONNX ops and kernels."""

from __future__ import annotations

from collections import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from opweave.graph.types import Array, DType, Quantization, Shape, format_dtype, format_shape


def _operator(op_type: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        return self.builder.add(op_type, (other, self) if reflected else (self, other))[0]

    return apply


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor in a graph. Whatever is not known is None."""

    dtype: DType | None = None
    shape: Shape | None = None
    const: Array | None = None
    quantization: Quantization | None = None
    name: str = ""
    container: Container | None = None
    """The type of a sequence, a map or an optional, which have no dtype."""
    stored: Value | None = None
    """For a dequantised value, the integers that it came from."""
    unsigned: Value | None = None
    """For a freshly quantised int8 value, the same numbers plus 128, as uint8."""
    entries: tuple[int | None, ...] | None = None
    """For a tensor that holds a shape and is not a constant: its entries, with None for each that is not known."""
    builder: GraphBuilder = field(init=False)
    """What its operators add their nodes through. Only a value that a builder made has one."""

    @property
    def rank(self) -> int:
        if self.shape is None:
            raise ValueError("it needs to know the rank of its input")
        return len(self.shape)

    def size(self, axis: int) -> int:
        """The size of an axis, which must be known at load."""
        size = (self.shape or ())[self.axis(axis)]
        if not isinstance(size, int):
            raise ValueError(f"it needs a fixed size on axis {axis} of {self}")
        return size

    def axis(self, axis: int) -> int:
        """An axis counted from the front."""
        if not -self.rank <= axis < self.rank:
            raise ValueError(f"{self} has no axis {axis}")
        return axis % self.rank

    def __repr__(self) -> str:
        return format_dtype(self.dtype) + format_shape(self.shape)

    def __neg__(self) -> Value:
        return self.builder.add("Neg", (self,))[0]

    # Makes `array * value` come here, where NumPy would loop over the array.
    __array_ufunc__ = None
    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)


@dataclass(frozen=True)
class Container:
    """The type of a value that holds other values."""

    kind: str
    """`sequence`, `optional` or `map`."""
    item: Value
    key: DType | None = None


Runs: TypeAlias = Literal["onnxruntime", "numpy", "c", "refused"]
Returns: TypeAlias = Callable[[Mapping[str, Any]], Value | Sequence[Value]]
"""Gives the dtype and shape of a kernel's results, from its arguments by name."""
Quantized: TypeAlias = Literal["real", "kept", "stored"]
"""How an op treats quantised tensors.

real: it sees and returns real numbers, and the result is quantised as the file declares.
kept: the same, and a result that declares nothing is quantised like the first input. For ops that only move values.
stored: it sees the integers, with their `quantization`, and its result is taken as it is.
"""


@dataclass(frozen=True)
class Kernel:
    """An op that is computed in each run, by a function from arrays to arrays."""

    function: Callable[..., Any]
    returns: Returns | Sequence[Returns] = ()
    quantized: Quantized = "real"
    runs: Runs = "numpy"
    mixes_rows: bool = False
    pure: bool = True
    ignored: abc.Container[str] = ()
    rows: str | None = None
    """How it keeps the rows of a batch apart: a signature or a name, as in analysis/rules/kernels.py."""
    row_work: int | None = None
    """Its time for one row, in multiply-adds, if no input can make it crash or take longer."""


@dataclass(eq=False, slots=True)
class Node:
    """One op. An absent input or output is None, and a body is an attribute that holds a Graph."""

    domain: str
    op: str
    inputs: list[Value | None]
    outputs: list[Value | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    label: str = ""
    """The source op and node that this one is, or came from, for error messages."""
    kernel: Kernel | None = None

    @property
    def qualified_op(self) -> str:
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def bodies(self) -> dict[str, Graph]:
        return {name: value for name, value in self.attributes.items() if isinstance(value, Graph)}

    @property
    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    def reads(self) -> list[Value]:
        """Its inputs, and the outer values that its bodies use."""
        direct = [value for value in self.inputs if value is not None]
        return direct + [value for body in self.bodies.values() for value in body.captures()]

    def walk(self) -> Iterator[Node]:
        """This node and every node in its bodies."""
        yield self
        for body in self.bodies.values():
            yield from body.walk()


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in an order in which they can run. A constant is a Value that no node makes; it belongs to no scope."""

    inputs: list[Value] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    defaults: dict[Value, Array] = field(default_factory=dict)
    """Optional inputs, each with its default value."""

    def walk(self) -> Iterator[Node]:
        for node in self.nodes:
            yield from node.walk()

    def graphs(self) -> Iterator[Graph]:
        """This graph and every body in it. A graph's nodes may be replaced while it is visited."""
        yield self
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.graphs()

    def captures(self) -> list[Value]:
        """The values that it uses and does not make, constants included."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.results)}
        used = [value for node in self.nodes for value in node.reads()] + self.outputs
        return [value for value in dict.fromkeys(used) if value not in own]


class GraphBuilder(Protocol):
    """What an op's lowering may ask of `Value.builder`. builder/builder.py implements and describes each method."""

    graph: Graph
    label: str

    def value(self, like: Value) -> Value: ...
    def constant(self, array: Any, quantization: Quantization | None = None) -> Value: ...
    def cast(self, x: Value, dtype: Any) -> Value: ...
    def alias(self, value: Value, declared: Value | None = None) -> Value: ...
    def append(self, node: Node) -> Node: ...
    def body(self, inputs: Sequence[Value] = ()) -> AbstractContextManager[Graph]: ...
    def add(
        self, op: str, operands: Sequence[Any], attributes: Mapping[str, Any] | None = None, count: int = 1
    ) -> list[Value]: ...
    def call(
        self, kernel: Kernel, inputs: Sequence[Value | None], attributes: Mapping[str, Any], results: Sequence[Value]
    ) -> list[Value]: ...


def node_label(domain: str, op: str, name: str) -> str:
    return f"{domain}{'.' if domain else ''}{op} (node '{name}')"
