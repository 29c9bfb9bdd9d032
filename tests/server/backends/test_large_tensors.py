"""Large tensors pass through threads. They keep their values and their order, and their memory is given back."""

from contextlib import ExitStack, closing

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.python_models import ensemble, python_model, tensors
from tests.support.server import Server, ask, send, streamed, tensor, wait_for, write_files

STRINGS = np.array([b"%d" % number for number in range(50_000)], object)
TEXT = tensors("input", x="STRING") + tensors("output", y="STRING")
PROGRAM = """
class TritonPythonModel:
    def execute(self, requests):
        (request,) = requests
        x = request.inputs()[0].as_numpy()
        %s
"""
CALLS = """call = pb_utils.InferenceRequest(model_name="cached", requested_output_names=[], inputs=request.inputs())
        return [call.exec()]"""
EMITS = """for count in len(x), 1, len(x) - 1, 2:
            y = pb_utils.Tensor("y", x[:count])
            request.get_response_sender().send(pb_utils.InferenceResponse([y], parameters={"count": count}))
        request.get_response_sender().send(pb_utils.InferenceResponse(error="the end"), 1)"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {
        "sum.onnx": "g (int64[n] x) => (int64[1] y) { y = ReduceSum(x) }",
        "cached/1/model.onnx": "g (string[n] x) => (string[n] y) { y = Identity(x) }",
        "cached/config.pbtxt": "response_cache { enable: true }",
        **python_model("calls", TEXT, PROGRAM % CALLS),
        **python_model("fails", TEXT, PROGRAM % "raise ValueError('no')"),
        **python_model("emits", TEXT + "model_transaction_policy { decoupled: true }", PROGRAM % EMITS),
        **ensemble("half", TEXT, ("cached", {"x": "x"}, {"y": "t"}), ("fails", {"x": "t"}, {"y": "y"})),
    }
    with Server(write_files(tmp_path_factory.mktemp("models"), files), "--allow-python") as running:
        yield running


@pytest.fixture(autouse=True)
def nothing_stays_held(server):
    yield
    wait_for(lambda: server.metric("opweave_held_memory_bytes") == 0)


def test_many_strings_pass_a_python_model_its_call_and_the_cache(server):
    for _ in range(2):
        assert server.infer("http", "calls", {"x": STRINGS})["y"].tolist() == STRINGS.tolist()
    assert server.statistics("cached")["inference_stats"]["cache_hit"]["count"] == 1


def test_decoupled_replies_keep_their_order_and_their_parameters(server):
    *replies, error = streamed(server, [("emits", {"x": STRINGS}, {})])
    for reply, count in zip(replies, [50_000, 1, 49_999, 2], strict=True):
        assert reply.as_numpy("y").tolist() == STRINGS[:count].tolist()
        assert reply.get_response().parameters["count"].int64_param == count
    assert "the end" in str(error)


def test_large_typed_contents(server):
    def total(shape, **contents):
        x = {"name": "x", "datatype": "INT64", "shape": shape, "contents": contents}
        reply = stub.ModelInfer(service_pb2.ModelInferRequest(model_name="sum", inputs=[x]))
        return np.frombuffer(reply.raw_output_contents[0], np.int64).item()

    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        stub = service_pb2_grpc.GRPCInferenceServiceStub(channel)
        assert total([200_000], int64_contents=range(200_000)) == sum(range(200_000))
        for size in 199_999, 200_001:
            with pytest.raises(grpc.RpcError, match="200000"):
                total([size], int64_contents=range(200_000))
        with pytest.raises(grpc.RpcError, match="not in int_contents"):
            total([200_000], int_contents=range(200_000))


def test_a_failed_step_and_clients_that_leave_hold_nothing(server):
    words = tensor(["word"] * 100_000, datatype="BYTES")
    assert "ValueError: no" in ask(server, "half", words).json["error"]
    with ExitStack() as connections:
        for model in "half", "calls", "cached", "fails":
            connections.enter_context(closing(send(server, model, words)))
    assert ask(server, "calls", words).status == 200
