"""TFLite's ops on bits, complex numbers and random numbers, which ONNX cannot say."""

import ctypes
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from opweave.dialects.tflite.options import tflite
from opweave.families import sizes
from opweave.graph.binding import Group, Site
from opweave.graph.ir import Value
from opweave.graph.op import cast
from opweave.graph.registry import Kernel
from opweave.graph.types import Array, DType
from opweave.kernels import random


def _reinterpreted(x: Array, *, dtype: DType) -> Array:
    """A narrower type adds a last axis, and a wider one takes it away."""
    if dtype.itemsize > x.itemsize and x.shape[-1:] != (dtype.itemsize // x.itemsize,):
        raise ValueError(f"the last axis of its input {list(x.shape)} does not hold one {dtype}")
    shape = x.shape if dtype.itemsize <= x.itemsize else x.shape[:-1]
    parts = (x.itemsize // dtype.itemsize,) if dtype.itemsize < x.itemsize else ()
    return x.ravel().view(dtype).reshape(shape + parts)


@tflite.lowering(quantized="stored", runs="numpy")
def BITCAST(x: Value, *, site: Site) -> Value:
    dtype = site.result.dtype
    assert dtype is not None and x.dtype is not None
    shape = x.shape
    if shape is not None and dtype.itemsize != x.dtype.itemsize:
        shape = shape[:-1] if dtype.itemsize > x.dtype.itemsize else (*shape, x.dtype.itemsize // dtype.itemsize)
    return x.builder.call(Kernel(_reinterpreted), [x], {"dtype": dtype}, [Value(dtype, shape)])[0]


def _spectrum(arguments: Mapping[str, Any]) -> Value:
    lengths = arguments["lengths"].const
    last = (None, None) if lengths is None else (int(lengths[0]), int(lengths[1]) // 2 + 1)
    return Value(np.dtype(np.complex64), (*arguments["x"].shape[:-2], *last))


@tflite.kernel(returns=_spectrum)
def RFFT2D(x: Array, lengths: Array) -> Array:
    return np.fft.rfft2(x.astype(np.float64), lengths.tolist()).astype(np.complex64)


def _real(arguments: Mapping[str, Any]) -> Value:
    return Value(np.finfo(arguments["x"].dtype).dtype, arguments["x"].shape)


@tflite.kernel(returns=_real)
def REAL(x: Array) -> Array:
    return x.real.copy()


@tflite.kernel(returns=_real)
def IMAG(x: Array) -> Array:
    return x.imag.copy()


@tflite.kernel(returns=_real)
def COMPLEX_ABS(x: Array) -> Array:
    magnitude: Array = np.abs(x)
    return magnitude


def _seeds(*, seed: int, seed2: int) -> tuple[int, int]:
    # The file has 64 bits for each, and LiteRT keeps them in a C int.
    return ctypes.c_int32(seed).value, ctypes.c_int32(seed2).value


Seeds = Annotated[tuple[int, int], Group(_seeds)]


def _drawn(arguments: Mapping[str, Any]) -> Value:
    shape: Value = arguments["shape"]
    return Value(np.dtype(np.float32), (None,) * shape.size(0) if shape.const is None else tuple(shape.const.tolist()))


@tflite.kernel(returns=_drawn, pure=False, mixes_rows=True)
def RANDOM_UNIFORM(shape: Array, *, seeds: Seeds) -> Array:
    return random.uniform(shape.tolist(), *seeds)


@tflite.kernel(returns=_drawn, pure=False, mixes_rows=True)
def RANDOM_STANDARD_NORMAL(shape: Array, *, seeds: Seeds) -> Array:
    return random.standard_normal(shape.tolist(), *seeds)


def _categorical(logits: Array, samples: Array, *, seeds: Seeds) -> Array:
    return random.categorical(logits, samples.item(), *seeds)


@tflite.lowering(runs="numpy")
def MULTINOMIAL(logits: Value, samples: Value, *, seeds: Seeds, site: Site) -> Value:
    kernel, result = Kernel(_categorical, mixes_rows=True, pure=False), Value(np.dtype(np.int64))
    (drawn,) = logits.builder.call(kernel, [logits, samples], {"seeds": seeds}, [result])
    return cast(sizes.sized(drawn, [sizes.extent(logits, 0), sizes.single(samples)]), site.result.dtype)
