"""The messages of gRPC inference."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from opweave.graph.types import Array
from opweave_server.protocol.binary import read_binary, write_binary
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.json_tensors import read_json
from opweave_server.protocol.messages import Message, message_class, parameter_values
from opweave_server.protocol.outputs import presented
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Incoming, Signature
from opweave_server.protocol.wire_format import delimited_start

_Response = message_class("ModelInferResponse")
_ID, _RAW_OUTPUT = (_Response.DESCRIPTOR.fields_by_name[name].number for name in ("id", "raw_output_contents"))
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


def decode(request: Request, signature: Signature, message: Message) -> None:
    request.id = message.id
    if message.parameters:
        request.parameters = parameter_values(message.parameters)
    inputs = request.inputs = {}
    raw, used = message.raw_input_contents, 0
    for tensor in message.inputs:
        incoming = signature.incoming(tensor.name, tensor.datatype, tensor.shape[:])
        if tensor.parameters and (span := signature.regions.span(tensor.name, parameter_values(tensor.parameters))):
            array = read_binary(incoming, span.read())
        elif not raw:
            array = _read_contents(incoming, tensor.contents)
        elif tensor.contents.ListFields():
            raise incoming.error("has contents, which cannot be mixed with raw_input_contents")
        elif used == len(raw):
            raise incoming.error("has no entry in raw_input_contents")
        else:
            array = read_binary(incoming, raw[used])
            used += 1
        signature.add_input(inputs, incoming, array)
    if used < len(raw):
        raise BadRequest(f"the request has {len(raw)} raw_input_contents for {used} inputs")
    signature.check_together(inputs)
    wanted = [signature.wanted(output.name, parameter_values(output.parameters)) for output in message.outputs]
    request.wanted = wanted or signature.all_outputs()


def _read_contents(incoming: Incoming, contents: Message) -> Array:
    field = _CONTENTS.get(incoming.datatype)
    if field is None and incoming.size:
        raise incoming.error(f"is {incoming.datatype}, which only travels in raw_input_contents")
    for given, _ in contents.ListFields():
        if given.name != field:
            raise incoming.error(f"is {incoming.datatype}, so its values belong in {field}, not in {given.name}")
    values = getattr(contents, field)[:] if field else []
    incoming.check_count(len(values))
    if incoming.dtype.kind in "iu":
        # Narrow integers travel in 32 bits, so they need the same range check as in JSON.
        return read_json(incoming, values)
    return np.array(values, incoming.dtype).reshape(incoming.shape)


def encode(request: Request, signature: Signature, answers: Mapping[str, Array]) -> bytes:
    """A serialised ModelInferResponse.

    Protobuf reads joined messages as one, so the parts that seldom change are serialised once, and a tensor's bytes
    never pass through the library.
    """
    parts = [_model_fields(signature.name, signature.version)]
    for wanted in request.wanted:
        if (array := answers.get(wanted.tensor.name)) is None:
            continue
        datatype, array = presented(signature, wanted, array)
        data = write_binary(array)
        if wanted.span:
            where = _as_parameters(wanted.span.write(wanted.name, data))
            output = {"name": wanted.name, "datatype": datatype, "shape": array.shape, "parameters": where}
            # Clients find an output's bytes at its own index, so one in shared memory still has an entry.
            parts.append(_Response(outputs=[output], raw_output_contents=[b""]).SerializeToString())
        else:
            parts += _before_data(wanted.name, datatype, array.shape, len(data)), data
    if request.id:
        parts += delimited_start(_ID, len(given := request.id.encode())), given
    if request.response_parameters:
        parts.append(_Response(parameters=_as_parameters(request.response_parameters)).SerializeToString())
    return b"".join(parts)


@lru_cache(1024)
def _model_fields(name: str, version: str) -> bytes:
    return bytes(_Response(model_name=name, model_version=version).SerializeToString())


@lru_cache(4096)
def _before_data(name: str, datatype: str, shape: tuple[int, ...], size: int) -> bytes:
    output = _Response(outputs=[{"name": name, "datatype": datatype, "shape": shape}])
    return bytes(output.SerializeToString()) + delimited_start(_RAW_OUTPUT, size)


def _as_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: {_PARAMETER_FIELDS[type(value)]: value} for key, value in values.items()}
