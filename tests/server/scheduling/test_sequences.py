"""Sequences: control inputs, state that the server holds, and their end."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.support.server import Server, ask, data, read_reply, row, send, streamed, tensor, wait_for, write_files

SUMMER = """g (float[n, 1] x, float[n, 1] before, float[n, 1] start, int32[n, 1] end, bool[n, 1] ready, uint64[n, 1] id)
=> (float[n, 1] total, float[n, 4] signals, float[n, 1] after) <float k = {%s}> {
    scaled = Mul(x, k)  total = Add(scaled, before)  after = Identity(total)
    e = Cast <to = 1> (end)  r = Cast <to = 1> (ready)  i = Cast <to = 1> (id)
    signals = Concat <axis = 1> (start, e, r, i)
}"""
CONFIG = """max_batch_size: 8
sequence_batching {
  max_sequence_idle_microseconds: %d
  oldest { max_candidate_sequences: 4 }
  control_input [
    { name: "start" control [{ kind: CONTROL_SEQUENCE_START fp32_false_true: [-1, 5] }] },
    { name: "end" control [{ kind: CONTROL_SEQUENCE_END int32_false_true: [0, 1] }] },
    { name: "ready" control [{ kind: CONTROL_SEQUENCE_READY bool_false_true: [false, true] }] },
    { name: "id" control [{ kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }] }
  ]
  state [{ input_name: "before" output_name: "after" data_type: TYPE_FP32 dims: [1] %s }]
}"""
FROM_FILE = 'initial_state { data_type: TYPE_FP32 dims: [1] data_file: "hundred" name: "h" }'
OWN_STATE = {
    "own/config.pbtxt": """backend: "python"
        input { name: "x" data_type: TYPE_FP32 dims: [1] } output { name: "total" data_type: TYPE_FP32 dims: [1] }
        sequence_batching {
          max_sequence_idle_microseconds: 60000000
          control_input { name: "START" control { kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1] } }
        }""",
    "own/1/model.py": """
        import triton_python_backend_utils as pb

        class TritonPythonModel:
            def execute(self, requests):
                start, x = (pb.get_input_tensor_by_name(requests[0], name).as_numpy() for name in ("START", "x"))
                if x[0] < 0:
                    raise SystemExit(3)
                self.total = x if start[0] else getattr(self, "total", 0) + x
                return [pb.InferenceResponse([pb.Tensor("total", self.total)])]
    """,
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    files = {f"{name}/1/model.onnx": SUMMER % 1 for name in ("summer", "brief", "swapped")}
    files |= {f"{name}/config.pbtxt": CONFIG % (60e6, "") for name in ("summer", "swapped")}
    files |= {
        "brief/config.pbtxt": CONFIG % (50e3, FROM_FILE),
        "brief/initial_state/hundred": np.float32(100).tobytes(),
    }
    return write_files(tmp_path_factory.mktemp("models"), files | OWN_STATE)


@pytest.fixture(scope="module")
def server(root):
    with Server(root, "--allow-python", "--model-control", "explicit", "--load-model", "*") as running:
        yield running
        # An open sequence does not hold up the end.
        ask(running, "summer", row(1), sequence_id=99, sequence_start=True)
        running.process.terminate()
        assert running.process.wait(20) == 0


def test_state_and_control_inputs(server, transport):
    def step(value, **flags):
        answers = server.infer(transport, "summer", {"x": np.float32([[value]])}, sequence_id=7, **flags)
        assert list(answers) == ["total", "signals"]
        return answers["total"].item(), *answers["signals"][0]

    assert step(1, sequence_start=True) == (1, 5, 0, 1, 7)
    assert step(2) == (3, -1, 0, 1, 7)
    assert step(4, sequence_start=True) == (4, 5, 0, 1, 7)
    assert step(5, sequence_end=True) == (9, -1, 1, 1, 7)
    assert [tensor["name"] for tensor in server.get("/v2/models/summer").json["inputs"]] == ["x"]


def test_many_sequences_at_once_each_keep_their_order(server):
    def sequence(key):
        flags = [{"sequence_id": key, "sequence_start": n == 0, "sequence_end": n == 19} for n in range(20)]
        replies = streamed(server, [("summer", {"x": np.float32([[key + n]])}, flags[n]) for n in range(20)])
        return [reply.as_numpy("total").item() for reply in replies]

    with ThreadPoolExecutor(8) as pool:
        totals = list(pool.map(sequence, range(100, 108)))
    assert totals == [np.cumsum(np.arange(20) + key).tolist() for key in range(100, 108)]


@pytest.mark.parametrize(
    ("given", "parameters", "cause"),
    [
        (row(1), {}, "non-zero or non-empty correlation ID"),
        (row(1), {"sequence_id": 55}, "must specify the START flag"),
        (row(1), {"sequence_id": 1.5}, "not an integer or a string"),
        (row(1), {"sequence_id": "a", "sequence_start": True}, "does not fit the type of input 'id'"),
        (tensor([1, 2], [2, 1]), {"sequence_id": 55, "sequence_start": True}, "batch size of 1"),
    ],
)
def test_misuse(server, given, parameters, cause):
    reply = ask(server, "summer", given, **parameters)
    assert reply.status == 400 and cause in reply.json["error"]


def test_an_initial_state_and_the_idle_timeout(server):
    assert data(ask(server, "brief", row(1), sequence_id=1, sequence_start=True)) == [101]
    wait_for(lambda: time.sleep(0.1) or ask(server, "brief", row(0), sequence_id=1).status == 400)


def test_a_model_with_state_of_its_own_gets_one_sequence_at_a_time(server):
    assert data(ask(server, "own", tensor([1]), sequence_id="a", sequence_start=True)) == [1]
    second = send(
        server, "own", tensor([50]), parameters={"sequence_id": "b", "sequence_start": True, "sequence_end": True}
    )
    wait_for(lambda: server.metric("opweave_queue_depth", model="own") == 1)
    assert data(ask(server, "own", tensor([2]), sequence_id="a", sequence_end=True)) == [3]
    assert data(read_reply(second)) == [50]


def test_a_sequence_does_not_go_on_without_the_process_that_held_its_state(server):
    assert data(ask(server, "own", tensor([5]), sequence_id="c", sequence_start=True)) == [5]
    assert ask(server, "own", tensor([-1]), sequence_id="c").status == 500
    assert "lost its state" in ask(server, "own", tensor([5]), sequence_id="c").json["error"]
    assert data(ask(server, "own", tensor([1]), sequence_id="c", sequence_start=True)) == [1]
    assert data(ask(server, "own", tensor([1]), sequence_id="c", sequence_end=True)) == [2]


def test_a_sequence_ends_on_the_version_that_it_began_on(server, root):
    assert data(ask(server, "swapped", row(1), sequence_id=1, sequence_start=True)) == [1]
    write_files(root, {"swapped/2/model.onnx": SUMMER % 10})
    assert server.post("/v2/repository/models/swapped/load").status == 200
    assert data(ask(server, "swapped", row(1), sequence_id=2, sequence_start=True, sequence_end=True)) == [10]
    last = ask(server, "swapped", row(1), sequence_id=1, sequence_end=True)
    assert (data(last), last.json["model_version"]) == ([2], "1")
    wait_for(
        lambda: (
            {"name": "swapped", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
            in server.post("/v2/repository/index").json
        )
    )
