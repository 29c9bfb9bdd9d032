"""The page at /ui: its files, and the two routes that it reads. Neither loads a model, nor counts as a use of one."""

from pathlib import Path
from typing import Any

import orjson
from fastapi import APIRouter, Response
from fastapi.responses import RedirectResponse

from opweave_server.api.service import Service
from opweave_server.api.ui.views import model_details, model_row
from opweave_server.observe.history import History
from opweave_server.protocol.errors import NotFound, shown

_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_HEADERS = {"content-security-policy": _POLICY, "x-content-type-options": "nosniff", "cache-control": "no-store"}


def ui_routes(service: Service) -> APIRouter:
    router, repository = APIRouter(prefix="/ui", include_in_schema=False), service.repository
    history = History(repository.all_stats, repository.unrouted.total)
    release = service.server_metadata()["version"]

    @router.get("")
    async def page() -> Response:
        return await static("index.html")

    @router.get("/")
    async def page_with_a_slash() -> Response:
        # Relative, like every address in the page, for a proxy that serves it under a prefix.
        return RedirectResponse("../ui")

    @router.get("/static/{name}")
    async def static(name: str) -> Response:
        for file in _STATIC.iterdir():
            if file.name == name and file.suffix in _TYPES:
                return Response(file.read_bytes(), headers=_HEADERS, media_type=_TYPES[file.suffix])
        raise NotFound("Not Found")

    @router.get("/api/live")
    async def live(cursor: str = "") -> Response:
        models = [model_row(entry) for entry in repository.entries.values()]
        return _json({"release": release, "ready": service.ready, "models": models, **history.since(cursor)})

    @router.get("/api/model")
    async def model(name: str = "") -> Response:
        if name not in repository.entries:
            raise NotFound(f"there is no model {shown(name)}")
        return _json(model_details(repository.entries[name]))

    return router


def _json(document: dict[str, Any]) -> Response:
    return Response(orjson.dumps(document), headers=_HEADERS, media_type="application/json")
