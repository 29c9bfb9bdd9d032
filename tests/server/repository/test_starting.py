"""The ports open before any download, a hung `initialize` holds up no other model, and a lazy model is always found."""

import os
import socket
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests.support.python_models import X_TO_Y, ensemble, python_model
from tests.support.server import (
    OPWEAVE,
    Server,
    adder,
    ask,
    data,
    index,
    read_reply,
    row,
    send,
    tensor,
    wait_for,
    write_files,
)

IMPATIENT = """
from opweave_server.repository import budget, control
budget._LONGEST_TURN_SECONDS = 0.2
control._TURN_SECONDS, control._START_SECONDS = 0.1, %s
import opweave_server.__main__
"""
WAITS_FOR_A_FILE = """
class TritonPythonModel:
    def initialize(self, args):
        while not os.path.exists(%r):
            time.sleep(0.01)

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([7]))])]
"""
CALLS_A = """
class TritonPythonModel:
    def execute(self, requests):
        open(%r, "w").close()
        call = pb_utils.InferenceRequest(model_name="a", requested_output_names=[], inputs=requests[0].inputs())
        return [call.exec()]
"""


@pytest.mark.parametrize("budget", [[], ["--memory-budget=1GB"]])
def test_a_hung_initialize_holds_up_neither_readiness_nor_other_loads(tmp_path, budget):
    gate, root = tmp_path / "gate", tmp_path / "models"
    files = python_model("a", X_TO_Y, WAITS_FOR_A_FILE % str(gate)) | {"c.onnx": adder(1)}
    write_files(root, files | ensemble("b", X_TO_Y, ("a", {"x": "x"}, {"y": "y"})))
    flags = "--allow-python", "--model-control=poll", "--poll-seconds=0.1", *budget
    with Server(root, *flags, program=[sys.executable, "-c", IMPATIENT % 0.1]) as server:
        assert server.get("/v2/health/ready").status == 200
        assert server.get("/v2/models/a/ready").status != 200
        assert data(ask(server, "c", row(1))) == [2]
        write_files(root, python_model("d", X_TO_Y, WAITS_FOR_A_FILE % str(gate)) | {"e.onnx": adder(2)})
        wait_for(lambda: ask(server, "e", row(1)).status == 200)
        gate.touch()
        wait_for(lambda: {state for state, _ in index(server).values()} == {"READY"})
        assert data(ask(server, "b", tensor([0]))) == [7]


def test_a_graph_whose_load_hangs_holds_up_no_other(tmp_path):
    endless = """g (float[n, 1] x) => (float[n, 1] y) <int64 trips = {1000000000000}, bool yes = {1}> {
        y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[n, 1] h) => (bool d, float[n, 1] k) {
            k = Sin(h)  d = Identity(c)
        }>
    }"""
    write_files(tmp_path, {"a.onnx": endless, "b.onnx": adder(1)})
    with Server(tmp_path, program=[sys.executable, "-c", IMPATIENT % 0.1]) as server:
        assert data(ask(server, "b", row(1))) == [2]
        assert index(server)["a", "1"][0] == "LOADING"


def test_requests_that_wait_for_a_load_count_against_the_memory(tmp_path):
    gate, root = tmp_path / "gate", tmp_path / "models"
    write_files(root, python_model("a", X_TO_Y, WAITS_FOR_A_FILE % str(gate)))
    with Server(root, "--allow-python", "--model-control=lazy", "--max-memory=200MB") as server:
        waiting = send(server, "a", tensor([0] * 1000))
        wait_for(lambda: index(server).get(("a", "1")))
        assert server.metric("opweave_held_memory_bytes") > 2000
        gate.touch()
        assert data(read_reply(waiting)) == [7]
        waiting.close()
        assert server.metric("opweave_held_memory_bytes") == 0


def test_a_warm_up_may_call_a_model_that_its_load_has_overtaken(tmp_path):
    gate = str(tmp_path / "gate")
    warm_up = 'model_warmup { name: "w" batch_size: 1 inputs { key: "x" value { %s } } }'
    config = X_TO_Y + warm_up % "data_type: TYPE_FP32 dims: 1 zero_data: true"
    files = python_model("a", X_TO_Y, WAITS_FOR_A_FILE % gate) | python_model("b", config, CALLS_A % gate)
    program = [sys.executable, "-c", IMPATIENT % 60]
    with Server(write_files(tmp_path / "models", files), "--allow-python", program=program) as server:
        assert data(ask(server, "b", tensor([0]))) == [7]


def test_health_checks_are_answered_during_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [*OPWEAVE, "serve", "hf://acme/slow", f"--http-port={port}", "--grpc-port=0", "--metrics-port=0"]
        with subprocess.Popen(command, env=os.environ | hub | {"HF_HUB_DISABLE_TELEMETRY": "1"}) as process:
            try:
                silent_hub.settimeout(60)
                with silent_hub.accept()[0]:
                    statuses = []
                    for probe in "live", "ready":
                        connection = HTTPConnection("127.0.0.1", port, timeout=30)
                        connection.request("GET", f"/v2/health/{probe}")
                        statuses.append(connection.getresponse().status == 200)
                        connection.close()
                    assert statuses == [True, False]
                    process.terminate()
                    assert process.wait(30) == 0
            finally:
                process.kill()


def test_a_request_that_races_an_unload_loads_the_model_again(tmp_path):
    with Server(write_files(tmp_path, {"m.onnx": adder(1)}), "--model-control=lazy") as server:

        def client(number):
            if number % 2:
                return server.post("/v2/repository/models/m/unload").status
            return ask(server, "m", row(1)).status

        with ThreadPoolExecutor(6) as pool:
            assert Counter(pool.map(client, range(150))) == {200: 150}
