"""A GraphDef's nodes, or a function's, as vertices."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from opweave.builder.registry import find_op
from opweave.compiler.dataflow import Role, Vertex
from opweave.errors import ModelError, one_line
from opweave.formats.graphdef import schema
from opweave.graph.ir import Graph, Node, Value, node_label
from opweave.graph.limits import Claims

_ROLES: dict[str, Role] = {
    "Placeholder": "input",
    "PlaceholderV2": "input",
    "Identity": "identity",
    "Switch": "switch",
    "Merge": "merge",
    "Enter": "enter",
    "Exit": "exit",
    "NextIteration": "next",
    "LoopCond": "condition",
}
# A function's nodes name each other's outputs, where a graph's number them.
_OUTPUT_NAMES = {
    **dict.fromkeys(("Assert", "NoOp"), ""),
    **dict.fromkeys(("TopK", "TopKV2"), "values indices"),
    "ListDiff": "out idx",
    "LogMatrixDeterminant": "sign log_abs_determinant",
    "Lu": "lu p",
    "NonMaxSuppressionV4": "selected_indices valid_outputs",
    "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
    "Qr": "q r",
    "Switch": "output_false output_true",
    "TensorArrayV3": "handle flow",
    "Unique": "y idx",
    "UniqueWithCounts": "y idx count",
}
# These have further outputs, which exist here only if something reads them.
_OPTIONAL_NAMES = {
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), "y batch_mean batch_variance"),
    "Merge": "output value_index",
}
_COUNTS = {"Split": "num_split", "SplitV": "num_split", "Unpack": "num", "DynamicPartition": "num_partitions"}
_TYPE_LISTS = {
    **dict.fromkeys(("IdentityN", "While", "StatelessWhile"), "T"),
    **dict.fromkeys(("If", "StatelessIf", "PartitionedCall", "StatefulPartitionedCall"), "Tout"),
    "ShapeN": "N",
}
# Until this version of the format, a placeholder with an empty shape could have any shape.
_LAST_WITHOUT_SCALARS = 21


class Nodes:
    def __init__(
        self,
        protos: Iterable[Any],
        arguments: Mapping[str, Value],
        function: Callable[[str], Graph],
        producer: int,
        claims: Claims,
    ) -> None:
        self._arguments, self._function, self._producer = arguments, function, producer
        self._claims = claims
        self._by_name: dict[str, Vertex] = {}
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
        if maker not in self._by_name or (path and not path[-1].isdecimal()):
            return self._arguments.get(maker)
        node, index = self._by_name[maker].node, int(path[-1][:9]) if path else 0
        names = (_OUTPUT_NAMES.get(node.op) or _OPTIONAL_NAMES.get(node.op, "")).split()
        index += names.index(path[0]) if len(path) == 2 and path[0] in names else 0
        if len(path) == 2 and names and path[0] not in names:
            return None
        # How many outputs an unknown op has only shows in what is read.
        if self._by_name[maker].role in ("op", "merge") and (path or node.outputs):
            known = find_op("tf", node.op) is not None or node.op == "Merge"
            if not known or node.op in _OPTIONAL_NAMES:
                self._claims.ops(max(index + 1 - len(node.outputs), 0))
                node.outputs += [Value(name=_tensor_name(maker, at)) for at in range(len(node.outputs), index + 1)]
        return node.outputs[index] if index < len(node.outputs) else None

    def _vertex(self, proto: Any) -> Vertex:
        attributes: dict[str, Any] = {
            name: self._function(given.func.name) if given.HasField("func") else schema.value_of(given)
            for name, given in proto.attr.items()
            if not name.startswith("_")
        }
        attributes = {name: value for name, value in attributes.items() if value is not None}
        count = attributes.get(_COUNTS.get(proto.op) or _TYPE_LISTS.get(proto.op, ""), 1)
        count = (
            len(count)
            if isinstance(count, list)
            else len(_OUTPUT_NAMES[proto.op].split())
            if proto.op in _OUTPUT_NAMES
            else count
        )
        if count < 0:
            raise ValueError(f"it has {count} outputs")
        self._claims.ops(max(count - 1, 0))
        outputs = [Value(name=_tensor_name(proto.name, index)) for index in range(count)]
        node = Node("tf", proto.op, [], [*outputs], attributes, node_label("tf", proto.op, proto.name))
        vertex = Vertex(node, proto.name, _ROLES.get(proto.op, "op"), attributes.get("frame_name", ""))
        if vertex.role == "input":
            shape = attributes.get("shape")
            outputs[0].dtype = attributes.get("dtype")
            outputs[0].shape = None if not shape and self._producer <= _LAST_WITHOUT_SCALARS else shape
            if proto.attr["dtype"].type == schema.RESOURCE:
                vertex.role, node.op = "op", "VarHandleOp"
        elif proto.op == "Const" and schema.dtype_of(proto.attr["value"].tensor.dtype) is not None:
            array = outputs[0].const = schema.array_of(proto.attr["value"].tensor, proto.name, self._claims)
            vertex.role, outputs[0].dtype, outputs[0].shape = "constant", array.dtype, array.shape
        return vertex


def _tensor_name(node: str, index: int) -> str:
    return f"{node}:{index}" if index else node
