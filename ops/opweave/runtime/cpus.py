"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np


def available_cpus(root: Path = Path("/")) -> int:
    """The least of the affinity mask and the cgroup quotas. Part of a core counts as none, to avoid throttling."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, math.floor(min([cores, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        # A limit may be on any ancestor, and in a container the group itself is mounted as the root.
        own = Path(group.lstrip("/"))
        for ancestor in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / controllers / ancestor
            with suppress(OSError):
                quota, period = " ".join((folder / name).read_text() for name in files).split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)


def float_block() -> int:
    """How many channels onnxruntime's blocked layout holds together on this CPU. It only has one on x86."""
    extensions = np.show_config("dicts").get("SIMD Extensions", {})
    names = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return 16 if names & {"AVX512F", "X86_V4"} else 8 if names & {"AVX2", "X86_V3"} else 0
