"""The unary methods of inference.GRPCInferenceService. Each gives its response's fields."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from opweave_server.protocol.messages import Message
from opweave_server.service import Service

Fields: TypeAlias = dict[str, Any]
Method: TypeAlias = Callable[[Service, Message], Awaitable[Fields]]
METHODS: dict[str, Method] = {}


def method(function: Method) -> Method:
    METHODS[function.__name__.title().replace("_", "")] = function
    return function


@method
async def server_live(service: Service, request: Message) -> Fields:
    return {"live": True}


@method
async def server_ready(service: Service, request: Message) -> Fields:
    return {"ready": service.ready}


@method
async def server_metadata(service: Service, request: Message) -> Fields:
    return service.server_metadata()


@method
async def model_ready(service: Service, request: Message) -> Fields:
    return {"ready": service.why_not_ready(request.name, request.version) is None}


@method
async def model_metadata(service: Service, request: Message) -> Fields:
    metadata = await service.model_metadata(request.name, request.version)
    # The message has no parameters for a tensor, so they go in the model's properties.
    metadata["properties"] = {
        f"{tensor['name']}.{key}": json.dumps(value)
        for tensor in (*metadata["inputs"], *metadata["outputs"])
        for key, value in tensor.pop("parameters", {}).items()
    }
    return metadata


@method
async def model_config(service: Service, request: Message) -> Fields:
    return {"config": await service.model_config(request.name, request.version)}


@method
async def model_statistics(service: Service, request: Message) -> Fields:
    return service.statistics(request.name, request.version)


@method
async def repository_index(service: Service, request: Message) -> Fields:
    return {"models": service.index(request.ready)}
