"""Base64 as people really send it."""

import binascii
import re

from opweave_server.protocol.errors import BadRequest, shown

_DATA_URI = re.compile(rb"\s*data:[^,]{0,256};\s*base64\s*,", re.IGNORECASE)
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_base64(text: object, what: str) -> bytes:
    """Takes str or bytes that may be wrapped into lines, unpadded, URL-safe or a data URI.

    Anything else raises BadRequest, whose message starts with `what`.
    """
    data = text.encode(errors="replace") if isinstance(text, str) else text
    if not isinstance(data, bytes):
        raise BadRequest(f"{what} is {shown(text)}, not base64 text")
    start = uri.end() if (uri := _DATA_URI.match(data)) else 0
    digits = data[start:].translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    try:
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except binascii.Error as error:
        raise BadRequest(f"{what} is not valid base64 ({error}): {shown(data[:100])}") from None
