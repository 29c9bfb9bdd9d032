"""Version swaps under load, and many models under a memory budget, on loopback. Linux only.

    python -m benchmarks.lifecycle [swaps | budget]

Every answer is checked, and a wrong one counts as a failed request.
"""

import json
import shutil
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from opweave_server.observe.process_metrics import tree_usage
from tests.support.models import save_text
from tests.support.server import Server, read_reply, row

MEGABYTE = 1e6
CLIENTS, MOST_REQUESTS_EACH = 8, 1_000_000
SWAPS = 100
MODELS, BUDGET, REQUESTS = 200, 512e6, 1600
WIDTH = 1024
GRAPH = """g (float[n, 1] x) => (float[n, 1] y) {
    a = MatMul(x, spread)  b = MatMul(a, up)  c = MatMul(b, down)  d = MatMul(c, gather)  y = Add(d, number)
}"""


def write_model(file: Path, number: int) -> None:
    """20 MB of dense layers that answer `number` to an input of 0."""
    shapes = {"spread": (1, WIDTH), "up": (WIDTH, 2440), "down": (2440, WIDTH), "gather": (WIDTH, 1)}
    rng = np.random.default_rng(number)
    weights = {name: (rng.random(shape, np.float32) - 0.5) / 16 for name, shape in shapes.items()}
    save_text(file, GRAPH, number=np.array(number, np.float32), **weights)


def client(server: Server, models: Iterator[str], expected: Callable[[dict], int]) -> Counter[bool]:
    outcomes = Counter[bool]()
    with closing(server.connection()) as connection:
        for model in models:
            connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": [row(0)]}))
            reply = read_reply(connection)
            outcomes[reply.status == 200 and reply.json["outputs"][0]["data"] == [expected(reply.json)]] += 1
    return outcomes


@contextmanager
def watching_memory(server: Server) -> Iterator[list[float]]:
    samples, done = [], threading.Event()

    def watch() -> None:
        while not done.wait(0.1):
            samples.append(tree_usage(server.process.pid).resident_bytes / MEGABYTE)

    threading.Thread(target=watch, daemon=True).start()
    yield samples
    done.set()


def swaps(root: Path) -> None:
    write_model(root / "m/1/model.onnx", 1)
    done, levels = threading.Event(), {}
    with (
        Server(root, "--model-control", "explicit", "--load-model", "m") as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):

        def names() -> Iterator[str]:
            for _ in range(MOST_REQUESTS_EACH):
                if done.is_set():
                    return
                yield "m"

        clients = [pool.submit(client, server, names(), lambda r: int(r["model_version"])) for _ in range(CLIENTS)]
        try:
            for swap in range(1, SWAPS + 1):
                write_model(root / f"m/{swap + 1}/model.onnx", swap + 1)
                assert server.post("/v2/repository/models/m/load").status == 200
                shutil.rmtree(root / f"m/{swap}")
                if swap in (10, SWAPS):
                    with watching_memory(server) as samples:
                        done.wait(1)
                    levels[swap] = float(np.median(samples))
        finally:
            done.set()
        outcomes = sum((each.result() for each in clients), Counter[bool]())
    print(f"swaps: {SWAPS} under {outcomes.total()} requests, of which {outcomes[False]} failed")
    early, late = levels.values()
    print(f"  PSS {early:.0f} MB after the tenth, {late:.0f} MB after the last: {late / early:.2f}x")


def budget(root: Path) -> None:
    for number in range(MODELS):
        write_model(root / f"{number}.onnx", number)
    # Every model at least once, and then a few favourites among many others.
    rng = np.random.default_rng(0)
    order = [*rng.permutation(MODELS), *(rng.zipf(1.3, REQUESTS - MODELS) % MODELS)]
    with Server(root, "--model-control", "lazy", "--memory-budget", f"{BUDGET:.0f}") as server:
        idle = tree_usage(server.process.pid).resident_bytes / MEGABYTE
        with watching_memory(server) as samples, ThreadPoolExecutor(CLIENTS) as pool:
            shares = [map(str, order[at::CLIENTS]) for at in range(CLIENTS)]
            clients = [pool.submit(client, server, share, lambda r: int(r["model_name"])) for share in shares]
            outcomes = sum((each.result() for each in clients), Counter[bool]())
        loaded = len(server.post("/v2/repository/index", {"ready": True}).json)
    print(
        f"budget: {MODELS} models, {outcomes.total()} requests, of which {outcomes[False]} failed; {loaded} stay loaded"
    )
    peak, allowed = max(samples), BUDGET / MEGABYTE + idle
    print(f"  peak PSS {peak:.0f} MB, {peak / allowed:.2f}x the budget plus the idle server ({idle:.0f} MB)")


if __name__ == "__main__":
    for benchmark in swaps, budget:
        if sys.argv[1:] in ([], [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder))
