"""The two gRPC transports side by side. grpcio is the oracle for what a client sees of the native one."""

import subprocess
import sys
from contextlib import ExitStack

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support import frames
from tests.support.certificates import self_signed
from tests.support.frames import INFER, LIVE, PING, STREAM, Peer, frame, headers, infer_request
from tests.support.python_models import python_model, tensors
from tests.support.server import Server, adder, infer_inputs, wait_for, write_files

pytestmark = pytest.mark.no_grpcio_run
both = pytest.mark.parametrize("grpc_transport", ["native", "grpcio"])
ONE = infer_request("m", x=np.ones((1, 1), np.float32))
LARGE = infer_request("m", x=np.arange(400_000, dtype=np.float32).reshape(-1, 1))
KEY = [("authorization", "Bearer k")]
FAILING = """
    class TritonPythonModel:
        def execute(self, requests):
            texts = [" 100% \\u00e4\\n\\u4e16 ", "\\u4e16" * 5000]
            text = texts[int(pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()[0])]
            return [pb_utils.InferenceResponse(error=pb_utils.TritonError(text, pb_utils.TritonError.UNAVAILABLE))]
"""
ENDLESS = """
    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for _ in range(300):
                if not sender.is_cancelled():
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.zeros(1 << 18, np.float32))]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m.onnx": adder(1)})


@pytest.fixture(scope="module")
def servers(root, tmp_path_factory):
    sides = tensors("input", x="FP32") + tensors("output", y="FP32")
    files = python_model("failing", sides, FAILING)
    files |= python_model("endless", sides + "model_transaction_policy { decoupled: true }", ENDLESS)
    python = write_files(tmp_path_factory.mktemp("python"), files)
    keys = write_files(tmp_path_factory.mktemp("keys"), {"keys": "k infer"}) / "keys"
    flags = ["--api-keys", keys, "--allow-python", "--max-request-bytes", "2MB", "--max-memory", "64MiB"]
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Server(root, python, *flags, "--grpc-transport", name)) for name in both.args[1]
        }


def observed(server, path, requests, metadata=KEY, **options):
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        call, replies = channel.stream_stream(path)(iter(requests), metadata=metadata, **{"timeout": 60} | options), []
        try:
            for reply in call:
                replies.append(reply)
        except grpc.RpcError:
            pass
        return call.code().name, call.details() or "", tuple(call.trailing_metadata()), replies


def triton(root, grpc_transport, *flags):
    return Server("--model-repository", root, "--grpc-transport", grpc_transport, *flags, command="tritonserver")


def failing(index):
    return infer_request("failing", x=np.array([index], np.float32))


# Each has its expected status and number of replies, and then the arguments of `observed`.
CALLS = {
    "unary": ("OK", 1, INFER, [ONE], {}),
    "empty message": ("OK", 1, LIVE, [b""], {}),
    "large": ("OK", 1, INFER, [LARGE], {}),
    "gzip": ("OK", 1, INFER, [LARGE], {"compression": grpc.Compression.Gzip}),
    "deflate on a stream": ("OK", 3, STREAM, [LARGE, ONE, LARGE], {"compression": grpc.Compression.Deflate}),
    "binary metadata": ("OK", 1, INFER, [ONE], {"metadata": [*KEY, ("a-bin", b"\0\xff"), ("b", "1"), ("b", "2")]}),
    "two messages": ("OK", 1, INFER, [ONE, ONE], {}),
    "no message": ("INVALID_ARGUMENT", 0, INFER, [], {}),
    "not protobuf": ("INVALID_ARGUMENT", 0, INFER, [b"\xff"], {}),
    "wrong input": ("INVALID_ARGUMENT", 0, INFER, [infer_request("m", é=np.ones(1, np.float32))], {}),
    "unknown model": ("NOT_FOUND", 0, INFER, [infer_request("100%")], {}),
    "unknown method": ("UNIMPLEMENTED", 0, "/inference.GRPCInferenceService/Nothing", [b""], {}),
    "no key": ("UNAUTHENTICATED", 0, INFER, [ONE], {"metadata": []}),
    "no key on a stream": ("UNAUTHENTICATED", 0, STREAM, [ONE], {"metadata": []}),
    "not an admin": ("PERMISSION_DENIED", 0, "/inference.GRPCInferenceService/RepositoryModelLoad", [b""], {}),
    "too large": ("RESOURCE_EXHAUSTED", 0, INFER, [bytes(3_000_000)], {}),
    "too large once inflated": (
        "RESOURCE_EXHAUSTED",
        0,
        INFER,
        [bytes(3_000_000)],
        {"compression": grpc.Compression.Gzip},
    ),
    "too large once parsed": ("RESOURCE_EXHAUSTED", 0, INFER, [b"\x2a\0" * 900_000], {}),
    "odd text and a trailer": ("UNAVAILABLE", 0, INFER, [failing(0)], {}),
    "long text": ("UNAVAILABLE", 0, INFER, [failing(1)], {}),
    "empty stream": ("OK", 0, STREAM, [], {}),
    "errors on a stream": ("OK", 3, STREAM, [b"\xff", bytes(3_000_000), ONE], {}),
    "long stream": ("OK", 700, STREAM, [ONE] * 700, {}),
    "status after a reply": (
        "INVALID_ARGUMENT",
        1,
        "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo",
        [b"", b"\xff"],
        {},
    ),
    "deadline": ("DEADLINE_EXCEEDED", 1, "/grpc.health.v1.Health/Watch", [b""], {"timeout": 1.5}),
}


@pytest.mark.parametrize("name", CALLS)
def test_statuses_messages_and_trailers_agree(servers, name):
    code, replies, path, requests, options = CALLS[name]
    native, oracle = (observed(server, path, requests, **options) for server in servers.values())
    assert (oracle[0], len(oracle[3])) == (code, replies)
    # The client words a deadline's message itself, by which side noticed first.
    assert native == oracle if name != "deadline" else native[::3] == oracle[::3]


@both
def test_a_stream_that_falls_far_behind_a_decoupled_model_is_ended(servers, grpc_transport):
    server = servers[grpc_transport]
    with Peer(server, window=0) as peer:
        request = infer_request("endless", x=np.zeros(1, np.float32))
        peer.send(frames.call(1, request, STREAM, KEY))
        wait_for(lambda: server.metric("opweave_requests_total", model="endless", outcome="cancelled"))
        assert observed(server, INFER, [LARGE])[0] == "OK"
        peer.send(b"".join(frame(frames.WINDOW_UPDATE, stream, (1 << 30).to_bytes(4)) for stream in (0, 1)))
        assert "the unread replies" in peer.reply(1)[0]["grpc-message"]


@both
def test_a_client_that_answers_no_ping_is_dropped(root, grpc_transport):
    flags = "--grpc-keepalive-time=300", "--grpc-keepalive-timeout=500"
    with triton(root, grpc_transport, *flags) as server, Peer(server) as silent:
        silent.send(headers(1, STREAM))
        assert PING in [each.kind for each in silent.frames()]


@both
def test_too_many_pings(root, grpc_transport):
    with triton(root, grpc_transport, "--grpc-http2-max-ping-strikes=4") as server, Peer(server) as eager:
        eager.send(headers(1, STREAM) + frame(PING, 0, bytes(8)) * 5)
        assert frames.GOAWAY not in [each.kind for each in eager.settle()]
        # These are enough by themselves, since grpcio does not always count the first ones.
        eager.send(frame(PING, 0, bytes(8)) * 12)
        assert eager.goaway()[1:] == (frames.ENHANCE_YOUR_CALM, b"too_many_pings")


@both
def test_an_endless_call_ends_with_the_grace_of_an_old_connection(root, grpc_transport):
    flags = "--grpc-max-connection-age=1000", "--grpc-max-connection-age-grace=500"
    with triton(root, grpc_transport, *flags) as server:
        assert observed(server, "/grpc.health.v1.Health/Watch", [b""])[0] in ("UNAVAILABLE", "CANCELLED")


@both
def test_every_watcher_hears_of_the_drain(root, grpc_transport):
    with (
        Server(root, "--drain-delay", 60, "--grpc-transport", grpc_transport) as server,
        grpc.insecure_channel(server.addresses["grpc"]) as channel,
    ):
        watchers = [
            health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=30) for _ in range(3)
        ]
        assert {next(watcher).status for watcher in watchers} == {health_pb2.HealthCheckResponse.SERVING}
        watchers.pop().cancel()
        server.process.terminate()
        assert {next(watcher).status for watcher in watchers} == {health_pb2.HealthCheckResponse.NOT_SERVING}


@both
def test_large_messages_over_tls_and_a_clean_exit(root, tmp_path, grpc_transport):
    (certificate, key), x = self_signed(tmp_path / "server"), np.arange(5_000_000, dtype=np.float32).reshape(-1, 1)
    with (
        Server(root, "--tls-cert", certificate, "--tls-key", key, "--grpc-transport", grpc_transport) as server,
        server.client("grpc", ssl=True, root_certificates=certificate) as client,
    ):
        assert np.array_equal(client.infer("m", infer_inputs("grpc", {"x": x})).as_numpy("y"), x + 1)
        server.process.terminate()
        assert server.process.wait(30) == 0 and "without waiting" not in server.output


def test_grpcio_is_only_imported_when_it_is_asked_for():
    script = "import sys, opweave_server.cli.serve, opweave_server.cli.tritonserver; assert 'grpc' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
