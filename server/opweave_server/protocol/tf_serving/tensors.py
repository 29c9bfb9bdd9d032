"""TensorFlow's TensorProto, which holds its elements as raw bytes or in a list of their type."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol.binary import as_bytes, read_binary
from opweave_server.protocol.columns import shape_taken
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.json_tensors import read_json
from opweave_server.protocol.messages import POOL, Message
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Incoming, Signature

_TYPES = POOL.FindEnumTypeByName("opweave.graphdef.Type")
# By datatype: TensorFlow's name for it, and its list.
_FORMS = {
    **{name: (f"DT_{name}", "int_val") for name in ("INT8", "INT16", "INT32", "UINT8", "UINT16")},
    **{name: (f"DT_{name}", f"{name.lower()}_val") for name in ("BOOL", "INT64", "UINT32", "UINT64")},
    "FP16": ("DT_HALF", "half_val"),
    "BF16": ("DT_BFLOAT16", "half_val"),
    "FP32": ("DT_FLOAT", "float_val"),
    "FP64": ("DT_DOUBLE", "double_val"),
    "BYTES": ("DT_STRING", "string_val"),
}
TYPE_CODES: dict[str, int] = {datatype: _TYPES.values_by_name[name].number for datatype, (name, _) in _FORMS.items()}
_DATATYPES = {code: datatype for datatype, code in TYPE_CODES.items()}
_HAS_LENGTH = 2
MOST_REPEATED_BYTES = 64 << 20
"""The last element of a short list stands for all that follow it. This is how much one request may claim so."""


def type_name(code: int) -> str:
    return str(_TYPES.values_by_number[code].name if code in _TYPES.values_by_number else code)


def read_inputs(request: Request, signature: Signature, tensors: Mapping[str, Message]) -> None:
    request.inputs, repeated = {}, 0
    for name, tensor in tensors.items():
        info, datatype = signature.input(name), _DATATYPES.get(tensor.dtype)
        if not info.takes(datatype):
            wanted = _FORMS[info.datatype][0]
            raise BadRequest(f"input {shown(name)} is {type_name(tensor.dtype)}, and the model takes {wanted}")
        shape = shape_taken(request, signature, info, [dim.size for dim in tensor.tensor_shape.dim])
        incoming = signature.incoming(name, datatype, shape)
        if content := tensor.tensor_content:
            if datatype == "BYTES":
                raise incoming.error("is DT_STRING, so its values belong in string_val")
            array = read_binary(incoming, content)
        else:
            array = _listed(incoming, tensor)
            if missing := incoming.size - len(array):
                repeated += missing * (array.itemsize + (len(array[-1]) if datatype == "BYTES" else 0))
                if repeated > MOST_REPEATED_BYTES:
                    raise incoming.error(f"repeats its last value for more than {MOST_REPEATED_BYTES} bytes")
                array = np.pad(array, (0, missing), "edge")
        signature.add_input(request.inputs, incoming, array.reshape(incoming.shape))
    signature.check_together(request.inputs)


def _listed(incoming: Incoming, tensor: Message) -> Array:
    """The values that the tensor lists. No value at all stands for zeros."""
    field = _FORMS[incoming.datatype][1]
    if others := [each.name for each, _ in tensor.ListFields() if each.is_repeated and each.name != field]:
        raise incoming.error(f"is {type_name(tensor.dtype)}, so its values belong in {field}, not in {others[0]}")
    values = getattr(tensor, field)
    if len(values) > incoming.size:
        incoming.check_count(len(values))
    if not values:
        return np.full(min(incoming.size, 1), b"" if field == "string_val" else 0, incoming.dtype)
    if field == "half_val":
        return np.array(values).astype(np.uint16).view(incoming.dtype)
    if field == "int_val" and incoming.datatype != "INT32":
        # Narrow integers travel in 32 bits, so they need the same range check as in JSON.
        return read_json(replace(incoming, shape=(len(values),), size=len(values)), values[:])
    return np.array(values[:] if field == "string_val" else values, incoming.dtype)


def write_tensor(tensor: Message, datatype: str, array: Array) -> None:
    """Always as a list, since TF Serving's clients read `float_val` and its like directly."""
    tensor.dtype, field = TYPE_CODES[datatype], _FORMS[datatype][1]
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    if datatype in ("FP32", "FP64") and array.size:
        # On the wire, a list of floats is their bytes, as `tensor_content` is. Only the first byte, the tag, differs.
        raw = type(tensor)(tensor_content=array.tobytes()).SerializeToString()
        tensor.MergeFromString(bytes([tensor.DESCRIPTOR.fields_by_name[field].number << 3 | _HAS_LENGTH]) + raw[1:])
        return
    values: list[Any] = (array.view(np.uint16) if field == "half_val" else array).ravel().tolist()
    getattr(tensor, field).extend(map(as_bytes, values) if datatype == "BYTES" else values)
