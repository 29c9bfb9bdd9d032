"""gRPC clients in Go, JavaScript and C++, which `make tools` installs.

tritonclient is in most tests, the KServe SDK in api/test_v1_and_kserve.py, and HAProxy in deploy/test_replicas.py.
"""

import base64
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support.server import ROOT, unavailable

TOOLS = ROOT / ".tools"
SERVICE = "inference.GRPCInferenceService"


def tool(pattern):
    return next(TOOLS.glob(pattern), None) or unavailable(f"{pattern} is not installed; run `make tools`")


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr * bool(status)


def test_grpcurl_by_reflection(server):
    def grpcurl(verb, request=None, status=0):
        body = ["-d", "@"] if request else []
        command = [tool("grpcurl/bin/grpcurl"), "-plaintext", *body, server.addresses["grpc"], verb]
        return run(*command, input=request, status=status)

    def request(values, model="FP32"):
        contents = {"name": "x", "datatype": "FP32", "shape": [len(values)], "contents": {"fp32_contents": values}}
        return json.dumps({"model_name": model, "inputs": [contents]})

    assert {SERVICE, "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    values = list(range(300_000))
    (raw,) = json.loads(grpcurl(f"{SERVICE}/ModelInfer", request(values)))["rawOutputContents"]
    assert np.frombuffer(base64.b64decode(raw), np.float32).tolist() == values
    assert grpcurl(f"{SERVICE}/ModelStreamInfer", request([1]) * 50).count('"AACAPw=="') == 50
    # Its exit status is 64 and the number of the gRPC status.
    assert "unknown model: 'ä'" in grpcurl(f"{SERVICE}/ModelInfer", request([1], "ä"), status=64 + 5)


def test_grpc_js(server):
    node, env = (
        shutil.which("node") or unavailable("node is not installed"),
        {"NODE_PATH": str(tool("grpc-js/node_modules"))},
    )
    arguments = ROOT / "tests/support/grpc_client.js", ROOT / "proto/inference.proto", server.addresses["grpc"]
    assert json.loads(run(node, *arguments, env=os.environ | env)) == {
        "streamed": [1, 2, 3],
        "many": list(range(300)),
        "large": 900_000,
        "zipped": 1_800_000,
        "error": [5, "Request for unknown model: 'ä' is not found"],
    }


@pytest.mark.parametrize(("transport", "flags"), [("http", []), ("grpc", []), ("grpc", ["--async", "--streaming"])])
def test_perf_analyzer(server, transport, flags):
    def successes():
        return server.metric("opweave_requests_total", model="pair", outcome="success")

    loader, before = tool("glibc/*/sysroot/lib64/ld-linux-*"), successes()
    libraries = [loader.parent, TOOLS / "glibc/lib", *Path("/usr/lib").glob("*-linux-gnu")]
    program = loader, "--library-path", ":".join(map(str, libraries)), tool("perf/perf_analyzer/bin/perf_analyzer")
    target = "-m", "pair", "-i", transport, "-u", server.addresses[transport]
    assert "Request count: 200" in run(*program, *target, "--concurrency-range=4", "--request-count=200", *flags)
    assert successes() == before + 200
