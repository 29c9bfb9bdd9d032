"""The files that describe a model, such as config.json and tokenizer.json: where they are, and reading them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeVar

from opweave import ModelError
from opweave.formats import LEADS_OUTSIDE, is_plain_relative, leads_outside, read_json
from opweave_server.config.spec import ModelSpec

AnyPath = TypeVar("AnyPath", bound=PurePath)


def homes_of(model_file: AnyPath) -> list[AnyPath]:
    """The folders that may hold a model's own files: its folder, and the parent too if that is the hub's `onnx`."""
    folder = model_file.parent
    return [folder, folder.parent] if folder.name == "onnx" else [folder]


@dataclass(frozen=True)
class OwnFiles:
    """Finds each file in the first of several folders that has it. Its methods raise ModelError."""

    model: Path
    """The model's main file."""
    homes: tuple[Path, ...]
    problem: str = ""
    """Why the download may be incomplete. If it is set, a missing file does not mean that the model has none."""
    signature: str = ""
    """Picks the model, where the main file is a bundle."""

    @classmethod
    def of(cls, config: ModelSpec, model_file: Path) -> "OwnFiles":
        homes = [*homes_of(model_file.absolute()), config.folder, config.download.source]
        return cls(
            model_file,
            tuple(dict.fromkeys(filter(None, homes))),
            config.download.problem,
            config.parameter("signature"),
        )

    def find(self, name: str) -> Path | None:
        if self.problem:
            raise ModelError(self.problem)
        if not is_plain_relative(name):
            raise ModelError(f"'{name}' is outside the model's folder")
        # `Path.is_file` raises for a name that is too long, where this function returns False.
        file = next((home / name for home in self.homes if os.path.isfile(home / name)), None)  # noqa: PTH113
        if file and all(leads_outside(file, home) for home in self.homes):
            raise ModelError(f"{file} {LEADS_OUTSIDE}")
        return file

    def json(self, name: str) -> dict[str, Any]:
        """The object in a JSON file, or an empty one if there is no such file."""
        file = self.find(name)
        return read_json(file, {}) if file else {}


def id2label(config: Mapping[str, Any], count: int | None) -> list[str]:
    """The labels in a transformers config.json, for an output of `count` classes if that is known."""
    named = config.get("id2label") or {}
    if not isinstance(named, dict) or set(named) != set(map(str, range(len(named)))):
        raise ModelError("id2label in config.json does not map each number from 0 on to a label")
    if named and count not in (None, len(named)):
        raise ModelError(f"id2label in config.json has {len(named)} labels, and the model has {count} classes")
    return [str(named.get(str(index), f"LABEL_{index}")) for index in range(len(named) or count or 0)]
