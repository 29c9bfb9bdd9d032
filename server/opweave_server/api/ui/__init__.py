"""The page at /ui: its files, and the two routes that it reads. Neither loads a model, nor counts as a use of one."""

from pathlib import Path
from typing import Any

from opweave_server.api.calls import JSON_HEADERS, Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.ui.views import model_details, model_row
from opweave_server.protocol.errors import NotFound, shown

ROUTES = RouteGroup(None, Role.INFER)
_STATIC = Path(__file__).with_name("static")
_TYPES = {".html": b"text/html", ".js": b"text/javascript", ".css": b"text/css", ".svg": b"image/svg+xml"}
_HEADERS = (
    b"content-security-policy: default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    b"require-trusted-types-for 'script'\r\n"
    b"x-content-type-options: nosniff\r\n"
    b"cache-control: no-store\r\n"
)


# The files are open to all, since they say nothing of this server until a key is typed into the page.
@ROUTES.get("/ui", "/ui/static/{name}", role=Role.NONE)
async def static(call: Call) -> Reply:
    for file in _STATIC.iterdir():
        if file.name == call.params.get("name", "index.html") and file.suffix in _TYPES:
            return Reply(
                200, _HEADERS + b"content-type: %s; charset=utf-8\r\n" % _TYPES[file.suffix], file.read_bytes()
            )
    raise NotFound("Not Found")


@ROUTES.get("/ui/", role=Role.NONE)
async def page_with_a_slash(call: Call) -> Reply:
    # Relative, like every address in the page, for a proxy that serves it under a prefix.
    return Reply(307, b"location: ../ui\r\n", b"")


@ROUTES.get("/ui/api/live")
async def live(call: Call) -> Reply:
    service = call.service
    models = [model_row(entry) for entry in service.repository.entries.values()]
    history = service.history.since(call.query.get("cursor", ""))
    return _json({"release": service.server_metadata()["version"], "ready": service.ready, "models": models, **history})


@ROUTES.get("/ui/api/model")
async def model(call: Call) -> Reply:
    name, entries = call.query.get("name", ""), call.service.repository.entries
    if name not in entries:
        raise NotFound(f"there is no model {shown(name)}")
    return _json(model_details(entries[name]))


def _json(document: dict[str, Any]) -> Reply:
    return json_reply(document)._replace(headers=_HEADERS + JSON_HEADERS)
