"""One core against two, through the real repository and scheduler, with no network to take a share. Linux only.

    python -m benchmarks.cores MODEL...

A model with an attention mask gets sentences of 8 to 64 tokens, and 256 as its large request. Any other gets one row.
"""

import asyncio
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import uvloop

from opweave.runtime.session import Settings
from opweave_server.backends.version import Resources
from opweave_server.observe.traces import Tracer
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.shared_memory import Regions
from opweave_server.repository.control import Control, ControlSettings
from opweave_server.repository.repository import Repository
from opweave_server.repository.sources import Sources
from opweave_server.scheduling.internal_request import InternalRequest
from opweave_server.workers.pool import Workers

CLIENTS, SECONDS, ROUNDS, LARGE = 32, 2, 3, 256


async def measure(path: str, workers: Workers, scratch: Path) -> tuple[float, float]:
    """Requests a second under load, and the seconds of a lone large request."""
    workers.start()
    repository = Repository(Resources(workers, Settings(), Regions(False), None, False), Tracer(), None)
    await Control(repository, Sources([path], scratch), ControlSettings("none", 1, []), scratch).start()
    signature = repository.versions()[0].pipeline.signature

    async def keep_asking(length: int, seconds: float) -> list[float]:
        inputs = {
            port.name: np.ones([1, *(size or length for size in port.shape[1:])], dtype_of(port.datatype))
            for port in signature.inputs
            if not port.optional or port.datatype != "BYTES"
        }
        times, end = [], time.perf_counter() + seconds
        while (began := time.perf_counter()) < end:
            answered = asyncio.Future()
            relay = InternalRequest(inputs, [], {}, lambda _, outcome, last, to=answered: to.set_result(outcome))
            repository.route(signature.name, "", relay)
            assert isinstance(await answered, dict), answered.result()
            times.append(time.perf_counter() - began)
        return times

    for seconds in SECONDS / 4, SECONDS:
        began = time.perf_counter()
        answers = await asyncio.gather(*(keep_asking(round(n), seconds) for n in np.linspace(8, 64, CLIENTS)))
        rate = sum(map(len, answers)) / (time.perf_counter() - began)
    lone = statistics.median(await keep_asking(LARGE, SECONDS / 2))
    await asyncio.sleep(0.1)
    workers.stop()
    return rate, lone


def on_cores(path: str, count: int) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    with tempfile.TemporaryDirectory() as scratch:
        return uvloop.run(measure(path, Workers(count), Path(scratch)))


if __name__ == "__main__":
    for model in sys.argv[1:]:
        # A process can only set its pool of threads up once.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            rounds = [list(pool.map(on_cores, [model] * 2, [1, 2])) for _ in range(ROUNDS)]
        (rate, lone), (rate_on_two, lone_on_two) = np.median(rounds, axis=0)
        print(f"{model}\n  throughput {rate:.0f}/s, and {rate_on_two:.0f}/s on two cores: {rate_on_two / rate:.2f}x")
        print(f"  a lone request {lone * 1e3:.2f} ms, and {lone_on_two * 1e3:.2f} ms: {lone / lone_on_two:.2f}x faster")
