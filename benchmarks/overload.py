"""Ten times capacity for a minute, on loopback, with the server on one core. Linux only.

    python -m benchmarks.overload [http | grpc] [MILLISECONDS_A_REQUEST] [SECONDS]

Requests come at a fixed rate whatever the server does, and each client gives up after ten seconds.
"""

import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import uvloop

import opweave
from benchmarks.clients import GrpcClient, HttpClient, server_on_its_own_core
from opweave_server.repository.memory import resident_bytes
from tests.support.models import save_text
from tests.support.server import Server

FACTOR, PATIENCE, CAPACITY_SECONDS, WIDTH = 10, 10, 5, 256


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


async def measure(server: Server, transport: str, seconds: int) -> None:
    client, prober = (HttpClient if transport == "http" else GrpcClient)(server), HttpClient(server)
    taken: defaultdict[str, list[float]] = defaultdict(list)

    async def ask(number: int, end: float) -> None:
        began = time.perf_counter()
        outcome = await client.infer("m", np.full((1, 1), number, np.float32), PATIENCE)
        good, refused = outcome.values == [number], outcome.status == 503 and outcome.says_when_to_retry
        kind = "good" if good else "refused" if refused else "wrong" if outcome.status else "given up"
        if time.perf_counter() < end:
            taken[kind].append(time.perf_counter() - began)

    async def keep_asking(end: float) -> None:
        while time.perf_counter() < end:
            await ask(1, end)

    async def watch(end: float) -> None:
        while (began := time.perf_counter()) < end:
            assert (await prober.call("GET", "/v2/health/ready", b"", PATIENCE))[0] == 200
            taken["health"].append(time.perf_counter() - began)
            taken["rss"].append(resident_bytes(server.process.pid) / 1e6)
            await asyncio.sleep(0.05)

    await asyncio.gather(*(keep_asking(time.perf_counter() + CAPACITY_SECONDS) for _ in range(4)))
    capacity = len(taken.pop("good")) / CAPACITY_SECONDS
    start = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(watch(start + seconds))
        for number in range(round(FACTOR * capacity * seconds)):
            await asyncio.sleep(start + number / (FACTOR * capacity) - time.perf_counter())
            tasks.create_task(ask(number, start + seconds))
    good, thirds = len(taken["good"]) / seconds, [max(part) for part in np.array_split(taken["rss"], 3)]
    print(f"{transport}: capacity {capacity:.0f}/s; good answers {good:.0f}/s, {good / capacity:.2f}x")
    print("  " + ", ".join(f"{len(taken[kind])} {kind}" for kind in ("refused", "given up", "wrong")))
    print(f"  a refusal takes {np.percentile(taken['refused'] or [np.nan], 99) * 1000:.1f} ms at p99")
    print(f"  the slowest health check takes {max(taken['health']) * 1000:.1f} ms")
    print("  peak RSS in each third: " + ", ".join(f"{peak:.0f} MB" for peak in thirds))


def main(transport: str = "http", milliseconds: str = "10", seconds: str = "60") -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "m.onnx"), float(milliseconds))
        with server_on_its_own_core(folder) as server:
            uvloop.run(measure(server, transport, int(seconds)))


if __name__ == "__main__":
    main(*sys.argv[1:])
