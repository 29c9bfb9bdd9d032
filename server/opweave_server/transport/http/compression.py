"""gzip and deflate bodies."""

import re
import zlib
from functools import lru_cache

from opweave_server.protocol.errors import BadRequest, TooLarge, Unsupported, shown

_WINDOW_BITS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_FASTEST = 1


def inflate(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("", "identity"):
        return body
    if encoding not in _WINDOW_BITS:
        raise Unsupported(f"Content-Encoding {shown(encoding)} is not supported; use gzip or deflate")
    inflater = zlib.decompressobj(_WINDOW_BITS[encoding])
    try:
        plain = inflater.decompress(body, limit + 1)
    except zlib.error as error:
        raise BadRequest(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise TooLarge(limit)
    if not inflater.eof or inflater.unused_data:
        raise BadRequest(f"the body is not one whole {encoding} stream")
    return plain


def deflate(body: bytes, encoding: str) -> bytes:
    return zlib.compress(body, _FASTEST, _WINDOW_BITS[encoding])


@lru_cache(64)
def preferred_encoding(accepted: str) -> str | None:
    """The best of an Accept-Encoding header that we have, or None for no compression."""
    offers = re.findall(r"([a-z]+)\s*(?:;\s*q=([01](?:\.\d*)?))?", accepted.lower())
    weights = {name: float(weight or 1) for name, weight in offers if name in (*_WINDOW_BITS, "identity")}
    best = max(weights, key=weights.__getitem__, default="identity")
    return best if best != "identity" and weights[best] else None
