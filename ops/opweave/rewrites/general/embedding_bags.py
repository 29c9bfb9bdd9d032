"""Restates the loop that torch's dynamo exporter makes of an EmbeddingBag as one reduction.

The loop takes one bag a turn out of the vectors of the whole batch, and treats the last differently, so no proof can
follow the rows through it. Where the input was a matrix, all bags have one size, and the vectors only need a reshape.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from opweave.analysis.effects import Facts, Ramp
from opweave.analysis.shapes import infer
from opweave.analysis.symbols import Size, difference, product
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_code
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant

Pattern: TypeAlias = "int | str | tuple[Any, ...] | None"
"""A constant, a name for a value, an op with its operands, or an absent input.

An If has its condition and the result of each branch. A Loop has its inputs, names for its variables, and its outputs.
"""

_OPSET_WITH_AXES_AS_INPUTS = 18
_PLAIN_ATTRIBUTES = {"axis": 0, "keepdims": 1, "noop_with_empty_axes": 0, "to": dtype_code(np.float32), "saturate": 1}

_AT = ("Reshape", "i", -1)
_START, _END = ("Slice", "offsets", _AT, ("Add", _AT, 1)), ("Slice", "offsets", ("Add", _AT, 1), ("Add", _AT, 2))
_BAG, _IS_LAST = ("Slice", "vectors", _START, _END), ("Equal", "i", ("Sub", "bags", 1))
_SUM, _LEFT = ("ReduceSum", _BAG, 0), ("Sub", "all", _START)
_LAST_MEAN = ("If", ("Greater", _LEFT, 0), ("Div", _SUM, ("Cast", _LEFT)), _SUM)
_WHOLE_BAG = {
    "ReduceSum": _SUM,
    "ReduceMean": ("If", _IS_LAST, _LAST_MEAN, ("ReduceMean", _BAG, 0)),
    "ReduceMax": ("ReduceMax", ("If", _IS_LAST, ("Slice", "vectors", _START, "all"), _BAG), 0),
}

# With a `padding_idx`, an inner loop lists the places of the bag's other ids.
_FIRST, _STOP, _ID = ("Gather", "offsets", "i"), ("Gather", "offsets", ("Add", "i", 1)), ("Gather", "ids", "j")
_IS_KEPT = ("Not", ("Equal", ("If", ("Less", _ID, 0), ("Add", _ID, "table_size"), _ID), "padding"))
_LONGER = ("If", _IS_KEPT, ("Concat", "places", ("Reshape", "j", -1)), "places")
_KEPT = (
    "Loop",
    (None, ("Less", _FIRST, _STOP), "nothing", _FIRST),
    ("places", "j"),
    (("Less", ("Add", "j", 1), _STOP), _LONGER, ("Add", "j", 1)),
)
_RESULTS = [
    *((op, ("If", ("Equal", _START, _END), "zeros", bag)) for op, bag in _WHOLE_BAG.items()),
    *((op, ("If", ("Equal", ("Size", _KEPT), 0), "zeros", (op, ("Gather", "vectors", _KEPT), 0))) for op in _WHOLE_BAG),
]


def reduce_embedding_bags(graph: Graph, opset: int) -> None:
    if opset < _OPSET_WITH_AXES_AS_INPUTS or not any(node.op == "ConcatFromSequence" for node in graph.nodes):
        return
    facts, editor, changed = infer(graph, opset), Editor(), False
    for node in graph.nodes:
        editor.label = node.label
        joins = node.qualified_op == "ConcatFromSequence" and not any(node.attributes.values())
        loop = editor.maker(node.inputs[0], "Loop") if joins else None
        if loop and editor.maker(loop.inputs[-2], "SequenceEmpty") and (result := _reduced(editor, loop, facts)):
            node, changed = Node("", "Identity", [result], node.outputs, label=node.label), True
        editor.append(node)
    if changed:
        graph.nodes = editor.nodes
        prune(graph)


def _reduced(editor: Editor, loop: Node, facts: Facts) -> Value | None:
    condition = editor.maker(loop.inputs[1], "Less")
    if condition is None:
        return None
    for op, result in _RESULTS:
        match, following = _Match(loop, condition, facts), ("Add", "i", 1)
        outputs = ("Less", following, "bags"), ("SequenceInsert", "results", result), following
        if (
            match.loop(loop, (None, ("Less", 0, "bags"), "empty", 0), ("results", "i"), outputs)
            and match.has_even_bags()
        ):
            return _reduction(editor, op, match.values, facts)
    return None


def _reduction(editor: Editor, op: str, values: dict[str, Value], facts: Facts) -> Value:
    def add(op: str, *inputs: Value, dtype: Any = None, **attributes: Any) -> Value:
        return editor.add(op, inputs, None, dtype, **attributes)

    def by_bag(flat: Value, width: Size) -> Value:
        bags = add("Reshape", values["bags"], constant([1], np.int64))
        return add("Reshape", flat, add("Concat", bags, constant([-1, width], np.int64), axis=0))

    def reduce(op: str, x: Value) -> Value:
        return add(op, x, constant([1], np.int64), keepdims=0)

    vectors = by_bag(values["vectors"], (facts.shape(values["vectors"]) or ())[1])
    if "ids" not in values:
        return reduce(op, vectors)
    ids, zero = by_bag(values["ids"], 1), constant(0, np.float32)
    from_back = add("Less", ids, constant(0, ids.dtype), dtype=bool)
    ids = add("Where", from_back, add("Add", ids, values["table_size"]), ids, dtype=ids.dtype)
    kept = add("Not", add("Equal", ids, values["padding"], dtype=bool))
    counts = reduce("ReduceSum", add("Cast", kept, dtype=np.float32, to=dtype_code(np.float32)))
    neutral = constant(-np.inf, np.float32) if op == "ReduceMax" else zero
    result = reduce(op.replace("Mean", "Sum"), add("Where", kept, vectors, neutral, dtype=np.float32))
    if op == "ReduceMean":
        result = add("Div", result, counts)
    return add("Where", add("Greater", counts, zero, dtype=bool), result, zero, dtype=np.float32)


class _Match:
    """Compares a loop with patterns, and collects the values that they name."""

    def __init__(self, loop: Node, condition: Node, facts: Facts) -> None:
        self.values: dict[str, Value] = {}
        self._facts, self._totals, self._outer = facts, list[Value](), set(loop.reads())
        self._makers = {node.results[0]: node for node in (condition, *loop.walk()) if node.results}

    def loop(self, node: Node, inputs: Sequence[Pattern], variables: Sequence[str], outputs: Sequence[Pattern]) -> bool:
        body = node.attributes["body"]
        if len(body.inputs) != 2 + len(variables):
            return False
        self.values.update(zip(variables, body.inputs[2:], strict=True))
        return self._all([*node.inputs, *body.outputs], [*inputs, *outputs])

    def has_even_bags(self) -> bool:
        """Whether the named values are what their names say, with offsets that go from 0 to the end in equal steps."""
        values, facts = self.values, self._facts
        ramp, bags, shape = facts.content(values["offsets"]), self._size(values["bags"]), facts.shape(values["vectors"])
        if not (isinstance(ramp, Ramp) and ramp.start == 0 and len(ramp.steps) == 1 and bags and shape):
            return False
        whole, (offsets,) = product([bags, *ramp.steps]), facts.shape(values["offsets"]) or ()
        if "ids" in values and not (
            facts.shape(values["ids"]) == (whole,)
            and all(values[name].const is not None and values[name].shape == () for name in ("table_size", "padding"))
            and facts.shape(values["nothing"]) == (0,)
        ):
            return False
        zeros = values["zeros"].const
        is_matrix = len(shape) == 2 and isinstance(shape[1], int) and values["vectors"].dtype == np.float32
        return (
            is_matrix
            and (shape[0], difference(offsets, bags)) == (whole, 1)
            and all(self._size(value) == whole for value in self._totals)
            and (zeros is not None and zeros.shape == (1, shape[1]) and not zeros.any())
        )

    def _size(self, value: Value) -> Size | None:
        content = self._facts.content(value)
        return content.item() if isinstance(content, np.ndarray) and content.size == 1 else None

    def _all(self, values: Sequence[Value | None], patterns: Sequence[Pattern]) -> bool:
        return len(values) == len(patterns) and all(map(self._matches, values, patterns))

    def _matches(self, value: Value | None, pattern: Pattern) -> bool:
        if value is None or pattern is None:
            return value is None and pattern is None
        node = self._makers.get(value)
        while node and (node.op == "Identity" or (node.op == "CastLike" and isinstance(pattern, int))):
            node = self._makers.get(value := node.reads()[0])
        if isinstance(pattern, int):
            return value.const is not None and value.const.ravel().tolist() == [pattern]
        if pattern == "all":
            self._totals.append(value)
            return (node.reads()[0] if node and node.op == "Shape" else value) in self._outer
        if isinstance(pattern, str):
            return (pattern in self.values or value in self._outer) and self.values.setdefault(pattern, value) is value
        op, *operands = pattern
        if node is None or node.kernel or node.qualified_op != op:
            return False
        if op == "Loop":
            return self.loop(node, *operands)
        branches = [node.attributes[f"{name}_branch"].outputs[0] for name in ("then", "else") if op == "If"]
        is_plain = op == "If" or all(_PLAIN_ATTRIBUTES.get(name, 0) == each for name, each in node.attributes.items())
        return is_plain and self._all([*node.inputs, *branches], operands)
