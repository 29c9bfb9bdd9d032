"""Puts requests that the loaded models accept into the OpenAPI document."""

import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import numpy as np

from opweave_server.api import examples
from opweave_server.api.schemas import json_content
from opweave_server.backends.version import Version
from opweave_server.observe.turns import map_in_turns
from opweave_server.protocol.errors import encodable
from opweave_server.repository.repository import Repository
from opweave_server.tasks.pictures.task import PictureTask
from opweave_server.tasks.text.task import TextTask

_MOST_MODELS = 50
_INFER = "/v2/models/{name}/infer"


async def add_model_examples(paths: dict[str, Any], repository: Repository) -> None:
    """Each model gets an operation of its own, and the first fills in those that take any model."""
    highest = [version for entry in repository.entries.values() for version in [*entry.serving.values()][-1:]]
    versions = [version for version in highest[:_MOST_MODELS] if not version.pipeline.signature.decoupled]
    bodies = await map_in_turns(_body, versions)
    found = [(version.pipeline.signature, body) for version, body in zip(versions, bodies, strict=True) if body]
    for signature, body in found:
        own = _with_example(paths[_INFER]["post"], body, {}) | {"tags": ["Loaded models"], "parameters": []}
        paths[_INFER.format(name=quote(encodable(signature.name), safe=""))] = {"post": own}
    for signature, body in found[:1]:
        values = {"name": signature.name, "version": signature.version}
        for path, methods in paths.items():
            if "{name}" in path and path.endswith(("/infer", ":predict")):
                example = body if path.endswith("/infer") else _as_v1(body)
                methods["post"] = _with_example(methods["post"], example, values)


def _body(version: Version) -> dict[str, Any] | None:
    """A v2 request, unless it would be too long to read."""
    task, tensors = version.task, examples.example_tensors(version)
    if isinstance(task, TextTask | PictureTask) and task.unlisted_inputs:
        is_text = isinstance(task, TextTask)
        shape = [1, 2] if isinstance(task, TextTask) and task.needs_pairs else [1]
        data = [examples.TEXT if is_text else examples.example_picture()] * math.prod(shape)
        tensors = [{"name": task.unlisted_inputs[0].name, "datatype": "BYTES", "shape": shape, "data": data}]
    if not all("data" in tensor for tensor in tensors):
        return None
    in_sequences = version.config.has_sequences
    return {"inputs": tensors} | ({"parameters": examples.ONE_STEP_SEQUENCE} if in_sequences else {})


def _as_v1(body: Mapping[str, Any]) -> dict[str, Any]:
    return {"inputs": {each["name"]: np.reshape(each["data"], each["shape"]).tolist() for each in body["inputs"]}}


def _with_example(operation: dict[str, Any], body: Any, values: Mapping[str, str]) -> dict[str, Any]:
    schema = operation["requestBody"]["content"]["application/json"]["schema"]
    parameters = [each | {"example": values.get(each["name"], "")} for each in operation["parameters"]]
    return operation | {"requestBody": json_content(schema, body), "parameters": parameters}
