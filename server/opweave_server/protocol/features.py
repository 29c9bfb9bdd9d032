"""JSON for an input whose features have names, as a tree model's do: rows may be objects, and null is missing."""

import math
from collections.abc import Sequence
from typing import Any

from opweave.errors import InputError
from opweave.model import rows_by_name
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.json_text import opened
from opweave_server.protocol.signature import TensorInfo


def listed(info: TensorInfo, rows: Any) -> Any:
    """The rows as lists, if they are objects."""
    if not (info.labels and type(rows) is list and rows and type(rows[0]) is dict):
        return rows
    try:
        return rows_by_name(info.name, info.labels, rows)
    except InputError as error:
        raise BadRequest(str(error)) from None


def with_missing(info: TensorInfo, values: list[Any]) -> list[Any]:
    return [math.nan if value is None else value for value in values] if info.labels else values


def from_v1(inputs: Sequence[TensorInfo], data: Any, in_rows: bool) -> Any:
    """v1 keys an object by inputs. Where the keys are features instead, this gives the one input's rows as lists."""
    if len(inputs) != 1 or not (info := inputs[0]).labels:
        return data
    first = data[0] if type(data) is list and data else data
    if type(first) is not dict or (first.keys() == {info.name} != set(info.labels)):
        return data
    if type(data) is dict and not in_rows:
        data = dict(zip(data, opened([*data.values()]), strict=True))
        if any(type(column) is not list for column in data.values()) or len({*map(len, data.values())}) != 1:
            raise BadRequest("each feature in 'inputs' must be a list, with an entry for each row")
        data = [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
    return listed(info, data)
