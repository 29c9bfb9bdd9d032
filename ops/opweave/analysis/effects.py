"""The terms in which a rule says what an op does to axes, and what it may ask about the op's inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np

from opweave.analysis.symbols import Size, Sizes, fresh, opaque, uncapped
from opweave.graph.ir import Node, Value
from opweave.graph.types import Array

MOST_ENTRIES = 64
"""The largest tensor whose elements are followed one by one."""


class Use(Enum):
    """What an op does with an axis of an input, other than to keep its places apart on an axis of the result."""

    BROADCAST = auto()
    """Its size is 1, and it is stretched."""
    MIXED = auto()
    """A result is made from several of its places, or from a chosen one."""
    MOVED = auto()
    """Its places stay apart, but where they go is not followed."""
    SUMMED = auto()
    MAXIMUM = auto()
    FIRST = auto()
    """Only its first place is read."""
    OWN = auto()
    """In a loop with one turn for each row, only the row of that turn is read."""
    SOFTMAX = auto()
    PREFIX = auto()
    """Each place of the result, on the same axis, is made from the places up to its own."""


Link: TypeAlias = int | Use
"""The axis of the first result that an input's axis becomes, place for place, or else its use."""
Links: TypeAlias = Sequence[Link]


@dataclass(slots=True)
class Effect:
    """What one node does to axes. An input that is neither linked nor read as sizes is a setting, like a weight."""

    shapes: Sequence[Sizes]
    links: Sequence[tuple[Value | None, Links]] = ()
    layouts: Sequence[Sequence[int | None]] = ()
    """Where results differ in their axes: for each result, the number that links use for each axis."""
    reshapes: bool = False
    """Whether the result has an element for each of one input's, in the same order. It then needs no links."""
    source: int = 0
    """That input."""
    repeats: Sequence[int] = ()
    """The axes along which the result only repeats itself."""
    counts: Sequence[int] = ()
    """The axes along which a longer result starts with the shorter one."""
    pointwise: bool = False
    contents: Sequence["Content | None"] = ()
    """Those that the rule knows. Most come from contents.py instead."""
    recounted: Sequence[int] = ()
    """The results whose first axis has a number of rows of its own for each request."""


@dataclass(frozen=True)
class Ramp:
    """Integers that go up by a fixed step along each axis, as those from Range do."""

    start: Size
    steps: Sizes


@dataclass(frozen=True)
class Coordinates:
    """Indices that were joined on the last axis: the tensor of each coordinate, and its ramp if it is one."""

    parts: tuple[Value, ...]
    ramps: tuple[Ramp | None, ...]


@dataclass(frozen=True)
class Lod:
    """Offsets that divide rows into sequences. `counts` has the sequences at each level, and then the rows."""

    counts: Sizes
    implied: bool = False
    """Whether a request that leaves it out has none alone, and one sequence in a batch."""


@dataclass(frozen=True)
class Offsets:
    """One level of a Lod, as a model's input or output."""

    sequences: Size
    items: Size


@dataclass(frozen=True)
class Tokens:
    """The tokens of each text of `texts`, filled up to the longest with `filler`."""

    texts: Value
    filler: str


@dataclass(frozen=True)
class Items:
    """Marks a sequence, whose shape is its length and then that of each item."""

    blank: bool
    """Whether its items, if it has any, have no elements. Such placeholders take the shape of what is written."""


@dataclass(frozen=True)
class AtLeast:
    """An integer of which only a lower bound is known."""

    bound: int


Content: TypeAlias = Array | Ramp | Coordinates | Lod | Offsets | Tokens | Items | AtLeast
"""What is known of a tensor's elements. An array holds Sizes, as objects."""


class NoRule(Exception):
    """The node is beyond its op's rule. The message completes a sentence that starts with the node's label."""


class Mixes(NoRule):
    """The node makes one row's result depend on the others, whatever its inputs' axes are."""


@dataclass
class Facts:
    """The symbolic shapes of a graph's values, the contents of those that hold sizes, and each node's effect."""

    opset: int
    shapes: dict[Value, Sizes | None] = field(default_factory=dict)
    contents: dict[Value, Content | None] = field(default_factory=dict)
    constants: dict[Value, Array] = field(default_factory=dict)
    """Of values that are not constants themselves, such as copies of one."""
    effects: dict[Node, Effect | NoRule] = field(default_factory=dict)
    read: dict[Node, list[Value]] = field(default_factory=dict)
    """The inputs whose contents a node's rule has accounted for."""

    def shape(self, value: Value) -> Sizes | None:
        """None if even the rank is unknown."""
        return self.shapes.get(value) if value.const is None else value.const.shape

    def constant(self, value: Value) -> Array | None:
        return self.constants.get(value) if value.const is None else value.const

    def content(self, value: Value) -> Content | None:
        if (content := self.contents.get(value)) is not None:
            return content
        array = self.constant(value)
        if array is not None and array.size <= MOST_ENTRIES and array.dtype.kind in "biu":
            content = self.contents[value] = (array.astype(np.int64) if array.dtype == bool else array).astype(object)
        return content


class Call:
    """A node, with what is known of its inputs. A question that has no answer raises NoRule."""

    __slots__ = ("facts", "get", "node")

    def __init__(self, node: Node, facts: Facts) -> None:
        self.node, self.facts = node, facts
        self.get: Callable[..., Any] = node.attributes.get

    def input(self, index: int) -> Value | None:
        return self.node.inputs[index] if index < len(self.node.inputs) else None

    def shape(self, index: int = 0) -> Sizes:
        value = self.input(index)
        if value is None or (shape := self.facts.shape(value)) is None:
            raise NoRule("has an input of unknown rank")
        return shape

    def axis(self, default: int, rank: int | None = None) -> int:
        return from_front(self.get("axis", default), len(self.shape()) if rank is None else rank)

    def constant(self, index: int) -> Array | None:
        return self.facts.constant(value) if (value := self.input(index)) else None

    def content(self, index: int) -> Content | None:
        return self.facts.content(value) if (value := self.input(index)) else None

    def account_for(self, index: int) -> None:
        """Say that all which this input's content does to the result shows in the effect."""
        if value := self.input(index):
            self.facts.read.setdefault(self.node, []).append(value)

    def sizes(self, index: int, attribute: str = "", natural: bool = False) -> list[Size] | None:
        """A list that is an input, or an attribute in old opsets. None if it is left out.

        The rule must carry each entry into the result's shape. An entry that is not known is a new symbol.
        """
        if self.input(index) is None:
            given = self.get(attribute)
            return None if given is None else np.ravel(given).astype(np.int64).tolist()
        if isinstance(content := self.content(index), np.ndarray):
            self.account_for(index)
            return list(content.flat)
        shape = self.shape(index)
        length = shape[0] if shape else 1
        if len(shape) > 1 or not isinstance(length, int) or length > MOST_ENTRIES:
            raise NoRule("takes a list whose length is only known at run time")
        return [fresh(natural) for _ in range(length)]

    def integers(self, index: int, attribute: str = "") -> list[int] | None:
        sizes = self.sizes(index, attribute)
        if sizes is None:
            return None
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) < len(sizes):
            raise NoRule("has axes that are only known at run time")
        return numbers

    def axes(self, index: int, rank: int) -> list[int] | None:
        axes = self.integers(index, "axes")
        return axes and [from_front(axis, rank) for axis in axes]


Rule: TypeAlias = Callable[[Call], Effect]
RULES: dict[str, Rule] = {}
"""The one table of what each op does to axes, by `Node.qualified_op`. The modules in rules/ fill it."""


def rule(ops: str, domain: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update((f"{domain}.{op}" if domain else op, function) for op in ops.split())
        return function

    return register


def from_front(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise NoRule(f"has no axis {axis}")
    return int(axis) % rank


def kept(rank: int, uses: dict[int, Use] | None = None) -> Links:
    """The links of an input whose axes stay where they are, but for those in `uses`."""
    return [uses.get(axis, axis) for axis in range(rank)] if uses else range(rank)


def resized(shape: Sizes, sizes: dict[int, Size]) -> Sizes:
    return tuple([sizes.get(axis, size) for axis, size in enumerate(shape)])


def broadcast(*shapes: Sizes) -> Sizes:
    result = max(shapes, key=len)
    for shape in shapes:
        if shape and shape != result:
            skipped = len(result) - len(shape)
            result = (*result[:skipped], *map(_wider, result[skipped:], shape))
    return result


def _wider(a: Size, b: Size) -> Size:
    if a == b or b == 1 or uncapped(b) == a:
        return a
    if a == 1 or uncapped(a) == b:
        return b
    if isinstance(a, int) or isinstance(b, int):
        return a if isinstance(a, int) else b
    if a.op == "wider" and b in a.arguments:
        return a
    return b if b.op == "wider" and a in b.arguments else opaque("wider", *sorted((a, b), key=lambda s: s.serial))


def aligned(shape: Sizes, rank: int) -> list[Link]:
    """The links of an input that is broadcast to a result of this rank."""
    return [Use.BROADCAST if size == 1 else axis for axis, size in enumerate(shape, rank - len(shape))]
