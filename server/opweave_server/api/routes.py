"""What a row of the table of HTTP routes is. The table itself is in table.py."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias, TypedDict, TypeVar, Unpack

from opweave_server.api.calls import Call, ErrorForm, HttpInference, Reply, plain_error
from opweave_server.api.schemas import json_content
from opweave_server.protocol.errors import Forbidden, NoKey, RequestError

Handler: TypeAlias = Callable[[Call], Awaitable[Reply]]
_Target = TypeVar("_Target", bound=Handler | type[HttpInference])


class Role(IntEnum):
    """What a caller's key allows. Each role includes the ones before it."""

    NONE = 0
    INFER = 1
    ADMIN = 2

    def denial(self, needed: "Role") -> RequestError | None:
        """The error for a caller of this role, if it is too low."""
        if self >= needed:
            return None
        return Forbidden("the request needs a key with the role admin") if self else NoKey()


@dataclass(frozen=True)
class Route:
    """One method on one path. It has either a codec or a handler."""

    method: str
    path: str
    """`{name}` stands for one segment, and `{name:path}` for one or more."""
    role: Role
    codec: type[HttpInference] | None = None
    """For a route that is exactly one inference. It takes the short path, which needs no asyncio task."""
    handler: Handler | None = None
    errors: ErrorForm = plain_error
    key_field: str | None = None
    """A form field that may hold the key, in place of the Authorization header."""
    infers: bool = False
    """Whether its failures count as inference requests in the metrics, even if they reach no model."""
    compresses: bool = False
    """Whether its replies follow Accept-Encoding. Most clients send that unasked, and compressing takes time."""
    tag: str | None = None
    """Its section of the OpenAPI page. None leaves it out."""
    description: str = ""
    openapi: Mapping[str, Any] | None = None
    """Further fields of its OpenAPI operation."""


class RouteOptions(TypedDict, total=False):
    """The fields of Route that a group, or one of its routes, may set."""

    errors: ErrorForm
    key_field: str
    infers: bool
    compresses: bool
    openapi: Mapping[str, Any]


class RouteGroup:
    """The routes of one API, which share a section of the OpenAPI page, an error form and a default role.

    `get` and `post` decorate an async handler, or a subclass of HttpInference. Its docstring goes on the page.
    """

    def __init__(self, tag: str | None, role: Role, **shared: Unpack[RouteOptions]) -> None:
        self._shared: dict[str, Any] = {"tag": tag, "role": role, **shared}
        self._routes: list[Route] = []

    def __iter__(self) -> Iterator[Route]:
        return iter(self._routes)

    def get(self, *paths: str, role: Role | None = None) -> Callable[[_Target], _Target]:
        """The route also answers HEAD."""
        return self._adder("GET", paths, role, {"infers": False})

    def post(
        self, *paths: str, role: Role | None = None, example: Any = None, **options: Unpack[RouteOptions]
    ) -> Callable[[_Target], _Target]:
        """`example` is a JSON body for the OpenAPI page. The option `openapi` describes any other body."""
        if example is not None:
            options["openapi"] = {"requestBody": json_content({"type": "object"}, example)}
        return self._adder("POST", paths, role, options)

    def _adder(
        self, method: str, paths: tuple[str, ...], role: Role | None, options: Mapping[str, Any]
    ) -> Callable[[_Target], _Target]:
        def add(target: _Target) -> _Target:
            fields = {**self._shared, **options, "description": target.__doc__ or ""}
            fields |= {"codec": target, "infers": True} if isinstance(target, type) else {"handler": target}
            fields |= {} if role is None else {"role": role}
            self._routes += [Route(method, path, **fields) for path in paths]
            return target

        return add
