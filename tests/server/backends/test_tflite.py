"""TFLite models through the server."""

import json

import numpy as np
import pytest

from tests.engine.dialects.test_tflite_graphs import counting_model
from tests.engine.formats.test_tflite_files import labelled_model
from tests.support.models import assert_same, floats
from tests.support.server import CLIENTS, Server, opweave, write_files
from tests.support.tflite import Op, Subgraph, Tensor, const, save

WEIGHTS, BACK = floats(2, 2), floats(2, 2, seed=1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    counting_model(root / "counter.tflite")
    (root / "labelled.tflite").write_bytes(b"".join(labelled_model()))
    x, y = Tensor(shape=(1, 2), name="x"), Tensor(name="y")
    operands = [
        x,
        const(WEIGHTS),
        const(BACK),
        const(np.zeros(2, np.float32)),
        Tensor(shape=(1, 2), fields={"isVariable": True}),
    ]
    save(root / "rnn.circle", Subgraph([x], [y], [Op("RNN", operands, [y])]))
    x, y = Tensor(np.int8, (-1, 2), scale=0.5, zero_point=-3, name="x:0"), Tensor(np.int8, scale=0.25, name="y:0")
    signatures = [("serving_default", 0, {"image": x}, {"scores": y})]
    save(root / "int8.tflite", Subgraph([x], [y], [Op("ADD", [x, x], [y])]), signatures=signatures)
    step = 'step { model_name: "int8" input_map { key: "image" value: "a" } output_map { key: "scores" value: "b" } }'
    step += 'step { model_name: "negate" input_map { key: "x" value: "b" } output_map { key: "y" value: "c" } }'
    edges = 'input { name: "a" data_type: TYPE_FP32 dims: 2 } output { name: "c" data_type: TYPE_INT8 dims: 2 }'
    files = {"negate.onnx": "g (int8[n, 2] x) => (y) { y = Neg(x) }"}
    return write_files(
        root, files | {"across/config.pbtxt": f"max_batch_size: 4 {edges} ensemble_scheduling {{ {step} }}"}
    )


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as running:
        yield running


def test_quantised_tensors_under_their_signatures_names(server, root, transport):
    wanted = [CLIENTS[transport].InferRequestedOutput("scores")]
    for given in np.float32([[1, -2]]), np.int8([[-1, -7]]):
        assert_same(server.infer(transport, "int8", {"image": given}, outputs=wanted)["scores"], np.int8([[8, -16]]))
    assert server.get("/v2/models/int8").json["inputs"][0]["parameters"] == {"scale": 0.5, "zero_point": -3}
    described = json.loads(opweave("inspect", root / "int8.tflite", "--json").stdout)["inputs"][0]
    assert (described["scale"], described["zero_point"]) == (0.5, -3)


def test_an_ensemble_across_formats(server):
    assert_same(server.infer("http", "across", {"a": np.float32([[1, -2]])})["c"], np.int8([[-8, 16]]))


def test_labels_in_the_zip_feed_classification(server, transport):
    metadata = server.get("/v2/models/labelled").json
    given, output = metadata["inputs"][0], metadata["outputs"][1]["name"]
    wanted = [CLIENTS[transport].InferRequestedOutput(output, class_count=2)]
    x = np.float32([1, 2]).reshape(given["shape"])
    classes = server.infer(transport, "labelled", {given["name"]: x}, outputs=wanted)[output]
    assert sorted(text.split(b":", 1)[1] for text in classes.ravel()) == [b"0:cat", b"1:grey dog"]


def test_variables_are_the_state_of_a_sequence(server, transport):
    def count(n, **sequence):
        return server.infer(transport, "counter", {"n": np.array(n, np.int32)}, **sequence)["y"].item()

    # It starts at 100, and a call with n = 1 adds 10.
    assert [count(1), count(1)] == [110, 110]
    assert count(1, sequence_id=1, sequence_start=True) == count(1, sequence_id=2, sequence_start=True) == 110
    assert [count(1, sequence_id=1), count(1, sequence_id=1, sequence_end=True)] == [120, 130]
    assert count(0, sequence_id=2, sequence_end=True) == 110
    assert [tensor["name"] for tensor in server.get("/v2/models/counter").json["inputs"]] == ["n"]


def test_recurrent_state_too(server):
    x, state = floats(1, 2), np.zeros((1, 2), np.float32)
    for step in range(3):
        state = x @ WEIGHTS.T + state @ BACK.T
        assert_same(server.infer("http", "rnn", {"x": x}, sequence_id=5, sequence_start=step == 0)["y"], state)
