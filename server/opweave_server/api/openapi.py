"""The OpenAPI document, made from the table of routes, and the page at /docs that shows it."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from opweave_server.api import schemas
from opweave_server.api.calls import Call, Reply, json_reply
from opweave_server.api.openapi_examples import add_model_examples
from opweave_server.api.routes import Role, Route, RouteGroup
from opweave_server.protocol.errors import BadRequest, NotFound

_INTRODUCTION = "A body must fit the model that it goes to. [The page](ui) has a valid one for each model."
_FILES = {"swagger-ui.css": b"text/css", "swagger-ui-bundle.js": b"text/javascript", "favicon-32x32.png": b"image/png"}
# Addresses are relative, for a proxy that adds a prefix. With a validator, the page would call its makers' site.
_PAGE = b"""<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<title>opweave API</title>
<link rel="stylesheet" href="docs/swagger-ui.css">
<link rel="icon" href="docs/favicon-32x32.png">
<div id="api"></div>
<script src="docs/swagger-ui-bundle.js"></script>
<script>SwaggerUIBundle({url: "openapi.json", dom_id: "#api", deepLinking: true, validatorUrl: null});</script>
</html>
"""


def docs_routes(documented: Sequence[Route]) -> RouteGroup:
    routes = RouteGroup(None, Role.NONE)

    @routes.get("/openapi.json")
    async def document(call: Call) -> Reply:
        described = _document(documented, call.service.server_metadata()["version"])
        # The document needs no key, so a server that has keys names no model in it.
        if not call.has_keys:
            await add_model_examples(described["paths"], call.service.repository)
        return json_reply(described)

    @routes.get("/docs")
    async def page(call: Call) -> Reply:
        return Reply(200, b"content-type: text/html; charset=utf-8\r\n", _PAGE)

    @routes.get("/docs/{file}")
    async def static(call: Call) -> Reply:
        from swagger_ui_bundle import swagger_ui_path

        if (name := call.params["file"]) not in _FILES:
            raise NotFound("Not Found")
        return Reply(200, b"content-type: %s\r\n" % _FILES[name], (swagger_ui_path / name).read_bytes())

    return routes


def _document(routes: Sequence[Route], version: str) -> dict[str, Any]:
    paths = defaultdict[str, dict[str, Any]](dict)
    for route in routes:
        if route.tag:
            paths[route.path.replace(":path}", "}")][route.method.lower()] = _operation(route)
    return {
        "openapi": "3.0.3",
        "info": {"title": "opweave", "version": version, "description": _INTRODUCTION},
        "paths": paths,
        "components": {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route) -> dict[str, Any]:
    names = re.findall(r"\{(\w+)", route.path)
    error = schemas.json_content({}, route.errors(BadRequest("the cause"))[1])
    operation: dict[str, Any] = {
        "tags": [route.tag],
        "description": route.description,
        "parameters": [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names],
        # The empty alternative is for a server that has no keys.
        "security": [{"key": []}, {}] if route.role else [],
        "responses": {"200": {"description": "The answer."}},
        **(route.openapi or {}),
    }
    operation["responses"] = operation["responses"] | {"default": {"description": "An error.", **error}}
    return operation
