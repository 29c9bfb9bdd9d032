"""--max-memory in the front: bodies that arrive, requests that wait, and replies that nobody reads."""

import gzip
import json
import socket
from contextlib import ExitStack, suppress

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.models import save_text
from tests.support.server import Server, ask, data, row, tensor, wait_for, write_files

MB = 1 << 20
HALF = 100 * MB
WIDE = 1 << 20
SUM = "g (float[1, n] x) => (float[1, 1] y) <int64[1] second = {1}> { y = ReduceSum(x, second) }"
KEEPS = f"""g (float[1] x, float[{WIDE}] before) => (float[1] y, float[{WIDE}] after) {{
    after = Add(before, x)  y = ReduceMax(after)
}}"""
KEEPS_CONFIG = f"""max_batch_size: 0 sequence_batching {{ max_sequence_idle_microseconds: 60000000 state {{
    input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: {WIDE}
    initial_state {{ name: "zeros" data_type: TYPE_FP32 dims: {WIDE} zero_data: true }}
}} }}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = write_files(tmp_path_factory.mktemp("models"), {"sum.onnx": SUM})
    weights = {"W": np.arange(WIDE, dtype=np.float32)[None]}
    save_text(root / "wide.onnx", f"g (float[n, 1] x) => (float[n, {WIDE}] y) {{ y = Add(x, W) }}", **weights)
    write_files(root, {"keeps/1/model.onnx": KEEPS, "keeps/config.pbtxt": KEEPS_CONFIG})
    with Server(root, "--max-memory", 2 * HALF, "--threads", "1") as server:
        assert server.metric("opweave_max_memory_bytes") == 2 * HALF
        yield server


@pytest.fixture(autouse=True)
def all_memory_returns(server):
    yield
    wait_for(lambda: held(server) == 0)


def held(server):
    return server.metric("opweave_held_memory_bytes")


def connect(server):
    host, port = server.addresses["http"].split(":")
    return socket.create_connection((host, int(port)), 30)


def head(length, model="sum"):
    return b"POST /v2/models/%s/infer HTTP/1.1\r\ncontent-length: %d\r\n\r\n" % (model.encode(), length)


def small_requests_are_answered(server):
    return data(server.post("/v2/models/sum/infer", {"inputs": [row(1, 2)]})) == [3]


def test_open_sequences_count_with_their_state(server):
    def step(number, **flags):
        return ask(server, "keeps", tensor([1]), sequence_id=number, **flags)

    fitting = HALF * 3 // 4 // (4 * WIDE)
    statuses = [step(number, sequence_start=True).status for number in range(1, fitting + 3)]
    assert statuses == [200] * fitting + [503] * 2
    assert held(server) == fitting * 4 * WIDE and small_requests_are_answered(server)
    for number in range(1, fitting + 1):
        assert data(step(number)) == [2] and data(step(number, sequence_end=True)) == [3]


def test_pipelined_requests_wait_until_earlier_replies_are_read(server):
    body = json.dumps({"inputs": [row(1)], "parameters": {"binary_data_output": True}}).encode()
    before = server.statistics("wide")["inference_stats"]
    with connect(server) as wire, wire.makefile("rb") as replies:
        wire.sendall((head(len(body), "wide") + body) * 300)
        wait_for(lambda: held(server) >= 4 * MB and not server.metric("opweave_queue_depth"))
        assert held(server) <= HALF and small_requests_are_answered(server)
        after = server.statistics("wide")["inference_stats"]
        assert sum(after[kind]["count"] - before[kind]["count"] for kind in ("success", "fail")) < 80
        for _ in range(300):
            lines = list(iter(replies.readline, b"\r\n"))
            reply = replies.read(int(lines[-1].split()[-1]))
            assert reply.endswith(np.float32(WIDE).tobytes()) if b" 200 " in lines[0] else b"--max-memory" in reply


def test_unfinished_uploads_share_the_bound(server):
    with ExitStack() as stack:
        for _ in range(8):
            wire = stack.enter_context(connect(server))
            with suppress(OSError):
                wire.sendall(head(30 * MB) + bytes(29 * MB))
        refusal = wire.recv(1000)
        assert refusal.startswith(b"HTTP/1.1 503") and b"--max-memory" in refusal
        assert 29 * MB <= held(server) <= HALF and small_requests_are_answered(server)


def test_what_could_never_fit_is_refused_for_good(server):
    with connect(server) as wire:
        wire.sendall(head(150 * MB) + bytes(MB))
        assert wire.recv(1000).startswith(b"HTTP/1.1 413")
    numbers = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[1,%d],"data":[%s0]}]}' % (
        15 * MB + 1,
        b"0," * 15 * MB,
    )
    for reply, cause in (
        (server.post("/v2/models/sum/infer", numbers), "decoding the request"),
        (
            server.post("/v2/models/sum/infer", gzip.compress(bytes(HALF), 1), {"content-encoding": "gzip"}),
            "decompressed",
        ),
        (server.post("/v2/models/wide/infer", {"inputs": [tensor([0] * 4, [4, 1])]}), "the reply"),
    ):
        assert reply.status == 413 and cause in reply.json["error"] and "--max-memory" in reply.json["error"]


def test_large_json_within_the_bound_is_exact(server):
    values = np.random.default_rng(0).integers(0, 3, 2 * MB).tolist()
    assert data(server.post("/v2/models/sum/infer", {"inputs": [row(*values)]})) == [sum(values)]
    assert server.post("/v1/models/sum:predict", {"instances": [values]}).json == {"predictions": [[sum(values)]]}
    assert server.post("/v1/models/sum:predict", {"instances": [{"x": values}]}).json["predictions"] == [[sum(values)]]
    assert data(server.post("/v2/models/wide/infer", {"inputs": [row(1)]})) == list(range(1, WIDE + 1))
    assert server.post("/v1/models/wide:predict", {"inputs": [[1]]}).json == {"outputs": [list(range(1, WIDE + 1))]}


def test_grpcio_counts_a_reply_until_it_is_read(tmp_path):
    write_files(tmp_path, {"zeros.onnx": "g (int64[1] x) => (float[n] y) { y = ConstantOfShape(x) }"})
    x = {"name": "x", "datatype": "INT64", "shape": [1], "contents": {"int64_contents": [4 * MB]}}
    request = service_pb2.ModelInferRequest(model_name="zeros", inputs=[x])
    # With no probing, the client's window stays small.
    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with (
        Server(tmp_path, "--grpc-transport=grpcio") as server,
        grpc.insecure_channel(server.addresses["grpc"], options) as channel,
    ):
        replies = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([request]))
        wait_for(lambda: server.statistics("zeros")["inference_stats"]["success"]["count"])
        assert held(server) >= 16 * MB
        assert [len(reply.infer_response.raw_output_contents[0]) for reply in replies] == [16 * MB]
        wait_for(lambda: held(server) == 0)
