"""config.pbtxt: reading it, and pointing at a line of it."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf import json_format, text_format

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import folders
from opweave_server.protocol.messages import Message, message_class

CONFIG_FILE = "config.pbtxt"
_UNSET = -(2**31)


@dataclass(frozen=True)
class Config:
    message: Message
    max_batch_size: int | None = None
    """None where the config leaves it out, which is not the same as 0."""
    folder: Path | None = None
    source: str = CONFIG_FILE
    text: str = ""

    def parameter(self, key: str, default: str = "") -> str:
        parameters = self.message.parameters
        value: str = parameters[key].string_value if key in parameters else default
        return value

    def choice(self, key: str, options: Sequence[str], default: str = "") -> str:
        """A parameter that is one of a few words, in any letter case."""
        value = self.parameter(key, default).strip().lower()
        if value not in options:
            raise self.parameter_error(key, f"is '{value}', not {', '.join(options[:-1])} or {options[-1]}")
        return value

    def parameter_error(self, key: str, problem: str) -> ModelError:
        return self.error("parameters.string_value", f"{key} {problem}", key)

    @property
    def is_ensemble(self) -> bool:
        return bool(self.message.platform == "ensemble" or self.message.HasField("ensemble_scheduling"))

    def error(self, field: str, problem: str, near: str = "") -> ModelError:
        return ModelError(f"{self.locate(field, near)}: {problem}")

    def locate(self, field: str, near: str = "") -> str:
        """`FILE:LINE: FIELD`, for a dotted field. `near` is a string in the same braces, such as a tensor's name."""
        text = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", lambda match: match[1] or "", self.text)
        at = 0
        for index, part in enumerate(field.split(".")):
            if index == 1 and near and (named := re.compile(f"[\"']{re.escape(near)}[\"']").search(text, at)):
                at = max(text.rfind("{", at, named.start()), at)
            if found := re.compile(rf"(?<![\w\"']){part}\b").search(text, at):
                at = found.start()
        line = text.count("\n", 0, at) + 1
        return f"{self.source}:{line}: {field}" if self.text else f"{self.source}: {field}"

    def file(self, field: str, name: str, near: str = "") -> Path:
        """A file that the config names, which must be inside the model's folder."""
        if self.folder is None or not folders.is_plain_relative(name):
            raise self.error(field, f"'{name}' is outside the model's folder", near)
        if folders.leads_outside(self.folder / name, self.folder, self.folder / CONFIG_FILE):
            raise self.error(field, f"'{name}' {folders.LEADS_OUTSIDE}", near)
        # Unlike Path's, this takes a name that is too long for a missing file.
        if not os.path.isfile(self.folder / name):  # noqa: PTH113
            raise self.error(field, f"there is no file '{name}'", near)
        return self.folder / name


def read_config(folder: Path | None) -> Config:
    """The config in a model's folder, or an empty one."""
    if folder is None or not (file := folder / CONFIG_FILE).exists():
        return Config(message_class("ModelConfig")(), folder=folder)
    # Protobuf cannot tell an absent number from 0, so the text is merged onto a marker.
    message = message_class("ModelConfig")(max_batch_size=_UNSET)
    text = read_text(file)
    try:
        text_format.Merge(text, message)
    except text_format.ParseError as error:
        raise ModelError(f"{file}:{one_line(error).replace(' : ', ': ', 1)}") from None
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} is not a valid config: {one_line(error)}") from None
    return _config(message, folder, str(file), text)


def parse_config(text: str, folder: Path | None) -> Config:
    """A config that came with a load request, as JSON."""
    message = message_class("ModelConfig")(max_batch_size=_UNSET)
    try:
        json_format.Parse(text, message)
    except (json_format.ParseError, TypeError) as error:
        raise ModelError(f"the config in the request is not valid: {one_line(error)}") from None
    return _config(message, folder, "the config in the request", "")


def _config(message: Message, folder: Path | None, source: str, text: str) -> Config:
    given = None if message.max_batch_size == _UNSET else message.max_batch_size
    message.max_batch_size = given or 0
    config = Config(message, given, folder, source, text)
    for path, field, value in set_fields(message):
        # Protobuf takes any number in place of an enumerator's name.
        if field.enum_type and not field.is_repeated and value not in field.enum_type.values_by_number:
            raise config.error(path, f"{value} is not one of {', '.join(field.enum_type.values_by_name)}")
    return config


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


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"{file}:{line}: this is not UTF-8; save the file in that encoding") from error
    except OSError as error:
        raise ModelError(f"cannot read {file}: {one_line(error)}") from error
