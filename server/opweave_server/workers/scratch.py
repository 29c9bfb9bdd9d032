"""The server's folder under TMPDIR, for its copies of models, its downloads and its uploads."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

_NAME_BYTES = 8
_PATTERN = "opweave-" + "[0-9a-f]" * (2 * _NAME_BYTES)
_LOCK_FILE = "lock"


def new_scratch_folder(parent: Path) -> Path:
    """Make a folder that stays locked while this process lives, and remove those that no server has locked.

    A container that is killed cannot clean up, and its volume is still there when it starts again.
    A server with nowhere to write can still serve local models, so the folder may not exist.
    """
    for other in parent.glob(_PATTERN):
        with suppress(OSError):
            _remove_if_abandoned(other)
    folder = parent / f"opweave-{os.urandom(_NAME_BYTES).hex()}"
    with suppress(OSError):
        folder.mkdir(0o700)
        # The file gets its name only once it is locked, so that another server that is starting never finds it free.
        unnamed = folder / f"{_LOCK_FILE}.new"
        fcntl.flock(os.open(unnamed, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
        unnamed.rename(folder / _LOCK_FILE)
    return folder


def _remove_if_abandoned(folder: Path) -> None:
    if folder.lstat().st_uid == os.geteuid():
        with (folder / _LOCK_FILE).open("rb+") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
