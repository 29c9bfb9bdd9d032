"""Checks an ONNX model against the limits on nesting and repeated ops, before its functions are inlined."""

from typing import TypeAlias

from opweave.errors import ModelError
from opweave.graph.limits import Claims, check_nesting
from opweave.graph.protos import Proto

FunctionKey: TypeAlias = tuple[str, str, str]
"""A local function's domain, name and overload."""


def local_functions(model: Proto) -> dict[FunctionKey, Proto]:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def check_claims(model: Proto) -> None:
    ops, height = _Expansion(model).measure(model.graph.node, 0)
    check_nesting(height)
    Claims().ops(ops - len(model.graph.node))


class _Expansion:
    """Counts the ops that bodies and local functions stand for, without inlining them."""

    def __init__(self, model: Proto) -> None:
        self._functions = local_functions(model)
        self._known: dict[FunctionKey, tuple[int, int] | None] = {}
        """The measure of each function that was met. None while it is being measured."""

    def measure(self, nodes: Proto, depth: int) -> tuple[int, int]:
        """The ops in these nodes and below them, and the number of levels below them."""
        check_nesting(depth)
        ops, height = len(nodes), 0
        for node in nodes:
            inner = [self.measure(a.g.node, depth + 1) for a in node.attribute if a.HasField("g")]
            if self._functions and (key := (node.domain, node.op_type, node.overload)) in self._functions:
                if key not in self._known:
                    self._known[key] = None
                    self._known[key] = self.measure(self._functions[key].node, depth + 1)
                if (known := self._known[key]) is None:
                    raise ModelError(f"its function {node.domain}.{node.op_type} calls itself")
                inner.append(known)
            for count, levels in inner:
                ops, height = ops + count, max(height, levels + 1)
        return ops, height
