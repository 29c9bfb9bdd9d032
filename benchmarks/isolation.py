"""What one model's troubles cost the others, and what the workers cost, on loopback. Linux only.

    python -m benchmarks.isolation [kills | load | many] [SCALE]

`kills` is a minute of mixed load, in which a worker is killed every two seconds and one client sends requests that
crash theirs. `load` times two small models while 400 MB load beside them. `many` serves 2,000 tiny models. A SCALE
below 1 shortens each of them.
"""

import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import uvloop

from benchmarks.clients import GrpcClient, HttpClient
from opweave_server.observe.process_metrics import tree_usage
from tests.support.models import save_text
from tests.support.python_models import python_model
from tests.support.server import PLUGIN, Server, adder, parameters, write_files

CRASH, CLIENTS_EACH, PATIENCE = -11, 6, 60
# Its free second axis keeps it off the event loop.
IN_A_WORKER = "g (float[n, m] x) => (float[n, m] y) <float k = {1}> { y = Add(x, k) }"
MIXED = {
    "inline.onnx": adder(1),
    "worker.onnx": IN_A_WORKER,
    "fragile/1/model.onnxtxt": IN_A_WORKER.replace("y = Add(x,", "safe = test.fragile(x)  y = Add(safe,"),
    "fragile/config.pbtxt": parameters(batching="on"),
    **python_model(
        "program",
        'input { name: "x" data_type: TYPE_FP32 dims: [-1, -1] }'
        'output { name: "y" data_type: TYPE_FP32 dims: [-1, -1] }',
        """
        class TritonPythonModel:
            def execute(self, requests):
                answers = [request.inputs()[0].as_numpy() + 1 for request in requests]
                return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)]) for y in answers]
        """,
    ),
}
WIDTH = 2048


def one(value: float) -> np.ndarray:
    return np.full((1, 1), value, np.float32)


async def kills(root: Path, scale: float) -> None:
    outcomes, numbers, dice = Counter[str](), itertools.count(), random.Random(0)
    slowest = dict.fromkeys(["inline", "worker", "fragile", "program"], 0.0)
    with Server(write_files(root, MIXED), *PLUGIN, "--allow-python") as server:
        end = time.monotonic() + 60 * scale

        async def ask(client: HttpClient | GrpcClient, model: str) -> None:
            while (began := time.monotonic()) < end:
                outcome = await client.infer(model, one(number := next(numbers)), PATIENCE)
                slowest[model] = max(slowest[model], time.monotonic() - began)
                is_right = outcome.values == [number + 1]
                outcomes["right" if is_right else "WRONG" if outcome.status == 200 else "FAILED"] += 1

        async def crash(client: HttpClient) -> None:
            while time.monotonic() < end:
                # Each is new, because the server refuses one that it knows without running it.
                outcome = await client.infer("fragile", np.float32([[CRASH], [next(numbers)]]), PATIENCE)
                outcomes["crashing requests refused" if outcome.status == 500 else "FAILED"] += 1

        async def kill() -> None:
            while time.monotonic() < end:
                await asyncio.sleep(2)
                (fork_server,) = psutil.Process(server.process.pid).children()
                for worker in dice.sample(workers := fork_server.children(), min(len(workers), 1)):
                    outcomes["workers killed"] += 1
                    with suppress(psutil.NoSuchProcess):
                        worker.kill()

        clients = [HttpClient(server), GrpcClient(server)] * (CLIENTS_EACH // 2)
        await asyncio.gather(kill(), crash(HttpClient(server)), *(ask(c, model) for c in clients for model in slowest))
        restarts = server.metric("opweave_worker_restarts_total")
    print(f"kills: {outcomes.pop('WRONG', 0)} wrong and {outcomes.pop('FAILED', 0)} failed")
    print("  " + ", ".join(f"{count} {kind}" for kind, count in outcomes.items()) + f", {restarts:.0f} restarts")
    print("  the slowest answer: " + ", ".join(f"{model} {seconds:.2f} s" for model, seconds in slowest.items()))


async def load(root: Path, scale: float) -> None:
    layers = max(round(400e6 * scale / (4 * WIDTH**2)), 1)
    rng = np.random.default_rng(0)
    weights = {f"w{n}": rng.random((WIDTH, WIDTH), np.float32) / WIDTH for n in range(layers)}
    nodes = "  ".join(f"h{n + 1} = MatMul(h{n}, w{n})" for n in range(layers))
    save_text(
        root / "large.onnx", f"g (float[n, {WIDTH}] h0) => (float[n, {WIDTH}] h{layers}) {{ {nodes} }}", **weights
    )
    write_files(root, {"inline.onnx": adder(1), "worker.onnx": IN_A_WORKER})
    with Server(root, "--model-control", "explicit", "--load-model", "inline", "--load-model", "worker") as server:
        client = HttpClient(server)

        async def control(verb: str) -> None:
            assert (await client.call("POST", f"/v2/repository/models/large/{verb}", b"", 600))[0] == 200

        async def latencies(model: str, until: asyncio.Future[None]) -> list[float]:
            times = []
            while not until.done():
                began = time.perf_counter()
                assert (await client.infer(model, one(1), PATIENCE)).values == [2]
                times.append(time.perf_counter() - began)
                await asyncio.sleep(0.001)
            return times

        for model in "inline", "worker":
            usual, beside = [], []
            for _ in range(3):
                usual += await latencies(model, asyncio.ensure_future(asyncio.sleep(2 * scale)))
                beside += await latencies(model, loading := asyncio.ensure_future(control("load")))
                await loading
                await control("unload")
            before, during = (np.quantile(times, 0.99) * 1e3 for times in (usual, beside))
            print(f"load: p99 of '{model}' {before:.2f} ms, and {during:.2f} ms beside a load: {during / before:.2f}x")
            print(f"  the slowest of {len(beside)} took {max(beside) * 1e3:.1f} ms")


async def many(root: Path, scale: float) -> None:
    count = round(2000 * scale)
    for kind, graph in ("on the event loop", adder(1)), ("in workers", IN_A_WORKER):
        write_files(root, {f"m{number}.onnx": graph for number in range(count)})
        began = time.perf_counter()
        with Server(root) as server:
            seconds, client = time.perf_counter() - began, HttpClient(server)
            for number in range(count):
                assert (await client.infer(f"m{number}", one(number), PATIENCE)).values == [number + 1]
            await asyncio.sleep(2)
            usage = tree_usage(server.process.pid)
        print(f"many: {count} models {kind} load in {seconds:.1f} s")
        print(f"  PSS {usage.resident_bytes / 1e6:.0f} MB in {usage.processes} processes")


if __name__ == "__main__":
    for benchmark in kills, load, many:
        if sys.argv[1:2] in ([], [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                uvloop.run(benchmark(Path(folder), float(sys.argv[2]) if sys.argv[2:] else 1))
