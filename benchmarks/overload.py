"""Ten times capacity for a minute, on loopback, with the server on one core. Linux only.

    python -m benchmarks.overload [http | grpc] [MILLISECONDS_A_REQUEST] [SECONDS] [SECONDS_OF_PATIENCE]

Requests come at a fixed rate whatever the server does, and each client gives up when its patience ends. Capacity is the
mean of what four clients get, one request after another, just before and just after.
"""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import Executor, ProcessPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
import uvloop

import opweave
from benchmarks.clients import GrpcClient, HttpClient, server_on_its_own_core
from opweave_server.observe.process_metrics import tree_usage
from tests.support.models import save_text
from tests.support.server import Server, read_reply

FACTOR, CAPACITY_SECONDS, WIDTH = 10, 10, 256
UNHURRIED = 60


def write_model(file: Path, milliseconds: float) -> None:
    """It multiplies by the identity matrix for about that long, and answers with its input."""

    def write(layers: int) -> Path:
        products = "  ".join(f"h{n + 1} = MatMul(h{n}, eye)" for n in range(layers))
        body = f"h0 = Mul(x, ones)  {products}  y = ReduceMax(h{layers})"
        weights = {"ones": np.ones((WIDTH, WIDTH), np.float32), "eye": np.eye(WIDTH, dtype=np.float32)}
        return save_text(file, f"g (float[1, 1] x) => (float[1, 1] y) {{ {body} }}", **weights)

    model, times = opweave.load(write(20), threads=1), []
    for _ in range(10):
        began = time.perf_counter()
        model.run({"x": [[1.0]]})
        times.append(time.perf_counter() - began)
    write(round(20 * milliseconds / 1000 / min(times)))


def watch(address: str, pid: int, seconds: int) -> tuple[float, list[float]]:
    """The slowest health check, and PSS in MB. In a process of its own, so that busy clients do not delay it."""
    connection, end, slowest, sizes = HTTPConnection(address), time.perf_counter() + seconds, 0.0, []
    while (began := time.perf_counter()) < end:
        connection.request("GET", "/v2/health/ready")
        assert read_reply(connection).status == 200
        slowest = max(slowest, time.perf_counter() - began)
        sizes.append(tree_usage(pid).resident_bytes / 1e6)
        time.sleep(0.05)
    return slowest, sizes


async def measure(server: Server, prober: Executor, transport: str, seconds: int, patience: float) -> None:
    client = (HttpClient if transport == "http" else GrpcClient)(server)
    taken: defaultdict[str, list[float]] = defaultdict(list)

    async def ask(number: int, end: float, patience: float) -> None:
        began = time.perf_counter()
        outcome = await client.infer("m", np.full((1, 1), number, np.float32), patience)
        good, refused = outcome.values == [number], outcome.status == 503 and outcome.says_when_to_retry
        kind = "good" if good else "refused" if refused else "wrong" if outcome.status else "given up"
        if time.perf_counter() < end:
            taken[kind].append(time.perf_counter() - began)

    async def keep_asking(end: float) -> None:
        while time.perf_counter() < end:
            await ask(1, end, UNHURRIED)

    async def capacity() -> float:
        await asyncio.gather(*(keep_asking(time.perf_counter() + CAPACITY_SECONDS) for _ in range(4)))
        return len(taken.pop("good")) / CAPACITY_SECONDS

    before, start = await capacity(), time.perf_counter()
    watched, cpu = prober.submit(watch, server.addresses["http"], server.process.pid, seconds), time.process_time()
    async with asyncio.TaskGroup() as tasks:
        for number in range(round(FACTOR * before * seconds)):
            await asyncio.sleep(start + number / (FACTOR * before) - time.perf_counter())
            tasks.create_task(ask(number, start + seconds, patience))
    (slowest, sizes), busy = watched.result(), (time.process_time() - cpu) / seconds
    good, thirds = len(taken.pop("good")) / seconds, [max(part) for part in np.array_split(sizes, 3)]
    counts = ", ".join(f"{len(taken[kind])} {kind}" for kind in ("refused", "given up", "wrong"))
    refusal = np.percentile(taken["refused"] or [np.nan], [50, 99]) * 1000
    after = await capacity()
    ratio = 2 * good / (before + after)
    print(f"{transport}: capacity {before:.1f}/s before, {after:.1f}/s after; good answers {good:.1f}/s, {ratio:.2f}x")
    print(f"  {counts}; a refusal takes {refusal[0]:.0f} ms at p50 and {refusal[1]:.0f} ms at p99")
    print(f"  the slowest health check takes {slowest * 1000:.1f} ms; the clients use {busy:.0%} of their core")
    print("  peak PSS in each third: " + ", ".join(f"{peak:.0f} MB" for peak in thirds))


def main(transport: str = "http", milliseconds: str = "10", seconds: str = "60", patience: str = "10") -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "m.onnx"), float(milliseconds))
        with server_on_its_own_core(folder) as server, ProcessPoolExecutor(1) as prober:
            # It must fork before grpcio starts its threads.
            prober.submit(int).result()
            uvloop.run(measure(server, prober, transport, int(seconds), float(patience)))


if __name__ == "__main__":
    main(*sys.argv[1:])
