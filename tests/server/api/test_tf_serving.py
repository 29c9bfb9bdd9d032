"""TF Serving's APIs: gRPC through its own stubs, and REST. `half_plus_two` gives y = x / 2 + 2."""

import base64
import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.support.saved_models import CALLS, unpack
from tests.support.server import ROOT, Server, parameters, tensor, unavailable, write_files

TYPES = {"float16": "float16", "bfloat16": "bfloat16", "float64": "double", "string": "string", "bool": "bool"}
TYPES |= {name: name for name in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")}
SCORER = "g (float[n, 2] x, int64[n] k) => (float[n, 2] p, int64[n] same) { p = Neg(x)  same = Identity(k) }"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = unpack(tmp_path_factory.mktemp("models"), "half_plus_two", "module", "columns", "keras3_text")
    shutil.copytree(root / "module/1", root / "negated/1/model.savedmodel")
    sides = (", ".join(f"{onnx}[n] {side}_{name}" for name, onnx in TYPES.items()) for side in "xy")
    echo = "g ({}) => ({}) {{ {} }}".format(*sides, " ".join(f"y_{name} = Identity(x_{name})" for name in TYPES))
    files = {
        "negated/config.pbtxt": 'platform: "tensorflow_savedmodel"\n' + parameters(signature="negated"),
        "echo/1/model.onnx": echo,
        "scorer/1/model.onnx": SCORER,
        "scorer/config.pbtxt": 'output { name: "p" label_filename: "labels.txt" }',
        "scorer/labels.txt": "cat\ndog\n",
        "plus/1/model.onnx": "g (float[n, 1] x) => (float[n, 1] y) <float k = {1}> { y = Add(x, k) }",
        "plus/2/model.onnx": "g (float[n, 1] x) => (float[n, 1] y) <float k = {2}> { y = Add(x, k) }",
        "plus/config.pbtxt": "version_policy { all {} }\n" + parameters(version_labels="stable=1"),
    }
    with Server(write_files(root, files)) as running:
        yield running


@pytest.fixture(scope="module")
def rpc(server):
    python = ROOT / ".tools/tfserving/bin/python"
    if not python.exists():
        unavailable("tensorflow-serving-api is not installed; see `make tools`")
    command = [python, "-I", ROOT / "tests/support/tf_serving_client.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:

        def call(method, name, arrays=(), spec=(), **request):
            request["model_spec"] = {"name": name, **dict(spec)}
            print(json.dumps([server.addresses["grpc"], method, request, dict(arrays)]), file=client.stdin, flush=True)
            return json.loads(client.stdout.readline())

        yield call


def example(**features):
    kinds = {float: "float_list", int: "int64_list", str: "bytes_list"}

    def listed(values):
        return [base64.b64encode(value.encode()).decode() if isinstance(value, str) else value for value in values]

    return {"features": {"feature": {k: {kinds[type(v[0])]: {"value": listed(v)}} for k, v in features.items()}}}


def examples(*listed):
    return {"example_list": {"examples": listed}}


def test_predict_picks_a_signature_and_answers_in_typed_lists(rpc):
    feeds, wanted = CALLS["module", "serving_default"]
    x = {"x": ["float32", feeds["x"].tolist()]}
    answer = rpc("Predict", "module", x)
    assert answer["model_spec"] == {"name": "module", "version": "1", "signature_name": "serving_default"}
    assert answer["arrays"]["name"] == wanted["name"].tolist()
    np.testing.assert_allclose(answer["outputs"]["scores"]["float_val"], wanted["scores"].ravel(), 1e-5)
    assert list(rpc("Predict", "module", x, output_filter=["name"])["arrays"]) == ["name"]
    negated = rpc("Predict", "module", x, {"signature_name": "negated"})
    np.testing.assert_allclose(negated["arrays"]["scores"], CALLS["module", "negated"][1]["scores"], 1e-5)
    lengths = rpc("Predict", "module", {"text": ["string", ["é", ""]]}, {"signature_name": "lengths"})
    assert lengths["arrays"] == {"length": [2, 0]}
    scalar = rpc("Predict", "module", {"x": ["float32", 0]}, {"signature_name": "any_rank"})
    assert scalar["arrays"] == {"y": 0}


@pytest.mark.parametrize("form", ["whole", "one value", "repeated"])
def test_predict_carries_every_type(rpc, form):
    """TensorFlow sends several numbers as bytes, and one or a short list in the list of its type."""
    values = {name: {"string": ["é", "b"], "bool": [True, False]}.get(name, [3, 100]) for name in TYPES}
    sent = {name: each if form == "whole" else each[:1] for name, each in values.items()}
    count = 1 if form == "one value" else 2
    answer = rpc("Predict", "echo", {f"x_{name}": [name, each, [count]] for name, each in sent.items()})
    assert answer["arrays"] == {f"y_{name}": (each * 2)[:count] for name, each in sent.items()}


@pytest.mark.parametrize(("spec", "y"), [({}, 3), ({"version": 1}, 2), ({"version_label": "stable"}, 2)])
def test_a_version_by_number_or_label(rpc, spec, y):
    assert rpc("Predict", "plus", {"x": ["float32", [[1]]]}, spec)["arrays"] == {"y": [[y]]}


def listed(shape, dtype="DT_FLOAT", **values):
    return {"x": {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **values}}


@pytest.mark.parametrize(
    ("name", "spec", "inputs", "code", "cause"),
    [
        ("absent", {}, {}, "NOT_FOUND", "'absent' is not found"),
        ("", {}, {}, "INVALID_ARGUMENT", "no model_spec.name"),
        ("plus", {"version": 0}, {}, "NOT_FOUND", "version '0'"),
        ("plus", {"version_label": "canary"}, {}, "NOT_FOUND", "no label 'canary'"),
        ("plus", {"signature_name": "other"}, {}, "INVALID_ARGUMENT", "signature 'other'"),
        ("plus", {}, {}, "INVALID_ARGUMENT", "missing input 'x'"),
        ("plus", {}, listed([1, 1], "DT_DOUBLE"), "INVALID_ARGUMENT", "is DT_DOUBLE, and the model takes DT_FLOAT"),
        ("plus", {}, listed([-1, 1]), "INVALID_ARGUMENT", "has shape [-1, 1]"),
        ("plus", {}, listed([1, 1], float_val=[1, 2]), "INVALID_ARGUMENT", "has 2 elements"),
        ("plus", {}, listed([1, 1], int_val=[1]), "INVALID_ARGUMENT", "belong in float_val"),
        ("plus", {}, listed([1, 1], tensor_content="AAA="), "INVALID_ARGUMENT", "has 2 bytes"),
        ("module", {"signature_name": "any_rank"}, listed([2**40], float_val=[1]), "INVALID_ARGUMENT", "repeats"),
        ("module", {"signature_name": "bump"}, {}, "INVALID_ARGUMENT", "writes to a variable"),
        ("half_plus_two", {}, {}, "INVALID_ARGUMENT", "only 'classify', 'predict', 'regress'"),
    ],
)
def test_predict_refuses(rpc, name, spec, inputs, code, cause):
    answer = rpc("Predict", name, spec=spec, inputs=inputs)
    assert answer["code"] == code
    assert cause in answer["error"]


def test_classify_and_regress_feed_a_signature_its_examples(rpc):
    given = examples(example(x=[1.0]), example(x=[-2.0], unread=["a"]))
    answer = rpc("Regress", "half_plus_two", spec={"signature_name": "regress"}, input=given)
    assert answer["result"] == {"regressions": [{"value": 2.5}, {"value": 1}]}
    given = {"example_list_with_context": {"examples": [{}, example(x=[4.0])], "context": example(x=[2.0])}}
    answer = rpc("Classify", "half_plus_two", spec={"signature_name": "classify"}, input=given)
    rows = [{"classes": [{"label": "up", "score": y}, {"label": "down", "score": -y}]} for y in (3, 4)]
    assert answer["result"] == {"classifications": rows}
    assert answer["model_spec"] == {"name": "half_plus_two", "version": "1", "signature_name": "classify"}


def test_classify_and_regress_feed_any_model_its_features(rpc):
    answer = rpc("Regress", "plus", input=examples(example(x=[1.0]), example(x=[5])))
    assert answer["result"] == {"regressions": [{"value": 3}, {"value": 7}]}
    answer = rpc("Classify", "scorer", input=examples(example(x=[1.0, 2.0], k=[1])))
    classes = [{"label": "cat", "score": -1}, {"label": "dog", "score": -2}]
    assert answer["result"] == {"classifications": [{"classes": classes}]}
    assert "no examples" in rpc("Regress", "plus")["error"]


def test_metadata_is_the_files_own(rpc, server):
    answer = rpc("GetModelMetadata", "half_plus_two", metadata_field=["signature_def"])
    over_rest = server.get("/v1/models/half_plus_two/metadata").json
    for document in answer, over_rest:
        definitions = document["metadata"]["signature_def"]["signature_def"]
        methods = {name: each["method_name"] for name, each in definitions.items()}
        assert methods == {name: f"tensorflow/serving/{name}" for name in ("classify", "predict", "regress")}
        given = definitions["regress"]["inputs"]["inputs"]
        assert (given["name"], given["dtype"], given["tensor_shape"]["unknown_rank"]) == (
            "examples:0",
            "DT_STRING",
            True,
        )
    answer = rpc("GetModelMetadata", "plus", metadata_field=["signature_def"])
    x = {"name": "x", "dtype": "DT_FLOAT", "tensor_shape": {"dim": [{"size": "-1"}, {"size": "1"}]}}
    assert answer["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"] == {"x": x}
    assert rpc("GetModelMetadata", "plus")["code"] == "INVALID_ARGUMENT"


def test_a_saved_model_takes_a_column_as_a_flat_list(rpc, server):
    spec = {"signature_name": "predict"}
    assert rpc("Predict", "half_plus_two", {"x": ["float32", [1, 5]]}, spec)["arrays"] == {"y": [2.5, 4.5]}
    for repeats in 1, 50_000:
        reply = server.post("/v1/models/half_plus_two:predict", {"instances": [1.0, 5.0] * repeats, **spec})
        assert reply.json == {"predictions": [2.5, 4.5] * repeats}


def test_an_empty_answer(rpc):
    assert rpc("Predict", "plus", inputs=listed([0, 1]))["arrays"] == {"y": []}


def test_status(rpc):
    statuses = [{"version": version, "state": "AVAILABLE", "status": {}} for version in "21"]
    assert rpc("GetModelStatus", "plus") == {"model_version_status": statuses}
    assert rpc("GetModelStatus", "plus", spec={"version": 1}) == {"model_version_status": statuses[1:]}
    assert rpc("GetModelStatus", "absent")["code"] == "NOT_FOUND"


@pytest.mark.parametrize(
    ("path", "body", "results"),
    [
        ("half_plus_two:regress", {"signature_name": "regress", "examples": [{"x": 1.0}, {"x": [2.0]}]}, [2.5, 3]),
        (
            "half_plus_two/versions/1:classify",
            {"signature_name": "classify", "context": {"x": 2.0}, "examples": [{"s": {"b64": "/w=="}}]},
            [[["up", 3], ["down", -3]]],
        ),
        ("plus/labels/stable:regress", {"examples": [{"x": 1}, {}], "context": {"x": 0.5}}, [2, 1.5]),
        ("plus/labels/stable:classify", {"examples": [{"x": 1}]}, [[["", 2]]]),
        ("scorer:classify", {"examples": [{"x": [1, 2.5], "k": 3}]}, [[["cat", -1], ["dog", -2.5]]]),
    ],
)
def test_rest_classify_and_regress(server, path, body, results):
    assert server.post(f"/v1/models/{path}", body).json == {"results": results}


def test_rest_classifies_with_feature_columns(server):
    given = [{"x": 1.0, "colour": "red", "tags": ["cat", "dog"], "age": 31}, {"x": -2.0, "colour": "teal"}]
    results = np.array(server.post("/v1/models/columns:classify", {"examples": given}).json["results"], object)
    wanted = CALLS["columns", "serving_default"][1]
    assert results[..., 0].tolist() == wanted["classes"].tolist()
    np.testing.assert_allclose(results[..., 1].astype(float), wanted["scores"], 1e-5)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("plus:regress", [], "list of 'examples'"),
        ("plus:regress", {"examples": [1]}, "object of features"),
        ("plus:regress", {"examples": [{"x": None}]}, "must be a number"),
        ("plus:regress", {"examples": [{"x": 2**63}]}, "does not fit"),
        ("plus:regress", {"examples": [{"x": [1, "a"]}]}, "neither text nor"),
        ("plus:regress", {"examples": [{"x": "1"}]}, "of another kind"),
        ("plus:regress", {"examples": [{"x": 1}, {}]}, "lacks the feature 'x'"),
        ("plus:regress", {"examples": [{"x": 1}, {"x": [1, 2]}]}, "different numbers"),
        ("plus:regress", {"examples": [{"x": [1, 2]}]}, "has 2 elements"),
        ("plus:regress", {"examples": [{}] * 1000, "context": {"s": "a" * 70_000}}, "passes the limit"),
        ("plus:regress", {"examples": [{"x": 1}], "signature_name": ["a"]}, "not served under"),
        ("scorer:regress", {"examples": [{"x": [1, 2], "k": 1}]}, "2 numbers for each example"),
        ("echo:classify", {"examples": [{}]}, "needs an output 'scores'"),
        ("half_plus_two:regress", {"signature_name": "regress", "examples": [{"x": 1}]}, "given as int64_list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_rest_refuses(server, path, body, cause):
    reply = server.post(f"/v1/models/{path}", body)
    assert (reply.status, cause in reply.json["error"]) == (400, True), reply.json


@pytest.mark.parametrize("name", ["", "serve", "serving_default"])
def test_rest_predicts_under_either_of_keras_names(server, name):
    feeds, wanted = CALLS["keras3_text", "serving_default"]
    reply = server.post("/v1/models/keras3_text:predict", {"signature_name": name, "inputs": feeds["text"].tolist()})
    for key, want in wanted.items():
        np.testing.assert_allclose(reply.json["outputs"][key], want, 1e-4, 1e-6)


def test_the_parameter_picks_the_only_signature(server):
    feeds, wanted = CALLS["module", "negated"]
    answers = server.infer("http", "negated", feeds)
    np.testing.assert_allclose(answers["scores"], wanted["scores"], 1e-5)
    reply = server.post("/v1/models/negated:predict", {"signature_name": "lengths", "inputs": ["a"]})
    assert "only 'negated', 'serving_default'" in reply.json["error"]


def test_v2_does_not_guess_a_signature(server):
    reply = server.post("/v2/models/half_plus_two/infer", {"inputs": [tensor([""], datatype="BYTES", name="inputs")]})
    assert "not served under the signature 'serving_default'" in reply.json["error"]


def test_every_signature_counts_for_its_model(server):
    before = server.statistics("module")["inference_stats"]["success"]["count"]
    reply = server.post("/v1/models/module:predict", {"signature_name": "lengths", "instances": ["abc"]})
    assert reply.json == {"predictions": [3]}
    assert server.statistics("module")["inference_stats"]["success"]["count"] == before + 1


def scaler(shape, factor):
    """A SavedModel in text form for y = x * gain. `factor` is the node `gain`, and what the signature says of it."""
    sizes = f"dim {{ size: {shape} }}"
    return f"""meta_graphs {{ meta_info_def {{ tags: "serve" }}
        graph_def {{ versions {{ producer: 2000 }}
            node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
            node {{ name: "gain" {factor[0]} attr {{ key: "dtype" value {{ type: DT_FLOAT }} }} }}
            node {{ name: "y" op: "Mul" input: "x" input: "gain" }} }}
        signature_def {{ key: "serving_default" value {{ {factor[1]}
            inputs {{ key: "x" value {{ name: "x:0" dtype: DT_FLOAT tensor_shape {{ {sizes} }} }} }}
            outputs {{ key: "y" value {{ name: "y:0" dtype: DT_FLOAT tensor_shape {{ {sizes} }} }} }} }} }} }}"""


def test_a_signature_with_a_default_and_one_for_a_lone_number(tmp_path):
    three = "dtype: DT_FLOAT tensor_shape { dim { size: 1 } } float_val: 3"
    given = 'inputs { key: "gain" value { name: "gain:0" dtype: DT_FLOAT tensor_shape { dim { size: -1 } } } }'
    constant = f'op: "Const" attr {{ key: "value" value {{ tensor {{ {three} }} }} }}'
    default = f'defaults {{ key: "gain" value {{ {three} }} }}'
    files = {
        "lone/1/saved_model.pbtxt": scaler(1, (constant, "")),
        "default/1/saved_model.pbtxt": scaler(-1, ('op: "Placeholder"', f"{given} {default}")),
    }
    with Server(write_files(tmp_path, files)) as running:
        for name in "lone", "default":
            assert running.post(f"/v1/models/{name}:predict", {"instances": [1, 2]}).json == {"predictions": [3, 6]}
        reply = running.post("/v1/models/default:predict", {"inputs": {"x": [1, 2], "gain": [5]}})
        assert reply.json == {"outputs": [5, 10]}
