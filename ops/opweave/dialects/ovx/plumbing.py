"""ovxlib's conversions, and the ops that only hold a graph together."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweave.builder.binding import Site
from opweave.builder.op import op
from opweave.dialects.ovx.conventions import fixed_shape, in_own_types, moving, ovx
from opweave.errors import COMPILED_FOR_AN_NPU
from opweave.graph.ir import Value
from opweave.graph.types import Array

_ENDING_BYTES = 64


@moving.named("DATACONVERT", "VARIABLE", "SYNC_HOST", "NOOP")
def copy(x: Value, *, site: Site) -> list[Value]:
    return [op.Identity(x) for _ in site.results]


@in_own_types
def CAST(x: Value, *, site: Site) -> Value:
    """Floats lose their fraction. With a quantised tensor on either side, upstream runs DATACONVERT instead."""
    to = site.result
    if x.dtype != np.float32 or x.stored or to.quantization or to.dtype is None or to.dtype.kind not in "iu":
        return op.Identity(x)
    return op.Floor(op.Abs(x)) * op.Sign(x)


@ovx.lowering(quantized="stored")
def EXTRA_ENDING(_x: Value, *, value: int = 0, bytes: Sequence[int] = (), length: int = 0, site: Site) -> Array:
    """A marker at the end of a graph. Its output holds `length` bytes of `value`; the input only orders it."""
    if not 0 <= length <= _ENDING_BYTES:
        raise ValueError(f"its length is {length}, which is outside [0, {_ENDING_BYTES}]")
    dtype = site.result.dtype or np.dtype(np.uint8)
    shape = fixed_shape(site.result) or [-(-length // dtype.itemsize)]
    given = (np.array(bytes).astype(np.uint8) if bytes else np.array([value], "<i8")).tobytes()[:length]
    return np.frombuffer(given.ljust(math.prod(shape) * dtype.itemsize, b"\0"), dtype, math.prod(shape)).reshape(shape)


@ovx.lowering(runs="refused")
def NBG(*_inputs: Value, **_attributes: Any) -> Value:
    raise ValueError(f"it {COMPILED_FOR_AN_NPU}")
