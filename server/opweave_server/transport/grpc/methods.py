"""The unary methods of inference.GRPCInferenceService. Each gives its response's fields."""

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from opweave_server.api.service import NO_CUDA, Service
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.messages import Message, parameter_values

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
    return {"ready": await service.readiness(request.name, request.version) is None}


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
    return {"models": await service.control.index(request.ready)}


@method
async def repository_model_load(service: Service, request: Message) -> Fields:
    await service.load(request.model_name, parameter_values(request.parameters))
    return {}


@method
async def repository_model_unload(service: Service, request: Message) -> Fields:
    await service.unload(request.model_name, parameter_values(request.parameters))
    return {}


@method
async def system_shared_memory_status(service: Service, request: Message) -> Fields:
    return {"regions": {region["name"]: region for region in service.regions.status(request.name)}}


@method
async def system_shared_memory_register(service: Service, request: Message) -> Fields:
    service.regions.register(request.name, request.key, request.offset, request.byte_size)
    return {}


@method
async def system_shared_memory_unregister(service: Service, request: Message) -> Fields:
    service.regions.unregister(request.name)
    return {}


# Clients clear both kinds of region before they start, so these answer as a machine with no GPU does.
@method
async def cuda_shared_memory_status(service: Service, request: Message) -> Fields:
    return {}


METHODS["CudaSharedMemoryUnregister"] = cuda_shared_memory_status


@method
async def cuda_shared_memory_register(service: Service, request: Message) -> Fields:
    raise BadRequest(NO_CUDA)


@method
async def trace_setting(service: Service, request: Message) -> Fields:
    lists = {key: setting.value[:] for key, setting in request.settings.items()}
    changes = {key: (value if key == "trace_level" else value[0]) if value else None for key, value in lists.items()}
    settings = service.trace_settings(request.model_name, changes)
    return {"settings": {key: {"value": value if key == "trace_level" else [value]} for key, value in settings.items()}}


@method
async def log_settings(service: Service, request: Message) -> Fields:
    fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = service.log_settings(parameter_values(request.settings))
    return {"settings": {key: {fields[type(value)]: value} for key, value in settings.items()}}
