"""Models that were exported for one row."""

import gc
import json
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import pytest

from opweave import ModelError, load
from opweave.runtime.session import Settings
from opweave_server.backends.engine import batching_check
from opweave_server.config.pbtxt import read_spec
from tests.support import paddle_models
from tests.support.archives import extract
from tests.support.models import assert_same, floats, parse, save_text
from tests.support.ovx import Op, Tensor, save_export
from tests.support.server import Server, write_files

WEIGHTS, X = floats(6, 400), floats(5, 2, 3)
DENSE = """g (float[1, 2, 3] x) => (float[1, 400] y) <int64[2] flat = {1, 6}, float[1, 6] row> {
    row = Reshape(x, flat)  y = MatMul(row, w) }"""
ON = 'parameters { key: "batching" value { string_value: "on" } }'
FIXED_DIMS = 'input { name: "x" data_type: TYPE_FP32 dims: [1, 2, 3] }'


def checked(folder, config=""):
    (folder / "config.pbtxt").write_text(config)
    return batching_check.load_and_check(read_spec(folder), folder, Settings())


def first_size(folder, config=""):
    return checked(folder, config).candidate.inputs[0].shape[0]


@pytest.fixture
def dense(tmp_path):
    return save_text(tmp_path / "dense" / "model.onnx", DENSE, w=WEIGHTS).parent


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name in "free", "described", "limited":
        save_text(root / name / "1/model.onnx", DENSE, w=WEIGHTS)
    files = {
        "described/config.pbtxt": FIXED_DIMS,
        "limited/config.pbtxt": 'max_batch_size: 4 input { name: "x" data_type: TYPE_FP32 dims: [2, 3] }',
        "kept/1/model.onnx": "g (float[1, 4] x) => (float[1, 4] y) { m = ReduceMax(x)  y = Sub(x, m) }",
        "kept/config.pbtxt": 'input { name: "x" data_type: TYPE_FP32 dims: [4] }',
        "whole.onnx": "g (float[h, w] x) => (y) { m = ReduceMax(x)  y = Sub(x, m) }",
        "mixing.onnx": "g (float[1, 2, 3] x) => (y) { s = Softmax<axis = 0>(x)  y = Mul(s, x) }",
    }
    with Server(write_files(root, files)) as running:
        yield running


def test_clients_may_send_one_row_or_several(server, transport):
    for model, rows in ("free", 1), ("free", 5), ("limited", 4), ("described", 1):
        got = server.infer(transport, model, {"x": X[:rows]})["y"]
        assert_same(got, X[:rows].reshape(rows, 6) @ WEIGHTS, atol=1e-5)
    assert_same(server.infer(transport, "mixing", {"x": X[:1]})["y"], X[:1])


@pytest.mark.parametrize(
    ("model", "most", "dims"),
    [
        ("free", 32, [2, 3]),
        ("limited", 4, [2, 3]),
        ("described", 0, [1, 2, 3]),
        ("mixing", 0, [1, 2, 3]),
        ("kept", 1, [4]),
    ],
)
def test_the_published_config(server, model, most, dims):
    config = server.get(f"/v2/models/{model}/config").json
    assert (config["max_batch_size"], list(map(int, config["input"][0]["dims"]))) == (most, dims)


def test_tritonserver_keeps_the_shapes_that_triton_gives(tmp_path):
    save_text(tmp_path / "dense/1/model.onnx", DENSE, w=WEIGHTS)
    with Server(f"--model-repository={tmp_path}", command="tritonserver") as triton:
        assert triton.get("/v2/models/dense").json["inputs"][0]["shape"] == [1, 2, 3]


def test_the_library_keeps_the_files_shapes(dense):
    assert load(dense).inputs[0].shape == (1, 2, 3)


@pytest.mark.parametrize(
    "config", ["max_batch_size: 0", ON.replace('"on"', '"off"'), FIXED_DIMS, "sequence_batching {}"]
)
def test_a_config_keeps_the_axis_fixed(dense, config):
    assert first_size(dense, config) == 1


def test_a_slow_model_is_freed_like_any_other(tmp_path):
    text = "g (float[1, 16, 200, 200] x) => (y) { y = Conv(x, w) }"
    save_text(tmp_path / "model.onnx", text, w=floats(16, 16, 3, 3))
    assert first_size(tmp_path) is None


@pytest.mark.parametrize("suffix", ["onnx", "onnxtxt"])
@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("s = Softmax<axis = 0>(x)  y = Mul(s, x)", "Softmax.* across the rows"),
        ("m = ReduceMax(x)  y = Sub(x, m)", "ReduceMax.* across the rows"),
        ("y = Concat<axis = 1>(x, token)", "batch fails|no free first axis"),
        ("f = Transpose(x)  y = Reshape(f, flat)", "'y' differs"),
    ],
)
def test_a_model_whose_rows_would_not_stay_apart_stays_fixed(tmp_path, suffix, nodes, reason):
    text = f"g (float[1, 4] x) => (y) <float[1, 1] token = {{7}}, int64[2] flat = {{1, 4}}> {{ {nodes} }}"
    save_text(tmp_path / f"model.{suffix}", text)
    assert first_size(tmp_path) == 1
    with pytest.raises(ModelError, match=f"cannot batch.*({reason})"):
        checked(tmp_path, ON)


@pytest.mark.parametrize("suffix", ["onnx", "onnxtxt"])
def test_a_model_with_a_branch_stays_fixed(tmp_path, suffix):
    text = """g (float[1, 1] x) => (float[1, 1] y) <float limit = {1e9}> { c = Greater(x, limit)  y = If(c)
        <then_branch = a () => (float[1, 1] n) { n = Neg(x) },
        else_branch = b () => (float[1, 1] r) { r = Abs(x) }> }"""
    save_text(tmp_path / f"model.{suffix}", text)
    assert "has a body" in checked(tmp_path).decision.reason


def test_a_lone_number_is_only_a_row_if_the_config_says_so(tmp_path):
    save_text(tmp_path / "model.onnx", "g (float[1, 4] x, float[1] k) => (y, z) { y = Abs(x)  z = Neg(k) }")
    assert [first_size(tmp_path, config) for config in ("", ON)] == [1, None]


@pytest.mark.parametrize("size", [4, "n"])
def test_no_samples_are_needed_where_trial_answers_are_all_alike(tmp_path, size):
    text = f"g (int64[1, {size}] x) => (y) <int64 limit = {{50}}> {{ y = Greater(x, limit) }}"
    save_text(tmp_path / "model.onnx", text)
    assert first_size(tmp_path) is None


def test_old_files_and_external_weights(tmp_path):
    model = parse(DENSE, opset=8, w=WEIGHTS)
    model.ir_version = 3
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in model.graph.initializer
    )
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    assert_same(checked(tmp_path, ON).model.run({"x": X})["y"], X.reshape(5, 6) @ WEIGHTS, atol=1e-5)


@pytest.mark.parametrize("name", ["legacy_uint8_1", "pruned_sparse_1", "unet_f32_1", "unet_int8_1"])
def test_converted_tflite_models(tmp_path, name):
    extract(Path(__file__).parents[2] / "cases/tflite/nets.tar.gz", tmp_path, [name])
    (feeds, wanted), spec = (
        paddle_models.recorded(tmp_path / name),
        json.loads((tmp_path / name / "case.json").read_text()),
    )
    assert load(tmp_path / name).inputs[0].shape[0] == 1
    answers = checked(tmp_path / name, ON).model.run({key: np.concatenate([x[:, ::-1], x]) for key, x in feeds.items()})
    for key, want in wanted.items():
        assert_same(answers[key][1:], want, spec["rtol"], spec["atol"])


def test_paddle_and_acuity(tmp_path):
    ops = [paddle_models.op("reshape", "X=x", "Out=y", shape=[1, 6])]
    paddle = paddle_models.save(tmp_path / "paddle", {"x": (np.float32, (1, 2, 3))}, ops, ["y"])
    x, y = Tensor(np.float32, (1, 2, 3)), Tensor(np.float32, (1, 6))
    save_export(tmp_path / "acuity", [x], [y], [Op("RESHAPE2", [x], [y], {"size": [6, 1]})])
    for folder, name in (paddle, "x"), (tmp_path / "acuity", "input0"):
        (got,) = checked(folder, ON).model.run({name: X}).values()
        assert_same(got, X.reshape(5, 6))


def test_the_fixed_model_is_let_go_at_once(dense, monkeypatch):
    loaded, real = [], batching_check.load_with

    def watched(*arguments):
        loaded.append(weakref.ref(model := real(*arguments)))
        return model

    monkeypatch.setattr(batching_check, "load_with", watched)
    gc.disable()
    try:
        kept = checked(dense, ON)
        assert kept.decision.merger and [reference() for reference in loaded] == [None, kept.model]
    finally:
        gc.enable()


def test_a_plain_model_is_freed_without_onnx(dense):
    script = f"""
import sys, pathlib
from opweave_server.backends.engine.batching_check import Settings, load_and_check
from opweave_server.config.pbtxt import read_spec
folder = pathlib.Path({str(dense)!r})
print(load_and_check(read_spec(folder), folder, Settings()).model.inputs[0].shape[0], "onnx" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["None", "False"]


def test_a_request_to_a_model_that_runs_alone_counts_as_one_inference(server):
    server.infer("http", "whole", {"x": floats(50, 3)})
    (stats,) = server.get("/v2/models/whole/stats").json["model_stats"]
    assert (int(stats["inference_count"]), [int(each["batch_size"]) for each in stats["batch_stats"]]) == (1, [1])
