"""Unpacks the tar files in tests/cases."""

import tarfile
from pathlib import Path


def extract(archive, folder, names=None):
    """With `names`, only those of its top folders."""
    # `extractall` warns without a filter from Python 3.12 on, and takes none in Debian 12's Python 3.11.2.
    with tarfile.open(archive) as opened:
        for member in opened:
            if names is None or member.name.split("/")[0] in names:
                path = Path(folder, member.name)
                (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
                if not member.isdir():
                    path.write_bytes(opened.extractfile(member).read())
