"""Model files that come with a load request. They go to a folder of their own, never into a repository."""

import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.repository.sources.disk import ModelLocation, model_folder


def check_name(name: str) -> None:
    if not _is_plain(name) or "/" in name:
        raise BadRequest(f"{shown(name)} is not a model name")


def store(name: str, files: Mapping[str, bytes], scratch: Path) -> ModelLocation:
    if outside := [path for path in files if not all(map(_is_plain, path.split("/")))]:
        raise BadRequest(f"the file name {shown(outside[0])} must be a plain path inside the model's folder")
    scratch.mkdir(0o700, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="upload", dir=scratch))
    try:
        for path, content in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(content)
    except OSError as error:
        shutil.rmtree(folder)
        raise BadRequest(f"cannot store the file {shown(path)}: {error.strerror}") from None
    return replace(model_folder(folder, name), uploaded=True)


def discard(location: ModelLocation) -> None:
    if location.uploaded and location.folder:
        shutil.rmtree(location.folder, ignore_errors=True)


def _is_plain(part: str) -> bool:
    return part not in ("", ".", "..") and part.isprintable() and "\\" not in part
