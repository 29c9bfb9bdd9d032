"""Follows one thing that batching changes, the rows or the padded length, through a graph.

A value is *shared* if it is the same in a batch as alone. Otherwise it has *places*: axes whose slices each belong to
one row (or position), and are what that row's would be alone. A value that is neither has a *stop*, which says why.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from opweave.analysis.effects import Coordinates, Effect, Facts, Items, Mixes, NoRule, Use
from opweave.analysis.shapes import is_control, scan_axes, taken_branches
from opweave.analysis.symbols import Mark, Size, Sizes, count_in, has_mark, product, quotient, uncapped
from opweave.graph.ir import Graph, Node, Value


class Place(NamedTuple):
    """An axis that a reshape may have folded together from `outer` places, then the rows, then the rest of its size."""

    axis: int
    outer: Size = 1


@dataclass(frozen=True)
class Stop:
    """Why the proof ends."""

    reason: str
    mixes: bool = False
    """Whether rows are known to mix. Otherwise it is only unknown whether they do."""


Places: TypeAlias = tuple[Place, ...]
State: TypeAlias = Places | Stop
SHARED: Places = ()
_UNKNOWN_USES = (Use.MOVED, Use.BROADCAST, Use.OWN)
_MOST_CONDITIONS_DEEP = 4


class Stopped(Exception):
    def __init__(self, node: Node, problem: str, mixes: bool = False) -> None:
        self.stop = Stop(f"{node.label or node.qualified_op} {problem}", mixes)


class Flow:
    """The state of each value, for the rows. The proof for padding changes what may cross an axis."""

    mark: Mark = "rows"
    noun = "rows"

    def __init__(self, facts: Facts, inputs: dict[Value, State]) -> None:
        self.facts, self.states = facts, inputs
        self._makers: dict[Value | None, Node] = {}
        self.stops: list[Stop] = []
        """Those that count wherever their value goes, since its node might fail alone and not in a batch."""

    def state(self, value: Value | None) -> State:
        return self.states.get(value, SHARED) if value else SHARED

    def follow(self, graph: Graph) -> None:
        for node in graph.nodes:
            effect = self.facts.effects[node]
            states: Sequence[State]
            try:
                if isinstance(effect, NoRule):
                    states = self._without_rule(node, effect)
                else:
                    states = self._control(node, effect) if is_control(node) else self.through(node, effect)
            except Stopped as stopped:
                states = [stopped.stop] * len(node.outputs)
                if not _cannot_fail(node, effect, self.facts):
                    self.stops.append(stopped.stop)
            for result, state in zip(node.outputs, states, strict=False):
                if result:
                    self.states[result], self._makers[result] = state, node

    def cross(self, node: Node, value: Value, place: Place, use: Use) -> bool:
        """Raise unless the node may use an axis with places in this way. Return whether the result has the axis."""
        if use is Use.OWN and place.outer == 1:
            return False
        if use in _UNKNOWN_USES:
            raise Stopped(node, f"moves the {self.noun} in a way that is not followed")
        raise Stopped(node, f"works across the {self.noun}", mixes=True)

    def count_along(self, node: Node) -> None:
        """Raise unless a result may depend on where it is on an axis with places."""
        raise Stopped(node, "gives each row a number that depends on the rows before it")

    def _inherit(self, node: Node, values: Sequence[Value | None]) -> None:
        """Raise the stop of an input, one that mixes first."""
        stops = [state for value in values if isinstance(state := self.state(value), Stop)]
        if stops:
            stopped = Stopped(node, "")
            stopped.stop = max(stops, key=lambda stop: stop.mixes)
            raise stopped

    def _without_rule(self, node: Node, reason: NoRule) -> list[State]:
        reads = node.reads()
        repeatable = all(_is_repeatable(inner) for inner in node.walk())
        if repeatable and all(self.state(value) == SHARED for value in reads):
            return [SHARED] * len(node.outputs)
        if not isinstance(reason, Mixes):
            self._inherit(node, reads)
            # What a body is known to mix still counts.
            reason = next((e for n in node.walk() if isinstance(e := self.facts.effects.get(n), Mixes)), reason)
        raise Stopped(node, str(reason), isinstance(reason, Mixes))

    def through(self, node: Node, effect: Effect) -> Sequence[State]:
        if effect.contents and isinstance(entries := effect.contents[0], np.ndarray):
            if node.op == "Concat":
                self._inherit(node, [value for value in node.reads() if self.facts.content(value) is None])
            if any(has_mark(size, self.mark) for size in entries.flat):
                return [Stop(f"{node.label} uses the number of {self.noun} as a value")]
            return [SHARED]
        if node.kernel and node.kernel.rows == "assertion" and self._bounds_every_row(node.inputs[0]):
            return [SHARED] * len(node.outputs)
        read, linked = self.facts.read.get(node, ()), [value for value, _ in effect.links]
        if effect.reshapes:
            linked = [node.inputs[effect.source]]
        settings = [value for value in node.inputs[len(linked) if linked == node.inputs else 0 :] if value not in read]
        # One value may be both an operand and a setting.
        for value in linked if settings else ():
            if value in settings:
                settings.remove(value)
        if any((state := self.state(value)) and isinstance(state, tuple) for value in settings):
            raise Stopped(node, f"takes a setting for all {self.noun} from a request's values", mixes=True)
        # A node that mixes does so whatever is unknown about its other inputs.
        found = self._linked(node, effect)
        self._inherit(node, [*linked, *settings])
        if effect.reshapes:
            return [self._reshaped(node, linked[0], effect.shapes[0])]
        if effect.recounted:
            return self._recounted(node, effect)
        return [
            self._placed(node, effect, index, found) if result else SHARED for index, result in enumerate(node.outputs)
        ]

    def _bounds_every_row(self, condition: Value | None, depth: int = _MOST_CONDITIONS_DEEP) -> bool:
        """Whether a condition only bounds the largest or least of some integers, as Keras does with categories.

        If that holds for a batch, it holds for each request. If not, the batch fails and its requests run alone.
        """
        node = self._makers.get(condition)
        if node is None or node.kernel or not depth:
            return False
        if node.qualified_op == "And":
            return all(self._bounds_every_row(value, depth - 1) for value in node.inputs)
        if node.qualified_op not in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            return False
        low, high = node.inputs if node.op.startswith("Less") else node.inputs[::-1]
        return self._is_extreme(low, "ReduceMax") and self._is_extreme(high, "ReduceMin")

    def _is_extreme(self, value: Value | None, reduction: str) -> bool:
        """Whether a value is the same for all rows, or this reduction of all their integers."""
        node = self._makers.get(value)
        if not (value and node and node.qualified_op == reduction and not node.kernel):
            return self.state(value) == SHARED
        x, *axes = node.reads()
        is_whole = self.facts.shape(value) == () and x.dtype is not None and x.dtype.kind in "iu"
        return is_whole and isinstance(self.state(x), tuple) and not any(map(self.state, axes))

    def _linked(self, node: Node, effect: Effect) -> dict[int, tuple[Size, Size]]:
        """For each link that holds places, the size of its axes and their outer factor."""
        found: dict[int, tuple[Size, Size]] = {}
        for value, links in effect.links:
            if not value or not isinstance(places := self.states.get(value), tuple):
                continue
            shape = self.facts.shape(value) or ()
            if len(links) != len(shape):
                raise Stopped(node, "has an input of another rank than its rule expects")
            for place in places:
                link = links[place.axis]
                if isinstance(link, Use):
                    if not self.cross(node, value, place, link):
                        continue
                    link = place.axis
                own = uncapped(shape[place.axis]), place.outer
                if found.setdefault(link, own) != own:
                    raise Stopped(node, f"pairs the {self.noun} of inputs that hold them differently")
        for value, links in effect.links if found else ():
            held = self.states.get(value, SHARED) if value else None
            for axis, link in enumerate(links if isinstance(held, tuple) else ()):
                if link in found and isinstance(held, tuple) and not any(place.axis == axis for place in held):
                    raise Stopped(node, f"pairs the {self.noun} with an axis of something else")
        return found

    def _placed(self, node: Node, effect: Effect, index: int, found: dict[int, tuple[Size, Size]]) -> Places:
        shape, places, used = effect.shapes[index], [], 0
        for axis, size in enumerate(shape):
            link = effect.layouts[index][axis] if effect.layouts else axis
            if link is not None and link in found:
                if uncapped(size) != found[link][0]:
                    raise Stopped(node, f"pairs the {self.noun} with an axis of another size")
                places.append(Place(axis, found[link][1]))
                used += 1
            elif not isinstance(size, int) and self.mark in size.marks:
                if not count_in(size, self.mark) or not (axis in effect.repeats or axis in effect.counts):
                    raise Stopped(node, f"has a size that depends on the {self.noun}")
                if axis in effect.counts:
                    self.count_along(node)
                places.append(Place(axis))
        if used < len(found):
            raise Stopped(node, f"works across the {self.noun}", mixes=True)
        if len(places) > 1 and self.mark == "rows":
            raise Stopped(node, "pairs each row with every other", mixes=True)
        return tuple(places)

    def _recounted(self, node: Node, effect: Effect) -> list[State]:
        """The results of a kernel that works on each sequence by itself. Its rule has checked the counts."""
        if self.mark != "rows" or any(value and self.state(value) != (Place(0),) for value, _ in effect.links):
            raise Stopped(node, "takes sequences whose rows are not a request's own, in order")
        offsets = Stop(f"{node.label} gives offsets into the whole batch, which are used as values")
        states: list[State] = []
        for shape in effect.shapes:
            has_rows = shape and count_in(shape[0], "rows") and not any(has_mark(size, "rows") for size in shape[1:])
            states.append((Place(0),) if has_rows else offsets)
        return states

    def _reshaped(self, node: Node, x: Value | None, after: Sizes) -> Places:
        """The places stay in order if as many elements come before them as did, or as many after them."""
        assert x
        before, places = self.facts.shape(x) or (), self.state(x)
        assert isinstance(places, tuple)
        axes = [axis for axis, size in enumerate(after) if has_mark(size, self.mark)]
        if len(axes) != len(places):
            raise Stopped(node, f"does not keep the {self.noun} on an axis")
        moved = []
        for (old, outer), new in zip(places, axes, strict=True):
            counted = count_in(before[old], self.mark)
            rest = counted and quotient(after[new], counted)
            found: Size | None = None
            if counted and rest and not has_mark(rest, self.mark):
                found = 1 if (old, outer, new) == (0, 1, 0) else _outer(before, old, outer, after, new, counted, rest)
            if found is None:
                raise Stopped(node, f"shuffles the {self.noun} with other axes")
            moved.append(Place(new, found))
        return tuple(moved)

    def _control(self, node: Node, effect: Effect) -> Sequence[State]:
        if self.mark != "rows" and any(self.state(value) for value in node.reads()):
            raise Stopped(node, "has a body")
        if node.op == "Loop" and self.mark == "rows" and _has_a_turn_for_each_row(node, self.facts):
            states = self._each_row(node)
        else:
            for value in node.inputs[: {"If": 1, "Loop": 2, "Scan": 0}[node.op]]:
                self._require_shared(node, value)
            states = {"If": self._if, "Loop": self._loop, "Scan": self._scan}[node.op](node)
        for state, shape in zip(states, effect.shapes, strict=True):
            marked = [axis for axis, size in enumerate(shape) if has_mark(size, self.mark)]
            if isinstance(state, tuple) and (
                marked != [place.axis for place in state] or not all(count_in(shape[n], self.mark) for n in marked)
            ):
                raise Stopped(node, f"has a result whose size depends on the {self.noun}")
        return states

    def _require_shared(self, node: Node, value: Value | None) -> None:
        self._inherit(node, [value])
        if self.state(value):
            raise Stopped(node, "decides once for the whole batch, from its values", mixes=True)

    def _body(self, body: Graph, inputs: Sequence[State]) -> list[State]:
        self.states.update(zip(body.inputs, inputs, strict=True))
        self.follow(body)
        return [self.state(value) for value in body.outputs]

    def _agreed(self, node: Node, a: State, b: State) -> State:
        if isinstance(a, Stop) or isinstance(b, Stop):
            return max((state for state in (a, b) if isinstance(state, Stop)), key=lambda stop: stop.mixes)
        return a if a == b else Stop(f"{node.label} has a result that holds the {self.noun} in different ways")

    def _if(self, node: Node) -> list[State]:
        ways = [self._body(branch, []) for branch in taken_branches(node, self.facts)]
        return [self._agreed(node, a, b) for a, b in zip(ways[0], ways[-1], strict=True)]

    def _carried(self, node: Node, before: Sequence[State], after: Sequence[State]) -> list[State]:
        """The body was followed for its first turn. That stands for all, if no variable's state has changed."""
        for a, b in zip(before, after, strict=False):
            if isinstance(a, tuple) and isinstance(agreed := self._agreed(node, a, b), Stop):
                self.stops.append(agreed)
        return [self._agreed(node, a, b) for a, b in zip(before, after, strict=False)]

    def _each_row(self, node: Node) -> list[State]:
        """A loop with a turn for each row. Within a turn, what is made from that row alone counts as shared."""
        number = Stop(f"{node.label} uses a row's number as a value")
        _, *results = self._body(node.attributes["body"], [number, SHARED])
        others = Stop(f"{node.label} gives each row something of all rows", mixes=True)
        return [state if isinstance(state, Stop) else others if state else (Place(0),) for state in results]

    def _first_state(self, value: Value | None, variable: Value) -> State:
        """A blank sequence has no places yet. It is taken to have those of the items that the loop writes."""
        content, state = value and self.facts.content(value), self.state(value)
        if not (isinstance(content, Items) and content.blank and state == SHARED):
            return state
        return tuple(Place(n) for n, size in enumerate(self.facts.shape(variable) or ()) if has_mark(size, self.mark))

    def _loop(self, node: Node) -> list[State]:
        body = node.attributes["body"]
        initial = [self._first_state(*pair) for pair in zip(node.inputs[2:], body.inputs[2:], strict=True)]
        _, *results = self._body(body, [SHARED, SHARED, *initial])
        self._require_shared(node, body.outputs[0])
        return [*self._carried(node, initial, results), *(_shifted(state, 0, 1) for state in results[len(initial) :])]

    def _scan(self, node: Node) -> list[State]:
        scanned = node.attributes["num_scan_inputs"]
        initial, items = [self.state(value) for value in node.inputs[:-scanned]], []
        for value, axis in zip(node.inputs[-scanned:], scan_axes(node, "input", scanned), strict=True):
            assert value
            self._inherit(node, [value])
            shape = self.facts.shape(value) or ()
            if has_mark(shape[axis], self.mark):
                raise Stopped(node, f"steps through the {self.noun}", mixes=bool(initial))
            items.append(_shifted(self.state(value), axis % len(shape), -1))
        body = node.attributes["body"]
        results = self._body(body, [*initial, *items])
        states = self._carried(node, initial, results)
        made = list(zip(body.outputs, results, strict=True))[len(initial) :]
        for (value, state), axis in zip(made, scan_axes(node, "output", len(made)), strict=True):
            states.append(_shifted(state, axis % (len(self.facts.shape(value) or ()) + 1), 1))
        return states


def _outer(before: Sizes, old: int, outer: Size, after: Sizes, new: int, counted: Size, rest: Size) -> Size | None:
    found = quotient(product([*before[:old], outer]), product(after[:new]))
    if found is not None and quotient(rest, found) is not None:
        return found
    stride = quotient(product(before[old:]), product([outer, counted]))
    inner = None if stride is None else quotient(stride, product(after[new + 1 :]))
    return None if inner is None else quotient(rest, inner)


def _has_a_turn_for_each_row(loop: Node, facts: Facts) -> bool:
    """Inference only gives the number of the turn a content in such a loop."""
    return facts.content(loop.attributes["body"].inputs[0]) is not None


def _shifted(state: State, axis: int, by: int) -> State:
    """The state of a value once an axis has been put in, or taken out."""
    if isinstance(state, Stop):
        return state
    return tuple(Place(place.axis + by * (place.axis >= axis), place.outer) for place in state)


def _cannot_fail(node: Node, effect: Effect | NoRule, facts: Facts) -> bool:
    """Whether a node succeeds alone as in a batch, with the shape that was inferred.

    Exporters compute tensors that depend on the whole batch only to measure them, or to index each row with its number.
    """
    if isinstance(effect, NoRule) or node.kernel or is_control(node):
        return False
    content = effect.contents[0] if effect.contents else None
    from_contents = content is not None and all(facts.content(value) is not None for value in node.reads())
    from_contents |= isinstance(content, Coordinates)
    fits = all(
        isinstance(link, Use) or size == effect.shapes[0][link]
        for value, links in effect.links
        for size, link in zip((value and facts.shape(value)) or (), links, strict=False)
    )
    shapes = [*effect.shapes, *(facts.shape(value) or () for value in node.reads())]
    if all(isinstance(size, int) for shape in shapes for size in shape):
        is_total = effect.pointwise and node.op not in ("Div", "Mod", "Pow")
        from_contents |= is_total or effect.reshapes or node.op in ("Pad", "ReduceProd")
    return fits and (from_contents or node.op in ("Max", "Min", "Add", "Mul", "ReduceMax", "ReduceMin", "Tokenizer"))


def _is_repeatable(node: Node) -> bool:
    """Whether equal inputs give equal results."""
    if node.kernel:
        return node.kernel.pure
    return not any(word in node.op for word in ("Random", "Bernoulli", "Multinomial", "Dropout", "Sampling"))
