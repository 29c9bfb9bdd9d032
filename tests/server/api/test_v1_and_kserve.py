"""The v1 REST API, and the KServe SDK."""

import json
import os
import subprocess

import pytest

from tests.support.server import ROOT, Server, adder, unavailable, write_files


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {
        "m/1/model.onnx": adder(1),
        "m/2/model.onnx": adder(2),
        "m/config.pbtxt": """version_policy { all {} }
            parameters { key: "version_labels" value { string_value: "stable=1" } }""",
        "two.onnx": "g (int32[n, 2] a, string[n] s) => (b, s_bytes) { b = Neg(a)  s_bytes = Identity(s) }",
        "bad.onnx": b"",
    }
    with Server(write_files(tmp_path_factory.mktemp("models"), files)) as running:
        yield running


@pytest.mark.parametrize(
    ("path", "request_body", "reply"),
    [
        ("m", {"instances": [[1], [2.5]]}, {"predictions": [[3], [4.5]]}),
        ("m/versions/1", {"instances": [{"x": [1]}], "signature_name": "serving_default"}, {"predictions": [[2]]}),
        ("m/labels/stable", {"inputs": [[1]]}, {"outputs": [[2]]}),
        (
            "two",
            {"instances": [{"a": [1, 2], "s": "hi"}, {"a": [3, 4], "s": {"b64": "eW8="}}]},
            {"predictions": [{"b": [-1, -2], "s_bytes": {"b64": "aGk="}}, {"b": [-3, -4], "s_bytes": {"b64": "eW8="}}]},
        ),
        ("two", {"inputs": {"a": [[1, 2]], "s": ["hi"]}}, {"outputs": {"b": [[-1, -2]], "s_bytes": [{"b64": "aGk="}]}}),
    ],
)
def test_predict(server, path, request_body, reply):
    assert server.post(f"/v1/models/{path}:predict", request_body).json == reply


def test_nan_and_infinity_stay_bare(server):
    reply = server.post("/v1/models/m:predict", '{"instances": [[NaN], [-Infinity]]}')
    assert reply.body == b'{"predictions":[[NaN],[-Infinity]]}'


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("m", {"instances": [[1]], "inputs": [[1]]}, 400, "exactly one of"),
        ("m", {"instances": [[1], [1, 2]]}, 400, "'x' has lists of different lengths"),
        ("m", {"instances": [1, 2]}, 400, "'x' has shape [2]"),
        ("m", {"instances": [[1], [[2]], [3]]}, 400, "'x'"),
        ("m", {"instances": [["a"]]}, 400, "'x' has 'a'"),
        ("m", {"instances": [[1]], "signature_name": "other"}, 400, "signature 'other'"),
        ("two", {"instances": [[1, 2]]}, 400, "must name them"),
        ("two", {"instances": [{"a": [1, 2], "s": ""}, {"a": [1, 2]}]}, 400, "same inputs"),
        ("two", {"inputs": {"a": [[1, 2]], "s": [{"b64": "!"}]}}, 400, "'s' is not valid base64"),
        ("two", {"inputs": {"a": [[1, 2]], "s": [5]}}, 400, "neither text nor"),
        ("m/labels/canary", {"instances": [[1]]}, 404, "no label 'canary'"),
        ("nothing", {"instances": [[1]]}, 404, "unknown model"),
    ],
)
def test_wrong_predictions(server, path, body, status, cause):
    reply = server.post(f"/v1/models/{path}:predict", body)
    assert reply.status == status and cause in reply.json["error"]


def test_status_and_metadata(server):
    available = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    statuses = [{"version": version} | available for version in "21"]
    status = {"name": "m", "ready": True, "model_version_status": statuses}
    assert status.items() <= server.get("/v1/models/m").json.items()
    assert (server.get("/v1/models/bad").status, server.get("/v1/models/nothing").status) == (503, 404)
    signature = server.get("/v1/models/m/metadata").json["metadata"]["signature_def"]["signature_def"][
        "serving_default"
    ]
    x = signature["inputs"]["x"]
    assert (x["dtype"], [dim["size"] for dim in x["tensor_shape"]["dim"]]) == ("DT_FLOAT", ["-1", "1"])
    assert server.get("/v1/models").json["models"] == server.get("/v2/models").json["models"] == ["bad", "m", "two"]


def test_the_kserve_sdk(server):
    python = ROOT / ".tools/kserve/bin/python"
    if not python.exists():
        unavailable("the KServe SDK is not installed; see `make tools`")
    command = [python, ROOT / "tests/support/kserve_client.py", server.addresses["http"], server.addresses["grpc"]]
    seen = json.loads(subprocess.check_output(command, env=os.environ | {"OTEL_SDK_DISABLED": "true"}).splitlines()[-1])
    assert seen.pop("health") == [True] * 8
    assert "unknown input 'z'" in seen.pop("error")
    assert seen == {way: [[3], [4]] for way in ["v1", "json", "binary", "grpc contents", "grpc raw"]}
