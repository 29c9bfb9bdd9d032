"""Where a config came from, so that an error can point at one of its lines."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import LEADS_OUTSIDE, is_plain_relative, leads_outside

CONFIG_FILE = "config.pbtxt"


@dataclass(frozen=True, kw_only=True)
class ConfigSource:
    """The text of a config, and the folder in which the files that it names must be."""

    folder: Path | None = None
    """None for a bare model file."""
    source: str = CONFIG_FILE
    """What errors call the config."""
    text: str = ""

    def error(self, field: str, problem: str, near: str = "") -> ModelError:
        return ModelError(f"{self.locate(field, near)}: {problem}")

    def locate(self, field: str, near: str = "") -> str:
        """`FILE:LINE: FIELD`, for a dotted field. `near` is a string in the same braces, such as a tensor's name."""
        text = re.sub(r"""("[^"\n]*"|'[^'\n]*')|#.*""", lambda match: match[1] or "", self.text)
        at = 0
        for index, part in enumerate(field.split(".")):
            if index == 1 and near and (named := re.compile(f"[\"']{re.escape(near)}[\"']").search(text, at)):
                at = max(text.rfind("{", at, named.start()), at)
            if position := re.compile(rf"(?<![\w\"']){part}\b").search(text, at):
                at = position.start()
        line = text.count("\n", 0, at) + 1
        return f"{self.source}:{line}: {field}" if self.text else f"{self.source}: {field}"

    def file(self, field: str, name: str, near: str = "") -> Path:
        """A file that the config names, which must be inside the model's folder."""
        if self.folder is None or not is_plain_relative(name):
            raise self.error(field, f"'{name}' is outside the model's folder", near)
        if leads_outside(self.folder / name, self.folder, self.folder / CONFIG_FILE):
            raise self.error(field, f"'{name}' {LEADS_OUTSIDE}", near)
        # `Path.is_file` raises for a name that is too long, where this function returns False.
        if not os.path.isfile(self.folder / name):  # noqa: PTH113
            raise self.error(field, f"there is no file '{name}'", near)
        return self.folder / name


def read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ModelError(f"{file}:{line}: this is not UTF-8; save the file in that encoding") from error
    except OSError as error:
        raise ModelError(f"cannot read {file}: {one_line(error)}") from error
