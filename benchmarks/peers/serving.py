"""Serves the same ONNX files from opweave and from other servers, each on one core, and prints a table and a chart.

Run it as `make bench`. docs/performance.md has the method.
"""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import grpc
import psutil

from benchmarks import chart
from benchmarks.peers import results, workloads
from benchmarks.peers.installing import ADAPTERS, CACHE, ONNXRUNTIME, environment, installed, say
from benchmarks.peers.load import Client
from benchmarks.peers.processes import HOST, LOAD_CORE, OPWEAVE, SERVER_CORE, Failed, free_ports, launched
from benchmarks.peers.results import Row
from benchmarks.peers.workloads import WORKLOADS, Call


class Peer(NamedTuple):
    adapter: str
    packages: Sequence[str]
    variants: Mapping[str, Sequence[str]]
    """For each of its settings, the wire formats or the single workloads that it takes.

    `plain` does not batch, `batch` takes up to 32 requests and waits up to 1 ms, and `nowait` batches with no delay.
    """


_ALL, _HTTP, _NO_BINARY = ["json", "binary", "grpc"], ["json", "binary"], ["json", "grpc"]
_TRITON = ["nvidia-pytriton==0.7.0"]
PEERS = {
    "triton": Peer("triton", _TRITON, {"plain": _ALL, "batch": _ALL, "nowait": ["tiny-http", "tiny-grpc"]}),
    "triton-py": Peer("triton", _TRITON, {"plain": _ALL, "batch": _ALL}),
    "mosec": Peer("mosec", ["mosec==0.9.8", "orjson"], {"plain": _HTTP, "batch": _HTTP}),
    "mlserver": Peer("mlserver", ["mlserver==1.7.1", "httptools"], {"plain": _NO_BINARY, "batch": _NO_BINARY}),
    "kserve": Peer("kserve", ["kserve==0.21.0"], {"plain": _ALL}),
    "litserve": Peer("litserve", ["litserve==0.2.19", "orjson"], {"plain": _HTTP, "batch": _HTTP}),
    "bentoml": Peer(
        "bentoml",
        ["bentoml==1.4.40", "orjson", "uvloop", "httptools"],
        {"plain": _HTTP, "batch": ["tiny-http", "image-json"]},
    ),
}
_OUR_VARIANTS = {"default": _ALL}
_ERRORS = (Failed, OSError, ValueError, grpc.RpcError, psutil.Error, subprocess.TimeoutExpired)


def samples_of(
    target: str, variant: str, model: str, names: Sequence[str], options: argparse.Namespace
) -> Iterator[Row]:
    """Start a server once, and measure each of the named workloads on it."""
    calls, repository = {name: workloads.calls(name) for name in names}, workloads.repository(model)
    http_port, grpc_port, metrics_port = free_ports(3)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        if peer := PEERS.get(target):
            command = [installed(peer.adapter, peer.packages), ADAPTERS / f"peer_{peer.adapter}.py"]
            file = repository / model / "1/model.onnx"
            settings = {
                "TARGET": target,
                "VARIANT": variant,
                "NAME": model,
                "MODEL": file,
                "HTTP": http_port,
                "GRPC": grpc_port,
            }
            env = environment(TMPDIR=folder, PYTHONPATH=ADAPTERS, **{f"BENCH_{k}": v for k, v in settings.items()})
        else:
            command = [OPWEAVE if target == "opweave" else options.baseline, "serve", repository, "--host", HOST]
            command += "--http-port", http_port, "--grpc-port", grpc_port, "--metrics-port", metrics_port
            command, env = command + options.flags, environment(TMPDIR=folder)
        with launched(f"{target}-{variant}-{model}", command, env, Path(folder)) as tree:
            client, start = Client(tree, model, http_port, grpc_port, Path(folder)), 0.0
            for name in names:
                try:
                    answered = tree.first_answer(partial(_ask_once_ready, client, calls[name][0], not peer))
                    start = start or answered
                    sample = client.measure(calls[name], options.seconds) | {"start_s": start}
                except _ERRORS as error:
                    sample = {"error": " ".join(str(error).split())[:240]}
                yield {"workload": name, "target": target, "variant": variant} | sample


def _ask_once_ready(client: Client, call: Call, has_readiness: bool) -> None:
    if has_readiness:
        client.request("GET", "/v2/health/ready")
    client.ask(call)


def one_round(targets: Sequence[str], so_far: Sequence[Row], options: argparse.Namespace) -> Iterator[Row]:
    for model in dict.fromkeys(WORKLOADS[name].model for name in options.workloads):
        names = [name for name in options.workloads if WORKLOADS[name].model == model]
        os.sched_setaffinity(0, {SERVER_CORE})
        for variant, figures in workloads.in_process(model, options.seconds / 3):
            yield from ({"workload": name, "target": "ort", "variant": variant} | figures for name in names)
        # h2load inherits this.
        os.sched_setaffinity(0, {LOAD_CORE})
        for target in targets:
            for variant, takes in (PEERS[target].variants if target in PEERS else _OUR_VARIANTS).items():
                taken = [name for name in names if {name, WORKLOADS[name].wire} & set(takes)]
                if worthwhile := [name for name in taken if not results.is_beaten(so_far, name, target, variant)]:
                    yield from samples_of(target, variant, model, worthwhile, options)


def parsed_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=3, help="of a run with 32 clients; one client gets a third")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, default=CACHE / "serving.json", help="where every sample goes")
    parser.add_argument("--chart", type=Path, default=CACHE / "serving.svg")
    parser.add_argument("--baseline", type=os.path.abspath, help="another build's `opweave` command, to measure too")
    parser.add_argument("--flags", type=shlex.split, default=[], help="more flags for `opweave serve`")
    parser.add_argument("--install", action="store_true", help="only install the peers and make the models")
    options = parser.parse_args()
    if not shutil.which("h2load"):
        parser.error("h2load is not on PATH; Debian has it in nghttp2-client")
    if SERVER_CORE == LOAD_CORE or options.rounds < 1:
        parser.error("the benchmark needs two cores and at least one round")
    return options


def main() -> int:
    options = parsed_options()
    for name in options.peers:
        installed(PEERS[name].adapter, PEERS[name].packages)
    for name in options.workloads:
        workloads.repository(WORKLOADS[name].model)
    if options.install:
        return 0
    if (busy := psutil.cpu_percent(0.5)) > 10:
        say(f"warning: the machine is already {busy:.0f}% busy, so only the CPU times mean much")
    targets, samples = [*options.peers, *["opweave-baseline"] * bool(options.baseline), "opweave"], []
    for turn in range(options.rounds):
        for sample in one_round(targets[:: -1 if turn % 2 else 1], results.summarised(samples), options):
            outcome = sample.get("error") or "{rps:.0f}/s, {cpu_us:.0f} µs of CPU each".format_map(sample)
            say(f"round {turn + 1}", "{workload} {target}/{variant}:".format_map(sample), outcome)
            samples.append(sample)
    rows = results.summarised(samples)
    tables = {name: [row for row in rows if row["workload"] == name] for name in options.workloads}
    for name, table in tables.items():
        results.print_details(name, table)
    results.print_summary(tables)
    conditions = {"onnxruntime": ONNXRUNTIME, "seconds": options.seconds, "busy_percent": busy}
    ratios = {name: results.ratios(table) for name, table in tables.items()}
    options.json.write_text(json.dumps(conditions | {"rows": rows, "samples": samples, "ratios": ratios}))
    chart.draw(rows, options.chart)
    print(f"\nThe chart is {options.chart}, and the samples are in {options.json}.")
    return int(not all(results.is_sound(row) for row in rows if row["target"] == "opweave"))


if __name__ == "__main__":
    # So that the running server is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
