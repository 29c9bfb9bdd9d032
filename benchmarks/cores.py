"""One core against two, through the real repository, scheduler and workers, with no network to take a share.

    python -m benchmarks.cores MODEL...

A model with an attention mask gets sentences of 8 to 64 tokens, and 256 as its large request. Any other gets one row.
"""

import asyncio
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import uvloop

from opweave_server.cli.launch import Hosting, hosted
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.repository.control import Control
from opweave_server.scheduling.internal_request import InternalRequest

CLIENTS, SECONDS, ROUNDS, LARGE = 32, 2, 3, 256


async def measure(control: Control) -> tuple[float, float]:
    """Requests a second under load, and the seconds of a lone large request."""
    await control.start()
    repository = control.repository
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
    return rate, lone


def on_cores(path: str, count: int) -> tuple[float, float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
    with hosted(Hosting(paths=[path], threads=count)) as control:
        return uvloop.run(measure(control))


if __name__ == "__main__":
    for model in sys.argv[1:]:
        # The fork server must be a copy of a process that has not yet run anything.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
            rounds = [list(pool.map(on_cores, [model] * 2, [1, 2])) for _ in range(ROUNDS)]
        (rate, lone), (rate_on_two, lone_on_two) = np.median(rounds, axis=0)
        print(f"{model}\n  throughput {rate:.0f}/s, and {rate_on_two:.0f}/s on two cores: {rate_on_two / rate:.2f}x")
        print(f"  a lone request {lone * 1e3:.2f} ms, and {lone_on_two * 1e3:.2f} ms: {lone / lone_on_two:.2f}x faster")
