"""A million mixed requests over both transports, with varied shapes, disconnects and reloads. Linux only.

    python -m benchmarks.soak [REQUESTS]

Each request carries its own number, so an answer that belongs to another is caught.
"""

import asyncio
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import uvloop

from benchmarks.clients import GrpcClient, HttpClient, server_on_its_own_core
from opweave_server.observe.process_metrics import tree_usage
from tests.support.server import Server, adder, write_files

HTTP_CLIENTS, GRPC_CLIENTS, REQUESTS_BETWEEN_RELOADS = 24, 12, 5000
MODELS = {
    "inline/1/model.onnx": adder(1),
    "ragged/1/model.onnx": "g (float[n, m] x) => (float[n, m] y) <float k = {1}> { y = Add(x, k) }",
    "lowered/1/model.onnxtxt": "g (float[n, m] x) => (float[n, m] y) <float[1] k = {1}> { y = mir.add(x, k) }",
}


async def soak(server: Server, total: int) -> None:
    numbers, outcomes, levels = iter(range(total)), Counter[str](), []
    names, admin = [name.partition("/")[0] for name in MODELS], HttpClient(server)

    async def work(client: HttpClient | GrpcClient, dice: random.Random) -> None:
        for number in numbers:
            model, roll = dice.choice(names), dice.random()
            if number % REQUESTS_BETWEEN_RELOADS == 0:
                levels.append(tree_usage(server.process.pid).resident_bytes / 1e6)
                load = await admin.call("POST", f"/v2/repository/models/{model}/load", _CONFIG % number, 60)
                outcomes["reloads" if load[0] == 200 else "wrong"] += 1
            shape = dice.randint(1, 4), 1 if model == "inline" else dice.choice([1, 2, 3, 8, dice.randint(1, 64)])
            x = np.arange(number, number + shape[0] * shape[1], dtype=np.float32).reshape(shape)
            is_bad, is_impatient = roll < 0.01, roll > 0.99
            outcome = await client.infer(model, x[None] if is_bad else x, 0.001 if is_impatient else 60)
            if is_impatient and not outcome.status:
                outcomes["disconnects"] += 1
            elif is_impatient and outcome.status == 503:
                outcomes["refused for their deadline"] += 1
            elif outcome.status == 400 if is_bad else outcome.values == (x + 1).ravel().tolist():
                outcomes["bad, and refused" if is_bad else f"right by {type(client).__name__}"] += 1
            else:
                outcomes["wrong"] += 1
                print(f"request {number}, by {type(client).__name__}: {outcome}"[:200])

    clients = [HttpClient(server)] * HTTP_CLIENTS + [GrpcClient(server)] * GRPC_CLIENTS
    await asyncio.gather(*(work(client, random.Random(seed)) for seed, client in enumerate(clients)))
    print(f"{total} requests: {outcomes.pop('wrong', 0)} wrong; " + ", ".join(f"{n} {k}" for k, n in outcomes.items()))
    _, early, *_, late = map(np.median, np.array_split(levels, 10))
    print(f"PSS {early:.1f} MB in the second tenth, {late:.1f} MB in the last: {late / early:.3f}x")


# A load with no change would be skipped.
_CONFIG = b'{"parameters": {"config": "{\\"parameters\\": {\\"io_tolerance\\": {\\"string_value\\": \\"%d\\"}}}"}}'

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        root = write_files(Path(folder), MODELS)
        with server_on_its_own_core(root, "--model-control", "explicit", "--load-model", "*") as running:
            uvloop.run(soak(running, int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
