"""Reads texts and pairs of texts from a request. Each function raises BadRequest, naming the field."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from opweave_server.protocol.errors import BadRequest, shown

Item: TypeAlias = str | tuple[str, str]
"""A text, or a pair of texts."""

MOST_TEXTS, MOST_TEXT_BYTES = 2048, 16 << 20


class NoTexts(BadRequest):
    """A list of texts is empty."""


def one_text(value: Any, field: str) -> str:
    """Bytes are a tensor's element, or a request's whole body."""
    if isinstance(value, bytes):
        try:
            return value.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise BadRequest(f"{field} is not UTF-8 text") from None
    if not isinstance(value, str):
        raise BadRequest(f"{field} holds {shown(value)} where a text is due")
    return value


def listed(value: Any, field: str) -> list[Any]:
    """A list of an acceptable length."""
    if not isinstance(value, list):
        raise BadRequest(f"{field} is {shown(value)}, not a list")
    if not 0 < len(value) <= MOST_TEXTS:
        raise (BadRequest if value else NoTexts)(f"{field} has {len(value)} texts, not from 1 to {MOST_TEXTS}")
    return value


def text_list(value: Any, field: str) -> list[str]:
    return [one_text(each, field) for each in listed(value, field)]


def one_or_more_texts(value: Any, field: str) -> list[str]:
    return text_list(value if isinstance(value, list) else [value], field)


def text_or_pair(value: Any, field: str) -> Item:
    """A text, a list of one or two, or an object with `text` and perhaps `text_pair`."""
    if isinstance(value, dict):
        value = [value.get("text"), *([] if value.get("text_pair") is None else [value["text_pair"]])]
    first, *rest = one_or_more_texts(value, field)
    if len(rest) > 1:
        raise BadRequest(f"{field} has {len(value)} texts where a pair is due; send a batch as [[text], [text], ...]")
    return (first, rest[0]) if rest else first


def check_size(items: Sequence[Item], most_bytes: int = MOST_TEXT_BYTES) -> None:
    """A query counts once for each text that it is paired with, because it is tokenised that often."""
    size = 0
    for item in items:
        try:
            size += sum(len(text.encode()) for text in ([item] if isinstance(item, str) else item))
        except UnicodeEncodeError:
            raise BadRequest("a text holds half of a surrogate pair, so it is not valid Unicode") from None
        if size > most_bytes:
            raise BadRequest(f"the texts have more than {most_bytes} bytes; send them in several requests")
