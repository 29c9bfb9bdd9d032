"""Prometheus's standard `process_*` metrics, summed over the server and every process that comes from it."""

import resource
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from opweave.runtime import available_memory


class TreeUsage(NamedTuple):
    processes: int
    cpu_seconds: float
    resident_bytes: int
    """PSS: a page that several of the processes share counts once."""
    virtual_bytes: int
    open_files: int
    start_time: float


def tree_usage(pid: int | None = None) -> TreeUsage:
    """What a process, by default this one, takes together with its descendants."""
    # Imported only now, so that the server starts without it.
    import psutil

    root = psutil.Process(pid)
    processes, cpu_seconds, resident, virtual, files = 0, 0.0, 0, 0, 0
    for process in root, *root.children(recursive=True):
        with suppress(psutil.Error):
            # With the time of the children that it has waited for, so that a restart does not lower the sum.
            cpu_seconds += sum(process.cpu_times()[:4])
            memory = process.memory_full_info()
            processes, resident, virtual = processes + 1, resident + memory.pss, virtual + memory.vms
            files += process.num_fds()
    return TreeUsage(processes, cpu_seconds, resident, virtual, files, root.create_time())


class ProcessMetrics(Collector):
    def __init__(self) -> None:
        self._cpu_seconds = 0.0

    def collect(self) -> Iterator[Metric]:
        usage = tree_usage()
        # A child that ends during the walk is missed once, and Prometheus would take a dip for a restart.
        self._cpu_seconds = max(self._cpu_seconds, usage.cpu_seconds)
        yield CounterMetricFamily("process_cpu_seconds", "User and system time of all processes.", self._cpu_seconds)
        for name, meaning, value in (
            ("process_resident_memory_bytes", "Memory of all processes, with shared pages once.", usage.resident_bytes),
            ("process_virtual_memory_bytes", "Address space of all processes.", usage.virtual_bytes),
            ("process_open_fds", "Open file descriptors of all processes.", usage.open_files),
            ("process_max_fds", "The limit on those of one process.", resource.getrlimit(resource.RLIMIT_NOFILE)[0]),
            ("process_start_time_seconds", "When the server started, in seconds since 1970.", usage.start_time),
            ("opweave_memory_limit_bytes", "The cgroup's memory limit, or the machine's memory.", available_memory()),
            ("opweave_processes", "The server, its workers, and what they have started.", usage.processes),
        ):
            yield GaugeMetricFamily(name, meaning, value)
