"""Ops on bits and complex numbers, which ONNX cannot say."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opweave.builder.op import cast
from opweave.families import sizes
from opweave.families.calls import call, typed
from opweave.graph.ir import Value
from opweave.graph.types import Array, DType
from opweave.kernels.limits import allowed_shape


def _reinterpreted(x: Array, *, dtype: DType) -> Array:
    """The same bytes as another type. A narrower type adds a last axis, and a wider one consumes it."""
    if dtype.itemsize > x.itemsize and x.shape[-1:] != (dtype.itemsize // x.itemsize,):
        raise ValueError(f"the last axis of its input {list(x.shape)} does not hold one {dtype}")
    shape = x.shape if dtype.itemsize <= x.itemsize else x.shape[:-1]
    parts = (x.itemsize // dtype.itemsize,) if dtype.itemsize < x.itemsize else ()
    return x.ravel().view(dtype).reshape(shape + parts)


def bitcast(x: Value, dtype: DType) -> Value:
    assert x.dtype is not None
    shape = x.shape
    if shape is not None and dtype.itemsize != x.dtype.itemsize:
        shape = shape[:-1] if dtype.itemsize > x.dtype.itemsize else (*shape, x.dtype.itemsize // dtype.itemsize)
    rows = "elementwise" if dtype.itemsize == x.dtype.itemsize else None
    return call(_reinterpreted, [x], Value(dtype, shape), rows=rows, dtype=dtype)[0]


def _cast_complex(x: Array, *, dtype: DType) -> Array:
    return (x if dtype.kind == "c" else x.real).astype(dtype)


def convert(x: Value, dtype: DType | None) -> Value:
    """A cast that also takes complex types. A real result is the real part."""
    if x.dtype is not None and dtype is not None and "c" in (x.dtype.kind, dtype.kind):
        return call(_cast_complex, [x], Value(dtype, x.shape), dtype=dtype, rows="elementwise")[0]
    return cast(x, dtype)


def _spectrum(x: Array, lengths: Array) -> Array:
    allowed_shape([*x.shape[:-2], *lengths.tolist()])
    return np.fft.rfft2(x.astype(np.float64), lengths.tolist()).astype(np.result_type(x, np.complex64))


def rfft2d(x: Value, lengths: Value) -> Value:
    rows, columns = sizes.entries(lengths)
    shape = x.shape and [*x.shape[:-2], rows, sizes.quotient(columns, 2) + 1]
    return call(_spectrum, [x, lengths], typed(np.result_type(x.dtype, np.complex64), shape), rows="matrices")[0]


def _part(take: Callable[[Array], Any]) -> Callable[[Value], Value]:
    def complex_part(x: Array) -> Array:
        return np.array(take(x))

    return lambda x: call(complex_part, [x], Value(np.zeros((), x.dtype).real.dtype, x.shape), rows="elementwise")[0]


real, imaginary, magnitude = _part(np.real), _part(np.imag), _part(np.abs)
