"""Lets an encoder skip the tokens that a batch was padded with.

Ops that take each token by itself move from [rows, length, width] to [1, true tokens, width]. Whatever else reads
their results, attention above all, gets the old shape back, with a row's last true token in its padded places.
The true lengths come from an input of their own. Without it nothing is skipped, and every value is what it was.
"""

from contextlib import suppress

from opweave.analysis.draft import CODES, Draft, integer, op_of
from opweave.analysis.symbolic import ELEMENTWISE, NORMALIZATIONS, REDUCTIONS, Sizes, declared_shape
from opweave.analysis.traits import is_mask
from opweave.graph.types import Shape
from opweave.runtime.outline import Outline

LENGTHS = "opweave/lengths"
# The first with Range and CumSum, and the first in which an input may have a default.
_LEAST_OPSET, _LEAST_IR_VERSION = 11, 4
_LAST_AXIS = (-1, 2)
_ENDLESS = (1 << 63) - 1


def pack(draft: Draft) -> bool:
    """Rewrite the model if it is an encoder of one sequence with a mask."""
    graph = draft.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = {info.name: declared_shape(info) or () for info in graph.input if info.name not in weights}
    masks = [name for name, shape in inputs.items() if is_mask(name, len(shape))]
    if len(masks) != 1 or draft.opset < _LEAST_OPSET or draft.model.ir_version < _LEAST_IR_VERSION:
        return False
    grid = inputs.pop(masks[0])
    if not all(isinstance(dim, str) for dim in grid) or grid[0] == grid[1]:
        return False
    if any(attribute.HasField("g") for node in graph.node for attribute in node.attribute):
        return False
    packer = _Packer(draft, grid)
    first = next(filter(packer.is_dense_layer, graph.node), None)
    # Exporters also give one name to sizes that differ, such as those of an encoder's and a decoder's tokens.
    if first is None or not inputs.keys() <= _ancestors(graph, first.input[0]):
        return False
    packer.rewrite(first.input[0])
    return True


def _ancestors(graph: Outline, name: str) -> set[str]:
    found = {name}
    for node in reversed(graph.node):
        if not found.isdisjoint(node.output):
            found.update(node.input)
    return found


class _Packer:
    def __init__(self, draft: Draft, grid: Shape) -> None:
        self._draft, self._grid, self._shapes = draft, grid, Sizes(draft).shapes
        self._packed: dict[str, str] = {}

    def is_dense_layer(self, node: Outline) -> bool:
        if op_of(node) != "MatMul" or len(node.input) != 2:
            return False
        return self._holds_tokens(node.input[0]) and len(self._shapes.get(node.input[1], ())) == 2

    def rewrite(self, first: str) -> None:
        draft, nodes = self._draft, list(self._draft.graph.node)
        self._find_true_tokens(first)
        for node in nodes:
            if op_of(node) == "Reshape":
                self._fix_shape(node)
            elif op_of(node) == "Shape" and not self._packed.keys().isdisjoint(node.input[:1]):
                # Only to be measured, a tensor is not worth unpacking.
                if self._width(node.input[0]) == self._width(first) > 0:
                    node.input[0] = first
            elif (positions := self._token_operands(node)) is not None:
                for position in positions:
                    node.input[position] = self._pack(node.input[position])
                name = node.output[0]
                node.output[0] = self._packed[name] = draft.fresh("packed")
                draft.add("Gather", draft.add("Flatten", node.output[0], axis=2), self._places, output=name)

    def _find_true_tokens(self, tokens: str) -> None:
        add, constant = self._draft.add, self._draft.constant
        declared = self._draft.graph.input.add(name=constant([_ENDLESS], name=LENGTHS)).type.tensor_type
        declared.elem_type = CODES["int64"]
        declared.shape.dim.add()
        shape, zero, one = add("Shape", tokens), constant(0), constant(1)
        grid = add("Slice", shape, constant([0]), constant([2]))
        true = add(
            "Less", add("Range", zero, add("Gather", shape, one), one), add("Reshape", LENGTHS, constant([-1, 1]))
        )
        ones = add("Expand", add("Cast", true, to=CODES["int64"]), grid)
        counts = add("CumSum", ones, one)
        lengths = add("Slice", counts, constant([-1]), constant([_ENDLESS]), constant([1]))
        self._places = add("Add", add("Sub", counts, one), add("CumSum", lengths, zero, exclusive=1))
        self._true = add("NonZero", add("Reshape", ones, constant([-1])))
        self._expected = add("Concat", grid, constant([0]), axis=0)

    def _pack(self, name: str) -> str:
        if name not in self._packed:
            add = self._draft.add
            # This copies nothing. It refuses inputs that break the declared sizes and broadcast to more tokens.
            checked = add("Reshape", name, self._expected)
            self._packed[name] = add("Gather", add("Flatten", checked, axis=2), self._true)
        return self._packed[name]

    def _token_operands(self, node: Outline) -> list[int] | None:
        """Which inputs to pack, if the node is to run on packed tokens."""
        if len(node.output) != 1 or not self._holds_tokens(node.output[0]):
            return None
        if self.is_dense_layer(node):
            return [0]
        if self._packed.keys().isdisjoint(node.input) or not self._takes_tokens_singly(node):
            return None
        # All others are the same for every token.
        varying = [n for n, name in enumerate(node.input) if name and set(self._shapes.get(name, (0, 0))[:-1]) - {1}]
        names = [node.input[position] for position in varying]
        # A tensor of width 1 comes from the mask, which a client may have left to be broadcast.
        packable = all(name in self._packed or (self._holds_tokens(name) and self._width(name) > 1) for name in names)
        return varying if packable else None

    def _takes_tokens_singly(self, node: Outline) -> bool:
        op = op_of(node)
        if op in REDUCTIONS:
            return self._draft.axes(node) in [[axis] for axis in _LAST_AXIS]
        return op in ELEMENTWISE or (op in NORMALIZATIONS and integer(node, "axis", -1) in _LAST_AXIS)

    def _fix_shape(self, node: Outline) -> None:
        """Spare a Reshape that keeps the rows and the length the nodes that compute its shape in every run."""
        with suppress(LookupError):
            before, after = self._shapes[node.input[0]], self._shapes[node.output[0]]
            if before[:2] == after[:2] == self._grid and all(isinstance(dim, int) and dim for dim in after[2:]):
                node.input[1] = self._draft.constant([0, 0, *after[2:]])
                del node.attribute[:]

    def _holds_tokens(self, name: str) -> bool:
        return self._shapes.get(name, ())[:-1] == self._grid

    def _width(self, name: str) -> int:
        width = self._shapes[name][-1]
        return width if isinstance(width, int) else 0
