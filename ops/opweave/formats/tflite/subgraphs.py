"""Turns subgraphs into graphs in which every value is written once.

TFLite changes variables, recurrent state and hash tables in place. Here each write makes a new value and each read
takes the latest, so handles vanish, and WHILE and IF carry the variables as further inputs and outputs.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from flatbuffers import flexbuffers

from opweave.builder.registry import find_op
from opweave.errors import ModelError, one_line
from opweave.formats import State
from opweave.formats.flatbuffer import DamageError, Table, span
from opweave.formats.tflite import schema, tensors
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import Claims, check_nesting
from opweave.graph.types import Array

DOMAIN = "tflite"
_FLEX = "Flex"
_RECURRENT = ("LSTM", "RNN", "SVDF")
# Such an op holds a whole network as the NPU's own commands.
_COMPILED = {
    "ethos-u": "it was compiled for an Arm Ethos-U NPU. Serve the file from before Vela",
    "vsi-npu": "it was compiled for a VeriSilicon NPU by TIM-VX. Serve the file from before that step",
}


def item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise DamageError(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


@dataclass
class Scope:
    """The values and nodes of one use of a subgraph. A subgraph that is called twice gets two scopes."""

    index: int
    table: Table
    tensors: list[Table]
    nodes: list[Node]
    values: dict[int, Value] = field(default_factory=dict)

    def tensor(self, index: int) -> Table:
        tensor: Table = item(self.tensors, index, "tensor")
        return tensor

    def name(self, index: int) -> str:
        return self.tensor(index).text(3) or f"tensor_{index}"

    def write(self, index: int) -> Value:
        self.values[index] = tensors.described(self.tensor(index), self.name(index))
        return self.values[index]


class SubgraphReader:
    """Reads a file's subgraphs to nodes, and tracks the latest value of each variable and hash table."""

    def __init__(self, file: memoryview, model: Table, circle: bool) -> None:
        self._file, self._circle = file, circle
        self.buffers: list[Array] = [tensors.buffer_content(buffer, file) for buffer in model.tables(4)]
        self._subgraphs = model.tables(2)
        self._op_names = list(map(schema.op_name, model.tables(1)))
        for name in _COMPILED.keys() & self._op_names:
            raise ModelError(_COMPILED[name])
        self._handles: dict[Value, str] = {}
        self._variables: dict[str, Value] = {}
        self._initial: dict[str, Value] = {}
        self._tables: dict[str, list[Value | None]] = {}
        self._depth, self._claims = 0, Claims()

    @property
    def state(self) -> list[State]:
        return [State(name, initial, self._variables[name]) for name, initial in self._initial.items()]

    def open(self, index: int, nodes: list[Node] | None = None) -> Scope:
        table = item(self._subgraphs, index, "subgraph")
        if self._circle and table.number(5, "b") == 1:
            raise ModelError("it stores its tensors channels first, which ONE has dropped; export it channels last")
        return Scope(index, table, table.tables(0), [] if nodes is None else nodes)

    def read(self, scope: Scope, index: int) -> Value:
        if index not in scope.values:
            tensor, name = scope.tensor(index), scope.name(index)
            if blocks := tensors.blocks_of(tensor, self._circle):
                scales, zeros = (self._block_parameters(scope, blocks.number(field, "i")) for field in (0, 1))
                value = tensors.constant(tensor, name, self.buffers, self._claims, in_blocks=True)
                value = value and tensors.dequantized_blocks(value, scales, zeros, blocks.number(2, "i"))
            else:
                value = tensors.constant(tensor, name, self.buffers, self._claims)
            if value is None:
                raise DamageError(f"the tensor '{scope.name(index)}' has no data, and no op writes it before its use")
            scope.values[index] = value
        return scope.values[index]

    def _block_parameters(self, scope: Scope, index: int) -> Array | None:
        value = (
            None if index < 0 else tensors.constant(scope.tensor(index), scope.name(index), self.buffers, self._claims)
        )
        return value.const if value else None

    def run(self, scope: Scope) -> list[Value]:
        """Add the subgraph's nodes to the scope, whose inputs are set, and give its outputs."""
        operators = scope.table.tables(3)
        check_nesting(self._depth)
        self._claims.ops(len(operators) if self._depth else 0)
        self._depth += 1
        for operator in operators:
            self._operator(scope, operator)
        self._depth -= 1
        return [self.read(scope, index) for index in scope.table.integers(2)]

    def _operator(self, scope: Scope, operator: Table) -> None:
        name = item(self._op_names, operator.number(0, "I"), "op code")
        read, written = operator.integers(1), operator.integers(2)
        inputs = [None if index == -1 else self.read(scope, index) for index in read]
        outputs = [None if index == -1 else scope.write(index) for index in written]
        label = node_label(DOMAIN, name, next((value.name for value in (*outputs, *inputs) if value), name))
        node = Node(DOMAIN, name, inputs, outputs, self._options(name, operator), label)
        if name.startswith(_FLEX):
            self._flex(node, operator)
        elif name in ("WHILE", "IF", "STABLEHLO_COMPOSITE"):
            self._control(node)
        elif name == "CALL_ONCE":
            self.run(self.open(node.attributes.pop("init_subgraph_index"), scope.nodes))
            self._initial.update(self._variables)
        elif name.endswith(_RECURRENT) and name in schema.OPTIONS:
            self._update_in_place(scope, node, read)
            if name.endswith("LSTM") and not name.startswith("BI"):
                described = (tensors.described(scope.tensor(i), scope.name(i)) for i in operator.integers(8))
                node.attributes["intermediates"] = tuple(value.quantization for value in described)
        else:
            self._resource(node)
        scope.nodes.append(node)

    def _options(self, name: str, operator: Table) -> dict[str, Any]:
        definition = None if name in schema.OP_NAMES.values() else find_op(DOMAIN, name)
        if definition is None:
            return schema.builtin_options(name, operator)
        raw = self._custom_options(operator)
        if "custom_options" in inspect.signature(definition.function).parameters:
            return {"custom_options": raw}
        try:
            return dict(flexbuffers.GetRoot(raw).AsMap.Value) if raw else {}
        except Exception as error:
            raise DamageError(f"the options of {name} are not a FlexBuffer map: {one_line(error)}") from error

    def _custom_options(self, operator: Table) -> bytes:
        offset = operator.number(9, "Q")
        return bytes(span(self._file, offset, operator.number(10, "Q")) if offset > 1 else operator.array(5, "B"))

    def _flex(self, node: Node, operator: Table) -> None:
        """`FlexNAME` is TensorFlow's op NAME. Its options are a FlexBuffer of that name and a serialised NodeDef."""
        # Imported only now, since few files need TensorFlow's schema.
        from opweave.formats.graphdef.schema import NodeMessage, attributes_of

        node.domain, node.op = "tf", node.op.removeprefix(_FLEX)
        if find_op(node.domain, node.op) is None:
            return
        try:
            proto = NodeMessage.FromString(
                flexbuffers.GetRoot(self._custom_options(operator)).AsVector[1].AsStringBytes
            )
        except Exception as error:
            raise DamageError(f"the options of {node.label} hold no NodeDef: {one_line(error)}") from error
        node.attributes = attributes_of(proto)

    def _update_in_place(self, scope: Scope, node: Node, read: list[int]) -> None:
        """Make a recurrent op's new state further outputs, in the order of the inputs that held the old state."""
        for position in _state_positions(node):
            index, before = read[position], node.inputs[position]
            if before is None or not tensors.is_variable(scope.tensor(index)):
                node.outputs.append(None)
                continue
            node.outputs.append(after := scope.write(index))
            if self._depth == 1:
                self._initial.setdefault(f"{before.name}#{index}", before)
                self._variables[f"{before.name}#{index}"] = after
            else:
                raise ModelError(
                    f"{node.label} keeps state inside a WHILE or an IF; export it with that state unrolled"
                )

    def _resource(self, node: Node) -> None:
        if node.op in ("VAR_HANDLE", "HASHTABLE"):
            key = "/".join(str(part) for part in node.attributes.values() if part != "")
            self._handles.update(dict.fromkeys(node.results, key))
            node.attributes = {}
        elif node.op.endswith("_VARIABLE") or node.op in ("HASHTABLE_IMPORT", "HASHTABLE_FIND", "HASHTABLE_SIZE"):
            handle, *operands = node.inputs or [None]
            # A handle that an unknown op made stays an input, so that the op is reported.
            if handle is None or handle not in self._handles:
                return
            key = self._handles[handle]
            if node.op == "ASSIGN_VARIABLE":
                self._variables[key] = Value(name=key)
                node.inputs, node.outputs = operands, [self._variables[key]]
            elif node.op == "READ_VARIABLE":
                node.inputs = [self._variables.get(key)]
            elif node.op == "HASHTABLE_IMPORT":
                # A table is filled once, and later imports are ignored.
                node.inputs, node.outputs = operands, [Value(), Value()]
                self._tables.setdefault(key, node.outputs)
            else:
                node.inputs = [*self._tables.get(key, [None, None]), *operands]

    def _control(self, node: Node) -> None:
        is_if = node.op == "IF"
        arguments = node.inputs[1:] if is_if else node.inputs
        before, results = dict(self._variables), {}
        for option, index in node.attributes.items():
            results[option.removesuffix("_subgraph_index")] = self._body(index, arguments, before)
        changed = [key for key in before if any(end[key] is not start[key] for _, start, end in results.values())]
        for kind, (body, start, end) in results.items():
            if any(end[key] is not start.get(key) for key in end if kind == "cond" or key not in before):
                raise ModelError(f"{node.label} assigns a variable in its condition, or one that has no initial value")
            body.inputs += start.values()
            if kind != "cond":
                if len(body.outputs) != len(node.outputs):
                    raise DamageError(f"{node.label} has {len(node.outputs)} outputs, and a body {len(body.outputs)}")
                pairs = zip(node.outputs, body.outputs, strict=True)
                self._handles.update((a, self._handles[b]) for a, b in pairs if a and b in self._handles)
                body.outputs = [*self._tensors(body.outputs), *(end[key] for key in before)]
        after = {key: Value(name=key) for key in before}
        self._variables = before | {key: after[key] for key in changed}
        node.inputs = [*self._tensors(node.inputs), *before.values()]
        node.outputs = [*self._tensors(node.outputs), *after.values()]
        node.attributes = {f"{kind}_branch" if is_if else kind: body for kind, (body, *_) in results.items()}

    def _body(
        self, index: int, arguments: Sequence[Value | None], variables: dict[str, Value]
    ) -> tuple[Graph, dict[str, Value], dict[str, Value]]:
        """A subgraph as a Graph, with the values of the variables at its start and at its end."""
        scope = self.open(index)
        parameters = list(map(scope.write, scope.table.integers(1)))
        if len(parameters) != len(arguments):
            raise DamageError(f"subgraph {index} has {len(parameters)} inputs, and is given {len(arguments)}")
        pairs = zip(parameters, arguments, strict=True)
        self._handles.update((inner, self._handles[outer]) for inner, outer in pairs if outer in self._handles)
        start = {key: Value(name=key) for key in variables}
        self._variables = dict(start)
        outputs = self.run(scope)
        return Graph(self._tensors(parameters), outputs, scope.nodes), start, self._variables

    def _tensors(self, values: Sequence[Value | None]) -> list[Value]:
        return [value for value in values if value and value not in self._handles]


def _state_positions(node: Node) -> Sequence[int]:
    if node.op.endswith("LSTM"):
        positions = range(35, 39) if node.op.startswith("BI") else range(18, 20)
    else:
        positions = range(4, 9 if node.op.startswith("BI") else 5, 4)
    return [position for position in positions if position < len(node.inputs)]
