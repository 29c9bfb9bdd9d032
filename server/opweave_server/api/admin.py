"""The routes and RPCs that change the server: the repository, shared memory, and the log and trace settings."""

import asyncio
from typing import Any

from opweave_server.api.calls import EMPTY, Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.rpcs import Fields, RpcGroup
from opweave_server.api.service import Service
from opweave_server.api.v2 import GRPC_SERVICE
from opweave_server.protocol.base64_text import decode_base64
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.messages import Message, parameter_values

_REPOSITORY = RouteGroup("Repository", Role.ADMIN)
_SHARED_MEMORY = RouteGroup("Shared memory", Role.ADMIN)
_CUDA = RouteGroup(None, Role.ADMIN)
_SETTINGS = RouteGroup("Settings", Role.ADMIN)
RPCS = RpcGroup(GRPC_SERVICE, Role.ADMIN)

# The repository


@_REPOSITORY.post("/v2/repository/index", role=Role.INFER, example={"ready": False})
async def index(call: Call) -> Reply:
    """Every model's state, with the reason if it is not ready."""
    return json_reply(await call.service.control.index(call.json().get("ready") is True))


@RPCS.add("RepositoryIndex", Role.INFER)
async def index_rpc(service: Service, request: Message) -> Fields:
    return {"models": await service.control.index(request.ready)}


@_REPOSITORY.post("/v2/repository/models/{name:path}/load", example={})
async def load(call: Call) -> Reply:
    """Load or reload a model. The parameters `config` and `file:PATH` (base64) replace what is on disk."""
    await call.service.load(call.params["name"], await asyncio.to_thread(_with_files_decoded, _parameters(call)))
    return EMPTY


def _with_files_decoded(parameters: dict[str, Any]) -> dict[str, Any]:
    return {
        key: decode_base64(value, f"the parameter {shown(key)}") if key.startswith("file:") else value
        for key, value in parameters.items()
    }


@RPCS.add("RepositoryModelLoad")
async def load_rpc(service: Service, request: Message) -> Fields:
    await service.load(request.model_name, parameter_values(request.parameters))
    return {}


@_REPOSITORY.post("/v2/repository/models/{name}/unload", example={"parameters": {"unload_dependents": False}})
async def unload(call: Call) -> Reply:
    await call.service.unload(call.params["name"], _parameters(call))
    return EMPTY


@RPCS.add("RepositoryModelUnload")
async def unload_rpc(service: Service, request: Message) -> Fields:
    await service.unload(request.model_name, parameter_values(request.parameters))
    return {}


def _parameters(call: Call) -> dict[str, Any]:
    parameters = call.json().get("parameters") or {}
    if not isinstance(parameters, dict):
        raise BadRequest("'parameters' must be a JSON object")
    return parameters


# System shared memory


@_SHARED_MEMORY.get("/v2/systemsharedmemory/status", "/v2/systemsharedmemory/region/{region}/status")
async def region_status(call: Call) -> Reply:
    return json_reply(call.service.regions.status(call.params.get("region", "")))


@RPCS.add("SystemSharedMemoryStatus")
async def region_status_rpc(service: Service, request: Message) -> Fields:
    return {"regions": {region["name"]: region for region in service.regions.status(request.name)}}


@_SHARED_MEMORY.post(
    "/v2/systemsharedmemory/region/{region}/register", example={"key": "/name", "offset": 0, "byte_size": 64}
)
async def register(call: Call) -> Reply:
    body = call.json()
    call.service.regions.register(call.params["region"], body.get("key"), body.get("offset", 0), body.get("byte_size"))
    return EMPTY


@RPCS.add("SystemSharedMemoryRegister")
async def register_rpc(service: Service, request: Message) -> Fields:
    service.regions.register(request.name, request.key, request.offset, request.byte_size)
    return {}


@_SHARED_MEMORY.post("/v2/systemsharedmemory/unregister", "/v2/systemsharedmemory/region/{region}/unregister")
async def unregister(call: Call) -> Reply:
    call.service.regions.unregister(call.params.get("region", ""))
    return EMPTY


@RPCS.add("SystemSharedMemoryUnregister")
async def unregister_rpc(service: Service, request: Message) -> Fields:
    service.regions.unregister(request.name)
    return {}


# CUDA shared memory. Clients clear both kinds of region before they start, so these answer as with no GPU.


@_CUDA.get("/v2/cudasharedmemory/status", "/v2/cudasharedmemory/region/{region}/status")
async def cuda_status(call: Call) -> Reply:
    return json_reply([])


@_CUDA.post("/v2/cudasharedmemory/unregister", "/v2/cudasharedmemory/region/{region}/unregister")
async def cuda_unregister(call: Call) -> Reply:
    return EMPTY


@RPCS.add("CudaSharedMemoryStatus")
@RPCS.add("CudaSharedMemoryUnregister")
async def no_cuda_regions_rpc(service: Service, request: Message) -> Fields:
    return {}


@_CUDA.post("/v2/cudasharedmemory/region/{region}/register")
@RPCS.add("CudaSharedMemoryRegister")
async def cuda_register(*_: object) -> Any:
    raise BadRequest("CUDA shared memory is not supported")


# Log and trace settings

_TRACE_PATHS = ("/v2/trace/setting", "/v2/models/{name}/trace/setting")


@_SETTINGS.get("/v2/logging")
async def log_settings(call: Call) -> Reply:
    return json_reply(call.service.log_settings({}))


@_SETTINGS.post("/v2/logging", example={"log_verbose_level": 1})
async def change_log_settings(call: Call) -> Reply:
    return json_reply(call.service.log_settings(call.json()))


@RPCS.add("LogSettings")
async def log_settings_rpc(service: Service, request: Message) -> Fields:
    fields = {bool: "bool_param", int: "uint32_param", str: "string_param"}
    settings = service.log_settings(parameter_values(request.settings))
    return {"settings": {key: {fields[type(value)]: value} for key, value in settings.items()}}


@_SETTINGS.get(*_TRACE_PATHS)
async def trace_settings(call: Call) -> Reply:
    return json_reply(call.service.trace_settings(call.params.get("name", ""), {}))


@_SETTINGS.post(*_TRACE_PATHS, example={"trace_level": ["TIMESTAMPS"], "trace_rate": "100"})
async def change_trace_settings(call: Call) -> Reply:
    return json_reply(call.service.trace_settings(call.params.get("name", ""), call.json()))


@RPCS.add("TraceSetting")
async def trace_settings_rpc(service: Service, request: Message) -> Fields:
    lists = {key: setting.value[:] for key, setting in request.settings.items()}
    changes = {key: (value if key == "trace_level" else value[0]) if value else None for key, value in lists.items()}
    settings = service.trace_settings(request.model_name, changes)
    return {"settings": {key: {"value": value if key == "trace_level" else [value]} for key, value in settings.items()}}


ROUTES = [*_REPOSITORY, *_SHARED_MEMORY, *_CUDA, *_SETTINGS]
