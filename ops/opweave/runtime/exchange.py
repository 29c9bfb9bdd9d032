"""The tensors that onnxruntime's Python binding cannot exchange as they are: text, and types that NumPy lacks."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from opweave.errors import InputError, ModelError
from opweave.graph.ir import Node
from opweave.graph.protos import ModelProto, node_proto
from opweave.graph.tensors import dtype_code, dtype_named, is_narrow, to_bytes
from opweave.graph.types import Array, DType


def dtype_of(argument: Any) -> DType | None:
    """The dtype of a session's input or output. None for a sequence or a map."""
    if (tensor := re.fullmatch(r"(?:optional\()?(tensor\(\w+\))\)?", argument.type)) is None:
        return None
    try:
        return dtype_named(tensor[1])
    except ValueError:
        raise ModelError(f"a model's inputs and outputs cannot have the type {tensor[1]}") from None


def converter(argument: Any) -> Callable[[Any], Any] | None:
    """What makes a value fit to be this input, if it needs that."""
    dtype = dtype_of(argument)
    if is_narrow(dtype):
        return _as_bits
    if dtype is not None and dtype.kind == "O":
        return partial(_as_text, argument.name)
    return partial(_as_texts, argument.name) if "seq(tensor(string))" in argument.type else None


def as_float32(name: str) -> str:
    return f"{name} as float32"


def float32_outputs(names: Sequence[str]) -> bytes:
    """Bytes that, appended to a serialised model, add a float32 copy of each of these outputs.

    The binding gives float8e4m3fn as its bits, and refuses the other narrow types. float32 holds them all.
    """
    addition, cast = ModelProto(), Node("", "Cast", [], [], {"to": dtype_code(np.float32)})
    for name in names:
        addition.graph.node.append(node_proto(cast, [name], [as_float32(name)]))
        addition.graph.output.add(name=as_float32(name))
    return bytes(addition.SerializeToString())


def _as_bits(array: Array) -> Any:
    bits = to_bytes(array)
    # The binding takes the shape from the array, and reads elements that share bytes from its start.
    if bits.size < array.size:
        bits = np.pad(bits, (0, array.size - bits.size))
    bits = bits.view(f"u{array.itemsize}").reshape(array.shape)
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, dtype_code(array.dtype))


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
