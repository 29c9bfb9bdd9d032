"""The routes that change the server: the repository, shared memory, and the log and trace settings."""

import base64
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from opweave_server.api.service import NO_CUDA, Service
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.transport.http.routing import json_object
from opweave_server.transport.http.schemas import request_body


def repository_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2/repository", tags=["Repository"])

    async def parameters_of(request: Request) -> dict[str, Any]:
        parameters = (await json_object(request, service)).get("parameters") or {}
        if not isinstance(parameters, dict):
            raise BadRequest("'parameters' must be a JSON object")
        return parameters

    @router.post("/index", openapi_extra=request_body({"ready": False}))
    async def index(request: Request) -> Response:
        """Every model's state, with the reason if it is not ready."""
        return JSONResponse(await service.control.index((await json_object(request, service)).get("ready") is True))

    @router.post("/models/{name:path}/load", openapi_extra=request_body({}))
    async def load(request: Request, name: str) -> Response:
        """Load or reload a model. The parameters `config` and `file:PATH` (base64) replace what is on disk."""
        parameters = await parameters_of(request)
        await service.load(
            name, {key: _file(key, v) if key.startswith("file:") else v for key, v in parameters.items()}
        )
        return Response()

    @router.post("/models/{name}/unload", openapi_extra=request_body({"parameters": {"unload_dependents": False}}))
    async def unload(request: Request, name: str) -> Response:
        await service.unload(name, await parameters_of(request))
        return Response()

    return router


def _file(key: str, content: Any) -> bytes:
    try:
        return base64.b64decode("".join(str.split(content)), validate=True)
    except (ValueError, TypeError):
        raise BadRequest(f"the parameter {shown(key)} is not base64") from None


def shared_memory_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Shared memory"])

    @router.get("/systemsharedmemory/status")
    @router.get("/systemsharedmemory/region/{region}/status")
    async def status(region: str = "") -> Response:
        return JSONResponse(service.regions.status(region))

    example = {"key": "/name", "offset": 0, "byte_size": 64}

    @router.post("/systemsharedmemory/region/{region}/register", openapi_extra=request_body(example))
    async def register(request: Request, region: str) -> Response:
        body = await json_object(request, service)
        service.regions.register(region, body.get("key"), body.get("offset", 0), body.get("byte_size"))
        return Response()

    @router.post("/systemsharedmemory/unregister")
    @router.post("/systemsharedmemory/region/{region}/unregister")
    async def unregister(region: str = "") -> Response:
        service.regions.unregister(region)
        return Response()

    # Clients clear both kinds of region before they start, so these answer as a machine with no GPU does.
    @router.get("/cudasharedmemory/status", include_in_schema=False)
    @router.get("/cudasharedmemory/region/{region}/status", include_in_schema=False)
    async def cuda_status() -> Response:
        return JSONResponse([])

    @router.post("/cudasharedmemory/unregister", include_in_schema=False)
    @router.post("/cudasharedmemory/region/{region}/unregister", include_in_schema=False)
    async def cuda_unregister() -> Response:
        return Response()

    @router.post("/cudasharedmemory/region/{region}/register", include_in_schema=False)
    async def cuda_register() -> Response:
        raise BadRequest(NO_CUDA)

    return router


def settings_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Settings"])

    @router.get("/logging")
    async def log_settings() -> Response:
        return JSONResponse(service.log_settings({}))

    @router.post("/logging", openapi_extra=request_body({"log_verbose_level": 1}))
    async def change_log_settings(request: Request) -> Response:
        return JSONResponse(service.log_settings(await json_object(request, service)))

    @router.get("/trace/setting")
    @router.get("/models/{name}/trace/setting")
    async def trace_settings(name: str = "") -> Response:
        return JSONResponse(service.trace_settings(name, {}))

    example = request_body({"trace_level": ["TIMESTAMPS"], "trace_rate": "100"})

    @router.post("/trace/setting", openapi_extra=example)
    @router.post("/models/{name}/trace/setting", openapi_extra=example)
    async def change_trace_settings(request: Request, name: str = "") -> Response:
        return JSONResponse(service.trace_settings(name, await json_object(request, service)))

    return router
