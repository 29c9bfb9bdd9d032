"""A private copy of a model's files. The model loads from it, so that nothing done to the originals can reach it."""

import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from opweave import ModelError
from opweave.errors import one_line
from opweave.formats import identify, leads_outside
from opweave_server.backends.samples import SAMPLES_FILE

_Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Snapshot:
    """The model's main file as the user has it, and its copy, beside which are the copies of the others."""

    original: Path
    copy: Path | None
    stamps: Mapping[Path, _Stamp]
    """The size, modification time and inode of each original, by its name within the folder."""
    problem: str = ""
    """Why there is no copy."""

    @classmethod
    def take(cls, file: Path, folder: Path) -> "Snapshot":
        """Copy a model into a new folder. If there is no room for that, the snapshot only notes what the files were."""
        try:
            paths = [*identify(file).files(file), file.with_name(SAMPLES_FILE)]
            stamps = {path.relative_to(file.parent): stamp for path in paths if (stamp := file_stamp(path))}
        except OSError as error:
            raise ModelError(f"cannot read {error.filename or file}: {error.strerror or one_line(error)}") from error
        try:
            _copy(file, stamps, folder)
            snapshot = cls(file, folder / file.name, stamps)
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            snapshot = cls(file, None, stamps, f"{error.strerror or one_line(error)}: {error.filename or folder}")
        if not snapshot._is_unchanged():
            raise ModelError(f"{file} changed while it was being read")
        return snapshot

    @property
    def size(self) -> int:
        """The bytes of the model's own files."""
        return sum(stamp[0] for name, stamp in self.stamps.items() if name.name != SAMPLES_FILE)

    @contextmanager
    def file(self) -> Iterator[Path]:
        """The file to load. Errors name the user's own."""
        # A cleaner of old temporary files may have been at the copy.
        if self.copy and self.copy.exists() and all((self.copy.parent / name).exists() for name in self.stamps):
            try:
                yield self.copy
            except ModelError as error:
                raise ModelError(str(error).replace(str(self.copy.parent), str(self.original.parent))) from error
        elif self._is_unchanged():
            yield self.original
        else:
            raise ModelError(f"{self.original} has changed since it was loaded, and the server has no copy of it")

    def _is_unchanged(self) -> bool:
        return all(file_stamp(self.original.parent / name) == stamp for name, stamp in self.stamps.items())


def _copy(file: Path, names: Iterable[Path], folder: Path) -> None:
    # Remove what an earlier attempt left.
    shutil.rmtree(folder, ignore_errors=True)
    # The outer folder is in /tmp, which other users can list.
    folder.parent.mkdir(0o700, exist_ok=True)
    for name in names:
        original, copy = file.parent / name, folder / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original != file and leads_outside(original, file.parent, file):
            # It stays a link that leads outside, for the reader to refuse.
            copy.symlink_to(os.path.realpath(original))
        else:
            shutil.copyfile(original, copy)


def file_stamp(file: Path) -> _Stamp | None:
    # `Path.is_file` raises for a name that is too long, where this function returns False.
    if not os.path.isfile(file):  # noqa: PTH113
        return None
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino
