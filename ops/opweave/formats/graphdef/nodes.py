"""A GraphDef's nodes as vertices, and its functions as graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opweave.builder.registry import find_op
from opweave.compiler.dataflow import Dataflow, Role, Vertex
from opweave.errors import ModelError, one_line
from opweave.formats.graphdef import schema
from opweave.formats.graphdef.outputs import OPTIONAL_OUTPUTS, output_count, output_index
from opweave.formats.graphdef.schema import tensor_name
from opweave.formats.graphdef.switch_case import as_two_way_switches
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import Claims, check_nesting
from opweave.graph.types import Array

_ROLES: dict[str, Role] = {
    "Placeholder": "input",
    "PlaceholderV2": "input",
    "Identity": "identity",
    "Switch": "switch",
    "RefSwitch": "switch",
    "Merge": "merge",
    "Enter": "enter",
    "RefEnter": "enter",
    "Exit": "exit",
    "NextIteration": "next",
    "LoopCond": "condition",
}
# Until this version of the format, a placeholder with an empty shape could have any shape.
_LAST_WITHOUT_SCALARS = 21


class Library:
    """What the nodes of one file share: its functions, each read when it is first called, and its limits."""

    def __init__(self, message: Any, stored: Callable[[Any], Array | None] = lambda _: None) -> None:
        """`stored` gives the content of a node that is a variable or a table, which then counts as a constant."""
        self.stored, self.producer, self.claims = stored, message.versions.producer, Claims()
        self._protos = {function.signature.name: function for function in message.library.function}
        self._graphs: dict[str, Graph] = {}
        self._depth = 0

    def proto(self, name: str) -> Any:
        if name not in self._protos:
            raise ModelError(f"its function '{name}' is missing")
        return self._protos[name]

    def function(self, name: str) -> Graph:
        if name not in self._graphs:
            self._depth += 1
            check_nesting(self._depth)
            self._graphs[name] = self._read(self.proto(name))
            self._depth -= 1
        else:
            self.claims.ops(sum(1 for _ in self._graphs[name].walk()))
        return self._graphs[name]

    def _read(self, proto: Any) -> Graph:
        arguments = {argument.name: Value(name=argument.name) for argument in proto.signature.input_arg}
        nodes = Nodes(proto.node_def, arguments, self)
        results = [nodes.find(proto.ret[result.name]) for result in proto.signature.output_arg]
        if None in results or any(vertex.role == "input" for vertex in nodes.vertices):
            raise ModelError(f"its function '{proto.signature.name}' lacks a result or has a placeholder")
        return Dataflow(nodes.vertices, "tf").graph([value for value in results if value], list(arguments.values()))


class Nodes:
    """The nodes of a graph or of one function, with their inputs connected."""

    def __init__(self, protos: Sequence[Any], arguments: Mapping[str, Value], library: Library) -> None:
        """`arguments` are the tensors that come from outside, by `tensor_name`. They hide a node's own."""
        self._arguments, self._library = arguments, library
        self._by_name: dict[str, Vertex] = {}
        protos = as_two_way_switches(protos, library.claims)
        for proto in protos:
            if proto.name in self._by_name:
                raise ModelError(f"it has two nodes named '{proto.name}'")
            try:
                self._by_name[proto.name] = self._vertex(proto)
            except (ValueError, TypeError) as error:
                raise ModelError(f"{node_label('tf', proto.op, proto.name)}: {one_line(error)}") from error
        self.vertices = list(self._by_name.values())
        for proto, vertex in zip(protos, self.vertices, strict=True):
            for name in proto.input:
                if name.startswith("^") and name[1:] in self._by_name:
                    vertex.after.append(self._by_name[name[1:]])
                elif value := self.find(name):
                    vertex.node.inputs.append(value)
                elif name[1:] not in arguments:
                    raise ModelError(f"{vertex.node.label}: nothing makes its input '{name}'")

    def find(self, name: str) -> Value | None:
        """`node`, `node:1`, or in a function `node:output_name:1`."""
        maker, *path = name.split(":")
        if (argument := self._arguments.get(tensor_name(name))) or maker not in self._by_name:
            return argument
        node = self._by_name[maker].node
        if (index := output_index(node.op, node.attributes, path)) is None:
            return None
        # How many outputs an unknown op has only shows in what is read.
        if self._by_name[maker].role in ("op", "merge") and (path or node.outputs):
            known = find_op("tf", node.op) is not None or node.op == "Merge"
            if not known or node.op in OPTIONAL_OUTPUTS:
                self._library.claims.ops(max(index + 1 - len(node.outputs), 0))
                node.outputs += [Value(name=tensor_name(f"{maker}:{at}")) for at in range(len(node.outputs), index + 1)]
        return node.outputs[index] if index < len(node.outputs) else None

    def _vertex(self, proto: Any) -> Vertex:
        library, attributes = self._library, schema.attributes_of(proto)
        attributes |= {name: library.function(function) for name, function in schema.functions_of(proto).items()}
        count = output_count(proto.op, attributes)
        library.claims.ops(max(count - 1, 0))
        outputs = [Value(name=tensor_name(f"{proto.name}:{index}")) for index in range(count)]
        node = Node("tf", proto.op, [], [*outputs], attributes, node_label("tf", proto.op, proto.name))
        vertex = Vertex(node, proto.name, _ROLES.get(proto.op, "op"), attributes.get("frame_name", ""))
        array = library.stored(proto)
        if proto.op == "Const" and schema.dtype_of(proto.attr["value"].tensor.dtype) is not None:
            array = schema.array_of(proto.attr["value"].tensor, proto.name, library.claims)
        if array is not None:
            vertex.role, outputs[0].dtype, outputs[0].shape = "constant", array.dtype, array.shape
            outputs[0].const = array
        elif vertex.role == "input":
            shape = attributes.get("shape")
            outputs[0].dtype = attributes.get("dtype")
            outputs[0].shape = None if not shape and library.producer <= _LAST_WITHOUT_SCALARS else shape
            if proto.attr["dtype"].type == schema.RESOURCE:
                vertex.role, node.op = "op", "VarHandleOp"
        return vertex
