"""Frozen TensorFlow graphs: recorded answers, the text form, checks in branches, and files that are refused."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import opweave
from opweave.errors import UnknownTensorError
from tests.support.archives import extract
from tests.support.graphdef import GUARDED, X, text_node
from tests.support.models import assert_same, floats

ARCHIVE = Path(__file__).parents[2] / "cases/graphdef/cases.tar.gz"
with tarfile.open(ARCHIVE) as opened:
    NAMES = sorted({name.split("/")[0] for name in opened.getnames()})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    extract(ARCHIVE, folder)
    return folder


def load_text(tmp_path, text, outputs=None):
    (tmp_path / "model.pbtxt").write_bytes(text.encode())
    return opweave.load(tmp_path, outputs)


@pytest.mark.parametrize("name", NAMES)
def test_case_agrees_with_tensorflow(cases, name):
    spec, stored = json.loads((cases / name / "case.json").read_text()), np.load(cases / name / "io.npz")
    feeds, wanted = ({k.removeprefix(p): stored[k] for k in stored if k.startswith(p)} for p in ("in:", "out:"))
    answers = opweave.load(cases / name, list(wanted), threads=1).run(feeds)
    for key, want in wanted.items():
        assert_same(answers[key], want, spec["rtol"], spec["atol"])


@pytest.mark.parametrize("text", [GUARDED, "\ufeff# saved\r\n" + GUARDED.replace("\n", "\r\n")])
def test_an_assertion_in_a_branch_runs_only_there(text, tmp_path):
    model = load_text(tmp_path, text)
    assert model.run({"x": np.float32([1, 2])}).keys() == {"y"}
    with pytest.raises(opweave.InputError, match=r"tf.Assert \(node 'check'\).*x is negative"):
        model.run({"x": np.float32([1, -2])})


def test_a_check_stays_unless_it_needs_another_input(tmp_path):
    text = X + X.replace('"x"', '"label"') + text_node("y", "Neg", "x") + text_node("loss", "CheckNumerics", "label")
    model = load_text(tmp_path, text + text_node("check", "CheckNumerics", "x", message='s: "bad x"'), ["y:0"])
    assert model.run({"x": np.float32([1])})["y:0"] == -1
    with pytest.raises(opweave.InputError, match="holds infinity: bad x"):
        model.run({"x": np.float32([np.inf])})


def test_unknown_ops_only_count_if_they_are_needed(tmp_path):
    text = X + text_node("y", "Neg", "x") + text_node("a", "First", "y") + text_node("b", "Second", "a:2")
    assert_same(load_text(tmp_path, text, ["y"]).run({"x": floats(3)})["y"], -floats(3))
    with pytest.raises(opweave.ModelError, match=r"tf.First, tf.Second"):
        opweave.load(tmp_path)
    for name in "z", "y:1":
        with pytest.raises(UnknownTensorError):
            opweave.load(tmp_path, [name])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (text_node("w", "VariableV2") + text_node("y", "Mul", "x", "w"), "not frozen.*convert_variables_to_constants"),
        (text_node("y", "Neg", "z"), "nothing makes its input 'z'"),
        (text_node("y", "Neg", "y"), "depends on itself"),
        (text_node("y", "Merge", "x", "x"), "joins neither"),
        (text_node("y", "PartitionedCall", f='func { name: "f" }'), "function 'f' is missing"),
        (X, "two nodes named 'x'"),
        ("node {", "truncated or damaged"),
    ],
)
def test_broken_graphs(text, cause, tmp_path):
    with pytest.raises(opweave.ModelError, match=f"(?s){cause}"):
        load_text(tmp_path, X + text)


def test_damaged_files_load_or_are_refused(cases, tmp_path):
    content, file = (cases / "if_in_while_f32_1_v1_control_flow/model.pb").read_bytes(), tmp_path / "model.pb"
    file.write_bytes(content[:300])
    with pytest.raises(opweave.ModelError, match="truncated or damaged"):
        opweave.load(file)
    random = np.random.default_rng(0)
    for at in random.integers(len(content), size=100):
        file.write_bytes(content[:at] + random.bytes(1) + content[at + 1 :])
        with suppress(opweave.ModelError):
            opweave.load(file)


def test_edges_where_onnxruntime_differs_from_tensorflow(tmp_path):
    text = X + text_node("zero", "Const", value="tensor { dtype: DT_INT32 }") + text_node("Digamma", "Digamma", "x")
    text += "".join(text_node(op, op, "x", "zero") for op in ("Max", "Min", "Mean", "TopKV2"))
    model = load_text(tmp_path, text)
    answers = model.run({"x": np.float32([0, np.nan, 3])})
    assert np.isnan(answers["Max"]) and np.isnan(answers["Min"]) and answers["Digamma"][0] == -np.inf
    assert_same(answers["TopKV2:1"], np.int32([]))
    assert np.isnan(model.run({"x": np.float32([])})["Mean"])


def integers(name, *values):
    listed = " ".join(f"int_val: {value}" for value in values)
    shape = f"tensor_shape {{ dim {{ size: {len(values)} }} }}"
    return text_node(name, "Const", value=f"tensor {{ dtype: DT_INT32 {shape} {listed} }}")


def test_a_grouped_convolution_after_a_reshape_to_any_number_of_rows(tmp_path):
    sizes = " ".join(f"dim {{ size: {size} }}" for size in (1, 1, 2, 2))
    nodes = [
        text_node("x", "Placeholder", dtype="type: DT_FLOAT", shape="shape { dim { size: -1 } dim { size: 4 } }"),
        text_node("axis", "Const", value="tensor { dtype: DT_INT32 }"),
        text_node("w", "Const", value=f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {sizes} }} float_val: 1 }}"),
        *[integers("zero", 0), integers("one", 1), integers("two", 2), integers("pixel", 1, 1)],
        text_node("shape", "Shape", "x"),
        text_node("rows", "StridedSlice", "shape", "zero", "one", "one"),
        text_node("channels", "StridedSlice", "shape", "one", "two", "one"),
        text_node("sizes", "ConcatV2", "rows", "pixel", "channels", "axis"),
        text_node("image", "Reshape", "x", "sizes"),
        text_node("y", "Conv2D", "image", "w", strides="list { i: [1, 1, 1, 1] }", padding='s: "VALID"'),
    ]
    x = floats(3, 4)
    assert_same(load_text(tmp_path, "".join(nodes)).run({"x": x})["y"], x.reshape(3, 1, 1, 2, 2).sum(-1), atol=1e-6)


def test_the_logarithm_of_a_small_sigmoid(tmp_path):
    x = np.float32([-200, -21, -16, 0, 20])
    got = load_text(tmp_path, X + text_node("s", "Sigmoid", "x") + text_node("y", "Log", "s")).run({"x": x})["y"]
    assert_same(got, -np.logaddexp(0, -x), atol=1e-6)


@pytest.mark.parametrize("padded", [False, True])
def test_a_convolution_whose_channels_the_file_leaves_open(tmp_path, padded):
    kernel = "dim { size: 1 } dim { size: 1 } dim { size: 2 } dim { size: 2 }"
    sides = "tensor_shape { dim { size: 4 } dim { size: 2 } } int_val: [0, 0, 1, 1, 1, 1, 0, 0]"
    nodes = [
        text_node("x", "Placeholder", dtype="type: DT_FLOAT"),
        text_node("w", "Const", value=f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {kernel} }} float_val: 1 }}"),
        text_node("sides", "Const", value=f"tensor {{ dtype: DT_INT32 {sides} }}"),
        text_node("padded", "Pad", "x", "sides"),
        text_node(
            "y", "Conv2D", "padded" if padded else "x", "w", strides="list { i: [1,1,1,1] }", padding='s: "VALID"'
        ),
    ]
    model, x = load_text(tmp_path, "".join(nodes), ["y"]), floats(1, 3, 3, 2)
    wanted = np.pad(x, [(0, 0), *[(int(padded),) * 2] * 2, (0, 0)]) @ np.ones((2, 2), np.float32)
    assert_same(model.run({"x": x})["y"], wanted, atol=1e-6)
    with pytest.raises(opweave.InputError, match=r"tf.Conv2D \(node 'y'\): it takes 2 channels: groups need"):
        model.run({"x": floats(1, 3, 3, 4)})
