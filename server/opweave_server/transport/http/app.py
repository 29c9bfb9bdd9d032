"""The FastAPI application: every route of the Open Inference Protocol, and its documentation."""

from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from opweave_server.api.service import Service
from opweave_server.api.ui import ui_routes
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.messages import to_json_form
from opweave_server.transport.http import schemas
from opweave_server.transport.http.admin_routes import repository_routes, settings_routes, shared_memory_routes
from opweave_server.transport.http.guard import KeyGuard, admin_guard
from opweave_server.transport.http.infer import HttpRequest, Options, refusal_reply
from opweave_server.transport.http.routing import Waiter, as_response, body_of, model_route
from opweave_server.transport.http.v1_routes import v1_routes

_NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}


def create_app(service: Service) -> FastAPI:
    app = FastAPIOffline(
        title="opweave",
        summary="The Open Inference Protocol, with Triton's extensions.",
        version=service.server_metadata()["version"],
        redoc_url=None,
        redirect_slashes=False,
        responses=schemas.ERRORS,
        # This only tells the API docs to ask for a key.
        dependencies=[Depends(HTTPBearer(auto_error=False))] if service.access.keys else None,
        # Swagger UI would otherwise show a badge from its makers' site.
        swagger_ui_parameters={"validatorUrl": None},
        telemetry=_NO_TELEMETRY,
    )
    app.include_router(_health_routes(service))
    for routes in _model_routes, v1_routes, ui_routes:
        app.include_router(routes(service))
    for routes in repository_routes, shared_memory_routes, settings_routes:
        app.include_router(routes(service), dependencies=[Depends(admin_guard(service))])
    app.add_middleware(KeyGuard, service)
    if origins := service.access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Inference-Header-Content-Length", "Retry-After"],
        )

    @app.get("/v2", tags=["Server"])
    async def server_metadata() -> Response:
        return JSONResponse(service.server_metadata())

    @app.get("/", include_in_schema=False)
    async def kserve_liveness() -> Response:
        return JSONResponse({"status": "alive"})

    # Clients read `error`, where FastAPI would write `detail`.
    @app.exception_handler(RequestError)
    async def refused(_: Request, refusal: RequestError) -> Response:
        return as_response(refusal_reply(refusal))

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    return app


def metrics_app(service: Service, *sources: Callable[[], bytes]) -> FastAPI:
    """The probes are here too, for a prober that has no certificate."""
    app = FastAPI(openapi_url=None, telemetry=_NO_TELEMETRY)
    app.include_router(_health_routes(service))

    # Asynchronous, so that it reads the counters on the event loop, which owns them.
    @app.get("/metrics")
    @app.get("/metrics/")
    async def metrics() -> Response:
        return Response(b"".join(source() for source in sources), media_type="text/plain; version=0.0.4")

    return app


def _health_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Server"])

    @router.get("/health/live")
    async def live() -> Response:
        return JSONResponse({"live": True, "ready": service.ready})

    @router.get("/health/ready")
    async def ready() -> Response:
        """200 once start-up has finished, and until the server drains."""
        return JSONResponse({"live": True, "ready": service.ready}, 200 if service.ready else 400)

    return router


def _model_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v2", tags=["Models"])

    @model_route(router, "POST", "/infer", openapi_extra=schemas.INFER)
    async def infer(request: Request, name: str, version: str = "") -> Response:
        """Run a model. Tensors may also follow the JSON as bytes; see Inference-Header-Content-Length."""
        waiter = Waiter(request)
        body = await body_of(request, service)
        return await waiter.infer(service, name, version, HttpRequest(body, Options.of(request.headers), waiter))

    @router.get("/models")
    async def model_names() -> Response:
        return JSONResponse({"models": list(service.repository.entries)})

    @router.get("/models/stats")
    async def all_statistics() -> Response:
        return JSONResponse(service.statistics("", ""))

    @model_route(router, "GET", "")
    async def model_metadata(name: str, version: str = "") -> Response:
        return JSONResponse(await service.model_metadata(name, version))

    @model_route(router, "GET", "/ready")
    async def model_ready(name: str, version: str = "") -> Response:
        reason = await service.readiness(name, version)
        body = {"name": name, "ready": reason is None}
        return JSONResponse(body if reason is None else body | {"error": reason}, 200 if reason is None else 400)

    @model_route(router, "GET", "/config")
    async def model_config(name: str, version: str = "") -> Response:
        return JSONResponse(to_json_form(await service.model_config(name, version)))

    @model_route(router, "GET", "/stats")
    async def model_statistics(name: str, version: str = "") -> Response:
        return JSONResponse(service.statistics(name, version))

    return router
