"""A fault of the engine is the server's error, and only bad input is the client's."""

import pytest

from tests.support.server import PLUGIN, Server, write_files


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ops = "wrong_type", "out_of_memory", "require_positive"
    graph = "g (float[1] x) => (y) {{ {} = test.{}(x)  y = Abs({}) }}"
    files = {f"{op}.onnxtxt": graph.format("h", op, "h") for op in ops[:2]}
    files["require_positive.onnxtxt"] = graph.format('""', ops[2], "x")
    with Server(write_files(tmp_path_factory.mktemp("models"), files), *PLUGIN) as running:
        yield running


@pytest.mark.parametrize(
    ("model", "status", "cause"),
    [
        ("wrong_type", 500, "gave float64"),
        ("out_of_memory", 500, "MemoryError"),
        ("require_positive", 400, "not positive"),
    ],
)
def test_whose_fault_it_is(server, model, status, cause):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [-1]}]
    reply = server.post(f"/v2/models/{model}/infer", {"inputs": inputs})
    assert reply.status == status and cause in reply.json["error"]
