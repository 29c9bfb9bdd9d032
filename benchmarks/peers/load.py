"""Checks a running server's answers, and then loads it with h2load in a closed loop."""

import http.client
import re
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np

from benchmarks.clients import INFER
from benchmarks.peers.processes import HOST, Failed, ProcessTree
from benchmarks.peers.workloads import Call, grpc_output, http_output

CONCURRENCY = 32
_GRPC_PREFIX_BYTES = 5


class Figures(NamedTuple):
    rps: float
    p50_ms: float
    p99_ms: float
    cpu_us: float
    failed: int


@dataclass
class Client:
    tree: ProcessTree
    model: str
    http_port: int
    grpc_port: int
    folder: Path

    def request(self, method: str, path: str, call: Call | None = None) -> tuple[bytes, http.client.HTTPMessage]:
        with closing(http.client.HTTPConnection(HOST, self.http_port, timeout=60)) as connection:
            connection.request(method, path, call and call.body, call.headers if call else {})
            answer = connection.getresponse()
            data = answer.read()
        if answer.status != 200:
            raise Failed(f"HTTP {answer.status} {data[:200]!r}")
        return data, answer.headers

    def ask(self, call: Call) -> tuple[np.ndarray, int]:
        """The output tensor, and the size of the answer."""
        if call.wire != "grpc":
            data, headers = self.request("POST", f"/v2/models/{self.model}/infer", call)
            return http_output(data, headers.get("Inference-Header-Content-Length")), len(data)
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"{HOST}:{self.grpc_port}", options) as channel:
            data = channel.unary_unary(INFER)(call.body[_GRPC_PREFIX_BYTES:], timeout=60)
        return grpc_output(data), len(data) + _GRPC_PREFIX_BYTES

    def measure(self, calls: Sequence[Call], seconds: float) -> dict[str, float]:
        self.tree.confine()
        self._verify(calls)
        many, one = self._timed(calls, CONCURRENCY, seconds), self._timed(calls, 1, seconds / 3)
        alone = {"p50_ms": one.p50_ms, "cpu1_us": one.cpu_us, "failed": many.failed + one.failed}
        return many._asdict() | alone | {"pss_mb": self.tree.pss_mb()}

    def _verify(self, calls: Sequence[Call]) -> None:
        """Send distinct requests at once, so that a batcher that mixes up rows is caught."""
        with ThreadPoolExecutor(len(calls)) as pool:
            for call, (got, size) in zip(calls, list(pool.map(self.ask, calls)), strict=True):
                if got.shape != call.expected.shape or not np.allclose(got, call.expected, rtol=1e-3, atol=1e-4):
                    raise Failed("its answer differs from onnxruntime's")
                call.answer_size = size

    def _timed(self, calls: Sequence[Call], concurrency: int, seconds: float) -> Figures:
        """Warm up while finding the rate, and then run for about `seconds`."""
        count, failed = concurrency, 0
        for _ in range(4):
            warm = self._load(calls, concurrency, count, 60)
            failed += warm.failed
            if count / warm.rps > seconds / 10:
                break
            count = max(2 * count, warm.rps * seconds / 6)
        figures = self._load(calls, concurrency, max(2 * concurrency, warm.rps * seconds), 30 + 5 * seconds)
        return figures._replace(failed=figures.failed + failed)

    def _load(self, calls: Sequence[Call], concurrency: int, count: float, most_seconds: float) -> Figures:
        """Send about `count` requests, and wait for them all."""
        if self.model != "text":
            waves = [[(calls[0], concurrency)]]
        elif concurrency > 1:
            # A connection for each length, so that every server gets the same mix.
            waves = [[(call, 1) for call in calls]]
        else:
            waves = [[(call, 1)] for call in calls[::5]]
        streams = sum(connections for wave in waves for _, connections in wave)
        each, logs, good = max(1, round(count / streams)), [], 0
        cpu, deadline = self.tree.cpu_seconds(), time.monotonic() + most_seconds
        for wave in waves:
            running = [self._h2load(call, slot, connections, each) for slot, (call, connections) in enumerate(wave)]
            try:
                for (process, log), (call, _) in zip(running, wave, strict=True):
                    summary = process.communicate(timeout=max(0.1, deadline - time.monotonic()))[0]
                    logs.append(np.array(log.read_text().split(), np.int64).reshape(-1, 3))
                    answered = int((logs[-1][:, 1] // 100 == 2).sum())
                    if call.wire == "grpc":
                        # A gRPC error is an HTTP 200 without a message.
                        answered = min(
                            answered, round(int(re.search(r"\((\d+)\) data", summary)[1]) / call.answer_size)
                        )
                    good += answered
            finally:
                for process, _ in running:
                    process.kill()
        cpu, (starts, _, microseconds) = self.tree.cpu_seconds() - cpu, np.concatenate(logs).T
        if not good:
            raise Failed("every request failed")
        elapsed = ((starts + microseconds).max() - starts.min()) / 1e6
        p50, p99 = np.percentile(microseconds, [50, 99]) / 1e3
        return Figures(good / elapsed, p50, p99, cpu / good * 1e6, streams * each - good)

    def _h2load(self, call: Call, slot: int, connections: int, each: int) -> tuple[subprocess.Popen[str], Path]:
        """Its log gets a line for each request: the start, the status and the microseconds."""
        log = self.folder / f"times{slot}"
        log.unlink(missing_ok=True)
        command = [
            "h2load",
            f"-c{connections}",
            f"-n{connections * each}",
            "-N30",
            "-d",
            call.file,
            f"--log-file={log}",
        ]
        command += [f"--header={name}: {value}" for name, value in call.headers.items()]
        if call.wire == "grpc":
            command.append(f"http://{HOST}:{self.grpc_port}{INFER}")
        else:
            command += "--h1", f"http://{HOST}:{self.http_port}/v2/models/{self.model}/infer"
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True), log
