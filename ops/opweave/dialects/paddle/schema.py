"""How a Paddle op is declared.

Paddle names an op's inputs, and each may hold a list. A function's positional parameters have those names, and one
annotated `Values` takes a list. A parameter `X_lod` takes the packed LoD of `X`, which is None or empty where there
is none. If it has no default the op is about sequences, so the model input that it comes from gets companions.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweave.builder.binding import ANY_ATTRIBUTE, Site, bind
from opweave.builder.registry import Dialect, Function
from opweave.dialects.paddle.precision import real_inputs, stored_result
from opweave.families import sizes
from opweave.families.calls import typed
from opweave.families.sizes import Size
from opweave.graph.ir import Runs, Value
from opweave.graph.types import DType

paddle = Dialect("paddle")
Values: TypeAlias = Sequence[Value]
Levels: TypeAlias = Callable[[Mapping[str, Any]], int]
"""How many levels an op's own LoD has, from its attributes and, by slot, the levels of its inputs."""

DTYPES: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in {0: "?", 1: "i2", 2: "i4", 3: "i8", 4: "f2", 5: "f4", 6: "f8", 20: "u1", 21: "i1"}.items()
}
LOD = "_lod"


@dataclass(frozen=True)
class Schema:
    inputs: Mapping[str, inspect.Parameter]
    results: Sequence[str]
    """The output slots, in the order that the function returns them. `lod` is the LoD of those before it."""
    shares: str | None
    """The input whose LoD the results keep."""
    levels: Levels


SCHEMAS: dict[str, Schema] = {}


def operator(
    *names: str, gives: str = "Out", shares: str | None = None, levels: int | Levels = 1, runs: Runs = "onnxruntime"
) -> Callable[[Function], Function]:
    """Register a function under these op names, or under its own."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        inputs = {name: p for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD}
        schema = Schema(inputs, gives.split(), shares, levels if callable(levels) else lambda _: levels)

        def lowering(*operands: Value | None, slots: Sequence[str], site: Site, **attributes: Any) -> Any:
            given = [(slot, value) for slot, value in zip(slots, operands, strict=False) if value]
            arguments = _by_slot(inputs, real_inputs(given, attributes))
            # Files carry many attributes about training and devices.
            others = {name: value for name, value in attributes.items() if name not in inputs}
            bound = bind(function, arguments, others, site, ANY_ATTRIBUTE)
            return stored_result(function(*bound.args, **bound.kwargs), attributes)

        name, *aliases = names or [function.__name__]
        paddle.lowering(name=name, aliases=aliases, quantized="stored", runs=runs)(lowering)
        SCHEMAS.update(dict.fromkeys([name, *aliases], schema))
        return function

    return register


def _by_slot(inputs: Mapping[str, inspect.Parameter], given: Sequence[tuple[str, Value]]) -> list[Any]:
    arguments: list[Any] = []
    for name, parameter in inputs.items():
        values = [value for slot, value in given if slot == name]
        arguments.append(values or None if parameter.annotation is Values else next(iter(values), None))
    return arguments


def dtype_of(code: int) -> DType:
    if code not in DTYPES:
        raise TypeError(f"it asks for Paddle's type {code}, which opweave does not have")
    return DTYPES[code]


def rows_of(x: Value) -> Value:
    """The type of any number of rows like those of `x`."""
    return Value(x.dtype, x.shape and (None, *x.shape[1:]))


PACKED = typed(np.int64, [None])


def listed(attribute: Sequence[int], *overrides: Value | Values | None) -> list[Size]:
    """Sizes or axes: those of the first tensor, or list of tensors, that is there, and failing that the attribute."""
    for override in overrides:
        tensors = [override] if isinstance(override, Value) else override
        if tensors:
            return [size for tensor in tensors for size in sizes.entries(tensor)]
    return list(attribute)


def keeps_rank_zero(saved_by: int) -> bool:
    """Before 2.5, Paddle had no tensors of rank 0, and gave shape [1] instead."""
    return saved_by >= 2005000
