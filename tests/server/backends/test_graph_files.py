"""SameDiff and TensorFlow graphs through the real server."""

import numpy as np
from google.protobuf import text_format

from opweave.formats.graphdef.schema import GraphMessage
from tests.support.graphdef import GUARDED
from tests.support.models import assert_same, floats
from tests.support.nd4j import node, save_samediff
from tests.support.server import Server, tensor


def test_both_formats_are_served(tmp_path):
    x, nodes = floats(2, 3), [node("y", (3, 29), "x"), node("loss", "an_unknown_loss", "y", "label")]
    save_samediff(tmp_path / "net/1/model.fb", {"x": x, "label": x}, {}, *nodes)
    (tmp_path / "net/config.pbtxt").write_text('output { name: "y" }')
    (tmp_path / "root.pb").write_bytes(
        text_format.Parse(GUARDED, GraphMessage(), allow_unknown_field=True).SerializeToString()
    )
    (tmp_path / "labels.pbtxt").write_text('item { id: 1 name: "cat" }')
    with Server(tmp_path) as server:
        assert {model["name"] for model in server.post("/v2/repository/index").json} == {"net", "root"}
        assert_same(server.infer("grpc", "net", {"x": x})["y"], np.tanh(x))
        assert_same(server.infer("http", "root", {"x": np.float32([4, 9])})["y"], np.float32([2, 3]))
        assert server.get("/v2/models/root").json["platform"] == "tensorflow_graphdef"
        reply = server.post("/v2/models/root/infer", {"inputs": [tensor([-1])]})
        assert reply.status == 400 and "x is negative" in reply.json["error"]
