"""A server under test: its whole process tree on one core, on loopback only."""

import os
import re
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import grpc
import psutil

from benchmarks.peers.installing import log_file

HOST = "127.0.0.1"
OPWEAVE = Path(sys.executable).with_name("opweave")
SERVER_CORE, LOAD_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
_START_SECONDS = 120
_NOT_FILES = ("[", "/memfd:", "/dev/")


class Failed(Exception):
    """A server did not start, answered wrongly or stalled."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


class ProcessTree:
    def __init__(self, process: psutil.Popen, began: float, log: Path) -> None:
        self._process, self._began, self._log = process, began, log

    def members(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        """From each process's own clock, whose id is what clock_getcpuclockid gives, and from its ended children."""
        return sum(time.clock_gettime(~p.pid << 3 | 2) + sum(p.cpu_times()[2:4]) for p in self.members())

    def pss_mb(self) -> float:
        """What the tree's PSS would be on an empty machine. This process maps some of opweave's libraries too."""
        total, files = 0, Counter[str]()
        for process in self.members():
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(int(size) << 10 for size in re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup))
            mapped = {each.path: each.rss - each.anonymous for each in process.memory_maps()}
            files |= {path: size for path, size in mapped.items() if not path.startswith(_NOT_FILES)}
        return (total + files.total()) / 1e6

    def first_answer(self, ask: Callable[[], object]) -> float:
        """Seconds from the launch until `ask` succeeds."""
        while True:
            try:
                ask()
            except (Failed, OSError, grpc.RpcError) as error:
                if self._process.poll() is not None or time.monotonic() - self._began > _START_SECONDS:
                    raise Failed(f"no first answer ({error}); see {self._log}") from None
                time.sleep(0.02)
            else:
                return time.monotonic() - self._began

    def confine(self) -> None:
        """Pin threads that chose their own core, and refuse a listener that is not on loopback."""
        for process in self.members():
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                for thread in process.threads():
                    os.sched_setaffinity(thread.id, {SERVER_CORE})
                for connection in process.net_connections("tcp"):
                    if connection.status == "LISTEN" and not connection.laddr.ip.endswith(HOST):
                        raise Failed(f"it listens on {connection.laddr.ip}")


@contextmanager
def launched(name: str, command: Sequence[object], env: Mapping[str, str], folder: Path) -> Iterator[ProcessTree]:
    log, began = log_file(name), time.monotonic()
    with log.open("w") as out:
        pinned = ["taskset", "-c", str(SERVER_CORE), *map(str, command)]
        process = psutil.Popen(
            pinned, env=env, cwd=folder, stdin=subprocess.DEVNULL, stdout=out, stderr=out, start_new_session=True
        )
    tree = ProcessTree(process, began, log)
    try:
        yield tree
    finally:
        with suppress(psutil.NoSuchProcess):
            members = tree.members()
            process.terminate()
            psutil.wait_procs(members[:1], timeout=2)
            for member in members:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
