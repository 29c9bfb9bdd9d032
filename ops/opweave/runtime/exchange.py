"""The tensors that onnxruntime's Python binding cannot exchange as they are: text, and types that NumPy lacks."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnxruntime as ort

from opweave.errors import InputError, ModelError
from opweave.graph.types import Array, DType
from opweave.runtime.outline import Outline

_FLOAT32_CODE, _INT_ATTRIBUTE = 1, 2


class _Narrow(NamedTuple):
    code: int
    ml_dtypes_name: str
    per_byte: int = 1


_NARROW = {
    "bfloat16": _Narrow(16, "bfloat16"),
    "float8e4m3fn": _Narrow(17, "float8_e4m3fn"),
    "float8e4m3fnuz": _Narrow(18, "float8_e4m3fnuz"),
    "float8e5m2": _Narrow(19, "float8_e5m2"),
    "float8e5m2fnuz": _Narrow(20, "float8_e5m2fnuz"),
    "uint4": _Narrow(21, "uint4", 2),
    "int4": _Narrow(22, "int4", 2),
    "float8e8m0": _Narrow(24, "float8_e8m0fnu"),
    "uint2": _Narrow(25, "uint2", 4),
    "int2": _Narrow(26, "int2", 4),
}
NARROW_CODES = frozenset(narrow.code for narrow in _NARROW.values())
NARROW_TYPES = frozenset(f"tensor({element})" for element in _NARROW)


def dtype_of(argument: Any) -> DType | None:
    """The dtype of a session's input or output. None for a sequence or a map."""
    if (element := _element(argument)) is None:
        return None
    name = _NARROW[element].ml_dtypes_name if element in _NARROW else element
    if name not in np.sctypeDict and name != "string":
        # Importing it teaches NumPy the names of its types.
        import ml_dtypes

        if not hasattr(ml_dtypes, name):
            raise ModelError(f"a model's inputs and outputs cannot have the type {name}")
    return np.dtype({"float": "float32", "string": "object"}.get(name, name))


def converter(argument: Any) -> Callable[[Any], Any] | None:
    """What makes a value fit to be this input, if it needs that."""
    element = _element(argument)
    if element in _NARROW:
        return partial(_as_bits, _NARROW[element])
    if element == "string":
        return partial(_as_text, argument.name)
    return partial(_as_texts, argument.name) if "seq(tensor(string))" in argument.type else None


def as_float32(name: str) -> str:
    return f"{name} as float32"


def add_float32_output(graph: Outline, name: str) -> None:
    """The binding gives float8e4m3fn as its bits, and refuses the other narrow types. float32 holds them all."""
    cast = graph.node.add(op_type="Cast", input=[name], output=[as_float32(name)])
    cast.attribute.add(name="to", type=_INT_ATTRIBUTE, i=_FLOAT32_CODE)
    graph.output.add(name=as_float32(name))


def _element(argument: Any) -> str | None:
    found = re.fullmatch(r"(?:optional\()?tensor\((\w+)\)+", argument.type)
    return found[1] if found else None


def _as_bits(narrow: _Narrow, array: Array) -> Any:
    bits = np.require(array, requirements="C").view(f"u{array.itemsize}")
    if narrow.per_byte > 1:
        # The binding takes the shape from the array, and reads packed elements from its start, the lowest bits first.
        width, packed = 8 // narrow.per_byte, np.zeros(bits.size, np.uint8)
        for place in range(narrow.per_byte):
            elements = bits.ravel()[place :: narrow.per_byte]
            packed[: elements.size] |= (elements & ((1 << width) - 1)) << (place * width)
        bits = packed.reshape(bits.shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, narrow.code)


def _as_text(name: str, array: Array) -> Array:
    # The binding would turn bytes into their repr, and read on past an element that fills an array of kind S.
    try:
        items = [item.decode() if isinstance(item, bytes) else item for item in array.flat]
    except UnicodeDecodeError as error:
        raise InputError(f"'{name}' holds bytes that are not UTF-8, and onnxruntime only takes text") from error
    return np.array(items, object).reshape(array.shape)


def _as_texts(name: str, sequence: Any) -> list[Array]:
    if not isinstance(sequence, list) or not all(isinstance(item, np.ndarray) for item in sequence):
        raise InputError(f"'{name}' is a sequence, which is given as a list of arrays")
    return [_as_text(name, array) for array in sequence]
