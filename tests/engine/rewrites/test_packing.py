"""A packed encoder skips the tokens past the lengths that it is told, and otherwise answers as the file does."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import opweave
from opweave.formats import Selection
from opweave.loading import load_with
from opweave.runtime.profile import Profiler
from opweave.runtime.session import Settings
from tests.support.encoders import STYLES, WIDTH, save_encoder, sentence
from tests.support.models import assert_same, floats, onnxruntime_answers, save_text

OUTPUTS = ["tokens", "pooled"]


def load_packed(file, outputs=None, **settings):
    return load_with(file, Selection(outputs), Settings(packing=True, **settings))


def assert_as_onnxruntime(model, file, feeds):
    for name, want in onnxruntime_answers(file, feeds).items():
        assert_same(model.run(feeds)[name], want, 1e-4, 1e-5)


@pytest.fixture(params=STYLES)
def file(request, tmp_path):
    return save_encoder(tmp_path / "model.onnx", request.param)


def test_any_mask_gets_the_files_answer_at_every_position(file):
    model = load_packed(file)
    assert model.report.lengths_input and model.report.sessions == 1
    for masks in [[1]], [[1, 1, 0, 0]], [[0, 0, 0]], [[0, 1, 0, 1, 1], [1, 1, 1, 0, 0]]:
        assert_as_onnxruntime(model, file, sentence(*masks))
    one_mask_for_all = sentence([1, 1, 0], [1, 1, 0]) | {"attention_mask": np.int64([[1, 1, 0]])}
    assert_as_onnxruntime(model, file, one_mask_for_all)


def test_products_only_see_the_true_tokens(file, tmp_path):
    profiler, lengths = Profiler(tmp_path), np.int64([2, 7, 1])
    model, feeds = load_packed(file, profiler=profiler), sentence(*(np.arange(7) < lengths[:, None]))
    got = model.run_checked(feeds | {model.report.lengths_input: lengths}, OUTPUTS)
    for row, length in enumerate(lengths):
        want = onnxruntime_answers(file, {name: array[row : row + 1, :length] for name, array in feeds.items()})
        assert_same(got["tokens"][row, :length], want["tokens"][0], 1e-4, 1e-5)
        assert_same(got["pooled"][row], want["pooled"][0], 1e-4, 1e-5)
    events = [e["args"] for e in json.loads((tmp_path / profiler.sessions[0].end_profiling()).read_text())]
    shapes = [e["input_type_shape"][0]["float"] for e in events if e.get("op_name") == "MatMul"]
    assert [shape[-2] for shape in shapes if len(shape) < 4] == [10] * 12


def test_the_lengths_are_no_input_of_the_model(file):
    model = load_packed(file)
    assert [spec.name for spec in (*model.inputs, *model.overridable)] == ["input_ids", "attention_mask"]
    with pytest.raises(opweave.InputError, match="unknown input"):
        model.run(sentence([1, 1]) | {model.report.lengths_input: np.int64([1])})
    assert opweave.load(file).report.lengths_input is None


def test_no_tokens_at_all(tmp_path):
    model = load_packed(save_encoder(tmp_path / "model.onnx", "traced"), ["tokens"])
    assert model.report.lengths_input and model.run(sentence([], []))["tokens"].shape == (2, 0, WIDTH)


def test_more_rows_of_mask_than_of_tokens_are_refused(tmp_path):
    model = load_packed(save_encoder(tmp_path / "model.onnx", "traced"))
    with pytest.raises(opweave.InputError):
        model.run(sentence([1, 1, 1]) | {"attention_mask": np.int64([[1, 1, 1], [1, 0, 0]])})


def test_external_weights_and_inner_outputs(file):
    proto = onnx.load(file)
    inner = next(node.output[0] for node in proto.graph.node if node.op_type == "MatMul")
    onnx.save(proto, file, save_as_external_data=True, location="weights")
    model, feeds = load_packed(file, [inner, "tokens"]), sentence([1, 1, 0], [1, 0, 0])
    proto = onnx.load(file)
    proto.graph.output.add(name=inner)
    want = onnxruntime_answers(proto, feeds)
    assert model.report.lengths_input
    for name, got in model.run(feeds).items():
        assert_same(got, want[name], 1e-4, 1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Cast <to = 1> (mask)  u = Unsqueeze(c, two)  k = Mul(h, u)  y = ReduceSum(k, one)",
        "t = Transpose <perm = [0, 2, 1]> (h)  y = MatMul(h, t)",
        "s = Gather <axis = 1> (h, zero)  p = MatMul(s, w)  y = Add(p, h)",
        "y = CumSum(h, axis)",
    ],
)
def test_ops_across_tokens_keep_their_meaning(tmp_path, nodes):
    text = f"""g (float[n, s, 4] x, int64[n, s] mask) => (y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64 axis = {{1}}>
        {{ e = Tanh(x)  h = MatMul(e, w)  {nodes} }}"""
    file = save_text(tmp_path / "model.onnx", text, w=floats(4, 4))
    model = load_packed(file)
    assert model.report.lengths_input
    assert_as_onnxruntime(model, file, {"x": floats(2, 3, 4), "mask": np.int64([[1, 1, 0], [1, 0, 0]])})


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n, s, 4] x", "y = MatMul(x, w)"),
        ("float[n, 5, 4] x, int64[n, 5] mask", "y = MatMul(x, w)"),
        ("float[s, n, 4] x, int64[n, s] mask", "y = MatMul(x, w)"),
        ("float[n, s, 4] x, int64[n, s] mask", "u = Tanh(x)  h = MatMul(u, w)  y = Softmax <axis = 1> (h)"),
        ("float[n, s, 4] x, int64[n, s] mask", "p = MatMul(x, w)  y, a, b = DynamicQuantizeLinear(p)"),
        ("float[n, s, 4] x, float[n, s, 4] z, int64[n, s] mask", "u = Tanh(x)  h = MatMul(u, w)  y = Add(h, z)"),
    ],
    ids=["no mask", "fixed length", "length first", "ignores the mask", "mixes rows", "two sequences"],
)
def test_what_is_left_alone(tmp_path, inputs, nodes):
    file = save_text(tmp_path / "model.onnx", f"g ({inputs}) => (y) {{ {nodes} }}", w=floats(4, 4))
    assert load_packed(file).report.lengths_input is None


def test_an_inner_name_need_not_be_utf8(tmp_path):
    text = "g (float[n, s, 4] x, int64[n, s] mask) => (y) { name = MatMul(x, w)  y = Neg(name) }"
    file = save_text(tmp_path / "model.onnx", text, w=floats(4, 4))
    file.write_bytes(file.read_bytes().replace(b"name", b"na\xffe"))
    assert_as_onnxruntime(load_packed(file), file, {"x": floats(2, 3, 4), "mask": np.int64([[1, 1, 0], [1, 0, 0]])})


def test_it_needs_no_onnx_package(tmp_path):
    script = """import sys, pathlib, opweave.loading as l
model = l.load_with(pathlib.Path(sys.argv[1]), l.formats.Selection(), l.Settings(packing=True, precision="int8"))
assert model.report.lengths_input and model.report.int8_products and "onnx" not in sys.modules"""
    subprocess.run([sys.executable, "-c", script, save_encoder(tmp_path / "model.onnx")], check=True)
