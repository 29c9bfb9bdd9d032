"""The routes of the metrics port."""

import asyncio
from collections.abc import Awaitable, Callable

from opweave_server.api import health
from opweave_server.api.calls import Call, Reply
from opweave_server.api.routes import Role, Route, RouteGroup

_HEADERS = b"content-type: text/plain; version=0.0.4; charset=utf-8\r\n"


def metrics_routes(*sources: Callable[[], Awaitable[list[bytes]]]) -> list[Route]:
    """The health routes are here too, for a prober that has no certificate."""
    routes = RouteGroup(None, Role.NONE)

    @routes.get("/metrics", "/metrics/")
    async def metrics(call: Call) -> Reply:
        pieces = [piece for source in sources for piece in await source()]
        return Reply(200, _HEADERS, await asyncio.to_thread(b"".join, pieces))

    return [*routes, *health.ROUTES]
