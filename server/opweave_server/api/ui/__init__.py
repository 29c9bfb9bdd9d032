"""The page at /ui: its files, and the routes that it reads. None loads a model, or counts as a use of one."""

import asyncio
from pathlib import Path
from typing import Any

from opweave_server.api.calls import JSON_HEADERS, Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.ui.details import model_details
from opweave_server.api.ui.live import live_view
from opweave_server.api.ui.preview import preview_png
from opweave_server.protocol.errors import BadRequest, NotFound, shown
from opweave_server.tasks.pictures.task import PictureTask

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


@ROUTES.get("/ui/access", role=Role.NONE)
async def access(call: Call) -> Reply:
    """Lets the page ask for a key without first being refused, which would count as a denied request."""
    return _json({"needs_key": call.has_keys})


# These are POSTs because browsers then send Origin, by which a server without keys tells who is an admin.
@ROUTES.post("/ui/api/live")
async def live(call: Call) -> Reply:
    return _json(await live_view(call.service, call.query.get("name"), call.query.get("filter", ""), call.is_admin))


@ROUTES.post("/ui/api/model")
async def model(call: Call) -> Reply:
    name, entries = call.query.get("name", ""), call.service.repository.entries
    if name not in entries:
        raise NotFound(f"there is no model {shown(name)}")
    return _json(await model_details(entries[name], call.is_admin))


@ROUTES.post("/ui/api/preview")
async def preview(call: Call) -> Reply:
    """The picture in the body, as the model gets it at one input, or else at its first."""
    repository, query = call.service.repository, call.query
    task = repository.find(query.get("name", ""), query.get("version", "")).task
    if not isinstance(task, PictureTask):
        raise BadRequest("the model takes no pictures")
    image = next((each for each in task.images if each.spec.name == query.get("input")), task.images[0])

    def attempt() -> bytes | Exception:
        try:
            return preview_png(image, call.body, task.memory)
        except Exception as error:
            return error

    # The compute threads bound how many pictures are decoded at once.
    outcomes = asyncio.Queue[bytes | Exception]()
    repository.resources.workers.run(attempt, outcomes.put_nowait)
    if isinstance(png := await outcomes.get(), Exception):
        raise png
    return Reply(200, _HEADERS + b"content-type: image/png\r\n", png)


def _json(document: dict[str, Any]) -> Reply:
    return Reply(200, _HEADERS + JSON_HEADERS, json_reply(document).body)
