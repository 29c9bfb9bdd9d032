"""The cores and the memory that this process may really use."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np


def available_cpus(root: Path = Path("/")) -> int:
    """The least of the affinity mask and the cgroup quotas. Part of a core counts as none, to avoid throttling."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = _limits(root, "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"], ["cpu.max"])
    return max(1, min([cores, *(int(quota) // int(period) for quota, period in quotas)]))


def available_memory(root: Path = Path("/")) -> int:
    """The least of the machine's memory and the cgroup limits, in bytes."""
    limits = [int(limit) for (limit,) in _limits(root, "memory", ["memory.limit_in_bytes"], ["memory.max"])]
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *limits])


def trim_heap() -> None:
    """Hand freed memory back to the system. glibc keeps it, in the heap of whichever thread freed it."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _limits(root: Path, controller: str, v1_files: list[str], v2_files: list[str]) -> Iterator[list[str]]:
    """The words in a controller's files, for each of this process's cgroups that sets a limit."""
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        # A limit may be on any ancestor, and in a container the group itself is mounted as the root.
        own = Path(group.lstrip("/"))
        for ancestor in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError):
                words = " ".join(
                    (folder / name).read_text() for name in (v1_files if controllers else v2_files)
                ).split()
                if words[0] not in ("max", "-1"):
                    yield words


def float_block() -> int:
    """How many channels onnxruntime's blocked layout holds together on this CPU. It only has one on x86."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    names = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return 16 if names & {"AVX512F", "X86_V4"} else 8 if names & {"AVX2", "X86_V3"} else 0
