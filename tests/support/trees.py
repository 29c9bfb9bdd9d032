"""The tree models of tests/support/record_trees.py."""

import tarfile
from pathlib import Path

import numpy as np

from tests.support.archives import extract

ARCHIVE = Path(__file__).parents[1] / "cases/trees/models.tar.gz"
FEATURES = ["age", "städte", "kind", "debt"]
with tarfile.open(ARCHIVE) as _archive:
    CASES = sorted({name.split("/")[0] for name in _archive.getnames()})


def unpack(folder, *names):
    extract(ARCHIVE, folder, names)
    return folder


def recorded(folder):
    """The rows, and the library's predictions for them."""
    with np.load(folder / "io.npz") as io:
        return io["in:features"], io["out:prediction"]


def as_objects(rows):
    """In another order than the model's, with null for NaN."""
    return [{FEATURES[i]: None if np.isnan(row[i]) else float(row[i]) for i in (2, 0, 3, 1)} for row in rows]
