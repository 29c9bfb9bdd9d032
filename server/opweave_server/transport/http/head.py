"""A request line and its headers, worked out once. A client tends to repeat them, so a connection keeps its last."""

import re
from dataclasses import dataclass

import httptools

from opweave_server.api.calls import HttpInference, Reply, Target
from opweave_server.api.routes import Role, Route
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.request import MOST_HEADER_BYTES
from opweave_server.transport.http.browsers import cors_headers
from opweave_server.transport.http.compression import preferred_encoding
from opweave_server.transport.http.site import Site

# Proxies are sent whole URLs.
_SCHEME_AND_HOST = re.compile(rb"^https?://[^/?]*", re.IGNORECASE)
_LEAST_READ_IN_PLACE = 1 << 17


class HeadersTooLarge(BadRequest):
    http_status = 431

    def __init__(self) -> None:
        super().__init__(f"the headers are larger than the limit of {MOST_HEADER_BYTES} bytes")


@dataclass(frozen=True, slots=True)
class Head:
    method: bytes
    url: bytes
    raw_headers: dict[bytes, bytes]
    route: Route
    target: Target
    length: int
    codec: type[HttpInference] | None
    """The route's codec, if the request may take the short path. Any key will do for it."""
    reply_encoding: str | None
    cors: bytes
    binary_lengths: tuple[int, int] | None
    """Of the body and of the JSON before its binary tensors, if it is large enough to be worth reading in place."""
    is_unusual: bool
    """Whether the connection must act before the body comes: on Expect, on Upgrade, or on too large a length."""
    is_last: bool

    def with_cors(self, reply: Reply) -> Reply:
        return Reply(reply.status, reply.headers + self.cors, reply.body) if self.cors else reply


def read_head(parser: httptools.HttpRequestParser, url: bytes, raw_headers: dict[bytes, bytes], site: Site) -> Head:
    method = parser.get_method()
    headers = {name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in raw_headers.items()}
    coding = headers.get("transfer-encoding", "chunked")
    if coding.lower() != "chunked":
        # The parser takes `gzip, chunked`, and undoes only the chunks.
        raise BadRequest(f"Transfer-Encoding {shown(coding)} is not supported; compress with Content-Encoding")
    if len(url) + sum(map(len, [*raw_headers, *raw_headers.values()])) > MOST_HEADER_BYTES:
        raise HeadersTooLarge
    path, _, query = (url if url[:1] == b"/" else _SCHEME_AND_HOST.sub(b"", url)).partition(b"?")
    route, params = site.router.find(method, path)
    cors = cors_headers(headers, site.access.origins)
    encoding = preferred_encoding(headers.get("accept-encoding", "")) if route.compresses else None
    codec = None if cors or "content-encoding" in headers or route.role is Role.ADMIN else route.codec
    # The parser allows any number of leading zeros, and `int` does not.
    length = int(headers.get("content-length", "").lstrip("0") or 0)
    json_length = headers.get("inference-header-content-length", "")
    in_place = length > _LEAST_READ_IN_PLACE and codec and codec.reads_in_place
    return Head(
        method,
        url,
        dict(raw_headers),
        route,
        Target(params, query, headers, route.errors),
        length,
        codec,
        encoding,
        cors,
        (length, int(json_length) if re.fullmatch("[0-9]{1,9}", json_length) else 0) if in_place else None,
        "expect" in headers or "upgrade" in headers or method == b"CONNECT" or length > site.limit,
        # An HTTP/1.0 client only keeps a connection if the reply says so, and ours do not.
        not parser.should_keep_alive() or parser.get_http_version() == "1.0",
    )
