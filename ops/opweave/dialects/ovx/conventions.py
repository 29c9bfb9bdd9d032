"""What all of ovxlib's ops share: the output tensor decides the type, and axes count from the innermost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import cast, op
from opweave.builder.quantization import saturate
from opweave.builder.registry import Dialect, Function
from opweave.families import sizes
from opweave.graph.ir import Quantized, Runs, Value
from opweave.kernels.extension import HAS_C

# Any node may carry these. The NPUs round half to even and saturate, whatever the policies say.
_POLICIES = "has_relu rounding_policy overflow_policy down_scale_size_rounding accumulator_bits graph_version"
ovx = Dialect("ovx", ignored=_POLICIES.split())
IN_C: Runs = "c" if HAS_C else "numpy"
Enum: TypeAlias = str | int
"""A C enumerator's name, or its number."""


@dataclass(frozen=True)
class Definer:
    """A decorator that registers an op, under its function's name or under the names that it is called with."""

    floats: bool
    """Whether integer inputs that are not quantised become float32 too."""
    quantized: Quantized = "real"
    runs: Runs = "onnxruntime"

    def __call__(self, function: Function) -> Function:
        return self.named(function.__name__)(function)

    def named(self, name: str, *aliases: str) -> Callable[[Function], Function]:
        return ovx.lowering(name=name, aliases=aliases, quantized=self.quantized, runs=self.runs, around=self._around)

    def _around(self, lower: Callable[..., Any], inputs: Sequence[Value | None], site: Site) -> list[Value | None]:
        results = lower([x and (real(x) if self.floats or x.dtype == np.float16 else x) for x in inputs])
        pairs = zip(results if isinstance(results, list) else [results], site.results, strict=False)
        return [y and declared and _as_declared(y, declared, inputs) for y, declared in pairs]


in_floats = Definer(floats=True)
in_own_types = Definer(floats=False)
moving = Definer(floats=False, quantized="kept")


def _as_declared(y: Value, declared: Value, inputs: Sequence[Value | None]) -> Value:
    y = _ranked(y, declared)
    if y.quantization:
        return y
    if declared.quantization:
        return real(y)
    if declared.dtype is not None:
        return converted(y, declared.dtype)
    # With no declaration, a result that was worked out in a wider type goes back to that of the first input.
    given = inputs[0].dtype if inputs and inputs[0] else None
    halves = y.dtype == np.float32 and given == np.float16
    return converted(y, given) if halves or (y.dtype == np.int64 and given is not None and given.kind in "iu") else y


def _ranked(y: Value, declared: Value) -> Value:
    """ovxlib has no scalars, and lets an output have more or fewer axes of size 1 than the op gives it."""
    given, wanted = fixed_shape(y), fixed_shape(declared)
    if given is not None and wanted is not None and len(given) != len(wanted):
        return op.Reshape(y, np.array(wanted, np.int64)) if math.prod(given) == math.prod(wanted) else y
    return op.Reshape(y, [1]) if given == [] and declared.shape != () else y


def older(graph_version: Sequence[int], *than: int) -> bool:
    """Whether a node comes from an export for an ovxlib before this one. With no version, it is the newest."""
    return bool(graph_version) and tuple(graph_version) < than


def fixed_shape(x: Value) -> list[int] | None:
    numbers = [size for size in x.shape or () if isinstance(size, int)]
    return numbers if x.shape is not None and len(numbers) == x.rank else None


def real(x: Value) -> Value:
    return cast(x, np.float32)


def converted(x: Value, dtype: Any) -> Value:
    """The nearest numbers that the type has."""
    assert x.dtype is not None
    if np.dtype(dtype).kind not in "iu" or np.can_cast(x.dtype, dtype):
        return cast(x, dtype)
    if x.dtype.kind == "f":
        return saturate(op.Round(x), dtype)
    limits = np.iinfo(dtype)
    return cast(op.Clip(cast(x, np.int64), limits.min, min(limits.max, np.iinfo(np.int64).max)), dtype)


def whole(x: Value) -> Value:
    """Indices or counts as int64. A quantised tensor may hold them too."""
    return cast(op.Round(x) if x.dtype == np.float32 else x, np.int64)


def alike(*values: Value) -> list[Value]:
    """Operands in one type."""
    dtypes = {value.dtype for value in values if value.dtype is not None}
    common = np.float32 if len(dtypes) > 1 and any(d.kind == "f" for d in dtypes) else np.result_type(*dtypes)
    return [cast(value, common) for value in values]


def numpy_axis(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"its axis is {axis}, and the tensor has {rank} axes")
    return rank - 1 - axis % rank


def outermost_first(values: Any, count: int, filler: int = 0) -> list[int]:
    """A C array's first entries, in NumPy's order. Entries that it lacks or leaves 0 are the filler."""
    given = np.atleast_1d(values).tolist()
    if not all(isinstance(number, int) for number in given):
        raise TypeError(f"it is given {given} where it needs integers")
    return [number or filler for number in [*given, *[0] * count][:count]][::-1]


def along(parameter: Value, x: Value, axis: int) -> Value:
    """A vector, shaped to lie along one of NumPy's axes of `x`. Any other tensor broadcasts as it is."""
    if parameter.rank != 1 or axis == x.rank - 1:
        return parameter
    return sizes.reshape(parameter, [sizes.extent(parameter, 0), *[1] * (x.rank - 1 - axis)])


def choice(value: Enum, prefix: str, names: str) -> str:
    """An enumerator without its prefix. `names` lists them in the order of their numbers, with - for a gap."""
    listed = names.split()
    for number, name in enumerate(listed):
        if name != "-" and value in (number, prefix + name):
            return name
    raise ValueError(f"{value!r} is not one of {', '.join(prefix + name for name in listed if name != '-')}")
