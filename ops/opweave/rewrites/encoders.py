"""Lets an encoder skip the tokens that a batch was padded with.

Ops that take each token by itself move from [rows, length, width] to [1, true tokens, width]. Whatever else reads
their results, attention above all, gets the old shape back, with a row's last true token in its padded places.
The true lengths come from an input of their own. Without it nothing is skipped, and every value is what it was.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opweave.analysis.proof import PaddedLayout, padded_layout
from opweave.graph.ir import Graph, Node, Value
from opweave.graph.tensors import dtype_code
from opweave.rewrites.prune import prune
from opweave.rewrites.rewriting import Editor, constant

LENGTHS = "opweave/lengths"
# The first with Range and CumSum.
LEAST_OPSET = 11
_ENDLESS = (1 << 63) - 1
_integers = partial(constant, dtype=np.int64)


def pack(graph: Graph, opset: int) -> None:
    """Rewrite the graph if it is an encoder whose answers are proved not to depend on padding."""
    layout = None if any(node.bodies for node in graph.nodes) else padded_layout(graph, opset)
    if layout and _has_one_sequence(graph, layout):
        graph.nodes = _Packer(graph, layout).nodes()


def _has_one_sequence(graph: Graph, layout: PaddedLayout) -> bool:
    """Whether all inputs but the mask feed the first dense layer, so that they have one length in any valid request.

    Exporters also give one name to sizes that differ, such as those of an encoder's and a decoder's tokens.
    """
    for node in graph.nodes:
        shapes = [layout.known.shape(value) or () for value in node.reads()] if node.qualified_op == "MatMul" else None
        if shapes and shapes[0][:-1] == (layout.rows, layout.length) and len(shapes[1]) == 2:
            prune(before := Graph([], node.reads()[:1], graph.nodes))
            return set(graph.inputs) <= {*before.captures(), layout.mask}
    return False


class _Packer:
    def __init__(self, graph: Graph, layout: PaddedLayout) -> None:
        self._graph, self._layout, self._editor = graph, layout, Editor()
        self._packed: dict[Value, Value] = {}
        self._first: Value | None = None
        """The first tensor to be packed, which stands for the batch's rows and length."""

    def nodes(self) -> list[Node]:
        for node in self._graph.nodes:
            self._editor.label = node.label
            if (positions := self._token_operands(node)) is not None:
                self._run_packed(node, positions)
                continue
            if node.qualified_op == "Reshape":
                self._fix_shape(node)
            # Only to be measured, a tensor is not worth unpacking.
            elif node.qualified_op == "Shape" and self._first and (x := node.reads()[0]) in self._packed:
                node.inputs = [self._first if self._shape(x) == self._shape(self._first) else x]
            self._editor.append(node)
        return self._editor.nodes if self._first else self._graph.nodes

    def _run_packed(self, node: Node, positions: list[int]) -> None:
        inputs = [self._pack(x) if x and index in positions else x for index, x in enumerate(node.inputs)]
        (result,) = node.results
        packed = self._packed[result] = Value(result.dtype, self._packed_shape(result))
        self._editor.append(replace(node, inputs=inputs, outputs=[packed]))
        tokens = self._add("Flatten", packed, axis=2)
        self._editor.append(Node("", "Gather", [tokens, self._places], [result], label=node.label))

    def _pack(self, x: Value) -> Value:
        if self._first is None:
            self._first = x
            self._find_true_tokens(x)
        if x not in self._packed:
            # This copies nothing. It refuses inputs that break the declared sizes and broadcast to more tokens.
            tokens = self._add("Flatten", self._add("Reshape", x, self._expected), axis=2)
            self._packed[x] = self._editor.add("Gather", [tokens, self._true], self._packed_shape(x))
        return self._packed[x]

    def _find_true_tokens(self, tokens: Value) -> None:
        """Work out the indices that pack a tensor, `_true`, and those that unpack it, `_places`."""
        add, zero, one = self._add, _integers(0), _integers(1)
        given = Value(np.dtype(np.int64), (None,), name=LENGTHS)
        self._graph.defaults[given] = np.array([_ENDLESS], np.int64)
        shape = add("Shape", tokens, dtype=np.int64)
        grid = add("Slice", shape, _integers([0]), _integers([2]))
        positions = add("Range", zero, add("Gather", shape, one), one)
        true = add("Less", positions, add("Reshape", given, _integers([-1, 1])), dtype=bool)
        ones = add("Expand", add("Cast", true, dtype=np.int64, to=dtype_code(np.int64)), grid)
        counts = add("CumSum", ones, one)
        lengths = add("Slice", counts, _integers([-1]), _integers([_ENDLESS]), _integers([1]))
        self._places = add("Add", add("Sub", counts, one), add("CumSum", lengths, zero, exclusive=1))
        self._true = add("NonZero", add("Reshape", ones, _integers([-1])))
        self._expected = add("Concat", grid, _integers([0]), axis=0)

    def _add(self, op: str, *inputs: Value, dtype: Any = None, **attributes: Any) -> Value:
        return self._editor.add(op, inputs, None, dtype, **attributes)

    def _token_operands(self, node: Node) -> list[int] | None:
        """Which inputs to pack, if the node is to run on packed tokens."""
        result = node.outputs[0] if len(node.outputs) == 1 and not node.kernel else None
        if not result or not self._holds_tokens(result) or result in self._layout.relied:
            return None
        if node.qualified_op == "MatMul":
            x, weights = node.reads()
            return [0] if self._holds_tokens(x) and len(self._shape(weights)) == 2 else None
        if self._packed.keys().isdisjoint(node.inputs) or node not in self._layout.tokenwise:
            return None
        # All other inputs are the same for every token.
        varying = {n: x for n, x in enumerate(node.inputs) if x and any(size != 1 for size in self._shape(x)[:-1])}
        # A tensor of width 1 comes from the mask, which a client may have left to be broadcast.
        packable = (x in self._packed or (self._holds_tokens(x) and self._shape(x)[2] != 1) for x in varying.values())
        return list(varying) if all(packable) else None

    def _fix_shape(self, node: Node) -> None:
        """Spare a Reshape that keeps the rows and the length the nodes that compute its shape in every run."""
        before, after = self._shape(node.reads()[0]), self._shape(node.results[0])
        grid = self._layout.rows, self._layout.length
        if self._first and before[:2] == after[:2] == grid and all(isinstance(n, int) and n for n in after[2:]):
            node.inputs[1], node.attributes = _integers([0, 0, *after[2:]]), {}

    def _shape(self, value: Value) -> tuple[Any, ...]:
        return self._layout.known.shape(value) or ()

    def _holds_tokens(self, value: Value) -> bool:
        return self._shape(value)[:-1] == (self._layout.rows, self._layout.length)

    def _packed_shape(self, value: Value) -> tuple[int, None, int | None]:
        width = self._shape(value)[2]
        return 1, None, width if isinstance(width, int) else None
