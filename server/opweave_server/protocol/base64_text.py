"""Base64 as people really send it."""

import binascii
import re
from collections.abc import Iterator

from opweave_server.protocol.errors import BadRequest, shown

_DATA_URI = re.compile(rb"\s*data:[^,]{0,256};\s*base64\s*,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")
# Each call on a piece holds the interpreter's lock.
_PIECE_BYTES = 1 << 20


def decode_base64(text: object, what: str) -> bytes:
    """Takes str or bytes that may be wrapped into lines, unpadded, URL-safe or a data URI.

    Anything else raises BadRequest, whose message starts with `what`.
    """
    if not isinstance(text, str | bytes):
        raise BadRequest(f"{what} is {shown(text)}, not base64 text")
    try:
        return b"".join(_decoded_pieces(text))
    except binascii.Error as error:
        raise BadRequest(f"{what} is not valid base64 ({error}): {shown(_encoded(text[:100]))}") from None


def _decoded_pieces(text: str | bytes) -> Iterator[bytes]:
    rest = b""
    for start in range(0, len(text), _PIECE_BYTES):
        piece = _encoded(text[start : start + _PIECE_BYTES])
        if not start and (uri := _DATA_URI.match(piece)):
            piece = piece[uri.end() :]
        digits = rest + piece.translate(_FROM_URL_SAFE, delete=b" \t\r\n")
        unpadded = digits.rstrip(b"=")
        if b"=" in unpadded:
            raise binascii.Error("there is padding before its end")
        whole = len(unpadded) // 4 * 4
        yield binascii.a2b_base64(digits[:whole], strict_mode=True)
        rest = digits[whole : whole + 4]
    rest = rest.rstrip(b"=")
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)


def _encoded(text: str | bytes) -> bytes:
    return text.encode(errors="replace") if isinstance(text, str) else text
