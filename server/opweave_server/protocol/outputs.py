"""An answer in the form that a request asked for: as it is, dequantised, or as its best classes."""

import numpy as np

from opweave import Array
from opweave.graph import Quantization
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.signature import RequestedOutput, Signature


def presented(signature: Signature, wanted: RequestedOutput, array: Array) -> tuple[str, Array]:
    """The datatype and the tensor to send."""
    # A Python model may answer with another type than its config says.
    datatype, quantization = datatype_of(array.dtype) or wanted.tensor.datatype, wanted.tensor.quantization
    if wanted.dequantize and quantization:
        datatype, array = "FP32", dequantized(array, quantization)
    if wanted.classes:
        return "BYTES", _best_classes(array, wanted, per_row=signature.batched and array.ndim > 0)
    return datatype, array


def dequantized(array: Array, quantization: Quantization) -> Array:
    return np.asarray((array.astype(np.int64) - quantization.zero_point) * quantization.scale, np.float32)


def _best_classes(array: Array, wanted: RequestedOutput, per_row: bool) -> Array:
    """`value:index` or `value:index:label`, highest first and ties in order."""
    rows = array.reshape(len(array), int(np.prod(array.shape[1:]))) if per_row else array.reshape(1, -1)
    integers = array.dtype.kind in "iu"
    if not integers:
        rows = rows.astype(np.float64)
    # Negating would overflow the lowest integer and wrap unsigned ones.
    best = np.argsort(~rows if integers else -rows, axis=1, kind="stable")[:, : wanted.classes]
    labels, texts, form = wanted.tensor.labels, np.empty(best.size, object), "d" if integers else "f"
    values, indexes = np.take_along_axis(rows, best, axis=1).ravel(), best.ravel()
    for at in range(best.size):
        index = indexes.item(at)
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        texts[at] = f"{values.item(at):{form}}:{index}{label}".encode()
    return texts.reshape(best.shape) if per_row else texts
