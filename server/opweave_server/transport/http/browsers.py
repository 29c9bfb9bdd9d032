"""What pages in a web browser may do: CORS, and the guard of the admin routes on a server that has no keys."""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

from opweave_server.api.calls import Reply, error_reply, plain_error
from opweave_server.protocol.errors import BadRequest, shown

_METHODS = ("GET", "HEAD", "POST")


def cors_headers(headers: Mapping[str, str], origins: Collection[str]) -> bytes:
    """The lines that let a page read the reply, if its origin is listed."""
    if (origin := headers.get("origin")) is None or origin not in origins:
        return b""
    return (
        b"access-control-allow-origin: %s\r\nvary: Origin\r\n"
        b"access-control-expose-headers: Inference-Header-Content-Length, Retry-After\r\n" % origin.encode("latin-1")
    )


def preflight_reply(headers: Mapping[str, str], origins: Collection[str]) -> Reply | None:
    """The answer to an OPTIONS request, if it is a browser's question before a call. It comes without a key."""
    origin, method = headers.get("origin"), headers.get("access-control-request-method")
    if origin is None or method is None:
        return None
    if origin not in origins or method not in _METHODS:
        return error_reply(BadRequest(f"{shown(origin)} may not send {shown(method)}; see --cors-origin"), plain_error)
    lines = f"access-control-allow-methods: {', '.join(_METHODS)}\r\naccess-control-max-age: 600\r\n"
    if asked := headers.get("access-control-request-headers"):
        lines += f"access-control-allow-headers: {asked}\r\n"
    return Reply(200, lines.encode("latin-1"), b"")


def is_from_foreign_page(headers: Mapping[str, str]) -> bool:
    """Browsers send Origin with every POST. A host name never counts as ours, since anyone can point one at us."""
    origin = headers.get("origin")
    if origin is None:
        return headers.get("sec-fetch-site") in ("cross-site", "same-site")
    try:
        page = urlsplit(origin)
        if page.hostname != "localhost":
            ipaddress.ip_address(page.hostname or "")
    except ValueError:
        return True
    return page.netloc != headers.get("host")
