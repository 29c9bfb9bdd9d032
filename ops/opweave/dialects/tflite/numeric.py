"""TFLite's ops on bits, complex numbers and random numbers, which ONNX cannot say."""

import ctypes
from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np

from opweave.builder.binding import Group, Site
from opweave.builder.op import cast
from opweave.dialects.tflite.options import tflite
from opweave.families import numbers, sizes
from opweave.graph.ir import Kernel, Value
from opweave.graph.types import Array
from opweave.kernels.numeric import random


@tflite.lowering(quantized="stored", runs="numpy")
def BITCAST(x: Value, *, site: Site) -> Value:
    assert site.result.dtype is not None
    return numbers.bitcast(x, site.result.dtype)


tflite.lowering(name="RFFT2D", runs="numpy")(numbers.rfft2d)
tflite.lowering(name="REAL", runs="numpy")(numbers.real)
tflite.lowering(name="IMAG", runs="numpy")(numbers.imaginary)
tflite.lowering(name="COMPLEX_ABS", runs="numpy")(numbers.magnitude)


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
