"""Clients that are slow, silent, too many or gone."""

import json
import os
import signal
import socket
import threading
from contextlib import closing, suppress
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException

from tests.support.server import (
    PLUGIN,
    Gate,
    Server,
    adder,
    ask,
    data,
    infer_inputs,
    read_reply,
    row,
    send,
    tensor,
    wait_for,
    write_files,
)

HEAD = b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: 1000\r\n"
LOOP = """g (int64[] trips) => (float[] y) <float zero = {0}, bool going = {1}> {
    y = Loop(trips, going, zero) <body = step (int64 i, bool go, float sum) => (bool on, float next) {
        on = Identity(go)  one = Constant <value = float {1}> ()  next = %s }> }"""
FOREVER = 2**62
ESTABLISHED = "01"
INFER = "/inference.GRPCInferenceService/ModelInfer"


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def strict(tmp_path_factory, gate):
    files = {
        "m.onnx": adder(1),
        "big.onnx": "g (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }",
        "held/1/model.onnxtxt": f"g (float[n, 1] x) => (float[n, 1] y) {{ y = {gate.node}(x) }}",
        "held/config.pbtxt": "max_batch_size: 4 dynamic_batching { default_queue_policy { max_queue_size: 1 } }",
        "loop.onnx": LOOP % "Add(sum, one)",
        "kernel_loop.onnxtxt": LOOP % "test.negated(sum)",
    }
    root = write_files(tmp_path_factory.mktemp("models"), files)
    with Server(root, *PLUGIN, "--idle-seconds", 2, "--threads", 1, "--max-request-bytes", "1MB") as server:
        yield server


def connect(server, port="http"):
    return socket.create_connection(tuple(server.addresses[port].split(":")), timeout=60)


def until_closed(link):
    with suppress(ConnectionResetError):
        return link.makefile("rb").read()
    return b""


def test_silent_and_stalled_connections_are_closed(strict):
    before = strict.metric("opweave_unrouted_requests_total", outcome="invalid")
    silent = [connect(strict, port) for port in ("http", "metrics", "grpc")]
    stalled = [connect(strict) for _ in range(3)]
    stalled[2].sendall(HEAD.replace(b"1000", b"900000") + b"Inference-Header-Content-Length: 9\r\n\r\n{")
    stalled[0].sendall(HEAD)
    stalled[1].sendall(HEAD + b"\r\n{")
    assert all(b"HTTP/1.1" not in until_closed(link) for link in silent)
    assert all(until_closed(link).startswith(b"HTTP/1.1 408") for link in stalled)
    assert strict.metric("opweave_unrouted_requests_total", outcome="invalid") == before + 3


@pytest.mark.parametrize("start", [HEAD + b"X: ", HEAD + b"\r\n"], ids=["headers", "body"])
def test_a_trickle_does_not_keep_a_connection(strict, start):
    with connect(strict) as link:
        link.sendall(start)
        link.settimeout(0.1)
        for _ in range(600):
            link.sendall(b" ")
            with suppress(TimeoutError):
                assert link.recv(100).startswith(b"HTTP/1.1 408")
                return
    pytest.fail("it was never refused")


def test_a_client_that_reads_no_reply_is_dropped(strict):
    connection = send(strict, "big", tensor([8_000_000], datatype="INT64", name="size"))
    port = f":{connection.sock.getsockname()[1]:04X}"
    wait_for(lambda: f"{port} {ESTABLISHED} " not in Path("/proc/net/tcp").read_text())
    assert len(until_closed(connection.sock)) < 8_000_000 * len("0.0,")


def test_a_client_that_waits_for_a_slow_model_is_not_idle_and_the_surplus_is_told_to_retry(strict, gate):
    gate.close()
    running = send(strict, "held", row(1))
    gate.wait_until_entered()
    queued = send(strict, "held", row(2))
    wait_for(lambda: strict.metric("opweave_queue_depth", model="held"))
    refused = ask(strict, "held", row(3))
    assert (refused.status, refused.headers["retry-after"]) == (503, "1")
    with grpc.insecure_channel(strict.addresses["grpc"]) as channel, pytest.raises(grpc.RpcError) as raised:
        service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(service_pb2.ModelInferRequest(model_name="held"))
    assert raised.value.code() == grpc.StatusCode.UNAVAILABLE
    assert ("grpc-retry-pushback-ms", "1000") in raised.value.trailing_metadata()
    assert strict.metric("opweave_requests_total", model="held", outcome="rejected") == 2
    with connect(strict) as later:
        until_closed(later)
    gate.open()
    assert [data(read_reply(connection)) for connection in (running, queued)] == [[1], [2]]


def test_a_refused_connection_serves_its_next_request(strict, gate):
    # Refusals are held back only once a request has had to wait.
    for _ in range(2):
        gate.close()
        running = send(strict, "held", row(1))
        gate.wait_until_entered()
        queued = send(strict, "held", row(2))
        wait_for(lambda: strict.metric("opweave_queue_depth", model="held"))
        with closing(strict.connection()) as connection:
            for model, status in [("held", 503), ("m", 200)] * 3:
                connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": [row(3)]}))
                assert read_reply(connection).status == status
        with pytest.raises(InferenceServerException, match="UNAVAILABLE"):
            strict.infer("grpc", "held", {"x": np.ones((1, 1), np.float32)})
        gate.open()
        assert [data(read_reply(connection)) for connection in (running, queued)] == [[1], [2]]


@pytest.mark.parametrize("model", ["loop", "kernel_loop"])
def test_a_runaway_loop_stops_when_its_client_goes(strict, model):
    def cancelled():
        return strict.metric("opweave_requests_total", model=model, outcome="cancelled")

    with closing(send(strict, model, tensor([FOREVER], [], "INT64", "trips"))):
        behind = send(strict, model, tensor([4], [], "INT64", "trips"))
        wait_for(lambda: strict.metric("opweave_queue_depth", model=model) == 1)
        assert data(ask(strict, "m", row(1))) == [2]
    assert data(read_reply(behind)) == [4 if model == "loop" else 0]
    with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
        strict.infer("grpc", model, {"trips": np.array(FOREVER)}, client_timeout=0.5)
    wait_for(lambda: cancelled() == 2)


def test_refusals_that_reach_no_model_are_counted(strict):
    before = strict.metric("opweave_unrouted_requests_total")
    with connect(strict) as link:
        link.sendall(b"not HTTP\r\n\r\n")
        until_closed(link)
    assert strict.post("/v2/models/m/infer", bytes(2_000_000)).status == 413
    assert strict.post("/v2/models/m/infer", b"x", {"Content-Encoding": "gzip"}).status == 400
    with grpc.insecure_channel(strict.addresses["grpc"]) as channel:
        for body, cause in (b"\xff", "not a valid"), (bytes(2_000_000), "--max-request-bytes"):
            with pytest.raises(grpc.RpcError, match=cause):
                channel.unary_unary(INFER)(body)
    assert strict.metric("opweave_unrouted_requests_total") == before + 5


def test_a_grpc_call_without_a_whole_message_is_ended_and_counted(strict):
    def silence():
        ended.wait(60)
        yield b""

    def counts():
        return np.array([strict.metric("opweave_unrouted_requests_total", outcome=o) for o in ("invalid", "cancelled")])

    before, ended = counts(), threading.Event()
    with grpc.insecure_channel(strict.addresses["grpc"]) as channel:
        for messages, cause in (iter(()), "ended before its message"), (silence(), "too long to arrive"):
            with pytest.raises(grpc.RpcError, match=cause):
                channel.stream_unary(INFER)(messages, timeout=30)
        ended.set()
        for compression in grpc.Compression.NoCompression, grpc.Compression.Gzip:
            with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
                channel.unary_unary(INFER)(bytes(30_000_000), compression=compression)
    # grpcio does not tell us why a call had no message.
    wait_for(
        lambda: list(counts() - before) == ([1, 3] if os.environ["OPWEAVE_GRPC_TRANSPORT"] == "grpcio" else [4, 0])
    )


def test_grpc_metadata_has_the_limit_of_http_headers(strict):
    inputs = {"x": np.ones((1, 1), np.float32)}
    assert all(strict.infer("grpc", "m", inputs, headers={"a": "b" * 60_000})["y"] == 2 for _ in range(10))
    with pytest.raises(InferenceServerException, match="metadata size"):
        strict.infer("grpc", "m", inputs, headers={"a": "b" * 35_000, "c": "d" * 35_000})


def test_old_connections_are_ended_with_no_request_lost(tmp_path):
    with Server(write_files(tmp_path, {"m.onnx": adder(1)}), "--max-connection-age", 0.5) as server:
        with closing(server.connection()) as connection:

            def is_last():
                connection.request("POST", "/v2/models/m/infer", json.dumps({"inputs": [row(1)]}))
                reply = read_reply(connection)
                return data(reply) == [2] and reply.headers["connection"] == "close"

            wait_for(is_last)
        with grpc.insecure_channel(server.addresses["grpc"]) as channel:
            states, stub = [], service_pb2_grpc.GRPCInferenceServiceStub(channel)
            channel.subscribe(states.append)
            ready = grpc.ChannelConnectivity.READY
            wait_for(lambda: stub.ServerLive(service_pb2.ServerLiveRequest()).live and states.count(ready) > 1)


def test_the_drain_delay_goes_on_answering_while_not_ready(tmp_path):
    with Server(write_files(tmp_path, {"m.onnx": adder(1)}), "--drain-delay", 60) as server:
        server.process.send_signal(signal.SIGTERM)
        wait_for(lambda: server.request("GET", "/v2/health/ready", port="metrics").status == 400)
        assert data(ask(server, "m", row(1))) == [2]
        assert server.infer("grpc", "m", {"x": np.ones((1, 1), np.float32)})["y"] == 2
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_an_idle_stream_does_not_hold_up_the_exit(tmp_path):
    with Server(write_files(tmp_path, {"m.onnx": adder(1)})) as server, server.client("grpc") as client:
        replies = []
        client.start_stream(lambda result, error: replies.append(result))
        client.async_stream_infer("m", infer_inputs("grpc", {"x": np.ones((1, 1), np.float32)}))
        wait_for(lambda: replies)
        server.process.terminate()
        assert server.process.wait() == 0
        assert "without waiting" not in server.output
