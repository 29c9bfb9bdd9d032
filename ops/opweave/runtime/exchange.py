"""The tensors that onnxruntime's Python binding cannot exchange as they are: text, and types that NumPy lacks."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnxruntime as ort

from opweave.errors import InputError, ModelError
from opweave.graph.ir import Graph, Node
from opweave.graph.protos import ModelProto, node_proto
from opweave.graph.tensors import dtype_code, dtype_named, is_narrow, to_bytes
from opweave.graph.types import Array, DType, text_array

# A code point that Unicode reserves for a program's internal use.
_ESCAPE = "\U0010ffff"
_READ_STRINGS = {
    *("Cast", "CastLike", "Equal", "Unique", "RegexFullMatch", "TfIdfVectorizer"),
    *("StringConcat", "StringNormalizer", "StringSplit"),
}


def dtype_of(argument: Any) -> DType | None:
    """The dtype of a session's input or output. None for a sequence or a map."""
    if (tensor := re.fullmatch(r"(?:optional\()?(tensor\(\w+\))\)?", argument.type)) is None:
        return None
    try:
        return dtype_named(tensor[1])
    except ValueError:
        raise ModelError(f"a model's inputs and outputs cannot have the type {tensor[1]}") from None


def converter(argument: Any, escapes: bool) -> Callable[[Any], Any] | None:
    """What makes a value fit to be this input, if it needs that. `escapes` is what `only_moves_strings` said."""
    dtype = dtype_of(argument)
    if is_narrow(dtype):
        return _as_bits
    as_text = _escaped if escapes else partial(_as_text, argument.name)
    if dtype is not None and dtype.kind == "O":
        return as_text
    return partial(_as_texts, argument.name, as_text) if "seq(tensor(string))" in argument.type else None


def only_moves_strings(graph: Graph) -> bool:
    """Whether no node looks inside a string, so that any bytes, such as a JPEG, may pass as escaped text."""
    readers = (node for node in graph.walk() if node.domain or node.op in _READ_STRINGS)
    return not any(value and value.dtype == object for node in readers for value in node.inputs)


def _escaped(array: Array) -> Array:
    def escaped(item: str | bytes) -> str:
        with suppress(UnicodeDecodeError):
            if not (text := item if isinstance(item, str) else item.decode()).startswith(_ESCAPE):
                return text
        return _ESCAPE + (item.encode() if isinstance(item, str) else item).decode("latin-1")

    return np.array(list(map(escaped, array.flat)), object).reshape(array.shape)


def unescaped(result: Any) -> Any:
    """A tensor or a sequence of strings, with the bytes that were escaped on their way in."""
    if isinstance(result, list):
        return list(map(unescaped, result))
    if not any(item.startswith(_ESCAPE) for item in result.flat):
        return result
    items = [item[1:].encode("latin-1") if item.startswith(_ESCAPE) else item.encode() for item in result.flat]
    return text_array(items).reshape(result.shape)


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


def _as_texts(name: str, as_text: Callable[[Array], Array], sequence: Any) -> list[Array]:
    if not isinstance(sequence, list) or not all(isinstance(item, np.ndarray) for item in sequence):
        raise InputError(f"'{name}' is a sequence, which is given as a list of arrays")
    return list(map(as_text, sequence))
