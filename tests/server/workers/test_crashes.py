"""A worker that dies or hangs costs no request but the one that caused it."""

import os
import shutil
import signal
from contextlib import closing

import numpy as np
import psutil
import pytest

from tests.support.models import save_text
from tests.support.python_models import python_model
from tests.support.server import (
    PLUGIN,
    Gate,
    Server,
    ask,
    data,
    index,
    parameters,
    read_reply,
    row,
    send,
    tensor,
    wait_for,
    write_files,
)

CRASH, HANG = -11, -99
FRAGILE = """g (float[n, 1] x) => (float[n, 1] y, float[n, 1] pid) {
    held = %s(x)  safe = test.fragile(held)  y = Neg(safe)  pid = test.process_id(x)
}"""
PID = "g (float[n, 1] x) => (float[n, 1] y) { y = test.process_id(x) }"
GRU = """g (float[s, n, 1] x) => (float[1, n, 1] y) <float[1, 3, 1] w = {1, 1, 1}> {
    all, y = GRU <hidden_size = 1> (x, w, w)
}"""
TENSORS = """max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1 }
output [{ name: "y" data_type: TYPE_FP32 dims: 1 }, { name: "pid" data_type: TYPE_FP32 dims: 1 }]
"""
PROGRAM = """
import ctypes, pathlib

class TritonPythonModel:
    def initialize(self, args):
        if pathlib.Path(%(gate)r, "broken").exists():
            raise RuntimeError("not today")

    def execute(self, requests):
        gate = pathlib.Path(%(gate)r)
        while (gate / "closed").exists():
            (gate / "entered").touch()
            time.sleep(0.005)
        xs = [request.inputs()[0].as_numpy() for request in requests]
        if -11 in xs:
            ctypes.string_at(0)
        if -99 in xs:
            time.sleep(600)
        pid = pb_utils.Tensor("pid", np.float32([[os.getpid()]]))
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", -x), pid]) for x in xs]
"""
BOTH = pytest.mark.parametrize("model", ["graph", "program"])


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def root(tmp_path_factory, gate):
    program = PROGRAM % {"gate": str(gate.folder)}
    files = {
        "graph/1/model.onnxtxt": FRAGILE % gate.node,
        "graph/config.pbtxt": parameters(batching="on"),
        "other.onnxtxt": PID,
        "gru.onnx": GRU,
        **python_model("program", TENSORS + "dynamic_batching {}", program),
        **python_model("stateful", TENSORS + "sequence_batching { max_sequence_idle_microseconds: 90000000 }", program),
    }
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(root):
    flags = ["--allow-python", "--threads", 1, "--max-run-seconds", 4, "--model-control", "explicit"]
    with Server(root, *PLUGIN, *flags, "--load-model", "*") as running:
        yield running


def pid_of(server, model):
    return int(data(ask(server, model, row(1)), -1)[0])


def restarts(server, model):
    return server.metric("opweave_worker_restarts_total", model=model)


def in_one_batch(server, gate, model, values):
    gate.close()
    try:
        first = send(server, model, row(0))
        gate.wait_until_entered()
        waiting = [send(server, model, row(value)) for value in values]
        wait_for(lambda: server.metric("opweave_queue_depth", model=model) == len(values))
    finally:
        gate.open()
    assert data(read_reply(first)) == [0]
    return list(map(read_reply, waiting))


@BOTH
def test_the_request_that_crashes_a_worker_fails_alone(server, gate, model):
    bystander, before = pid_of(server, "other"), restarts(server, model)
    first, culprit, last = in_one_batch(server, gate, model, [1, CRASH, 3])
    assert (data(first), data(last)) == ([-1], [-3])
    assert culprit.status == 500
    assert f"this request crashed model '{model}': its process was ended by SIGSEGV" in culprit.json["error"]
    assert restarts(server, model) == before + 2
    wait_for(lambda: f"the process of model '{model}' was ended by SIGSEGV" in server.output)
    assert pid_of(server, "other") == bystander


def test_a_request_that_is_known_to_crash_a_graph_does_not_run_again(server):
    request = tensor([5, CRASH], [2, 1])
    assert ask(server, "graph", request).status == 500
    worker = pid_of(server, "graph")
    assert "this request crashed" in ask(server, "graph", request).json["error"]
    assert data(ask(server, "graph", tensor([5, 6], [2, 1]))) == [-5, -6]
    assert pid_of(server, "graph") == worker


def test_an_empty_sequence_does_not_end_the_server(server):
    assert ask(server, "gru", tensor([], [0, 1, 1])).status in (200, 400, 500)
    # With all weights 1 and no state, one step gives (1 - sigmoid(x)) * tanh(x).
    assert data(ask(server, "gru", tensor([1], [1, 1, 1]))) == pytest.approx([np.tanh(1) / (1 + np.e)], abs=1e-5)


@BOTH
def test_a_worker_that_is_killed_costs_no_request(server, gate, model):
    worker = pid_of(server, model)
    gate.close()
    running = send(server, model, row(7))
    gate.wait_until_entered()
    os.kill(worker, signal.SIGKILL)
    gate.open()
    reply = read_reply(running)
    assert data(reply) == [-7] and data(reply, 1) != [worker]


@BOTH
def test_a_hung_run_is_stopped(server, model):
    reply = ask(server, model, row(HANG))
    assert reply.status == 500 and "stopped after 4 s (--max-run-seconds)" in reply.json["error"]
    assert data(ask(server, model, row(2))) == [-2]


def test_a_hung_initialize_is_a_failed_load(tmp_path):
    hung = "class TritonPythonModel:\n    execute = None\n    def initialize(self, args): time.sleep(600)"
    write_files(tmp_path, {"other.onnxtxt": PID, **python_model("hung", TENSORS, hung)})
    with Server(tmp_path, *PLUGIN, "--allow-python", "--max-run-seconds", 1) as server:
        assert server.get("/v2/health/ready").status == 200
        assert "did not initialise within 20 seconds" in index(server)["hung", "1"][1]


EXITS = """
class TritonPythonModel:
    def initialize(self, args):
        threading.Thread(target=time.sleep, args=[600]).start()

    %s execute(self, requests):
        x = requests[0].inputs()[0].as_numpy()
        if x.item():
            raise SystemExit(3)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x)])]
"""


@pytest.mark.parametrize("define", ["def", "async def"])
def test_an_exit_does_not_wait_for_the_threads_of_a_model(tmp_path, define):
    with Server(write_files(tmp_path, python_model("m", TENSORS, EXITS % define)), "--allow-python") as server:
        assert "ended with status 3" in ask(server, "m", row(1)).json["error"]
        assert data(ask(server, "m", row(0))) == [0]


def test_a_lost_sequence_is_told_so(server):
    (worker,) = data(ask(server, "stateful", row(1), sequence_id=1, sequence_start=True), 1)
    os.kill(int(worker), signal.SIGKILL)
    wait_for(lambda: restarts(server, "stateful"))
    assert "lost its state" in ask(server, "stateful", row(1), sequence_id=1).json["error"]
    assert data(ask(server, "stateful", row(2), sequence_id=1, sequence_start=True, sequence_end=True)) == [-2]


def test_a_model_that_cannot_start_again_is_not_ready_until_it_can(server, gate):
    worker = pid_of(server, "program")
    (gate.folder / "broken").touch()
    os.kill(worker, signal.SIGKILL)
    wait_for(lambda: "model 'program': the model cannot be started again" in server.output)
    assert server.get("/v2/models/program/ready").status != 200
    reply = ask(server, "program", row(1))
    assert reply.status == 503 and "not today" in reply.json["error"]
    (gate.folder / "broken").unlink()
    wait_for(lambda: server.get("/v2/models/program/ready").status == 200)
    assert data(ask(server, "program", row(1))) == [-1]


def test_a_file_that_crashes_its_loader_is_a_failed_load(server, root):
    save_text(root / "other.onnxtxt", PID.replace("process_id", "fatal"))
    reply = server.post("/v2/repository/models/other/load")
    assert reply.status == 400 and "the process that was loading it was ended by SIGABRT" in reply.json["error"]
    assert index(server)["other", "1"][0] == "READY"
    # The old version does not need its file, even to start again.
    os.kill(worker := pid_of(server, "other"), signal.SIGKILL)
    assert pid_of(server, "other") != worker


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_fork_server_is_replaced(server):
    (fork_server,) = psutil.Process(server.process.pid).children()
    workers = fork_server.children()
    fork_server.kill()
    assert [data(ask(server, model, row(1))) for model in ("graph", "program")] == [[-1], [-1]]
    # On a busy machine, the old workers may have given those answers.
    wait_for(lambda: not any(map(is_alive, workers)))
    assert [data(ask(server, model, row(1))) for model in ("graph", "program")] == [[-1], [-1]]


def test_many_models_share_workers_and_one_that_kills_its_worker_leaves(tmp_path, gate):
    names = [f"m{number}" for number in range(20)]
    write_files(tmp_path, {f"{name}.onnxtxt": FRAGILE % gate.node for name in names})
    with Server(tmp_path, *PLUGIN) as server:
        shutil.rmtree(tmp_path)
        workers = [pid_of(server, name) for name in names]
        assert len(set(workers)) == 6
        culprit = next(name for name, worker in zip(names, workers, strict=True) if workers.count(worker) > 1)
        assert ask(server, culprit, row(CRASH)).status == 500
        assert [pid_of(server, name) for name in names].count(pid_of(server, culprit)) == 1
        assert all(restarts(server, name) <= 1 for name in names if name != culprit)


def test_a_step_of_a_sequence_outlives_its_client(tmp_path, gate):
    graph = "g (float[n, 1] x, float[n, 1] before) => (float[n, 1] y, float[n, 1] after)"
    graph += f"{{ held = {gate.node}(x)  y = Add(held, before)  after = Identity(y) }}"
    config = """max_batch_size: 1 sequence_batching { max_sequence_idle_microseconds: 90000000
        state { input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: 1
                initial_state { name: "zeros" data_type: TYPE_FP32 dims: 1 zero_data: true } } }"""
    with Server(write_files(tmp_path, {"m/1/model.onnxtxt": graph, "m/config.pbtxt": config}), *PLUGIN) as server:
        # The gate refuses 666, and that client never hears of it.
        for key, value in enumerate([10, 666], 1):
            assert data(ask(server, "m", row(1), sequence_id=key, sequence_start=True)) == [1]
            gate.close()
            with closing(send(server, "m", row(value), parameters={"sequence_id": key})):
                gate.wait_until_entered()
            last = send(server, "m", row(100), parameters={"sequence_id": key, "sequence_end": True})
            wait_for(lambda: server.metric("opweave_queue_depth", model="m") == 1)
            gate.open()
            reply = read_reply(last)
            assert data(reply) == [111] if value == 10 else "after its client had gone" in reply.json["error"]
