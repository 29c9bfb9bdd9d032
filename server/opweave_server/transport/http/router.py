"""Finds the route of a method and a path."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from urllib.parse import unquote

from opweave_server.api.calls import Call, Reply, plain_error
from opweave_server.api.routes import Role, Route
from opweave_server.protocol.errors import MethodNotAllowed, NotFound

_PLACEHOLDER = re.compile(r"\{(\w+)(:path)?\}")
_LONGEST_CACHED_PATH = 256


class Router:
    """Where several routes match, the one with the most fixed text wins, whatever their order in the table."""

    def __init__(self, routes: Iterable[Route]) -> None:
        ranked = sorted(routes, key=lambda route: (-len(_PLACEHOLDER.sub("", route.path)), ":path}" in route.path))
        self._routes = [(_pattern(route.path), route) for route in ranked]
        self._cached = lru_cache(4096)(self._search)

    def find(self, method: bytes, path: bytes) -> tuple[Route, Mapping[str, str]]:
        """The route and the values of its placeholders. If none matches, a route that answers 404 or 405."""
        return (self._cached if len(path) <= _LONGEST_CACHED_PATH else self._search)(method, path)

    def _search(self, method: bytes, path: bytes) -> tuple[Route, Mapping[str, str]]:
        # An escaped slash belongs to a name, so it stays escaped until the path has been matched.
        text = "/".join(unquote(part).replace("%", "%25").replace("/", "%2F") for part in path.split(b"/"))
        wanted, others = "GET" if method == b"HEAD" else method.decode(), []
        for pattern, route in self._routes:
            if match := pattern.fullmatch(text):
                if route.method == wanted:
                    return route, {name: unquote(value) for name, value in match.groupdict().items()}
                others.append(route)

        async def fail(call: Call) -> Reply:
            raise MethodNotAllowed({route.method for route in others}) if others else NotFound("Not Found")

        return Route(wanted, text, Role.INFER, handler=fail, errors=others[0].errors if others else plain_error), {}


def _pattern(path: str) -> re.Pattern[str]:
    fixed, placeholders = _PLACEHOLDER.split(path)[::3], _PLACEHOLDER.findall(path)
    groups = [f"(?P<{name}>{'.+' if spans else '[^/]+'})" for name, spans in placeholders]
    return re.compile("".join(re.escape(text) + group for text, group in zip(fixed, [*groups, ""], strict=True)), re.S)
