"""OpenTelemetry traces, as a collector on loopback receives them."""

import json
import socket
import subprocess
import sys
import time
from itertools import pairwise

import numpy as np
import pytest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from opweave_server.observe.traces import Finished, Tracer
from tests.support.collector import Collector, attributes
from tests.support.server import Server, adder, opweave, row, write_files

ONE = {"x": np.ones((1, 1), np.float32)}
CALLER = "00f067aa0ba902b7"


@pytest.fixture
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m.onnx": adder(1)})


@pytest.fixture(scope="module")
def traced(model):
    with Collector() as collector:
        flags = ["--otlp-endpoint", collector.url, "--log-requests", "--log-format", "json"]
        with Server(model, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "20"}) as server:
            yield server, collector


def test_a_request_continues_its_callers_trace_with_a_span_for_each_stage(traced, transport):
    server, collector = traced
    trace = transport.encode().hex() * 4
    headers = {"traceparent": f"00-{trace}-{CALLER}-01", "tracestate": "acme=7"}
    before = time.time_ns()
    server.infer(transport, "m", ONE, request_id=transport, headers=headers)
    after = time.time_ns()
    top, stages = collector.request(transport)
    assert (top.name, top.kind, top.status.code) == ("infer m", Span.SPAN_KIND_SERVER, Status.STATUS_CODE_UNSET)
    assert (top.trace_id.hex(), top.parent_span_id.hex(), top.trace_state) == (trace, CALLER, "acme=7")
    facts = {"request_id": transport, "model": "m", "version": "1", "outcome": "success"}
    assert attributes(top) == {f"opweave.{key}": value for key, value in facts.items()}
    assert [(s.name, s.trace_id.hex()) for s in stages] == [
        (n, trace) for n in ("decode", "queue", "compute", "encode")
    ]
    assert before < top.start_time_unix_nano == stages[0].start_time_unix_nano
    assert all(a.start_time_unix_nano <= a.end_time_unix_nano == b.start_time_unix_nano for a, b in pairwise(stages))
    assert stages[-1].end_time_unix_nano == top.end_time_unix_nano < after
    assert (collector.paths, collector.services) == ({"/v1/traces"}, {"opweave"})
    line = json.loads(server.output.splitlines()[-1])
    assert (line["trace_id"], line["span_id"]) == (trace, top.span_id.hex())


@pytest.mark.parametrize("parent", ["", "nonsense", f"00-{'0' * 32}-{CALLER}-01"])
def test_without_a_valid_parent_a_trace_begins(traced, parent):
    server, collector = traced
    server.infer("http", "m", ONE, request_id=f"root {parent}", headers={"traceparent": parent} if parent else {})
    top, stages = collector.request(f"root {parent}")
    assert (top.parent_span_id, any(top.trace_id), len(stages)) == (b"", True, 4)


def test_a_caller_that_does_not_sample_is_followed(traced):
    server, collector = traced
    server.infer("http", "m", ONE, headers={"traceparent": f"00-{'ab' * 16}-{CALLER}-00"})
    server.infer("http", "m", ONE, request_id="later")
    collector.request("later")
    assert "ab" * 16 not in {span.trace_id.hex() for span in collector.received}


@pytest.mark.parametrize(("name", "span_name"), [("m", "infer m"), ("none", "infer")])
def test_a_failure_is_a_span_with_its_error(traced, name, span_name):
    server, collector = traced
    reply = server.post(f"/v2/models/{name}/infer", {"inputs": [row(1, 2)]}, {"x-request-id": span_name})
    top, stages = collector.request(span_name)
    assert (top.name, top.status.code, stages) == (span_name, Status.STATUS_CODE_ERROR, [])
    assert top.status.message == reply.json["error"]


def test_stopping_the_server_sends_the_last_spans(model, collector):
    with Server(model, "--otlp-endpoint", collector.url, env={"OTEL_BSP_SCHEDULE_DELAY": "600000"}) as server:
        server.infer("http", "m", ONE)
        server.process.terminate()
        assert server.process.wait() == 0
    assert len(collector.received) == 5


def test_closing_sends_what_waits_whatever_its_text(collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    monkeypatch.setenv("OTEL_SERVICE_NAME", "edge")
    tracer = Tracer(otlp_endpoint=f"{collector.url}/own/path")
    tracer.record(None, Finished(None, {}, (1, 2), "error", "lone \udce9"))
    assert collector.received == []
    tracer.close()
    assert [span.status.message for span in collector.received] == ["lone \\udce9"]
    assert (collector.paths, collector.services) == ({"/own/path"}, {"edge"})


def test_closing_gives_up_on_a_collector_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        script = f"""
from opweave_server.observe.traces import Finished, Tracer
tracer = Tracer(otlp_endpoint="http://127.0.0.1:{deaf.getsockname()[1]}/")
tracer.record(None, Finished(None, {{}}, (1, 2), "error"))
tracer.close()"""
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stderr == "stopping without waiting any longer for the trace collector\n"


def test_a_wrong_endpoint_or_a_missing_extra_is_one_line(model, tmp_path, collector):
    (line,) = opweave("serve", model, "--otlp-endpoint", "127.0.0.1:4317", status=1).stderr.splitlines()
    assert "not a URL such as http://" in line
    write_files(tmp_path, {"without.py": "import sys; sys.modules['opentelemetry.sdk'] = None"})
    done = opweave("serve", model, "--plugin", tmp_path / "without.py", "--otlp-endpoint", collector.url, status=1)
    (line,) = done.stderr.splitlines()
    assert 'pip install ".[otel]"' in line
