"""A request line and its headers, worked out once. A client tends to repeat them, so a connection keeps its last."""

import re
from typing import NamedTuple
from urllib.parse import unquote

import httptools

from opweave_server.http.infer import Options

_INFER_URL = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer(?:\?.*)?")
# Decompression and CORS are the application's.
_FOR_THE_LONG_PATH = frozenset({"content-encoding", "origin"})
_LEAST_READ_IN_PLACE = 1 << 17


class Head(NamedTuple):
    method: bytes
    url: bytes
    raw_headers: dict[bytes, bytes]
    headers: dict[str, str]
    route: tuple[str, str, Options] | None
    """The model, version and options of a request that takes the short path."""
    binary_lengths: tuple[int, int] | None
    """Of the body and of its JSON, if it takes the short path with enough binary data to be worth reading in place."""
    needs_attention: bool
    is_last: bool


def read_head(parser: httptools.HttpRequestParser, url: bytes, raw_headers: dict[bytes, bytes], limit: int) -> Head:
    method = parser.get_method()
    headers = {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in raw_headers.items()}
    match = _INFER_URL.fullmatch(url) if method == b"POST" and _FOR_THE_LONG_PATH.isdisjoint(headers) else None
    route = (unquote(match[1]), unquote(match[2] or b""), Options.of(headers)) if match else None
    length, json_length = int(headers.get("content-length", 0)), headers.get("inference-header-content-length", "")
    in_place = route and length > _LEAST_READ_IN_PLACE and re.fullmatch("[0-9]{1,9}", json_length)
    unusual = "expect" in headers or "upgrade" in headers or length > limit
    # An HTTP/1.0 client only keeps a connection if the reply says so, and ours do not.
    is_last = not parser.should_keep_alive() or parser.get_http_version() == "1.0"
    return Head(
        method,
        url,
        dict(raw_headers),
        headers,
        route,
        (length, int(json_length)) if in_place else None,
        unusual,
        is_last,
    )
