"""A private copy of a Python model's folder, from which the model starts again if its own files have changed."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from opweave.errors import one_line
from opweave_server.backends.engine.snapshot import file_stamp
from opweave_server.observe.logs import log


class FolderCopy:
    """A model starts from its own folder while it can, because it may write there. Every method reads the disk."""

    def __init__(self, file: Path, folder: Path | None, copies: Path) -> None:
        """Copy the model into `copies`. A bare file has no `folder`, and only its sibling modules belong to it."""
        self.original, self._copies = folder or file.parent, copies
        files = _files(folder, file) if folder else file.parent.glob("*.py")
        self._stamps = {path: stamp for path in files if (stamp := file_stamp(path))}
        # It keeps the folder's name, which a model's imports may use.
        self._copy = copies / self.original.name
        try:
            copies.parent.mkdir(0o700, exist_ok=True)
            for path in self._stamps:
                copy = self._copy / path.relative_to(self.original)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
        except OSError as error:
            self.remove()
            log.warning("%s has no copy, so it restarts from its files as they then are: %s", file, one_line(error))

    def ignore_own_writes(self) -> None:
        """Call this after `initialize`. Data files that it has changed may go on changing."""
        self._stamps = {
            path: stamp for path, stamp in self._stamps.items() if path.suffix == ".py" or file_stamp(path) == stamp
        }

    def folder_to_start_from(self) -> Path:
        if all(file_stamp(path) == stamp for path, stamp in self._stamps.items()) or not self._copy.is_dir():
            return self.original
        log.warning("%s has changed since it was loaded, so it restarts from the server's copy", self.original)
        return self._copy

    def remove(self) -> None:
        shutil.rmtree(self._copies, ignore_errors=True)


def _files(folder: Path, model_file: Path) -> Iterator[Path]:
    """All but those of other versions and of hidden folders, such as `.git`."""
    seen = set[str]()
    for parent, folders, names in os.walk(folder, followlinks=True):
        # A link may lead back to a folder above it.
        seen.add(os.path.realpath(parent))
        folders[:] = [
            name
            for name in folders
            if not name.startswith(".") and name != "__pycache__" and os.path.realpath(Path(parent, name)) not in seen
            if not (Path(parent) == folder and name.isdecimal() and folder / name not in model_file.parents)
        ]
        yield from (Path(parent, name) for name in names)
