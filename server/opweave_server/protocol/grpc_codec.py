"""The messages of gRPC inference."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from opweave import Array
from opweave.graph import DType
from opweave_server.protocol.binary import read_binary, write_binary
from opweave_server.protocol.datatypes import datatype_of
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.json_tensors import misfit_error
from opweave_server.protocol.json_text import ELEMENTS_A_PIECE
from opweave_server.protocol.layouts import cut_message, remember
from opweave_server.protocol.messages import Message, message_class, parameter_values
from opweave_server.protocol.outputs import presented
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import MOST_AXES, Incoming, Signature
from opweave_server.protocol.typed_contents import parsed_pieces
from opweave_server.protocol.wire_format import delimited_start

_Request, _Response = message_class("ModelInferRequest"), message_class("ModelInferResponse")
_ID, _RAW_OUTPUT = (_Response.DESCRIPTOR.fields_by_name[name].number for name in ("id", "raw_output_contents"))
_PARAMETER_FIELDS = {bool: "bool_param", int: "int64_param", str: "string_param"}
_CONTENTS = {
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    **{datatype: f"{datatype.lower()}_contents" for datatype in ("BOOL", "INT64", "UINT64", "FP32", "FP64", "BYTES")},
}


@dataclass(slots=True)
class InferMessage:
    """A ModelInferRequest whose id and raw inputs are kept apart from its other fields."""

    model: tuple[str, str]
    fields: Message
    outline: bytes | None
    """The other fields as they came, if they could be cut apart."""
    id: str
    raw: Sequence[bytes]
    contents: Sequence[memoryview] = ()
    """Each input's typed contents, if a large request's were cut out of `fields` unparsed."""


def parse_by_outline(data: bytes) -> InferMessage | None:
    """None if the message has to be parsed whole."""
    if (cut := cut_message(data)) and (parsed := _parsed_outline(cut[0])):
        return InferMessage(parsed[0], parsed[1], cut[0], cut[1] or "", cut[2])
    return None


def from_whole(message: Message, contents: Sequence[memoryview] = ()) -> InferMessage:
    model = message.model_name, message.model_version
    return InferMessage(model, message, None, message.id, message.raw_input_contents, contents)


@lru_cache(256)
def _parsed_outline(outline: bytes) -> tuple[tuple[str, str], Message] | None:
    try:
        whole = from_whole(_Request.FromString(outline))
    except DecodeError:
        return None
    return whole.model, whole.fields


def decode(request: Request, signature: Signature, message: InferMessage) -> None:
    outline, request.id, raw = message.outline, message.id, message.raw
    inputs = request.inputs = {}
    if (layout := signature.layouts.get(outline)) and len(raw) == len(layout.inputs):
        request.wanted, request.parameters = layout.wanted, layout.parameters
        for index, incoming in enumerate(layout.inputs):
            inputs[incoming.tensor.name] = read_binary(incoming, raw[index])
        return
    fields, cut_out = message.fields, message.contents
    if fields.parameters:
        request.parameters = parameter_values(fields.parameters)
    from_raw: list[Incoming] = []
    for index, tensor in enumerate(fields.inputs):
        contents = parsed_pieces(cut_out[index]) if cut_out else [tensor.contents]
        incoming = signature.incoming(tensor.name, tensor.datatype, tensor.shape[: MOST_AXES + 1])
        if tensor.parameters and (span := signature.regions.span(tensor.name, parameter_values(tensor.parameters))):
            array = read_binary(incoming, span.read())
        elif not raw:
            array = _read_contents(incoming, contents, request.size)
        elif any(piece.ListFields() for piece in contents):
            raise incoming.error("has contents, which cannot be mixed with raw_input_contents")
        elif len(from_raw) == len(raw):
            raise incoming.error("has no entry in raw_input_contents")
        else:
            array = read_binary(incoming, raw[len(from_raw)])
            from_raw.append(incoming)
        signature.add_input(inputs, incoming, array)
    if len(from_raw) < len(raw):
        raise BadRequest(f"the request has {len(raw)} raw_input_contents for {len(from_raw)} inputs")
    signature.check_together(inputs)
    wanted = [signature.wanted(output.name, parameter_values(output.parameters)) for output in fields.outputs]
    request.wanted = wanted or signature.all_outputs()
    if outline and len(from_raw) == len(inputs):
        remember(signature, outline, request, from_raw)


def _read_contents(incoming: Incoming, contents: Iterable[Message], most_values: int) -> Array:
    field = _CONTENTS.get(incoming.datatype)
    if field is None and incoming.size:
        raise incoming.error(f"is {incoming.datatype}, which only travels in raw_input_contents")
    array, count = np.empty(min(incoming.size, most_values), incoming.dtype), 0
    for piece in contents:
        for given, values in piece.ListFields():
            if given.name != field:
                raise incoming.error(f"is {incoming.datatype}, so its values belong in {field}, not in {given.name}")
            if count + len(values) <= len(array):
                _fill(incoming, array, count, values)
            count += len(values)
    incoming.check_count(count)
    return array.reshape(incoming.shape)


def _fill(incoming: Incoming, array: Array, offset: int, values: Sequence[Any]) -> None:
    # A slice at a time, since each holds the interpreter's lock and makes a Python object of every value.
    for start in range(0, len(values), ELEMENTS_A_PIECE):
        piece = values[start : start + ELEMENTS_A_PIECE]
        try:
            array[offset + start :][: len(piece)] = piece
        except OverflowError:
            # Narrow integers travel in 32 bits.
            limits = np.iinfo(incoming.dtype)
            at, value = next((at, n) for at, n in enumerate(piece, offset + start) if not limits.min <= n <= limits.max)
            raise misfit_error(incoming.tensor, incoming.datatype, str(value), at) from None


def encode(request: Request, signature: Signature, answers: Mapping[str, Array]) -> bytes:
    """A serialised ModelInferResponse.

    Protobuf reads joined messages as one, so the parts that seldom change are serialised once, and a tensor's bytes
    never pass through the library.
    """
    parts = [_model_fields(signature.name, signature.version)]
    for wanted in request.wanted:
        if (array := answers.get(wanted.tensor.name)) is None:
            continue
        if not (wanted.classes or wanted.dequantize or wanted.span) and (
            start := _before_numbers(wanted.name, array.dtype, array.shape)
        ):
            parts += start, array.tobytes()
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


@lru_cache(4096)
def _before_numbers(name: str, dtype: DType, shape: tuple[int, ...]) -> bytes | None:
    """`_before_data` for the usual output, whose type and shape alone decide it. None for any other."""
    if dtype.hasobject or not (datatype := datatype_of(dtype)):
        return None
    return _before_data(name, datatype, shape, math.prod(shape) * dtype.itemsize)


def _as_parameters(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: {_PARAMETER_FIELDS[type(value)]: value} for key, value in values.items()}
