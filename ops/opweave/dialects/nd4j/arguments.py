"""libnd4j takes most arguments either as an input or as an entry of an attribute list."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import ml_dtypes
import numpy as np

from opweave.builder.binding import Group, Site
from opweave.builder.op import cast, op
from opweave.builder.registry import Dialect
from opweave.families import sizes
from opweave.families.sizes import Size
from opweave.graph.ir import Value
from opweave.graph.types import DType

nd4j = Dialect("nd4j")
on_numpy = nd4j.lowering(runs="numpy")
Number = TypeVar("Number", int, float)

DTYPES: dict[int, DType] = {
    code: np.dtype(name)
    for code, name in {1: "?", 3: "f2", 5: "f4", 6: "f8", 17: ml_dtypes.bfloat16, 50: "O", 51: "O", 52: "O"}.items()
} | {7 + index: np.dtype(name) for index, name in enumerate(("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"))}


def coded_dtype(code: int) -> DType:
    if code not in DTYPES:
        raise ValueError(f"{code} is not the code of a type that opweave has")
    return DTYPES[code]


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """A node's attribute lists. Where a method also takes an input, that overrides the list."""

    site: Site
    iargs: Sequence[int] = ()
    targs: Sequence[float] = ()
    bargs: Sequence[bool] = ()
    dargs: Sequence[str] = ()

    def integer(self, index: int, default: int | None = None) -> int:
        return _entry("iargs", self.iargs, index, default)

    def integers(self, count: int) -> list[int]:
        return [self.integer(index) for index in range(count)]

    def real(self, index: int, default: float | None = None) -> float:
        return _entry("targs", self.targs, index, default)

    def flag(self, index: int, default: bool = False) -> bool:
        return bool(_entry("bargs", self.bargs, index, int(default)))

    def dtype(self, default: Any) -> DType:
        return np.dtype(self.dargs[0] if self.dargs else default)

    def size(self, given: Value | None, index: int, default: int | None = None) -> Size:
        return sizes.single(cast(given, np.int64)) if given else self.integer(index, default)

    def number(self, given: Value | None, index: int, default: float | None = None, dtype: Any = np.float64) -> Value:
        return cast(sizes.reshape(given, []) if given else self.constant(self.real(index, default)), dtype)

    def constant(self, value: Any, dtype: Any = None) -> Value:
        return self.site.builder.constant(np.array(value, dtype))


Args = Annotated[Arguments, Group(Arguments)]


def _entry(name: str, listed: Sequence[Number], index: int, default: Number | None) -> Number:
    if index < len(listed):
        return listed[index]
    if default is None:
        raise TypeError(f"it needs at least {index + 1} {name}, and has {len(listed)}")
    return default


def whole_numbers(x: Value) -> list[Size]:
    """Sizes and axes also come as floats."""
    return sizes.entries(cast(x, np.int64))


def first_element(x: Value) -> Value:
    return op.Gather(op.Reshape(x, [-1]), np.int64(0))


def unary(function: Callable[[Value], Any]) -> Callable[..., Any]:
    def lowering(x: Value, *, args: Args) -> Any:
        return function(x)

    return lowering
