"""GraphDef's messages, as NumPy's and Python's values."""

import math
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf.message_factory import GetMessageClass

from opweave.descriptors import private_pool
from opweave.graph.limits import Claims
from opweave.graph.types import Array, DType, Shape, text_array

GraphMessage: Any = GetMessageClass(
    private_pool("opweave.formats.graphdef", "graphdef.desc").FindMessageTypeByName("opweave.graphdef.Graph")
)
RESOURCE = 20
# By code: the type, and the field that lists a tensor's elements.
_TYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    7: (object, "string_val"),
    8: (np.complex64, "scomplex_val"),
    9: (np.int64, "int64_val"),
    10: (bool, "bool_val"),
    14: (ml_dtypes.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    18: (np.complex128, "dcomplex_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}


def dtype_of(code: int) -> DType | None:
    return np.dtype(_TYPES[code][0]) if code in _TYPES else None


def shape_of(shape: Any) -> Shape | None:
    return None if shape.unknown_rank else tuple(dim.size if dim.size >= 0 else None for dim in shape.dim)


def array_of(tensor: Any, name: str, claims: Claims) -> Array:
    dtype, field = np.dtype(_TYPES[tensor.dtype][0]), _TYPES[tensor.dtype][1]
    shape, listed = [dim.size for dim in tensor.tensor_shape.dim], getattr(tensor, field)
    if content := tensor.tensor_content:
        return np.frombuffer(content, dtype).reshape(shape)
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {shape} is negative")
    if math.prod(shape) > len(listed):
        claims.unstored(name, shape)
    if dtype.hasobject:
        values = text_array(listed or [b""])
    elif field == "half_val":
        values = np.array(listed or [0]).astype(np.uint16).view(dtype)
    elif dtype.kind == "c":
        values = np.array(listed or [0, 0], np.finfo(dtype).dtype).view(dtype)
    else:
        values = np.array(listed or [0]).astype(dtype) if field == "int_val" else np.array(listed or [0], dtype)
    # The last element stands for all that follow it.
    count = math.prod(shape)
    return np.pad(values[:count], (0, max(count - len(values), 0)), "edge").reshape(shape)


def value_of(attribute: Any) -> Any:
    """An attribute that is not a function, or None for a kind that no op here reads."""
    match attribute.WhichOneof("value"):
        case "list":
            listed = attribute.list
            texts = [text.decode(errors="replace") for text in listed.s]
            return [*texts, *listed.i, *listed.f, *listed.b, *map(dtype_of, listed.type)]
        case "s":
            return attribute.s.decode(errors="replace")
        case "type":
            return dtype_of(attribute.type)
        case "shape":
            return shape_of(attribute.shape)
        case "i" | "f" | "b" as kind:
            return getattr(attribute, kind)
    return None
