"""ONNX's element types, and how it lays out the elements of a tensor."""

import math
from importlib import import_module
from typing import Any

import numpy as np

from opweave.graph.types import Array, DType

# In the order of their codes, from 1: each type's name in op schemas, and its name in NumPy or ml_dtypes.
_TYPES = """
    float:float32 uint8 int8 uint16 int16 int32 int64 string:object bool float16 double:float64 uint32 uint64
    complex64 complex128 bfloat16 float8e4m3fn:float8_e4m3fn float8e4m3fnuz:float8_e4m3fnuz float8e5m2:float8_e5m2
    float8e5m2fnuz:float8_e5m2fnuz uint4 int4 float4e2m1:float4_e2m1fn float8e8m0:float8_e8m0fnu uint2 int2
"""
_ONNX_NAMES = {code: names.partition(":")[0] for code, names in enumerate(_TYPES.split(), 1)}
_NUMPY_NAMES = {code: names.rpartition(":")[2] for code, names in enumerate(_TYPES.split(), 1)}
_CODES = {name: code for names in (_ONNX_NAMES, _NUMPY_NAMES) for code, name in names.items()}
_FIRST_NARROW_CODE = _CODES["bfloat16"]
_PER_BYTE = {"uint4": 2, "int4": 2, "float4_e2m1fn": 2, "uint2": 4, "int2": 4}
# A dtype works out its `name` each time, slowly enough to show in the load of a large graph.
_KNOWN_CODES = {np.dtype(_NUMPY_NAMES[code]): code for code in range(1, _FIRST_NARROW_CODE)}


def dtype_code(dtype: Any) -> int:
    dtype = np.dtype(dtype)
    code = _KNOWN_CODES.get(dtype) or _CODES.get("string" if dtype.kind in "SU" else dtype.name)
    if code is None:
        raise ValueError(f"ONNX has no type for {dtype}")
    return code


def dtype_of_code(code: int) -> DType:
    if code not in _NUMPY_NAMES:
        raise ValueError(f"the element type {code} is unknown")
    name = _NUMPY_NAMES[code]
    return np.dtype(name if code < _FIRST_NARROW_CODE else getattr(import_module("ml_dtypes"), name))


def type_name(dtype: DType) -> str:
    """A dtype as op schemas spell it, such as `tensor(float)`."""
    return f"tensor({_ONNX_NAMES[dtype_code(dtype)]})"


def dtype_named(name: str) -> DType:
    """The reverse of `type_name`."""
    if (code := _CODES.get(name.removeprefix("tensor(").removesuffix(")"))) is None:
        raise ValueError(f"the type {name} is unknown")
    return dtype_of_code(code)


def is_narrow(dtype: DType | None) -> bool:
    """Whether it is one of the types of 16 bits or fewer that NumPy only has through ml_dtypes."""
    return dtype is not None and dtype_code(dtype) >= _FIRST_NARROW_CODE


def stored_bytes(dtype: DType, shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) * dtype.itemsize // _PER_BYTE.get(dtype.name, 1))


def to_bytes(array: Array) -> Array:
    """The elements as a flat array of bytes. Those of 2 and 4 bits share a byte, the first in its lowest bits."""
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (count := _PER_BYTE.get(array.dtype.name)) is None:
        return content
    width, packed = 8 // count, np.zeros(-(-content.size // count), np.uint8)
    for place in range(count):
        elements = content[place::count]
        packed[: elements.size] |= (elements & ((1 << width) - 1)) << (place * width)
    return packed


def from_bytes(content: Array, dtype: DType, shape: tuple[int, ...]) -> Array:
    """The reverse of `to_bytes`. The result is a view of the bytes, unless elements share them."""
    if count := _PER_BYTE.get(dtype.name):
        shifts = np.arange(0, 8, 8 // count, dtype=np.uint8)
        content = (content[:, None] >> shifts).ravel()[: math.prod(shape)]
        content &= (1 << 8 // count) - 1
    return content.view(dtype).reshape(shape)
