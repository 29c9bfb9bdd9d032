"""Turns TensorFlow 1's control flow, which GraphDef and SameDiff share, into structured If and While nodes.

Each vertex lies in a region: the path of branches and loop frames around it. A body is the part of a region that
some values depend on, so only what the outputs need is ever built.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Literal, TypeAlias, TypeVar

import numpy as np

from opweave.builder.registry import find_op
from opweave.errors import ModelError, UnknownTensorError
from opweave.graph.ir import Graph, Kernel, Node, Value
from opweave.graph.limits import check_nesting

Role = Literal["op", "input", "constant", "identity", "switch", "merge", "enter", "exit", "next", "condition"]
Item = TypeVar("Item")


@dataclass(eq=False)
class Vertex:
    """A node of the file, with its role in control flow. A file lists its nodes in any order."""

    node: Node
    name: str
    role: Role = "op"
    frame: str = ""
    """The loop that an `enter` leads into."""
    after: list["Vertex"] = field(default_factory=list)
    """Its control dependencies."""

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.node.inputs if value]


@dataclass(frozen=True)
class _Branch:
    predicate: Value
    taken: bool


_Region: TypeAlias = tuple[_Branch | str, ...]
_LOOP_ROLES: tuple[Role, Role] = ("enter", "next")
_OPERANDS: dict[Role, int] = {"identity": 1, "switch": 2, "merge": 2, "enter": 1, "exit": 1, "next": 1, "condition": 1}


def _reached(roots: Iterable[Item], following: Callable[[Item], Iterable[Item]]) -> dict[Item, None]:
    """Everything that the roots lead to, each after what it leads to. Graphs are too deep for recursion."""
    done: dict[Item, None] = {}
    seen, stack = set(), [(root, False) for root in roots][::-1]
    while stack:
        item, expanded = stack.pop()
        if expanded:
            done[item] = None
        elif item not in seen:
            seen.add(item)
            stack += [(item, True), *((other, False) for other in [*following(item)][::-1])]
    return done


class Dataflow:
    """Assigns each vertex to a region, the branches and loops that enclose it, and builds a body for each region."""

    def __init__(self, vertices: Sequence[Vertex], domain: str) -> None:
        """`domain` is the dialect whose If and While the result uses."""
        self._vertices, self._domain = vertices, domain
        self._maker = {value: vertex for vertex in vertices for value in vertex.node.results}
        self._entries: dict[str, list[Vertex]] = defaultdict(list)
        for vertex in vertices:
            if len(vertex.inputs) < _OPERANDS.get(vertex.role, 0) or (vertex.role != "op" and not vertex.node.results):
                raise ModelError(f"{vertex.node.label}: it lacks an input or an output")
            if vertex.role == "enter":
                self._entries[vertex.frame].append(vertex)
        self._region: dict[Vertex, _Region] = {}
        self._turn: dict[Vertex, int] = {}
        self._conditions: dict[_Region, Vertex] = {}
        self._choices: dict[Vertex, tuple[Value, Value, Value]] = {}
        self._place_all()
        self._groups: dict[tuple[_Region, Value | None, int], list[Vertex]] = defaultdict(list)
        self._built: dict[Value, Node] = {}
        self._loops: dict[_Region, Node] = {}
        self._loop_results: dict[Value, _Region] = {}
        self._checks: dict[_Region, list[Node]] = defaultdict(list)
        self.live: dict[Vertex, None] = {}
        """The vertices that the last call of `graph` used."""

    def pick(self, names: Sequence[str] | None, find: Callable[[str], Value | None]) -> dict[str, Value]:
        """The outputs with these names. By default, all unread values outside branches and control ops."""
        if names is None:
            read = {value for vertex in self._vertices for value in vertex.inputs}
            awaited = {other for vertex in self._vertices for other in vertex.after}
            ends = [v for v in self._vertices if v.role in ("op", "identity", "exit", "merge") and v not in awaited]
            values = [value for vertex in ends if not self._region[vertex] for value in vertex.node.results]
            unread = [value for value in values if value.name and value not in read]
            plain = [value for value in unread if self._maker[value].role not in ("exit", "merge")]
            # A graph may end in a merge or in exits, which are then all there is to answer with.
            return {value.name: value for value in plain or unread}
        picked = {}
        for name in names:
            if (value := find(name)) is None:
                raise UnknownTensorError(name)
            if self._region_of(value):
                raise ModelError(f"the tensor '{name}' is inside a branch or a loop, so it cannot be an output")
            picked[name] = value
        return picked

    def model_graph(self, outputs: dict[str, Value]) -> Graph:
        """The graph of these outputs, under these names, with the inputs that it needs."""
        if not outputs:
            raise ModelError("it has no value that could be an output; name some with --outputs")
        graph = self.graph(list(outputs.values()))
        for index, name in enumerate(outputs):
            if graph.outputs[index].name != name:
                graph.nodes.append(Node("", "Identity", [graph.outputs[index]], [Value(name=name)], label=name))
                graph.outputs[index] = graph.nodes[-1].results[0]
        graph.inputs = [v.node.results[0] for v in self._vertices if v.role == "input" and v in self.live]
        return graph

    def graph(self, outputs: Sequence[Value], inputs: Sequence[Value] = ()) -> Graph:
        roots = [self._maker[value] for value in outputs if value in self._maker]
        needed = _reached(roots, self._needs)
        awaited = _reached(roots, lambda vertex: [*self._needs(vertex), *vertex.after])
        checks = [
            vertex
            for vertex in self._vertices
            if vertex not in needed and _is_check(vertex) and (vertex in awaited or self._can_run(vertex, needed))
        ]
        self.live = _reached([*roots, *checks], self._needs)
        for vertex in self.live:
            if vertex.role == "merge":
                self._groups[self._group_of(vertex)].append(vertex)
        for vertex in checks:
            self._checks[self._region[vertex]].append(self._plain(vertex))
        for depth in range(max(map(len, self._checks), default=0), 0, -1):
            for region in [region for region in self._checks if len(region) == depth]:
                self._checks[region[:-1]].append(self._guard(region))
        return self._body((), inputs, outputs, checked=True)

    def _sources(self, vertex: Vertex) -> list[Vertex]:
        """What must be placed first. All entries of a frame wait for each other's inputs, and back edges are cut."""
        together = self._entries[vertex.frame] if vertex.role == "enter" else [vertex]
        makers = [self._maker[value] for each in together for value in each.inputs if value in self._maker]
        forward = [other for other in makers if other.role != "next" or vertex.role != "merge"]
        return forward + [other for each in together for other in each.after]

    def _place_all(self) -> None:
        try:
            order = list(TopologicalSorter({v: self._sources(v) for v in self._vertices}).static_order())
        except CycleError as error:
            raise ModelError(f"{error.args[1][0].node.label}: it depends on itself") from None
        # For each depth of nesting, the longest chain of merges so far. Merges of one length can share an If.
        chains: dict[Vertex, dict[int, int]] = {}
        for vertex in order:
            region = self._region[vertex] = self._place(vertex)
            check_nesting(len(region))
            chain = chains[vertex] = {}
            for source in self._sources(vertex):
                chain.update((depth, max(n, chain.get(depth, 0))) for depth, n in chains[source].items())
            if vertex in self._choices:
                self._turn[vertex] = chain[len(region)] = chain.get(len(region), 0) + 1
            if vertex.role == "condition":
                self._conditions[region] = vertex

    def _place(self, vertex: Vertex) -> _Region:
        together = self._entries[vertex.frame] if vertex.role == "enter" else [vertex]
        around = [self._region_of(value) for each in together for value in each.inputs]
        region = max([*around, *(self._region[v] for each in together for v in each.after)], key=len, default=())
        if vertex.role == "enter":
            return (*region, vertex.frame)
        if vertex.role == "exit":
            return region[:-1]
        if vertex.role != "merge" or len(vertex.inputs) != 2 or self._made_by(vertex.inputs, "next"):
            return region
        first, second = vertex.inputs
        deepest = max(around, key=len)
        if around[0] != around[1] and isinstance(branch := deepest[-1], _Branch):
            first_is_taken = branch.taken == (around[0] == deepest)
            self._choices[vertex] = (branch.predicate, *((first, second) if first_is_taken else (second, first)))
            return deepest[:-1]
        # Some SameDiff files have lost the control dependencies that put constants in a branch. TensorFlow made
        # the switch in the scope of the merge, and lists the false side first.
        scope = vertex.name.rpartition("/")[0] + "/Switch"
        if switch := next((v for v in self._vertices if v.role == "switch" and v.name == scope), None):
            self._choices[vertex] = (switch.inputs[1], second, first)
        return region

    def _made_by(self, values: Iterable[Value], role: Role) -> Value | None:
        return next((value for value in values if value in self._maker and self._maker[value].role == role), None)

    def _region_of(self, value: Value) -> _Region:
        maker = self._maker.get(value)
        if maker is None or maker.role == "next":
            return ()
        if maker.role != "switch":
            return self._region[maker]
        predicate = maker.inputs[1]
        while self._made_by([predicate], "identity"):
            predicate = self._maker[predicate].inputs[0]
        if self._made_by([predicate], "condition"):
            return self._region[maker]
        return (*self._region[maker], _Branch(predicate, value is not maker.node.outputs[0]))

    def _needs(self, vertex: Vertex) -> list[Vertex]:
        region = self._region[vertex]
        values = vertex.inputs + [step.predicate for step in region if isinstance(step, _Branch)]
        values += self._choices.get(vertex, ())
        frames = [self._conditions.get(region[: depth + 1]) for depth in range(len(region))]
        return [self._maker[value] for value in values if value in self._maker] + [v for v in frames if v]

    def _can_run(self, check: Vertex, needed: dict[Vertex, None]) -> bool:
        """Whether a check that no output depends on can run: it needs no extra input and no unknown op."""
        more = _reached([check], lambda vertex: [v for v in self._needs(vertex) if v not in needed])
        return all(v.role != "input" and (v.role != "op" or find_op(v.node.domain, v.node.op)) for v in more)

    def _passed_on(self, value: Value) -> Value:
        """The value that this one is a copy of, through identities and control-flow ops."""
        while (maker := self._maker.get(value)) and maker.role in ("switch", "enter", "next", "condition"):
            value = maker.inputs[0]
        return value

    def _group_of(self, merge: Vertex) -> tuple[_Region, Value | None, int]:
        if merge in self._choices:
            return self._region[merge], self._choices[merge][0], self._turn[merge]
        if not (self._made_by(merge.inputs, "next") and self._made_by(merge.inputs, "enter")):
            if any(vertex.node.op == "_SwitchN" for vertex in self.live):
                raise ModelError(f"{merge.node.label}: tf.switch_case is not supported; write it with tf.cond")
            raise ModelError(f"{merge.node.label}: it joins neither the two sides of a switch nor the turns of a loop")
        return self._region[merge], None, 0

    def _plain(self, vertex: Vertex) -> Node:
        vertex.node.inputs = [value and self._passed_on(value) for value in vertex.node.inputs]
        return vertex.node

    def _node_for(self, value: Value, region: _Region) -> Node | None:
        """The node of this region that makes the value, if there is one."""
        maker = self._maker.get(value)
        if maker and self._region[maker] != region[: len(self._region[maker])] and maker.role != "constant":
            raise ModelError(f"{maker.node.label}: its result is read outside its branch or loop")
        if maker is None or self._region[maker] != region or maker.role in ("input", "constant"):
            return None
        if value not in self._built:
            if maker.role == "exit":
                node = self._loop(self._region_of(maker.inputs[0]))
            elif maker.role != "merge":
                node = self._plain(maker)
            elif maker in self._choices:
                node = self._choice(self._groups[self._group_of(maker)])
            else:
                return None
            self._built.update(dict.fromkeys(node.results, node))
            if maker.role == "exit":
                variable = self._passed_on(maker.inputs[0])
                if variable not in (variables := node.bodies["body"].inputs):
                    raise ModelError(f"{maker.node.label}: it does not read a variable of its loop")
                result = node.outputs[variables.index(variable)]
                self._built[value] = Node("", "Identity", [result], [value], label=maker.node.label)
        return self._built[value]

    def _body(self, region: _Region, inputs: Sequence[Value], outputs: Sequence[Value], checked: bool) -> Graph:
        def makers(values: Iterable[Value]) -> list[Node]:
            found = (self._loop_behind(value, region) or self._node_for(value, region) for value in values)
            return [node for node in found if node]

        results = list(map(self._passed_on, outputs))
        roots = makers(results) + (self._checks.get(region, []) if checked else [])
        return Graph(list(inputs), results, list(_reached(roots, lambda node: makers(node.reads()))))

    def _choice(self, merges: list[Vertex]) -> Node:
        predicate, region = self._choices[merges[0]][0], self._region[merges[0]]
        outputs: list[Value | None] = [value for merge in merges for value in merge.node.results]
        bodies = {}
        for name, side in ("then_branch", 1), ("else_branch", 2):
            results = []
            for merge in merges:
                chosen = self._choices[merge][side]
                index = Value(np.dtype(np.int32), (), np.array(merge.inputs.index(chosen), np.int32))
                results += [chosen, index][: len(merge.node.results)]
            bodies[name] = self._body((*region, _Branch(predicate, side == 1)), [], results, checked=False)
        return Node(self._domain, "If", [self._passed_on(predicate)], outputs, bodies, merges[0].node.label)

    def _loop(self, frame: _Region) -> Node:
        if frame not in self._loops:
            merges, condition = self._groups[frame, None, 0], self._conditions.get(frame)
            if condition is None or not merges:
                raise ModelError("one of its loops has no condition or no variable")
            variables = [merge.node.results[0] for merge in merges]
            first, later = ([self._made_by(m.inputs, role) or Value() for m in merges] for role in _LOOP_ROLES)
            bodies = {
                "cond": self._body(frame, variables, condition.inputs, checked=False),
                "body": self._body(frame, variables, later, checked=True),
            }
            outputs: list[Value | None] = [Value() for _ in merges]
            node = Node(self._domain, "While", [*map(self._passed_on, first)], outputs, bodies, condition.node.label)
            self._loops[frame] = node
            self._loop_results.update(dict.fromkeys(node.results, frame))
        return self._loops[frame]

    def _loop_behind(self, value: Value, region: _Region) -> Node | None:
        frame = self._loop_results.get(value)
        return self._loops[frame] if frame and frame[:-1] == region else None

    def _guard(self, region: _Region) -> Node:
        """A node of the surrounding region that runs this one's checks."""
        if not isinstance(branch := region[-1], _Branch):
            return self._loop(region)
        done = [Value(np.dtype(bool), (), np.array(True))]
        busy, idle = self._body(region, [], done, checked=True), Graph([], done)
        bodies = {"then_branch": busy if branch.taken else idle, "else_branch": idle if branch.taken else busy}
        return Node(self._domain, "If", [self._passed_on(branch.predicate)], [Value()], bodies, busy.nodes[-1].label)


def _is_check(vertex: Vertex) -> bool:
    definitions = (find_op(node.domain, node.op) for node in vertex.node.walk() if vertex.role == "op" and node.domain)
    return any(isinstance(definition, Kernel) and not definition.pure for definition in definitions)
