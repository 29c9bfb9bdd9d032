"""A request line and its headers, worked out once. A client tends to repeat them, so a connection keeps its last."""

import re
from typing import NamedTuple
from urllib.parse import unquote

import httptools

from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.http.infer import Options

_SCHEME_AND_HOST = re.compile(rb"^https?://[^/?]*", re.IGNORECASE)
_INFER_URL = re.compile(rb"/v2/models/([^/?]+)(?:/versions/([^/?]+))?/infer(?:\?.*)?")
# Decompression and CORS are the application's.
_FOR_THE_LONG_PATH = frozenset({"content-encoding", "origin"})
_LEAST_READ_IN_PLACE = 1 << 17


class HeadersTooLarge(BadRequest):
    http_status = 431

    def __init__(self) -> None:
        super().__init__(f"the headers are larger than the limit of {MOST_HEADER_BYTES} bytes")


class Head(NamedTuple):
    method: bytes
    url: bytes
    target: bytes
    """The path and query, also of a whole URL such as proxies are sent."""
    raw_headers: dict[bytes, bytes]
    headers: dict[str, str]
    length: int
    route: tuple[str, str, Options] | None
    """The model, version and options of a request that takes the short path."""
    binary_lengths: tuple[int, int] | None
    """Of the body and of its JSON, if it takes the short path with enough binary data to be worth reading in place."""
    needs_attention: bool
    is_last: bool


def read_head(parser: httptools.HttpRequestParser, url: bytes, raw_headers: dict[bytes, bytes], limit: int) -> Head:
    method = parser.get_method()
    headers = {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in raw_headers.items()}
    coding = headers.get("transfer-encoding", "chunked")
    if coding.lower() != "chunked":
        # The parser takes `gzip, chunked`, and undoes only the chunks.
        raise BadRequest(f"Transfer-Encoding {shown(coding)} is not supported; compress with Content-Encoding")
    if len(url) + sum(map(len, [*raw_headers, *raw_headers.values()])) > MOST_HEADER_BYTES:
        raise HeadersTooLarge
    target = _SCHEME_AND_HOST.sub(b"", url)
    match = _INFER_URL.fullmatch(target) if method == b"POST" and _FOR_THE_LONG_PATH.isdisjoint(headers) else None
    route = (unquote(match[1]), unquote(match[2] or b""), Options.of(headers)) if match else None
    # The parser allows any number of leading zeros, and `int` does not.
    length = int(headers.get("content-length", "").lstrip("0") or 0)
    json_length = headers.get("inference-header-content-length", "")
    in_place = route and length > _LEAST_READ_IN_PLACE and re.fullmatch("[0-9]{1,9}", json_length)
    unusual = "expect" in headers or "upgrade" in headers or method == b"CONNECT" or length > limit
    # An HTTP/1.0 client only keeps a connection if the reply says so, and ours do not.
    is_last = not parser.should_keep_alive() or parser.get_http_version() == "1.0"
    return Head(
        method,
        url,
        target,
        dict(raw_headers),
        headers,
        length,
        route,
        (length, int(json_length)) if in_place else None,
        unusual,
        is_last,
    )
