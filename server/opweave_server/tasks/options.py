"""Reads the options of a request from its JSON. A null counts as absent, and a wrong value raises BadRequest."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from opweave_server.protocol.errors import BadRequest, shown

Default = TypeVar("Default")


def flag(options: Mapping[str, Any], key: str, default: Default) -> bool | Default:
    if (value := options.get(key)) is None:
        return default
    if not isinstance(value, bool):
        raise BadRequest(f"'{key}' is {shown(value)}, not true or false")
    return value


def count(options: Mapping[str, Any], key: str, default: Default, least: int = 1) -> int | Default:
    if (value := options.get(key)) is None:
        return default
    if type(value) is not int or not least <= value < 1 << 31:
        raise BadRequest(f"'{key}' is {shown(value)}, not a whole number from {least} to {(1 << 31) - 1}")
    return value


def share(options: Mapping[str, Any], key: str, default: Default) -> float | Default:
    if (value := options.get(key)) is None:
        return default
    if type(value) not in (int, float) or not 0 <= value <= 1:
        raise BadRequest(f"'{key}' is {shown(value)}, not a number from 0 to 1")
    return float(value)


def choice(options: Mapping[str, Any], key: str, words: Sequence[str], default: str) -> str:
    """One of a few words, in any letter case."""
    if (value := options.get(key)) is None:
        return default
    if not isinstance(value, str) or value.lower() not in words:
        raise BadRequest(f"'{key}' is {shown(value)}, not one of {', '.join(words)}")
    return value.lower()
