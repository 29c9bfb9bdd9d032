"""GraphDef's messages, as NumPy's and Python's values."""

import math
import re
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from google.protobuf import text_format
from google.protobuf.message import DecodeError

from opweave.descriptors import message_classes
from opweave.errors import ModelError, one_line
from opweave.graph.limits import Claims
from opweave.graph.types import Array, DType, Shape, text_array

_message = message_classes("opweave.formats.graphdef", "graphdef.desc", "opweave.graphdef")
GraphMessage: Any = _message("Graph")
NodeMessage: Any = _message("Node")
RESOURCE, UINT32 = 20, 22
# TensorFlow 1 gives a variable the code of its type plus this.
_REFERENCE = 100
# By code: the type, and the field that lists a tensor's elements. 11 to 13, 15 and 16 are quantised integers.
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
    11: (np.int8, "int_val"),
    12: (np.uint8, "int_val"),
    13: (np.int32, "int_val"),
    14: (ml_dtypes.bfloat16, "half_val"),
    15: (np.int16, "int_val"),
    16: (np.uint16, "int_val"),
    17: (np.uint16, "int_val"),
    18: (np.complex128, "dcomplex_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}


def parse_binary(file: Path, message_class: Any, kind: str) -> Any:
    try:
        return message_class.FromString(file.read_bytes())
    except DecodeError as error:
        raise ModelError(f"{file} is truncated or damaged, or is not {kind}") from error


def parse_text(file: Path, message_class: Any) -> Any:
    try:
        return text_format.Parse(file.read_text("utf-8-sig"), message_class(), allow_unknown_field=True)
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        # The parser quotes the whole line, which may hold a weight, between the place and the cause.
        cause = re.sub(r" : '.*?': (?=[A-Z])", ": ", one_line(error), count=1)
        raise ModelError(f"{file} is truncated or damaged: {cause[:200]}") from error


def dtype_of(code: int) -> DType | None:
    code -= _REFERENCE if code > _REFERENCE else 0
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


def attributes_of(node: Any) -> dict[str, Any]:
    """A node's attributes, less its functions and TensorFlow's own notes, whose names start with `_`."""
    values = {name: _value_of(given) for name, given in node.attr.items() if not name.startswith("_")}
    return {name: value for name, value in values.items() if value is not None}


def functions_of(node: Any) -> dict[str, str]:
    """The functions that a node calls, by attribute. Those in a list are numbered: `branches_0`, `branches_1`..."""
    functions = {}
    for name, given in node.attr.items():
        if given.HasField("func"):
            functions[name] = given.func.name
        functions |= {f"{name}_{index}": function.name for index, function in enumerate(given.list.func)}
    return {name: function for name, function in functions.items() if not name.startswith("_")}


def _value_of(attribute: Any) -> Any:
    """None for a kind that no op here reads."""
    match attribute.WhichOneof("value"):
        case "list":
            listed = attribute.list
            texts = [text.decode(errors="replace") for text in listed.s]
            return [*texts, *listed.i, *listed.f, *listed.b, *map(dtype_of, listed.type), *map(shape_of, listed.shape)]
        case "s":
            return attribute.s.decode(errors="replace")
        case "type":
            return dtype_of(attribute.type)
        case "shape":
            return shape_of(attribute.shape)
        case "i" | "f" | "b" as kind:
            return getattr(attribute, kind)
    return None


def tensor_name(name: str) -> str:
    """The shorter of the two names of a node's first output."""
    return name.removesuffix(":0")
