"""Finds a model's task, from its own files and its parameters."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeAlias

from opweave import TensorSpec
from opweave.formats import find_model_file
from opweave_server.config.own_files import OwnFiles
from opweave_server.config.pictures.task import picture_task
from opweave_server.config.spec import ModelSpec
from opweave_server.config.text.task import text_task
from opweave_server.tasks.task import Task

Finder: TypeAlias = Callable[[ModelSpec, OwnFiles, Sequence[TensorSpec], Sequence[TensorSpec]], Task | None]
"""Gets the inputs and outputs that clients see, and gives None for a model that is not of its kind.

A parameter that cannot be honoured raises ModelError. Files that leave a step open give an UnknownTask.
"""

_FINDERS: Sequence[Finder] = (text_task, picture_task)


def find_task(
    config: ModelSpec, path: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]
) -> Task | None:
    """`path` is the model's file, or the folder that holds it."""
    files = OwnFiles.of(config, find_model_file(path))
    return next(filter(None, (find(config, files, inputs, outputs) for find in _FINDERS)), None)
