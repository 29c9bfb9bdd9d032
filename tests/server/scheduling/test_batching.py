"""The batcher in a running server. A gate holds one batch in its worker, so that no test depends on timing."""

import signal
from contextlib import closing

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.models import save_text
from tests.support.server import PLUGIN, Gate, Server, data, read_reply, row, send, tensor, wait_for

ROWS = "g (float[n, k] x) => (float[n, k] y, float[n, k] z) { held = %s(x)  y = Neg(held)  z = Abs(held) }"
MASKED = """g (float[n, s] x, int64[n, s] mask) => (float[n, s] y, float[n, 3] fixed)
<int64[1] one = {1}, float[3] three = {1, 2, 3}> {
    held = %s(x)
    weights = Cast <to = 1> (mask)
    kept = Mul(x, weights)
    total = ReduceSum(kept, one)
    y = Add(held, total)
    fixed = Mul(total, three)
}"""


@pytest.fixture(scope="module")
def setup(tmp_path_factory):
    root, gate = tmp_path_factory.mktemp("models"), Gate(tmp_path_factory.mktemp("gate"))
    save_text(root / "rows.onnxtxt", ROWS % gate.node)
    save_text(root / "masked.onnxtxt", MASKED % gate.node)
    save_text(root / "other.onnxtxt", "g (float[k] x) => (y) { y = test.negated(x) }")
    with Server(root, *PLUGIN, "--threads", "1", "--max-queue-seconds", "1e6") as server:
        yield server, gate, root


def hold(server, gate, model="rows"):
    gate.close()
    inputs = [tensor([0], [1, 1]), *([tensor([1], [1, 1], "INT64", "mask")] if model == "masked" else [])]
    first = send(server, model, *inputs)
    gate.wait_until_entered()
    return first


@pytest.fixture
def behind_a_batch(setup):
    """Sends requests in order while the worker is held, then lets it go. Gives their replies and the batches."""
    server, gate, _ = setup

    def run(model, requests, meanwhile=None):
        first, waiting = hold(server, gate, model), []
        for inputs, more in (request if isinstance(request, tuple) else (request, {}) for request in requests):
            waiting.append(send(server, model, *inputs, **more))
            wait_for(lambda: server.metric("opweave_queue_depth", model=model) == len(waiting))
        if meanwhile:
            waiting = meanwhile(waiting)
        gate.open()
        assert read_reply(first).status == 200
        return list(map(read_reply, waiting)), gate.batches[1:]

    yield run
    gate.open()


def test_waiting_requests_run_together_up_to_32_rows(behind_a_batch):
    replies, batches = behind_a_batch("rows", [[row(n, 2 * n)] for n in range(1, 41)])
    assert [data(reply) for reply in replies] == [[-n, -2 * n] for n in range(1, 41)]
    assert batches == [list(range(1, 33)), list(range(33, 41))]


def test_unlike_shapes_and_large_batches_run_apart(behind_a_batch):
    many = [tensor(list(range(100, 140)), [40, 1])]
    requests = [
        [row(1)],
        [row(2, 2)],
        ([row(3)], {"outputs": [{"name": "z"}]}),
        [tensor([4, 5], [2, 1])],
        many,
        [row(6, 6)],
    ]
    replies, batches = behind_a_batch("rows", requests)
    assert batches == [[1, 3, 4, 5], [2, 6], list(range(100, 140))]
    assert [data(reply) for reply in replies[:4]] == [[-1], [-2, -2], [3], [-4, -5]]


def test_a_faulty_request_fails_alone(behind_a_batch):
    replies, batches = behind_a_batch("rows", [[row(1)], [row(666)], [row(3)]])
    assert [reply.status for reply in replies] == [200, 400, 200]
    assert "666 is not allowed" in replies[1].json["error"] and data(replies[2]) == [-3]
    assert batches == [[1, 666, 3], [1], [666], [3]]


def masked(value, mask):
    return [tensor([value] * len(mask), [1, len(mask)]), tensor(mask, [1, len(mask)], "INT64", "mask")]


def test_similar_lengths_are_padded_together_and_trimmed(behind_a_batch):
    masks = [[1] * 2, [1] * 200, [1] * 3, [1, 0], [0, 0], [0, 1], [1] * 198]
    replies, batches = behind_a_batch("masked", [masked(n, mask) for n, mask in enumerate(masks, 1)])
    # Masks that are not ones and then zeros share a batch only at equal length.
    assert list(map(sorted, batches)) == [[1, 3, 4], [2, 7], [5, 6]]
    for n, (mask, reply) in enumerate(zip(masks, replies, strict=True), 1):
        total = n * sum(mask)
        # `fixed` has the size of the padded batch by chance, and must not be trimmed.
        assert (data(reply), data(reply, 1)) == ([n + total] * len(mask), [total, 2 * total, 3 * total])


def test_an_abandoned_request_is_dropped(setup, behind_a_batch):
    server = setup[0]

    def abandon_two(waiting):
        before = server.metric("opweave_requests_total", model="rows", outcome="cancelled")
        with grpc.insecure_channel(server.addresses["grpc"]) as channel:
            call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(grpc_row(9))
            wait_for(lambda: server.metric("opweave_queue_depth", model="rows") == 4)
            call.cancel()
        waiting.pop(1).close()
        wait_for(lambda: server.metric("opweave_requests_total", model="rows", outcome="cancelled") == before + 2)
        return waiting

    assert behind_a_batch("rows", [[row(1)], [row(2)], [row(3)]], abandon_two)[1] == [[1, 3]]


def grpc_row(value):
    x = {"name": "x", "datatype": "FP32", "shape": [1, 1]}
    return service_pb2.ModelInferRequest(
        model_name="rows", inputs=[x], raw_input_contents=[np.float32(value).tobytes()]
    )


def test_a_full_queue_refuses_at_once_and_a_slow_model_blocks_nothing_else(setup):
    server, gate, _ = setup
    first = hold(server, gate)
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        calls = [infer.future(grpc_row(1000 + n)) for n in range(1024)]
        wait_for(lambda: server.metric("opweave_queue_depth", model="rows") == 1024)
        with pytest.raises(grpc.RpcError) as caught:
            infer(grpc_row(1))
        assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
        # The body is not even parsed.
        assert server.post("/v2/models/rows/infer", "not JSON").status == 503
        assert server.metric("opweave_requests_total", model="rows", outcome="rejected") == 2

        assert server.get("/v2/health/ready").status == 200
        assert server.infer("http", "other", {"x": np.float32([4])})["y"] == -4
        gate.open()
        answers = [np.frombuffer(call.result().raw_output_contents[0], np.float32).item() for call in calls]
    assert answers == [-1000 - n for n in range(1024)] and read_reply(first).status == 200


def test_each_thread_of_the_budget_takes_a_batch(setup):
    _, gate, root = setup
    with Server(root / "rows.onnxtxt", *PLUGIN, env={"OPWEAVE_THREADS": "2"}) as server:
        waiting = [hold(server, gate)]
        (gate.folder / "entered").unlink()
        waiting.append(send(server, "rows", row(1)))
        gate.wait_until_entered()
        waiting.append(send(server, "rows", row(2)))
        wait_for(lambda: server.metric("opweave_queue_depth", model="rows") == 1)
        gate.open()
        assert [data(read_reply(connection)) for connection in waiting] == [[0], [-1], [-2]]


def test_sigterm_turns_not_ready_and_finishes_the_work_in_flight(setup):
    _, gate, root = setup
    with Server(root, *PLUGIN, "--threads", "1") as server, grpc.insecure_channel(server.addresses["grpc"]) as channel:
        running, queued = hold(server, gate), send(server, "rows", row(1))
        call = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer.future(grpc_row(2))
        wait_for(lambda: server.metric("opweave_queue_depth", model="rows") == 2)
        body, half_sent = (
            b'{"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}]}',
            server.connection(),
        )
        half_sent.request("POST", "/v2/models/other/infer", body[:9], {"Content-Length": len(body)})
        with closing(server.connection()) as idle:
            idle.request("GET", "/v2/health/ready")
            assert read_reply(idle).status == 200

            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: server.get("/v2/health/ready").status == 400)
            assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest()).status == 2
            assert server.get("/v2/health/live").status == 200
            assert read_reply(send(server, "other", tensor([1]))).status == 503
            gate.open()
            assert [data(read_reply(connection)) for connection in (running, queued)] == [[0], [-1]]
            assert call.result().raw_output_contents[0] == np.float32(-2).tobytes()
            half_sent.send(body[9:])
            assert data(read_reply(half_sent)) == [-3]
            assert server.process.wait(20) == 0


def test_the_drain_has_a_deadline(setup):
    _, gate, root = setup
    with Server(root, *PLUGIN, "--drain-seconds", "0.2") as server, closing(hold(server, gate)):
        server.process.terminate()
        assert server.process.wait(20) == 0
    gate.open()
