"""Keeps the files that belong to a model inside its folder."""

import os
from pathlib import Path, PurePosixPath

from opweave.errors import ModelError

LEADS_OUTSIDE = "is a link that leads outside the model's folder; copy the file there instead"


def is_plain_relative(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts and "\0" not in name


def leads_outside(file: Path, folder: Path, owner: Path | None = None) -> bool:
    """Whether links take a file out of the model's folder. `owner` is the file that names it.

    A Kubernetes volume links to hidden folders within itself, and the hub's cache to its folders of blobs.
    """
    homes = [folder, *([_real(owner).parent] if owner else [])]
    if folder.name.isdecimal():
        # The versions of a model may share files.
        homes.append(folder.parent)
    for above in _real(folder).parents:
        if above.name == "snapshots" and above.parent.name.startswith("models--"):
            homes += [above.parent / "blobs", above.parent.parent / "blobs"]
    return not any(_real(file).is_relative_to(_real(home)) for home in homes)


def inside(file: Path, owner: Path) -> Path:
    """A file that goes with `owner`, unless it is a link to somewhere else."""
    if leads_outside(file, owner.parent, owner):
        raise ModelError(f"{file} {LEADS_OUTSIDE}")
    return file


def _real(path: Path) -> Path:
    # Before Python 3.13, `Path.resolve` raises on a loop of links.
    return Path(os.path.realpath(path))
