"""Turns blocks that write to variables into a graph in which each value is made once.

An LoD becomes a value of its own beside its tensor. An ordinary op passes it on without a node, so it costs nothing
until a sequence op or an output reads it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from opweave.dialects.paddle.schema import DTYPES, LOD, SCHEMAS, Schema
from opweave.errors import ModelError
from opweave.formats.flatbuffer import DamageError
from opweave.formats.paddle.program import Block, Op, Program, Variable
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import Claims, check_nesting
from opweave.kernels.sequential.lod import pack

_KERNEL = "__@kernel_type_attr@__"
# Inputs that inference has no use for.
_UNUSED = {"MomentumTensor", "InState", "InAccum", "Iter", "Seed", "ZeroPoint", "DropoutStateIn"}


@dataclass(frozen=True)
class Held:
    """What a Paddle variable holds at one point of the program: a tensor, and perhaps its LoD."""

    value: Value
    lod: Value | None = None
    levels: int = 0
    feeds: frozenset[str] = frozenset()
    """The inputs that its LoD comes from."""
    item: Value | None = None
    """For a tensor array, something that was written to it."""


@dataclass
class Uses:
    """For each model input, the ops that need its LoD (`needed`) and those that only use it if given (`taken`)."""

    needed: dict[str, set[str]] = field(default_factory=dict)
    taken: dict[str, set[str]] = field(default_factory=dict)


def no_lod() -> Value:
    return Value(pack().dtype, (0,), pack())


class Translator:
    """Walks a block's ops, adds a node for each, and tracks which value each variable holds."""

    def __init__(self, program: Program, fed: dict[str, Held]) -> None:
        self.held = {name: Held(Value(a.dtype, a.shape, a, name=name)) for name, a in program.weights.items()}
        self.nodes: list[Node] = []
        self.fetched: dict[int, tuple[str, Held]] = {}
        self.uses = Uses()
        self._program, self._fed, self._open = program, fed, [program.blocks[0]]
        self._any_rank, self._claims = _indifferent_to_rank(program), Claims()

    def run(self, block: Block) -> None:
        special = {
            "feed": self._feed,
            "fetch": self._fetch,
            "while": self._while,
            "conditional_block": self._conditional,
            "subgraph": self._subgraph,
            "write_back": self._write_back,
            "write_to_array": self._write_to_array,
            "read_from_array": self._read_from_array,
            "assign": self._assign,
        }
        for op in block.ops:
            try:
                special.get(op.type, self._ordinary)(op)
            except (KeyError, IndexError) as error:
                raise DamageError(f"an op of type {op.type} lacks an input, output or attribute: {error}") from error

    def add(self, kind: str, inputs: Sequence[Value | None], names: Sequence[str], **attributes: Any) -> list[Value]:
        results = [self._new(name) for name in names]
        label = node_label("paddle", kind, next(filter(None, names), ""))
        self.nodes.append(Node("paddle", kind, list(inputs), [*results], attributes, label))
        return results

    def _declared(self, name: str) -> Variable:
        return next((block.variables[name] for block in reversed(self._open) if name in block.variables), Variable())

    def _new(self, name: str) -> Value:
        dims = None if self._program.lite or name in self._any_rank else self._declared(name).dims
        return Value(shape=(None,) * len(dims) if dims else None, name=name)

    def _read(self, name: str) -> Held:
        if name not in self.held:
            if self._declared(name).persistable:
                raise ModelError(f"its weight '{name}' is missing")
            raise ModelError(f"it reads the variable '{name}', which nothing has set")
        return self.held[name]

    def _feed(self, op: Op) -> None:
        self.held[op.outputs["Out"][0]] = self._fed[op.outputs["Out"][0]]

    def _fetch(self, op: Op) -> None:
        name = op.inputs["X"][0]
        self.fetched[op.attributes.get("col", len(self.fetched))] = op.attributes.get("as", name), self._read(name)

    def _assign(self, op: Op) -> None:
        source, name = self._read(op.inputs["X"][0]), op.outputs["Out"][0]
        self.held[name] = replace(source, value=self.add("assign", [source.value], [name], slots=["X"])[0])

    def _ordinary(self, op: Op) -> None:
        given = {slot: names for slot, names in op.inputs.items() if names and slot not in _UNUSED}
        schema = SCHEMAS.get(op.type)
        if schema is None:
            inputs = [self.held[name].value for names in given.values() for name in names if name in self.held]
            names = [name for names in op.outputs.values() for name in names]
            self.held.update(zip(names, map(Held, self.add(op.type, inputs, names)), strict=True))
            return
        if unknown := sorted(given.keys() - schema.inputs.keys()):
            raise ModelError(f"its {op.type} op has the input '{unknown[0]}', which opweave does not take")
        read = {slot: list(map(self._read, names)) for slot, names in given.items()}
        operands = [(slot, held.value) for slot, each in read.items() for held in each]
        lods = list(self._lods(op, schema, read))
        operands += [(slot, held.lod or no_lod()) for slot, held in lods]
        names = [name for slot in schema.results for name in op.outputs.get(slot) or [""]]
        attributes = self._attributes(op) | {"slots": [slot for slot, _ in operands]}
        results = iter(self.add(op.type, [value for _, value in operands], names))
        self.nodes[-1].attributes = attributes
        shared = read[schema.shares][0] if schema.shares else Held(Value())
        waiting: list[str] = []
        for slot in schema.results:
            for name in op.outputs.get(slot) or [""]:
                value = next(results)
                if slot != "lod":
                    self.held[name] = replace(shared, value=value, item=None)
                    waiting.append(name)
                    continue
                counts = {slot: read[slot][0].levels if slot in read else 0 for slot in schema.inputs}
                if levels := schema.levels(attributes | counts):
                    feeds = frozenset(feed for _, held in lods for feed in held.feeds)
                    self.held.update({made: Held(self.held[made].value, value, levels, feeds) for made in waiting})
                waiting.clear()

    def _lods(self, op: Op, schema: Schema, read: dict[str, list[Held]]) -> Iterator[tuple[str, Held]]:
        for slot, parameter in schema.inputs.items():
            needed = parameter.default is parameter.empty
            for held in read.get(slot.removesuffix(LOD), ()) if slot.endswith(LOD) else ():
                for feed in held.feeds:
                    (self.uses.needed if needed else self.uses.taken).setdefault(feed, set()).add(op.type)
                if held.lod or needed:
                    yield slot, held

    def _attributes(self, op: Op) -> dict[str, Any]:
        attributes: dict[str, Any] = op.attributes | {"saved_by": self._program.version}
        if _KERNEL in attributes:
            parts = str(attributes.pop(_KERNEL)).split("/")
            attributes |= {"kernel": "/".join(parts[:2]), "for_x86": parts[2:3] == ["2"]}
        attributes["any_rank"] = self._any_rank.issuperset(op.outputs.get("Out", [""]))
        # Weight-only quantisation names a scale after its variable.
        for slot, names in op.inputs.items():
            if names and f"{names[0]}_quant_scale" in attributes:
                attributes[f"{slot}0_scale"] = attributes.pop(f"{names[0]}_quant_scale")
        return attributes

    def _write_to_array(self, op: Op) -> None:
        (name,), x, index = op.outputs["Out"], self._read(op.inputs["X"][0]), self._read(op.inputs["I"][0]).value
        # Lite's `opt` gives the array a new name at a write, and keeps the old one in front of a suffix.
        array = self.held.get(name) or self.held.get(name.partition("__Mangled_")[0])
        (value,) = self.add("write_to_array", [x.value, index, array.value if array else None], [name])
        lod = None
        if x.lod or (array and array.lod):
            before = (array.lod or self.add("empty_lods", [array.value], [""])[0]) if array else None
            (lod,) = self.add("write_to_array", [x.lod or no_lod(), index, before], [""])
        array = array or Held(value)
        self.held[name] = Held(value, lod, max(x.levels, array.levels), x.feeds | array.feeds, array.item or x.value)

    def _read_from_array(self, op: Op) -> None:
        (name,), array, index = op.outputs["Out"], self._read(op.inputs["X"][0]), self._read(op.inputs["I"][0]).value
        (value,) = self.add("read_from_array", [array.value, index, array.item], [name])
        lod = array.lod and self.add("read_from_array", [array.lod, index], [""])[0]
        self.held[name] = Held(value, lod, array.levels, array.feeds)

    def _write_back(self, op: Op) -> None:
        for target, source in _copies([op]):
            if source in self.held:
                self.held[target] = self.held[source]

    def _block(self, op: Op) -> Block:
        index: int = op.attributes["sub_block"]
        if not 0 < index < len(self._program.blocks):
            raise DamageError(f"its block {index} is missing")
        check_nesting(len(self._open))
        return self._program.blocks[index]

    def _subgraph(self, op: Op) -> None:
        """Translate a part that `opt` set aside for an accelerator. The file still holds its original ops."""
        self._open.append(self._block(op))
        self._claims.ops(len(self._open[-1].ops))
        self.run(self._open[-1])
        self._open.pop()

    def _inside(self, op: Op, start: dict[str, Held]) -> tuple[list[Node], dict[str, Held]]:
        """The nodes of an op's block, and the variables after it."""
        outer = self.nodes, self.held
        self.nodes, self.held = [], self.held | start
        self._subgraph(op)
        inner, (self.nodes, self.held) = (self.nodes, self.held), outer
        return inner

    def _while(self, op: Op) -> None:
        (condition,), block = op.inputs["Condition"], self._block(op)
        self._read(condition)
        for write in block.ops:
            if write.type == "write_to_array" and (name := write.outputs["Out"][0]) not in self.held:
                dtype = self._declared(name).dtype or block.variables.get(write.inputs["X"][0], Variable()).dtype
                if name in op.outputs["Out"] and "__Mangled_" not in name:
                    code = next((code for code, known in DTYPES.items() if dtype is not None and known == dtype), 5)
                    self.held[name] = Held(self.add("create_array", [], [name], slots=[], dtype=code)[0])
        # An iteration may give a variable an LoD that the next one reads, so translate until no new LoD appears.
        while True:
            _, after = self._inside(op, {})
            changed = (name for name, held in self.held.items() if name and after[name] is not held)
            carried = list(dict.fromkeys([condition, *changed]))
            joined = {name: self._able_to_hold(self.held[name], after[name]) for name in carried}
            if all(joined[name] == self.held[name] for name in carried):
                break
            self.held.update(joined)
        before = [self.held[name] for name in carried]
        start = [replace(held, value=Value(), lod=held.lod and Value()) for held in before]
        nodes, after = self._inside(op, dict(zip(carried, start, strict=True)))
        body = Graph(_flat(start, before), _flat([after[name] for name in carried], before), nodes)
        self._replace(carried, before, "while", _flat(before, before), body)
        for target, source in _copies(block.ops):
            if target in self.held:
                self.held[source] = self.held[target]

    def _able_to_hold(self, held: Held, other: Held) -> Held:
        lod = held.lod
        if other.lod and not lod:
            lod = self.add("empty_lods", [held.value], [""])[0] if other.item else no_lod()
        return Held(held.value, lod, max(held.levels, other.levels), held.feeds | other.feeds, held.item)

    def _conditional(self, op: Op) -> None:
        if not op.attributes.get("is_scalar_condition", True):
            raise ModelError("it has a conditional_block of the old IfElse layer, which opweave does not take")
        nodes, after = self._inside(op, {})
        names = [name for name in dict.fromkeys(op.outputs["Out"]) if after.get(name) is not self.held.get(name)]
        made = [after[name] for name in names]
        kept: list[Value | None] = []
        for name, held in zip(names, made, strict=True):
            old = self._able_to_hold(self.held[name], held) if name in self.held else None
            kept += _flat([old], [held]) if old else [None] * (1 + bool(held.lod))
        inputs = [self._read(op.inputs["Cond"][0]).value, *kept]
        self._replace(names, made, "conditional_block", inputs, Graph([], _flat(made, made), nodes))

    def _replace(
        self, names: list[str], like: list[Held], kind: str, inputs: Sequence[Value | None], body: Graph
    ) -> None:
        labels = [label for name, held in zip(names, like, strict=True) for label in [name, ""][: 1 + bool(held.lod)]]
        results = iter(self.add(kind, inputs, labels, sub_block=body))
        for name, held in zip(names, like, strict=True):
            self.held[name] = replace(held, value=next(results), lod=held.lod and next(results))


def _indifferent_to_rank(program: Program) -> set[str]:
    """The variables that only reach the outputs, through ops that work at any rank."""
    ranked = {
        name for block in program.blocks[1:] for op in block.ops for names in op.inputs.values() for name in names
    }
    written = set()
    for op in reversed(program.blocks[0].ops):
        results = {name for names in op.outputs.values() for name in names}
        written |= results
        if op.type not in ("fetch", "scale", "assign", "softmax", "sigmoid") or results & ranked:
            ranked.update(*op.inputs.values())
    return written - ranked


def _flat(variables: Sequence[Held], like: Sequence[Held]) -> list[Value]:
    """Loop variables as a flat list: each tensor, followed by its LoD if the matching variable has one."""
    pairs = zip(variables, like, strict=True)
    return [value for held, model in pairs for value in [held.value, held.lod or no_lod()][: 1 + bool(model.lod)]]


def _copies(ops: Sequence[Op]) -> Iterator[tuple[str, str]]:
    """The target and source of each `write_back`, with which Lite's `opt` closes a loop whose variables it renamed."""
    for op in ops:
        for kind in ("LoDTensor", "LoDTensorArray") if op.type == "write_back" else ():
            yield from zip(op.inputs.get(f"Dst_{kind}", ()), op.inputs.get(f"Src_{kind}", ()), strict=False)
