"""The messages of gRPC inference."""

from collections.abc import Mapping

import numpy as np

from opweave.graph.types import Array
from opweave_server.protocol.binary import read_binary, write_binary
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.json_tensors import read_json
from opweave_server.protocol.messages import Message, message_class, parameter_values
from opweave_server.protocol.outputs import presented
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Incoming, Signature

_Response = message_class("ModelInferResponse")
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


def encode(request: Request, signature: Signature, answers: Mapping[str, Array]) -> Message:
    response = _Response(model_name=signature.name, model_version=signature.version, id=request.id)
    for wanted in request.wanted:
        if (array := answers.get(wanted.tensor.name)) is None:
            continue
        datatype, array = presented(signature, wanted, array)
        output, data = response.outputs.add(name=wanted.name, datatype=datatype, shape=array.shape), write_binary(array)
        if wanted.span:
            for key, value in wanted.span.write(wanted.name, data).items():
                setattr(output.parameters[key], _PARAMETER_FIELDS[type(value)], value)
        # Clients find an output's bytes at its own index, so one in shared memory still has an entry.
        response.raw_output_contents.append(b"" if wanted.span else data)
    for key, parameter in request.response_parameters.items():
        setattr(response.parameters[key], _PARAMETER_FIELDS[type(parameter)], parameter)
    return response
