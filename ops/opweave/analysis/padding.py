"""Follows the padded length through a graph, and what the padded positions hold.

Requests are padded with zeros, and each row of their mask is at least one 1 and then zeros. A node may cross the length
where the padded positions add nothing: in a softmax whose scores the mask has sunk, or a sum of terms that are zero.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opweave.analysis import spans
from opweave.analysis.effects import Effect, Facts, Use
from opweave.analysis.flow import Flow, Place, State, Stopped
from opweave.analysis.spans import Span
from opweave.analysis.symbols import Size, is_natural, uncapped
from opweave.graph.ir import Node, Value
from opweave.graph.types import Array

# exp() of this much less than the largest score is zero in float32.
_SUNK = 200
# Scores that differ by less than this share of their size may be rounded to the same float16.
_ROUNDING = 2e-3
_WEIGHT_USERS = ("MatMul", "Gemm", "FusedMatMul", "MatMulNBits", "Conv", "DequantizeLinear")
# A larger table holds embeddings, and reading it would be most of the proof's time.
_MOST_READ, _MOST_WEIGHTS_READ = 1 << 20, 1 << 16


class _Edges(NamedTuple):
    """The spans of two parts of a tensor along one axis."""

    first: Span
    padded: Span


class PaddingFlow(Flow):
    mark = "length"
    noun = "positions"

    def __init__(self, facts: Facts, inputs: dict[Value, State], mask: Value, length: Size) -> None:
        super().__init__(facts, inputs)
        self._length = length
        self._whole: dict[Value, Span] = dict.fromkeys(inputs, spans.GIVEN) | {mask: spans.UNIT}
        self.edges: dict[Value, dict[int, _Edges]] = {}
        """Only for the axes on which they say more than the whole tensor's span."""
        for value, state in inputs.items():
            edges = _Edges(spans.ONE if value is mask else spans.GIVEN, spans.ZERO)
            if isinstance(state, tuple) and state:
                self.edges[value] = {place.axis: edges for place in state}

    def count_along(self, node: Node) -> None:
        """Positions that count from the start are the same however long the padding is."""

    def cross(self, node: Node, value: Value, place: Place, use: Use) -> bool:
        whole_axis = uncapped((self.facts.shape(value) or ())[place.axis]) == self._length
        first, padded = self._edges(node, value, place.axis)
        if whole_axis and use in (Use.FIRST, Use.PREFIX):
            return use is Use.PREFIX
        if whole_axis and use is Use.SOFTMAX:
            gap = max(_SUNK, abs(first.low) * _ROUNDING)
            if first.low - padded.high >= gap and first.finite and self._span(node, value).high < np.inf:
                return True
            raise Stopped(node, "has scores that the mask is not shown to hide")
        if whole_axis and use is Use.MAXIMUM and padded.high <= first.low and first != spans.ANY:
            return False
        if whole_axis and use is Use.SUMMED and self._terms_vanish(node):
            return False
        raise Stopped(node, "works across the positions, and the mask is not shown to keep the padding out")

    def _terms_vanish(self, node: Node) -> bool:
        """Whether one factor of a sum's terms is zero at the padded positions, and none is NaN or infinite there."""
        effect, factors = self.facts.effects[node], list[Span]()
        assert isinstance(effect, Effect)
        for value, links in effect.links:
            shape = self.facts.shape(value) or () if value else ()
            summed = [axis for axis, link in enumerate(links) if link is Use.SUMMED]
            along = [axis for axis in summed if uncapped(shape[axis]) == self._length]
            is_product = len(effect.links) > 1
            if len(along) > 1 or (is_product and summed != along):
                return False
            if value:
                factors.append(self._edges(node, value, along[0]).padded if along else self._span(node, value))
        # Gemm's third input is no factor.
        factors = factors[:2] if node.op.endswith("Gemm") else factors
        return spans.ZERO in factors and all(factor.finite for factor in factors)

    def _span(self, node: Node, value: Value) -> Span:
        if (span := self._whole.get(value)) is not None:
            return span
        if (array := self.facts.constant(value)) is None:
            return spans.ANY
        if (node.op == "Gather" and array.size > _MOST_READ) or (node.op in _WEIGHT_USERS and _is_unread(array)):
            return spans.ORDINARY
        span = self._whole[value] = spans.of_array(array)
        return span

    def _edges(self, node: Node, value: Value, axis: int | None) -> _Edges:
        if axis is not None and (edges := self.edges.get(value, {}).get(axis)):
            return edges
        return _Edges(whole := self._span(node, value), whole)

    def through(self, node: Node, effect: Effect) -> Sequence[State]:
        result = node.outputs[0]
        if result is None or result in self.facts.constants:
            return super().through(node, effect)
        if effect.contents and isinstance(entries := effect.contents[0], np.ndarray):
            self._whole[result] = _of_sizes(list(entries.flat))
            return super().through(node, effect)
        given = [self._span(node, value) if value else None for value in node.inputs]
        whole = spans.result_span(node, given)
        self._whole.update(dict.fromkeys(node.results if node.op == "Split" else [result], whole))
        states = super().through(node, effect)
        if isinstance(places := states[0], tuple) and places:
            self._find_edges(node, effect, result, places, given)
        return states

    def _find_edges(
        self, node: Node, effect: Effect, result: Value, places: Sequence[Place], given: list[Span | None]
    ) -> None:
        if node.op == "Range":
            start = self._span(node, node.reads()[0])
            self.edges[result] = {0: _Edges(start, self._whole[result])}
        if self.edges.keys().isdisjoint(node.inputs):
            return
        sunk = [links.index(Use.SOFTMAX) for _, links in effect.links if Use.SOFTMAX in links]
        if sunk and sunk[0] in [place.axis for place in places]:
            # The first score is finite, so the softmax is too, although the scores that are hidden may be -inf.
            self._whole[result] = spans.UNIT
            self.edges[result] = {sunk[0]: _Edges(spans.UNIT, spans.ZERO)}
            return
        whole, found = self._whole[result], {}
        for index, place in enumerate(places):
            axes = self._source_axes(node, effect, index, place)
            parts = [
                self._edges(node, value, axis) if value else None for value, axis in zip(node.inputs, axes, strict=True)
            ]
            first, padded = ([part and part[side] for part in parts] for side in (0, 1))
            edges = _Edges(*(whole if side == given else spans.result_span(node, side) for side in (first, padded)))
            # That a layer gives ordinary numbers for zeros is of no use, and would keep its result from being packed.
            if edges != (whole, whole) and (edges != (whole, spans.ORDINARY) or not whole.finite):
                found[place.axis] = edges
        if found:
            self.edges[result] = found

    def _source_axes(self, node: Node, effect: Effect, index: int, place: Place) -> list[int | None]:
        """For each input, the axis that the result's `index`th place comes from."""
        axes: list[int | None] = [None] * len(node.inputs)
        if effect.reshapes:
            before = self.state(node.inputs[effect.source])
            assert isinstance(before, tuple)
            axes[effect.source] = before[index].axis
        for position, (value, links) in enumerate(effect.links[: len(axes)]):
            if value is node.inputs[position] and place.axis in links and not effect.layouts:
                axes[position] = links.index(place.axis)
        return axes


def _is_unread(weights: Array) -> bool:
    """Integers say nothing without their scale."""
    return weights.size > (_MOST_WEIGHTS_READ if weights.dtype.kind == "f" else 1)


def _of_sizes(sizes: Sequence[Size]) -> Span:
    numbers = [size for size in sizes if isinstance(size, int)]
    if numbers and len(numbers) == len(sizes):
        return Span(min(numbers), max(numbers))
    return spans.NATURAL if all(map(is_natural, sizes)) else spans.GIVEN
