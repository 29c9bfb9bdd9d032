"""Rewrites the many-way `_SwitchN` and `Merge` of a frozen `tf.switch_case` as trees of two-way ones."""

from collections.abc import Sequence
from typing import Any

from opweave.formats.graphdef import schema
from opweave.graph.limits import Claims


def as_two_way_switches(protos: Sequence[Any], claims: Claims) -> Sequence[Any]:
    if not any(proto.op == "_SwitchN" for proto in protos):
        return protos
    trees = _Trees()
    for proto in protos:
        if proto.op == "_SwitchN":
            claims.ops(3 * abs(proto.attr["num_outs"].i))
            trees.switch(proto.name, proto.input[0], proto.input[1], range(proto.attr["num_outs"].i), proto)
    for proto in protos:
        if proto.op != "_SwitchN":
            trees.keep(proto)
    return list(trees.nodes.values())


class _Trees:
    """Both kinds of tree halve the list of branches in the same way, so that each Merge closes one Switch."""

    def __init__(self) -> None:
        self.nodes: dict[str, Any] = {}
        self._leaves: dict[str, str] = {}

    def switch(self, name: str, data: str, index: str, branches: range, original: Any) -> None:
        if len(branches) < 2:
            self._leaves[f"{original.name}:{branches[0]}"] = data
            return
        middle = len(branches) // 2
        waits = original.input[2:] if name == original.name else []
        self._add(name, "Switch", data, self._is_below(index, branches[middle]), *waits)
        self.switch(f"{name}/low", f"{name}:1", index, branches[:middle], original)
        self.switch(f"{name}/high", f"{name}:0", index, branches[middle:], original)

    def keep(self, proto: Any) -> None:
        inputs = [self._leaves.get(name if ":" in name else f"{name}:0", name) for name in proto.input]
        values = [name for name in inputs if not name.startswith("^")]
        if proto.op == "Merge" and len(values) != 2:
            self._merge(proto.name, values).input.extend(inputs[len(values) :])
        else:
            self.nodes[proto.name] = proto
            proto.input[:] = inputs

    def _merge(self, name: str, values: Sequence[str]) -> Any:
        if len(values) < 2:
            return self._add(name, "Identity", *values)
        middle = len(values) // 2
        low, high = self._merge(f"{name}/low", values[:middle]), self._merge(f"{name}/high", values[middle:])
        return self._add(name, "Merge", low.name, high.name)

    def _is_below(self, index: str, bound: int) -> str:
        """As uint32, a negative index is too large, and so takes the last branch."""
        name = index.removesuffix(":0").replace(":", "_") + "/unsigned"
        self._add(name, "Cast", index).attr["DstT"].type = schema.UINT32
        tensor = self._add(f"{name}/{bound}", "Const").attr["value"].tensor
        tensor.dtype = schema.UINT32
        tensor.uint32_val.append(bound)
        return str(self._add(f"{name}/below_{bound}", "Less", name, f"{name}/{bound}").name)

    def _add(self, name: str, op: str, *inputs: str) -> Any:
        self.nodes[name] = schema.NodeMessage(name=name, op=op, input=inputs)
        return self.nodes[name]
