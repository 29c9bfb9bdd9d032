"""Proves that a graph's rows may share a run, and that padding them to one length changes no answer."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from opweave.analysis.effects import Effect, Facts, Offsets, Use
from opweave.analysis.flow import Flow, Place, State, Stop
from opweave.analysis.padding import PaddingFlow
from opweave.analysis.shapes import extend, symbolic
from opweave.analysis.symbols import Size, Symbol, count, fresh, given, has_mark
from opweave.graph.companions import companions
from opweave.graph.ir import Graph, Node, Value

MOST_GIVEN = 1e12
"""The product of two such floats and some weights is still within `spans.GIVEN`."""


class Axis(NamedTuple):
    """An axis of an input. That of a LoD companion stands for its number of sequences."""

    tensor: str
    axis: int = 0


@dataclass(frozen=True)
class PaddedAxes:
    """The axes that have the mask's length: those of inputs by name, and those of outputs in the graph's order."""

    mask: str
    inputs: Mapping[str, tuple[int, ...]]
    outputs: Sequence[tuple[int, ...]]


@dataclass(frozen=True)
class Proof:
    """What is proved of batches of requests that have no empty input, and the same sizes but for the rows."""

    stop: Stop | None = field(default_factory=lambda: Stop("its graph is only known once a request has come"))
    """None if the rows are independent."""
    equal: Sequence[Sequence[Axis]] = ()
    """Axes that the proof took to have one size. A request in which they differ must run alone."""
    bounded: bool = False
    """Whether it took a request's floats to be at most `MOST_GIVEN` in size, and none to be NaN."""
    padding: PaddedAxes | None = None
    unpadded: str = ""
    """Why a model with a mask only batches requests of equal lengths."""
    levels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For a model with LoD, the companions of each input that the requests of a batch give."""
    counts: Sequence[Axis | None] = ()
    """For a model with LoD, what each output has one row for, or one sequence if it is a companion."""


@dataclass(frozen=True)
class PaddedLayout:
    """What a rewrite needs to know to skip the padded positions."""

    mask: Value
    rows: Size
    length: Size
    known: Facts
    relied: set[Value]
    """The values of which the proof knows what the padded positions hold, so that those must stay as they are."""
    tokenwise: set[Node]
    """The nodes that work along their last axis or on single elements, and so do the same to any number of tokens."""


def is_mask(name: str, rank: int) -> bool:
    return "mask" in name.lower() and rank == 2


def prove(graph: Graph, opset: int) -> Proof:
    levels = companions([value.name for value in graph.inputs])
    if any(levels.values()) or any(node.kernel and node.kernel.rows == "lod_output" for node in graph.nodes):
        return _first_that_holds(_sequence_proofs(graph, opset, levels))
    if stop := _without_rows(graph.inputs):
        return Proof(stop)
    proofs = []
    for attempt in _attempts(graph, opset):
        proofs.append(attempt.proof())
        if proofs[-1].padding:
            return proofs[-1]
    # The last attempt assumes the least.
    return replace(_first_that_holds(reversed(proofs)), unpadded=proofs[0].unpadded)


def padded_layout(graph: Graph, opset: int) -> PaddedLayout | None:
    """None unless padding is proved to change no answer."""
    for attempt in () if _without_rows(graph.inputs) else _attempts(graph, opset):
        if attempt.mask and isinstance(flow := attempt.padding_flow(), PaddingFlow):
            effects = attempt.facts.effects.items()
            tokenwise = {node for node, effect in effects if isinstance(effect, Effect) and _is_tokenwise(node, effect)}
            return PaddedLayout(attempt.mask, attempt.rows, attempt.length, attempt.facts, set(flow.edges), tokenwise)
    return None


def _is_tokenwise(node: Node, effect: Effect) -> bool:
    along_last = node.op.startswith("Reduce") or node.op.endswith("Normalization")
    if effect.pointwise or not along_last:
        return effect.pointwise
    links = list(effect.links[0][1])
    return links[:2] == [0, 1] and len(links) == len(effect.shapes[0]) == 3 and isinstance(links[2], Use)


def _first_that_holds(proofs: Iterator[Proof]) -> Proof:
    """Failing that, the first. Rows are only said to mix if no attempt finds a way around it."""
    failed = []
    for proof in proofs:
        if proof.stop is None:
            return proof
        failed.append(proof)
    return min(failed, key=lambda proof: bool(proof.stop and proof.stop.mixes))


def _without_rows(inputs: Sequence[Value]) -> Stop | None:
    for value in inputs:
        if value.shape is None:
            return Stop(f"input '{value.name}' has no fixed rank")
        if not value.shape or isinstance(value.shape[0], int):
            return Stop(f"input '{value.name}' has no free first axis")
    return None if inputs else Stop("it has no inputs")


def _facts(graph: Graph, opset: int) -> Facts:
    """A request that replaces a weight has no rows in it, and so runs alone."""
    facts = Facts(opset, constants=dict(graph.defaults))
    facts.shapes.update((value, array.shape) for value, array in graph.defaults.items())
    return facts


def _equal_axes(sizes: Mapping[Axis, Size]) -> list[list[Axis]]:
    groups: dict[Size, list[Axis]] = {}
    for axis, size in sizes.items():
        if isinstance(size, Symbol):
            groups.setdefault(size, []).append(axis)
    return [group for group in groups.values() if len(group) > 1]


def _may_drop_nan(facts: Facts) -> bool:
    """Whether onnxruntime's largest or least of some numbers is NaN, if one of them is, depends on the batch's size."""
    reduced = (node.inputs[0] for node in facts.effects if node.qualified_op in ("ReduceMax", "ReduceMin"))
    floats = (value for value in reduced if value and (value.dtype is None or value.dtype.kind == "f"))
    return any(has_mark(size, "rows") for value in floats for size in facts.shape(value) or ())


def _worst(flow: Flow, outputs: Sequence[Value]) -> Stop | None:
    stops = [*flow.stops, *(state for value in outputs if isinstance(state := flow.state(value), Stop))]
    return max(stops, key=lambda stop: stop.mixes, default=None)


def _attempts(graph: Graph, opset: int) -> Iterator["_Attempt"]:
    """The proof under each guess at which of the inputs' free sizes are equal. Every request is held to the guess."""
    mask = next((value for value in graph.inputs if is_mask(value.name, len(value.shape or ()))), None)
    free = {
        Axis(value.name, axis): size
        for value in graph.inputs
        for axis, size in enumerate(value.shape or ())
        if axis and not isinstance(size, int)
    }
    apart = {axis: str(axis) for axis in free}
    by_name = {axis: size or str(axis) for axis, size in free.items()}
    guesses = [by_name]
    if mask and (length := by_name.get(Axis(mask.name, 1))):
        guesses.append({axis: length if axis.axis == 1 else name for axis, name in by_name.items()})
    else:
        mask = None
    seen = []
    for names in *guesses, apart:
        if (groups := _equal_axes({axis: given(name) for axis, name in names.items()})) not in seen:
            seen.append(groups)
            yield _Attempt(graph, opset, names, None if names is apart else mask)


class _Attempt:
    def __init__(self, graph: Graph, opset: int, names: Mapping[Axis, str], mask: Value | None) -> None:
        self._graph, self.mask, self.facts = graph, mask, _facts(graph, opset)
        self.rows, self.length = count("rows", "rows"), count("length", "length")
        padded = names[Axis(mask.name, 1)] if mask else None
        self._sizes = {axis: self.length if name == padded else given(name) for axis, name in names.items()}
        for value in graph.inputs:
            declared = enumerate(symbolic(value.shape) or ())
            sizes = (self._sizes.get(Axis(value.name, axis), size) for axis, size in declared if axis)
            self.facts.shapes[value] = (self.rows, *sizes)
        extend(self.facts, graph)

    def proof(self) -> Proof:
        flow = Flow(self.facts, dict.fromkeys(self._graph.inputs, (Place(0),)))
        flow.follow(self._graph)
        stop = _worst(flow, self._graph.outputs)
        for value in () if stop else self._graph.outputs:
            if flow.state(value) != (Place(0),) or (self.facts.shape(value) or ())[:1] != (self.rows,):
                stop = Stop(f"output '{value.name}' does not have one row for each row of the inputs")
        proof = Proof(stop, _equal_axes(self._sizes), _may_drop_nan(self.facts))
        if stop or not self.mask:
            return proof
        if isinstance(found := self.padding_flow(), Stop):
            return replace(proof, unpadded=found.reason)
        inputs = {value.name: self._padded(value) for value in self._graph.inputs}
        outputs = [self._padded(value) for value in self._graph.outputs]
        return replace(proof, bounded=True, padding=PaddedAxes(self.mask.name, inputs, outputs))

    def _padded(self, value: Value) -> tuple[int, ...]:
        return tuple(axis for axis, size in enumerate(self.facts.shape(value) or ()) if size == self.length)

    def padding_flow(self) -> PaddingFlow | Stop:
        assert self.mask
        if text := next((value for value in self._graph.inputs if value.dtype == object and self._padded(value)), None):
            return Stop(f"input '{text.name}' is text")
        states: dict[Value, State] = {value: tuple(map(Place, self._padded(value))) for value in self._graph.inputs}
        flow = PaddingFlow(self.facts, states, self.mask, self.length)
        flow.follow(self._graph)
        stop = _worst(flow, self._graph.outputs)
        for value in () if stop else self._graph.outputs:
            if flow.state(value) != tuple(map(Place, self._padded(value))):
                stop = Stop(f"the length of output '{value.name}' is not that of the inputs")
        return stop or flow


def _sequence_proofs(graph: Graph, opset: int, all_levels: Mapping[str, Sequence[str]]) -> Iterator[Proof]:
    """The proof for a model with LoD, under each guess at what the requests' inputs have in common.

    A `.nb` file does not say how many levels an input has. An input with none has a row for each sequence or token.
    """
    data = [value for value in graph.inputs if value.name in all_levels]
    if stop := _without_rows(data):
        yield Proof(stop, levels=all_levels)
        return
    depths = dict.fromkeys((1, max(map(len, all_levels.values()))))
    for depth, plain, same_tokens in itertools.product(depths, ("0", "rows", "inner"), (False, True)):
        levels = {name: list(each[:depth]) for name, each in all_levels.items()}
        words: dict[Axis, str] = {}
        for name, each in levels.items():
            own = "" if same_tokens else name
            words |= {Axis(level): f"{n}{own * bool(n)}" for n, level in enumerate(each)}
            inner = f"{max(depth - 1, 0)}" if plain == "inner" else plain
            words[Axis(name)] = f"rows{own}" if each else inner
        symbols = {word: count(word, "rows") for word in words.values()}
        yield _sequence_proof(graph, opset, levels, {axis: symbols[word] for axis, word in words.items()})


def _sequence_proof(graph: Graph, opset: int, levels: Mapping[str, list[str]], counts: Mapping[Axis, Size]) -> Proof:
    facts, states = _facts(graph, opset), dict[Value, State]()
    by_name = {value.name: value for value in graph.inputs}
    for value in graph.inputs:
        states[value] = Stop(f"the offsets in '{value.name}' are used as values")
        facts.shapes[value] = (fresh(),)
    for name, each in levels.items():
        value = by_name[name]
        others = (n if isinstance(n, int) else given(f"{name}:{a}") for a, n in enumerate(value.shape or ()) if a)
        facts.shapes[value], states[value] = (counts[Axis(name)], *others), (Place(0),)
        for level, below in itertools.pairwise([*each, name]):
            facts.contents[by_name[level]] = Offsets(counts[Axis(level)], counts[Axis(below)])
    flow = Flow(extend(facts, graph), states)
    flow.follow(graph)
    offsets = {value: content for value in graph.outputs if isinstance(content := facts.content(value), Offsets)}
    tensors = [value for value in graph.outputs if value not in offsets]
    stop = _worst(flow, tensors)
    for value in () if stop else tensors:
        if flow.state(value) != (Place(0),):
            stop = Stop(f"output '{value.name}' does not have the requests' rows in order")
    sources = {size: axis for axis, size in reversed(list(counts.items()))}
    tops = (offsets[v].sequences if v in offsets else (facts.shape(v) or (1,))[0] for v in graph.outputs)
    return Proof(stop, _equal_axes(counts), levels=levels, counts=[sources.get(size) for size in tops])
