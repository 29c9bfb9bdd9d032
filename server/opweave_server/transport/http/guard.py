"""Which role each route needs. The connection has already worked out the caller's."""

import ipaddress
import re
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from fastapi import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from opweave_server.api.service import Service
from opweave_server.protocol.access import Role
from opweave_server.protocol.errors import Forbidden, NoKey
from opweave_server.transport.http.infer import refusal_reply
from opweave_server.transport.http.routing import as_response

# Probes, and pages that say nothing of this server until a key is typed into them.
_OPEN = re.compile(
    r"/|/v2/health/(live|ready)|/ui/?|/docs(/oauth2-redirect)?|/openapi\.json|/(ui/static|static-offline-docs)/.*"
)
_READ_ONLY = "/v2/repository/index"


class KeyGuard:
    """It lies around the whole application, so a new route needs a key unless it is listed here."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["state"]["role"] or (scope["method"] in ("GET", "HEAD") and _OPEN.fullmatch(scope["path"])):
            await self._app(scope, receive, send)
        else:
            await as_response(refusal_reply(self._service.count(NoKey())))(scope, receive, send)


def admin_guard(service: Service) -> Callable[[Request], Awaitable[None]]:
    async def check(request: Request) -> None:
        if request.scope["path"] == _READ_ONLY:
            return
        if refusal := request.state.role.refusal(Role.ADMIN):
            raise service.count(refusal)
        if not service.access.keys and _is_from_foreign_page(request):
            raise service.count(Forbidden("a web page can only change a server that has keys; see --api-keys"))

    return check


def _is_from_foreign_page(request: Request) -> bool:
    """Browsers send Origin with every POST. A page's own host name may have been pointed at us, so no name counts."""
    origin = request.headers.get("origin")
    if origin is None:
        return request.headers.get("sec-fetch-site") in ("cross-site", "same-site")
    try:
        page = urlsplit(origin)
        if page.hostname != "localhost":
            ipaddress.ip_address(page.hostname or "")
    except ValueError:
        return True
    return page.netloc != request.headers.get("host")
