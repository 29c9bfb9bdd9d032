"""The routes of the metrics port."""

from collections.abc import Callable

from opweave_server.api import health
from opweave_server.api.calls import Call, Reply
from opweave_server.api.routes import Role, Route, RouteGroup

_HEADERS = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"


def metrics_routes(*sources: Callable[[], bytes]) -> list[Route]:
    """The health routes are here too, for a prober that has no certificate."""
    routes = RouteGroup(None, Role.NONE)

    @routes.get("/metrics", "/metrics/")
    async def metrics(call: Call) -> Reply:
        return Reply(200, _HEADERS, b"".join(source() for source in sources))

    return [*routes, *health.ROUTES]
