"""The log as text and as JSON, and names that stay text in the log and the metrics."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from datetime import UTC, datetime
from urllib.parse import quote
from uuid import uuid4

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.odd_names import FORGED, MODEL, TENSOR, write_odd_models
from tests.support.server import (
    FREE_PORTS,
    OPWEAVE,
    PLUGIN,
    Gate,
    Server,
    adder,
    ask,
    index,
    infer_inputs,
    opweave,
    row,
    wait_for,
    write_files,
)

ONE = {"x": np.ones((1, 1), np.float32)}
CHAIN = """platform: "ensemble"
input { name: "x" data_type: TYPE_FP32 dims: [-1, 1] } output { name: "y" data_type: TYPE_FP32 dims: [-1, 1] }
ensemble_scheduling { step { model_name: "m" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""
NOISY_PLUGIN = r"""
import os, subprocess, sys, threading, warnings
import opweave

@opweave.Dialect("noisy").kernel(returns=opweave.like("x", same_shape=True), rows="elementwise")
def speak(x: opweave.Array) -> opweave.Array:
    print("from Python", file=sys.stderr)
    os.write(2, b"from C \xff\n")
    subprocess.run(["sh", "-c", "echo from a child >&2"])
    warnings.warn("a warning")
    thread = threading.Thread(target=lambda: 1 / 0)
    thread.start()
    thread.join()
    return x
"""


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def models(tmp_path_factory, gate):
    gated = f"g (float[n, 1] x) => (y) {{ y = {gate.node} (x) }}"
    files = {"m.onnx": adder(1), "g.onnxtxt": gated, "chain/config.pbtxt": CHAIN}
    return write_odd_models(write_files(tmp_path_factory.mktemp("models"), files))


@pytest.fixture(scope="module")
def server(models):
    with Server(models, *PLUGIN, "--log-format", "json", "--log-requests") as running:
        yield running


def logged(server):
    lines = [json.loads(line) for line in server.output.split("\n")[:-1] if line.startswith("{")]
    return [line for line in lines if line["message"] == "request"]


def requests(server):
    """The log is written in order by a thread, so one more request's line shows that the earlier ones are there."""
    marker = f"marker {uuid4()}"
    server.post("/v2/models/none/infer", {}, {"X-Request-Id": marker})
    wait_for(lambda: marker in server.output)
    return [line for line in logged(server) if not line["request_id"].startswith("marker ")]


def test_a_request_is_a_line_with_its_id_and_stages(server, transport):
    server.infer(transport, "m", ONE, request_id="mine", headers={"x-request-id": "the proxy's"})
    line = requests(server)[-1]
    assert abs(datetime.fromisoformat(line.pop("time")) - datetime.now(UTC)).total_seconds() < 60
    stages = [line.pop(f"{stage}_ms") for stage in ("decode", "queue", "compute", "encode")]
    assert min(stages) >= 0
    assert line.pop("duration_ms") == pytest.approx(sum(stages), abs=0.003)
    expected = {"level": "INFO", "logger": "opweave", "message": "request", "request_id": "mine"}
    assert line == expected | {"model": "m", "version": "1", "outcome": "success"}


def test_without_an_id_the_header_serves_and_then_a_new_one(server, transport):
    for headers in {"x-request-id": "the proxy's", "authorization": "Bearer hush"}, {}, {}:
        server.infer(transport, "m", ONE, headers=headers)
    given, first, second = (line["request_id"] for line in requests(server)[-3:])
    assert given == "the proxy's"
    assert first != second
    assert re.fullmatch("[0-9a-f]{16}", first)
    assert "hush" not in server.output


def test_failures_are_logged_whether_or_not_they_reach_a_model(server):
    replies = [ask(server, "m", row(1, 2)), server.post("/v2/models/none/infer", {}, {"X-Request-Id": "lost"})]
    lines = requests(server)[-2:]
    assert [(line["outcome"], line["error"]) for line in lines] == [("invalid", r.json["error"]) for r in replies]
    assert [line.get("model") for line in lines] == ["m", None]
    assert lines[1]["request_id"] == "lost"


def test_a_grpc_call_that_gave_up_is_logged(server, gate):
    gate.close()
    with server.client("grpc") as client, pytest.raises(tritonclient.grpc.InferenceServerException):
        client.infer("g", infer_inputs("grpc", ONE), client_timeout=0.5, headers={"x-request-id": "impatient"})
    server.infer("grpc", "m", ONE)
    gate.open()
    (line,) = wait_for(lambda: [line for line in requests(server) if line["request_id"] == "impatient"])
    assert line["outcome"] != "success"


def test_a_request_with_wrong_inputs_keeps_its_id(server):
    assert server.post("/v2/models/m/infer", {"inputs": [row(1, 2)], "id": "wrong"}).status == 400
    assert requests(server)[-1]["request_id"] == "wrong"


def test_a_step_has_the_headers_of_its_ensembles_request(server, transport):
    server.infer(transport, "chain", ONE, headers={"x-request-id": "both"})
    assert [(line["model"], line["request_id"]) for line in requests(server)[-2:]] == [("m", "both"), ("chain", "both")]


def test_a_name_that_is_not_utf8_is_listed_with_its_reason(server):
    assert "latin\\udce9" in server.get("/v2/models").json["models"]
    assert "not UTF-8" in index(server)["latin\\udce9", None][1]


def test_a_long_id_is_cut(server):
    server.post("/v2/models/m/infer", {"inputs": [row(1)], "id": "x" * 100_000})
    assert requests(server)[-1]["request_id"] == "x" * 256


def send_odd_requests(server):
    path = f"/v2/models/{quote(MODEL)}/infer"
    assert server.post(path, {"inputs": [row(1, name=TENSOR)], "id": FORGED}).status == 200
    return [ask(server, quote(MODEL), row(1, 2, name=TENSOR)), ask(server, quote(FORGED), row(1))]


def test_names_stay_text_in_json(server):
    errors = [reply.json["error"] for reply in send_odd_requests(server)]
    good, *bad = requests(server)[-3:]
    assert (good["model"], good["request_id"]) == (MODEL, FORGED)
    assert [line["error"] for line in bad] == errors
    assert all(line.isprintable() for line in server.output.split("\n"))


def test_names_stay_text_in_the_plain_log(models):
    with Server(models, *PLUGIN, "--log-requests") as server:
        before = len(server.output)
        send_odd_requests(server)
        wait_for(lambda: server.output[before:].count("\n") >= 3)
        lines = server.output[before:].splitlines()
        assert all(line.isprintable() for line in server.output.split("\n"))
    assert len(lines) == 3
    assert all(re.match(r"[\d-]+ [\d:]+ INFO request request_id=", line) for line in lines)
    assert f"request_id={FORGED!r} model={MODEL!r} version='1' outcome='success' duration_ms=" in lines[0]


def test_names_stay_text_in_the_metrics_and_clients_make_no_labels(server):
    def series():
        return {(sample.name, *sorted(sample.labels.items())) for sample in server.samples()}

    before, count = series(), server.metric("opweave_requests_total", model=MODEL)
    send_odd_requests(server)
    for path in "/v2/models/new/infer", "/v2/models/m/versions/77/infer", "/v1/models/newer:predict":
        assert server.post(path, {}).status == 404
    with pytest.raises(tritonclient.grpc.InferenceServerException, match="unknown model"):
        server.infer("grpc", "newest", ONE)
    assert series() == before
    assert server.metric("opweave_requests_total", model=MODEL) == count + 2


def test_requests_are_not_logged_unless_asked(models):
    with Server(models / "m.onnx", "--log-format", "json") as server:
        assert [ask(server, name, row(1)).status for name in ("m", "none")] == [200, 404]
        server.process.terminate()
        assert server.process.wait() == 0
        assert logged(server) == []


@pytest.mark.parametrize("as_json", [False, True])
def test_an_exception_stays_inside_its_record(as_json):
    script = f"""
from opweave_server.observe.logs import LogSettings, log
LogSettings(as_json={as_json})
log.error("internal error", exc_info=ValueError({FORGED!r}))"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr
    first, *rest = output.splitlines()
    if as_json:
        assert (json.loads(first)["exception"], rest) == (f"ValueError: {FORGED}", [])
    else:
        assert first.endswith("ERROR internal error")
        assert [line.startswith("  ") and line.isprintable() for line in rest] == [True, True]


def test_every_line_of_standard_error_is_json(tmp_path):
    write_files(tmp_path, {"noisy.py": NOISY_PLUGIN, "m.onnxtxt": "g (float[n, 1] x) => (y) { y = noisy.speak(x) }"})
    command = [*OPWEAVE, "serve", "m.onnxtxt", "--plugin", "noisy.py", "--log-format", "json", *FREE_PORTS]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        # The warm-up has run the op by the time that start-up prints its table.
        process.stdout.readline()
        os.kill(process.pid, signal.SIGTERM)
        messages = [json.loads(line)["message"] for line in process.communicate()[1].splitlines()]
    assert {"from Python", "from C \\xff", "from a child", "ZeroDivisionError: division by zero"} <= set(messages)
    assert any("UserWarning: a warning" in message for message in messages)


def test_a_failed_start_is_one_line_of_json(models):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        late = [models / "m.onnx", *FREE_PORTS, "--http-port", taken.getsockname()[1]]
        for arguments, cause in (late, "cannot listen for HTTP"), ([models / "absent"], "absent"):
            line = json.loads(opweave("serve", *arguments, "--log-format", "json", status=1).stderr)
            assert line["level"] == "ERROR"
            assert cause in line["message"]
