"""The bodies of HTTP inference: JSON, with binary tensors after it."""

import math
from collections.abc import Mapping
from typing import Any, cast

from numpy import ndarray

from opweave import Array
from opweave.kernels import HAS_C
from opweave_server.protocol import json_tensors
from opweave_server.protocol.binary import read_binary, write_binary
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.errors import BadRequest, encodable, shown
from opweave_server.protocol.json_text import parse
from opweave_server.protocol.layouts import Cut, Layout, cut_json, remember
from opweave_server.protocol.outputs import presented
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import Incoming, Signature

if HAS_C:
    from opweave.kernels._native import pack_numbers

_NO_PARAMETERS: Mapping[str, Any] = {}
_PACKED_FORMATS = {"FP32": b"f", "FP64": b"d", "INT64": b"q", "UINT64": b"Q"}
# What `cut_json` leaves in an outline. It gives up on a request with an escape in any string, so no string equals one.
_DATA_MARK, _ID_MARK = b"\0", b"\1"


def decode(request: Request, signature: Signature, body: bytes | memoryview, json_length: int | None) -> None:
    """`json_length` is the header Inference-Header-Content-Length."""
    if json_length == 0:
        return _decode_raw(request, signature, body)
    if json_length is None:
        json_length = len(body)
    elif json_length > len(body):
        raise BadRequest(f"Inference-Header-Content-Length is {json_length}, and the body has {len(body)} bytes")
    cut = cut_json(body[:json_length])
    # The tuple keeps these outlines apart from gRPC's.
    if cut and (layout := signature.layouts.get((cut[0],))) and _decode_by(layout, request, cut, body, json_length):
        return None
    described = _decode_in_full(request, signature, body, json_length)
    if cut and not layout:
        _remember(signature, cut[0], len(cut[2]), request, described)
    return None


def _decode_by(layout: Layout, request: Request, cut: Cut, body: bytes | memoryview, at: int) -> bool:
    """Returns False for data that is unusual or wrong, which the full decoder then reads or reports."""
    described, request.wanted, request.parameters, sizes = layout.inputs, layout.wanted, layout.parameters, layout.sizes
    _, request.id, texts = cut
    inputs = request.inputs = {}
    if sizes:
        if at + sum(sizes) != len(body):
            return False
        for incoming, size in zip(described, sizes, strict=True):
            inputs[incoming.tensor.name] = read_binary(incoming, memoryview(body)[at : (at := at + size)])
        return True
    for index, incoming in enumerate(described):
        raw = pack_numbers(texts[index], _PACKED_FORMATS[incoming.datatype])
        if raw is None or len(raw) != incoming.size * incoming.dtype.itemsize:
            return False
        inputs[incoming.tensor.name] = ndarray(incoming.shape, incoming.dtype, raw)
    return at == len(body)


def _remember(signature: Signature, outline: bytes, cuts: int, request: Request, described: list[Incoming]) -> None:
    """Keep a valid request's layout, if the parts that were cut out are exactly its id and its inputs' data."""
    if cuts and not all(incoming.datatype in _PACKED_FORMATS for incoming in described):
        return
    # With a text in place of each mark, the JSON parser shows where the marks stand.
    document = parse(outline.replace(_DATA_MARK, b'"\\u0000"').replace(_ID_MARK, b'"\\u0001"'))
    tensors = document["inputs"]
    if document.get("id") != ("\1" if _ID_MARK in outline else None):
        return
    sizes = [_parameters(tensor).get("binary_data_size") for tensor in tensors]
    if cuts == len(tensors) and all(tensor.get("data") == "\0" for tensor in tensors):
        remember(signature, (outline,), request, described)
    elif not cuts and None not in sizes:
        remember(signature, (outline,), request, described, cast(list[int], sizes))


def _decode_in_full(
    request: Request, signature: Signature, body: bytes | memoryview, json_length: int
) -> list[Incoming]:
    document = parse(body[:json_length], keeps_numbers=True)
    if type(document) is not dict or type(tensors := document.get("inputs")) is not list:
        raise BadRequest("the request must be a JSON object with a list of 'inputs'")
    # Before the inputs, so that the log has it even if they are wrong.
    if (given := document.get("id")) is not None:
        if not (isinstance(given, str) and given == encodable(given)):
            raise BadRequest(f"the request's id is {shown(given)}, not a string of Unicode text")
        request.id = given
    inputs = request.inputs = {}
    at, described = json_length, []
    for tensor in tensors:
        if type(tensor) is not dict:
            raise BadRequest(f"each input must be a JSON object, not {shown(tensor)}")
        incoming = signature.incoming(tensor.get("name"), tensor.get("datatype"), tensor.get("shape"))
        if "parameters" not in tensor and (data := tensor.get("data")) is not None:
            array = json_tensors.read_json(incoming, data)
        else:
            array, used = _read_input(signature, incoming, tensor, memoryview(body)[at:])
            at += used
        signature.add_input(inputs, incoming, array)
        described.append(incoming)
    if at != len(body):
        raise BadRequest(f"the body has {len(body) - at} bytes that no input's binary_data_size accounts for")
    signature.check_together(inputs)
    if len(document) == 1:
        request.wanted = signature.all_outputs()
    else:
        _decode_options(request, signature, document)
    return described


def _read_input(
    signature: Signature, incoming: Incoming, tensor: dict[str, Any], rest: memoryview
) -> tuple[Array, int]:
    """An input from wherever it is, and how many bytes of the body's binary part that took."""
    parameters = _parameters(tensor)
    data, size = tensor.get("data"), parameters.get("binary_data_size")
    span = signature.regions.span(incoming.tensor.name, parameters)
    if (data is not None) + (size is not None) + (span is not None) != 1:
        raise incoming.error(
            "needs either 'data' or one of the parameters 'binary_data_size' and 'shared_memory_region'"
        )
    if span:
        return read_binary(incoming, span.read()), 0
    if size is None:
        return json_tensors.read_json(incoming, data), 0
    if type(size) is not int or not 0 <= size <= len(rest):
        raise incoming.error(f"has binary_data_size {shown(size)}, and {len(rest)} bytes of the body are left")
    return read_binary(incoming, rest[:size]), size


def _decode_options(request: Request, signature: Signature, document: dict[str, Any]) -> None:
    request.parameters = _parameters(document)
    binary = request.parameters.get("binary_data_output", False)
    if not isinstance(binary, bool):
        raise BadRequest(f"the parameter binary_data_output is {shown(binary)}, not true or false")
    outputs = document.get("outputs") or []
    if type(outputs) is not list or any(type(output) is not dict for output in outputs):
        raise BadRequest("the request's 'outputs' must be a list of JSON objects")
    wanted = [signature.wanted(output.get("name"), _parameters(output), binary) for output in outputs]
    request.wanted = wanted or signature.all_outputs(binary)


def _parameters(owner: dict[str, Any]) -> Mapping[str, Any]:
    parameters = owner.get("parameters")
    if parameters is not None and type(parameters) is not dict:
        raise BadRequest(f"the parameters of {shown(owner.get('name', 'the request'))} must be a JSON object")
    return parameters or _NO_PARAMETERS


def _decode_raw(request: Request, signature: Signature, body: bytes | memoryview) -> None:
    """The body is the model's one input, and its shape follows from its size."""
    if len(signature.inputs) != 1:
        raise BadRequest(f"a raw request needs a model with one input, and '{signature.name}' has several")
    tensor = signature.inputs[0]
    shape = [1, *tensor.dims[1:]] if signature.batched else tensor.dims
    if shape.count(-1) > 1:
        raise BadRequest(f"input '{tensor.name}' has several free axes, so a raw request cannot give its shape")
    if tensor.datatype == "BYTES":
        count, body = 1, len(body).to_bytes(4, "little") + body
    else:
        count = len(body) // dtype_of(tensor.datatype).itemsize
    free = count // (abs(math.prod(shape)) or 1)
    incoming = signature.incoming(tensor.name, tensor.datatype, [free if size == -1 else size for size in shape])
    request.inputs, request.wanted = {tensor.name: read_binary(incoming, body)}, signature.all_outputs(binary=True)


def encode(request: Request, signature: Signature, answers: Mapping[str, Array]) -> list[bytes]:
    """The reply's JSON, and then its binary tensors."""
    parts, outputs = [b""], []
    for wanted in request.wanted:
        if (array := answers.get(wanted.tensor.name)) is None:
            continue
        datatype, array = presented(signature, wanted, array)
        output: dict[str, Any] = {"name": wanted.name, "datatype": datatype, "shape": array.shape}
        if wanted.span:
            output["parameters"] = wanted.span.write(wanted.name, write_binary(array))
        elif wanted.binary:
            parts.append(write_binary(array))
            output["parameters"] = {"binary_data_size": len(parts[-1])}
        else:
            output["data"] = json_tensors.flat_data(wanted.name, array)
        outputs.append(output)
    document: dict[str, Any] = {"model_name": signature.name, "model_version": signature.version, "outputs": outputs}
    if request.response_parameters:
        document["parameters"] = request.response_parameters
    parts[0] = json_tensors.dump(document if request.id is None else {"id": request.id, **document})
    return parts
