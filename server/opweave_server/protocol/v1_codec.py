"""The bodies of the v1 REST API, as TF Serving and KServe have it. Types and shapes come from the model."""

import base64
import json
from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np

from opweave import Array
from opweave_server.protocol import features, json_tensors
from opweave_server.protocol.base64_text import decode_base64
from opweave_server.protocol.binary import as_bytes
from opweave_server.protocol.columns import as_answered, shape_taken
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.json_text import ELEMENTS_A_PIECE, Numbers, Text, dump_array, opened, parse
from opweave_server.protocol.request import Request
from opweave_server.protocol.signature import MOST_AXES, Signature, TensorInfo


def decode(request: Request, signature: Signature, body: Text) -> bool:
    """Returns whether the request came as rows, and so must be answered in rows."""
    document = parse(body, keeps_numbers=True)
    if not isinstance(document, dict) or ("instances" in document) == ("inputs" in document):
        raise BadRequest("the request must be a JSON object with exactly one of 'instances' and 'inputs'")
    signature = request.choose(signature, document.get("signature_name"))
    in_rows = "instances" in document
    given = features.from_v1(signature.inputs, document["instances" if in_rows else "inputs"], in_rows)
    tensors = _columns(given) if in_rows else given
    if not _is_named(tensors):
        tensors = {signature.unnamed_input(_holds_strings(tensors)).name: tensors}
    request.inputs, request.wanted = {}, signature.all_outputs()
    for name, data in tensors.items():
        info = signature.input(name)
        if (array := _from_numbers(info, data)) is not None:
            shape = shape_taken(request, signature, info, list(array.shape))
            signature.add_input(request.inputs, signature.incoming(name, info.datatype, shape), array.reshape(shape))
            continue
        shape, values = _flattened(name, features.listed(info, data))
        shape = shape_taken(request, signature, info, shape)
        incoming = signature.incoming(name, info.datatype, shape)
        if info.datatype == "BYTES":
            array = np.array([read_string(name, value) for value in values], object).reshape(shape)
        else:
            array = json_tensors.read_json(incoming, values)
        signature.add_input(request.inputs, incoming, array)
    signature.check_together(request.inputs)
    return in_rows


def _from_numbers(info: TensorInfo, data: Any) -> Array | None:
    """The tensor, if it or each of its rows is a long array of numbers."""
    if type(data) is Numbers:
        return json_tensors.read_numbers(info, info.datatype, data)
    if type(data) is not list or not data or any(type(row) is not Numbers for row in data):
        return None
    rows = [array for row in data if (array := _from_numbers(info, row)) is not None]
    return np.stack(rows) if len(rows) == len(data) and len({row.shape for row in rows}) == 1 else None


def _is_named(value: Any) -> bool:
    return isinstance(value, dict) and list(value) != ["b64"]


def _holds_strings(data: Any) -> bool:
    while type(data) is list and data:
        data = data[0]
    return isinstance(data, str | dict)


def _columns(rows: Any) -> Any:
    if type(rows) is Numbers:
        return rows
    if not isinstance(rows, list) or not rows:
        raise BadRequest("'instances' must be a list with at least one row")
    if not _is_named(rows[0]):
        return rows
    if any(not _is_named(row) or row.keys() != rows[0].keys() for row in rows):
        raise BadRequest("all rows of 'instances' must name the same inputs")
    return {name: [row[name] for row in rows] for name in rows[0]}


def _flattened(name: str, data: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    values = [data]
    while (values := opened(values)) and type(values[0]) is list and len(shape) <= MOST_AXES:
        shape.append(len(values[0]))
        if any(type(value) is not list or len(value) != shape[-1] for value in values):
            raise BadRequest(f"input '{name}' has lists of different lengths on axis {len(shape) - 1}")
        values = list(chain.from_iterable(values))
    if len(values) > 1 and type(values[-1]) is list and len(shape) <= MOST_AXES:
        raise BadRequest(f"input '{name}' mixes lists and values on axis {len(shape) - 1}")
    return shape, values


def read_string(name: str, value: Any) -> bytes:
    if isinstance(value, dict) and "b64" in value:
        return decode_base64(value["b64"], f"a 'b64' of input '{name}'")
    try:
        return str.encode(value)
    except (UnicodeEncodeError, TypeError):
        raise BadRequest(f"""input '{name}' has {shown(value)}, which is neither text nor {{"b64": ...}}""") from None


def encode(request: Request, answers: Mapping[str, Array], in_rows: bool) -> bytes:
    arrays = {each.name: as_answered(request, answers[each.name]) for each in request.wanted if each.name in answers}
    if in_rows and len(arrays) > 1 and len({array.shape[:1] for array in arrays.values()} - {()}) != 1:
        raise BadRequest("the outputs differ in their first size, so they have no rows; send 'inputs' instead")
    if in_rows and (scalars := [name for name, array in arrays.items() if not array.ndim]):
        raise BadRequest(f"output '{scalars[0]}' is a scalar, so it has no rows; send 'inputs' instead")
    if sum([array.size for array in arrays.values()]) > ELEMENTS_A_PIECE:
        return _dump_large(arrays, in_rows)
    result: Any = {name: _nested(name, array) for name, array in arrays.items()}
    if len(result) == 1:
        (result,) = result.values()
    elif in_rows:
        result = [dict(zip(result, row, strict=True)) for row in zip(*result.values(), strict=True)]
    return _dump({"predictions" if in_rows else "outputs": result})


def _dump(value: Any) -> bytes:
    # Unlike orjson, this writes NaN and the infinities bare, as TF Serving does.
    return json.dumps(value, separators=(",", ":")).encode()


def _dump_large(arrays: Mapping[str, Array], in_rows: bool) -> bytes:
    """The same text as for a small answer, written a piece at a time."""

    def tensor(name: str, array: Array) -> bytes:
        return dump_array(array, lambda piece: _dump(_nested(name, piece)))

    def by_name(index: Any) -> bytes:
        return b"{%s}" % b",".join([_dump(name) + b":" + tensor(name, each[index]) for name, each in arrays.items()])

    name, first = next(iter(arrays.items()))
    if len(arrays) == 1:
        text = tensor(name, first)
    else:
        text = b"[%s]" % b",".join([by_name((row, ...)) for row in range(len(first))]) if in_rows else by_name(...)
    return b"".join((b'{"predictions":' if in_rows else b'{"outputs":', text, b"}"))


def _nested(name: str, array: Array) -> Any:
    if array.dtype == object and name.endswith("_bytes"):
        items = [{"b64": base64.b64encode(as_bytes(item)).decode()} for item in array.flat]
        return np.array(items, object).reshape(array.shape).tolist()
    data = json_tensors.json_data(name, array)
    return data.tolist() if isinstance(data, np.ndarray) else data
