"""`op.Relu(x)`: any standard ONNX op, added to the graph that its operands are in."""

from collections.abc import Callable
from typing import Any

from opweave.graph.ir import Value


def _add(op_type: str, count: int, operands: tuple[Any, ...], attributes: dict[str, Any]) -> list[Value]:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.builder.add(op_type, operands, attributes, count)
    raise TypeError(f"op.{op_type} needs at least one operand that is a Value")


class _Ops:
    def __getattr__(self, op_type: str) -> Callable[..., Value]:
        return lambda *operands, **attributes: _add(op_type, 1, operands, attributes)[0]


class multi_op:
    """`op` for several results: `values, indices = multi_op(2).TopK(x, [3])`."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __getattr__(self, op_type: str) -> Callable[..., list[Value]]:
        return lambda *operands, **attributes: _add(op_type, self._count, operands, attributes)


op = _Ops()


def cast(x: Value, dtype: Any) -> Value:
    return x.builder.cast(x, dtype)
