"""What an open /ui, request logs and traces cost the server, on loopback. Linux only.

    python -m benchmarks.observing [page | requests | stalls]

`page` needs `chromium` on PATH. It reads the server's CPU time with no page and then with one, under the same requests.
`requests` reads it for tiny requests over one connection, with each option in turn.
`stalls` loads many models, and times health checks while each route that lists them all is called.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from tests.support.browser import chromium
from tests.support.collector import Collector
from tests.support.server import Server, adder, read_reply, row, write_files

SECONDS, REQUESTS, ROUNDS = 8, 1000, 3
MANY_MODELS = 2000
CASES = [(3, 0), (200, 10)]
"""How many models there are, and how many of them get a request in each second."""


def cpu_seconds(pid: int) -> float:
    """From the scheduler's own count, which is finer than the ticks in /proc/PID/stat."""
    return sum(int(file.read_text().split()[0]) for file in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def ask_each(server: Server, models: Iterable[int]) -> None:
    body = json.dumps({"inputs": [row(1)]}).encode()
    with closing(server.connection()) as connection:
        for model in models:
            connection.request("POST", f"/v2/models/{model}/infer", body)
            assert read_reply(connection).status == 200


def share_of_a_core(server: Server, busy: int) -> float:
    began, used = time.monotonic(), cpu_seconds(server.process.pid)
    for _ in range(SECONDS):
        ask_each(server, range(busy))
        time.sleep(1)
    return (cpu_seconds(server.process.pid) - used) / (time.monotonic() - began)


def measure_page(models: int, busy: int, root: Path) -> None:
    write_files(root, {f"{number}.onnx": adder(number) for number in range(models)})
    with Server(root) as server, chromium() as browser:
        closed = share_of_a_core(server, busy)
        page = browser.new_page()
        page.goto(f"http://{server.addresses['http']}/ui")
        page.get_by_text(f"{models} of {models} ready").wait_for()
        opened = share_of_a_core(server, busy)
        polls = page.evaluate("performance.getEntriesByType('resource').filter(e => e.name.includes('/live')).length")
    print(
        f"{models} models, {busy} of them busy: {closed:.2%} of a core with no page, {opened:.2%} with one "
        f"that polled {polls} times, so it costs {opened - closed:.2%}"
    )


def page(root: Path) -> None:
    for models, busy in CASES:
        measure_page(models, busy, root / str(models))


def seconds_a_request(server: Server) -> float:
    used = cpu_seconds(server.process.pid)
    ask_each(server, [0] * REQUESTS)
    return (cpu_seconds(server.process.pid) - used) / REQUESTS


def requests(root: Path) -> None:
    write_files(root, {"0.onnx": adder(0)})
    sampled = {"OTEL_TRACES_SAMPLER": "parentbased_traceidratio", "OTEL_TRACES_SAMPLER_ARG": "0.01"}
    with Collector() as collector:
        options = {
            "neither": ([], {}),
            "a JSON line": (["--log-requests", "--log-format", "json"], {}),
            "every trace": (["--otlp-endpoint", collector.url], {}),
            "1% of traces": (["--otlp-endpoint", collector.url], sampled),
        }
        costs = {}
        for name, (flags, env) in options.items():
            with Server(root, *flags, env=env) as server:
                costs[name] = min(seconds_a_request(server) for _ in range(ROUNDS))
            print(f"{name}: {costs[name] * 1e6:.0f} µs of CPU a request, {costs[name] / costs['neither']:.2f}x")


def longest_wait(server: Server, call: Callable[[], object]) -> float:
    """The slowest of the health checks that are sent, one after another, during a call."""
    longest = 0.0
    with ThreadPoolExecutor(1) as pool, closing(server.connection()) as connection:
        calling = pool.submit(call)
        while not calling.done():
            began = time.perf_counter()
            connection.request("GET", "/v2/health/live")
            connection.getresponse().read()
            longest = max(longest, time.perf_counter() - began)
        calling.result()
    return longest


def fetch(server: Server, method: str, path: str) -> None:
    """Parsing the reply would hold up the thread that times the health checks."""
    with closing(server.connection()) as connection:
        connection.request(method, path)
        reply = connection.getresponse()
        assert reply.status == 200 and reply.read()


def stalls(root: Path) -> None:
    write_files(root, {f"{number}.onnx": adder(number) for number in range(MANY_MODELS)})
    routes = ["POST /ui/api/live", "GET /v2/models/stats", "POST /v2/repository/index", "GET /openapi.json"]
    with Server(root, "--model-control", "lazy") as server, server.client("grpc") as client:
        calls = {route: partial(fetch, server, *route.split()) for route in routes}
        calls |= {"ModelStatistics": client.get_inference_statistics}
        calls |= {"RepositoryIndex": client.get_model_repository_index}
        for name, call in calls.items():
            waits = []
            for _ in range(ROUNDS):
                ask_each(server, range(MANY_MODELS))
                waits.append(f"{longest_wait(server, call) * 1000:.0f}")
            print(f"{name}, {MANY_MODELS} busy models: the longest waits were {', '.join(waits)} ms")


if __name__ == "__main__":
    for benchmark in page, requests, stalls:
        if sys.argv[1:] in ([], [benchmark.__name__]):
            with tempfile.TemporaryDirectory() as folder:
                benchmark(Path(folder))
