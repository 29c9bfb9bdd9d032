"""How much memory the process holds, and handing freed memory back to the system."""

import gc
import os
from contextlib import suppress
from pathlib import Path

from opweave.runtime.cpus import trim_heap


def resident_bytes(process: int | str = "self") -> int:
    """0 where there is no /proc."""
    with suppress(OSError):
        return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return 0


def release_freed() -> None:
    gc.collect()
    trim_heap()
