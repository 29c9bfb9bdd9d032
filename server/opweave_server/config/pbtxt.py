"""Reads a config, as config.pbtxt or as the JSON of a load request, to a ModelSpec."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from opweave import ModelError
from opweave.errors import one_line
from opweave_server.config.fields import spec_of
from opweave_server.config.source import CONFIG_FILE, ConfigSource, read_text
from opweave_server.config.spec import ModelSpec
from opweave_server.protocol.messages import Message, message_class

# Protobuf cannot tell an absent max_batch_size from 0, so a config is merged onto this marker.
_UNSET = -(2**31)


def read_spec(folder: Path | None, parameters: Mapping[str, str] = {}) -> ModelSpec:
    """The config in a model's folder, or an empty one. `parameters` count where the config does not set them."""
    message = message_class("ModelConfig")(max_batch_size=_UNSET)
    if folder is None or not (file := folder / CONFIG_FILE).exists():
        return _checked(message, ConfigSource(folder=folder), parameters)
    text = read_text(file)
    try:
        text_format.Merge(text, message)
    except text_format.ParseError as error:
        raise ModelError(f"{file}:{one_line(error).replace(' : ', ': ', 1)}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not a valid config: {one_line(error)}") from None
    return _checked(message, ConfigSource(folder=folder, source=str(file), text=text), parameters)


def parse_spec(text: str, folder: Path | None, parameters: Mapping[str, str] = {}) -> ModelSpec:
    """A config that came with a load request, as JSON."""
    message = message_class("ModelConfig")(max_batch_size=_UNSET)
    try:
        json_format.Parse(text, message)
    except (json_format.ParseError, TypeError) as error:
        raise ModelError(f"the config in the request is not valid: {one_line(error)}") from None
    return _checked(message, ConfigSource(folder=folder, source="the config in the request"), parameters)


def auto_completed(spec: ModelSpec, config: Mapping[str, Any]) -> ModelSpec:
    """The spec of a config as a Python model's `auto_complete_config` left it."""
    try:
        message = json_format.ParseDict(dict(config), message_class("ModelConfig")())
    except json_format.ParseError as error:
        raise ModelError(f"auto_complete_config made a config that is not valid: {one_line(error)}") from None
    return _checked(message, ConfigSource(folder=spec.folder, source=spec.source, text=spec.text), {})


def _checked(message: Message, source: ConfigSource, parameters: Mapping[str, str]) -> ModelSpec:
    max_batch_size = None if message.max_batch_size == _UNSET else message.max_batch_size
    message.max_batch_size = max_batch_size or 0
    if message.max_batch_size < 0:
        raise source.error("max_batch_size", "it is negative")
    for key in parameters.keys() - message.parameters.keys():
        message.parameters[key].string_value = parameters[key]
    for path, field, value in set_fields(message):
        # Protobuf takes any number in place of an enumerator's name.
        if field.enum_type and not field.is_repeated and value not in field.enum_type.values_by_number:
            raise source.error(path, f"{value} is not one of {', '.join(field.enum_type.values_by_name)}")
    return spec_of(message, source, max_batch_size)


def message_of(spec: ModelSpec) -> Message:
    """A copy of the message that the spec was made from."""
    return message_class("ModelConfig").FromString(spec.serialized)


def set_fields(message: Message, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted name, descriptor and value of each field that is given, at any depth."""
    for field, value in message.ListFields():
        yield prefix + field.name, field, value
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = list(value.values()) if field.message_type.fields_by_name["value"].message_type else []
        else:
            inner = [] if not field.message_type else value if field.is_repeated else [value]
        for each in inner:
            yield from set_fields(each, f"{prefix}{field.name}.")
