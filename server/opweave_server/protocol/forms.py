"""HTML form bodies, as camera recorders and `curl -F` send them."""

from urllib.parse import unquote_to_bytes

from multipart import MultipartError, MultipartSegment, PushMultipartParser, parse_options_header

from opweave_server.protocol.errors import BadRequest, shown

MOST_FORM_FIELDS = 128
# Undoing the escapes is slow, and files go in multipart bodies.
MOST_URL_ENCODED_BYTES = 1 << 16


def parse_form(body: bytes, content_type: str) -> dict[str, bytes]:
    """The fields and files by name. Of two with one name, the first counts. An empty body is an empty form."""
    kind, options = parse_options_header(content_type)
    if not body:
        return {}
    if kind == "multipart/form-data":
        return dict(reversed(_multipart(body, options.get("boundary", ""))))
    if kind != "application/x-www-form-urlencoded":
        raise BadRequest(f"the body must be multipart/form-data, and its Content-Type is {shown(content_type)}")
    if len(body) > MOST_URL_ENCODED_BYTES:
        raise BadRequest(f"a URL-encoded form may have {MOST_URL_ENCODED_BYTES} bytes; send multipart/form-data")
    pairs = [field.partition(b"=") for field in reversed(body.replace(b"+", b" ").split(b"&"))]
    return {unquote_to_bytes(name).decode(errors="replace"): unquote_to_bytes(value) for name, _, value in pairs}


def _multipart(body: bytes, boundary: str) -> list[tuple[str, bytes]]:
    fields: list[tuple[str, list[bytes]]] = []
    try:
        with PushMultipartParser(boundary, max_segment_count=MOST_FORM_FIELDS) as parser:
            for event in parser.parse(body):
                if isinstance(event, MultipartSegment):
                    fields.append((event.name or "", []))
                elif event:
                    fields[-1][1].append(bytes(event))
    except MultipartError as error:
        raise BadRequest(f"the body is not valid multipart/form-data: {error}") from None
    return [(name, b"".join(chunks)) for name, chunks in fields]
