"""`precision: int8`."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from opweave import ModelError
from opweave.formats import Selection
from opweave.loading import load_with
from opweave.runtime.session import CPU, Settings
from tests.support.models import assert_same, floats, save_text

W, BIAS = floats(96, 64) * np.float32(np.logspace(-3, 3, 64)), floats(64, seed=1)
W[:, 5] = 0
X = floats(5, 96, seed=2) * np.float32([[1], [1e4], [0], [1e-6], [3]])
DENSE = "g (float[n, 96] x) => (y) { %s }"


def load_int8(file):
    return load_with(file, Selection(), Settings(precision="int8"))


def rounded(array, axis):
    step = np.abs(array).max(axis, keepdims=True).astype(np.float64) / 127
    return np.rint(array / np.where(step, step, 1)) * step


PRODUCT = rounded(X, 1) @ rounded(W, 0)


def assert_close(got, want):
    """Each element at the scale of its own row and column."""
    scale = np.abs(X).max(1, keepdims=True) * np.abs(W).max(0)
    assert got.dtype == np.float32 and (np.abs(got - want) <= 1e-5 * (scale + np.abs(want))).all()


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("nodes", "want"),
    [
        ("y = MatMul(x, w)", PRODUCT),
        ("y = Gemm(x, w)", PRODUCT),
        ("y = Gemm <transB = 1, alpha = 1.0> (x, t, b)", PRODUCT + BIAS),
        ("p = MatMul(x, w)  y = mir.abs(p)", np.abs(PRODUCT)),
    ],
    ids=["MatMul", "Gemm", "transposed with a bias", "lowered"],
)
def test_rows_and_columns_have_their_own_scales(tmp_path, opset, nodes, want):
    model = load_int8(save_text(tmp_path / "m.onnx", DENSE % nodes, opset, w=W, t=W.T, b=BIAS))
    assert model.report.notes == ["precision int8 applies to 1 of its matrix products"]
    together = model.run({"x": X})["y"]
    assert_close(together, want)
    assert_same(np.concatenate([model.run({"x": row[None]})["y"] for row in X]), together, 0, 0)


def test_weights_in_another_file_that_other_ops_read_too(tmp_path):
    file = save_text(tmp_path / "m.onnx", "g (float[n, 96] x) => (y, z) { y = MatMul(x, w)  z = Neg(w) }", w=W)
    onnx.save(onnx.load(file), file, save_as_external_data=True, location="weights")
    answers = load_int8(file).run({"x": X})
    assert_close(answers["y"], PRODUCT)
    assert_same(answers["z"], -W)


@pytest.mark.parametrize(
    ("nodes", "want"),
    [("y = Gemm <alpha = 2.0> (x, w)", 2 * X @ W), ("y = MatMul(x, small)", X @ W[:, :4]), ("y = Neg(x)", -X)],
)
def test_a_model_with_nothing_to_quantise_says_so(tmp_path, nodes, want):
    model = load_int8(save_text(tmp_path / "m.onnx", DENSE % nodes, w=W, small=W[:, :4]))
    assert "changes nothing" in model.report.notes[0]
    assert_same(model.run({"x": X})["y"], want, 1e-3, 0)


def test_other_providers_are_refused(tmp_path):
    with pytest.raises(ModelError, match=f"int8 only runs on {CPU}"):
        load_with(tmp_path, Selection(), Settings(providers=["AzureExecutionProvider", CPU], precision="int8"))


@pytest.mark.skipif(
    os.environ.get("CI") != "true" and not (shutil.which("valgrind") and platform.machine() == "x86_64"),
    reason="needs valgrind on x86-64",
)
def test_extreme_values_do_not_saturate_without_vnni(tmp_path):
    script = """import sys, pathlib, numpy, opweave.loading as l
from opweave.runtime.saturation import signed_weights_saturate
model = l.load_with(pathlib.Path(sys.argv[1]), l.formats.Selection(), l.Settings(precision="int8"))
y = model.run({"x": numpy.ones((4, 96), "f")})["y"]
print(signed_weights_saturate(), model.report.int8_products, *numpy.unique(y.round(3)))"""
    file = save_text(tmp_path / "m.onnx", DENSE % "y = MatMul(x, w)", w=np.tile(np.float32([1, -1]), (96, 32)))
    command = ["valgrind", "-q", "--tool=none", sys.executable, "-c", script, file]
    assert subprocess.check_output(command, text=True).split() == ["True", "1", "-96.0", "96.0"]


def test_a_product_inside_a_branch(tmp_path):
    text = """g (float[n, 96] x, bool c) => (y) { y = If(c) <
        then_branch = t () => (float[n, 64] a) { a = MatMul(x, w) },
        else_branch = e () => (float[n, 64] b) { p = MatMul(x, w)  b = Neg(p) }> }"""
    model = load_int8(save_text(tmp_path / "m.onnx", text, w=W))
    assert model.report.int8_products == 2
    assert_close(model.run({"x": X, "c": True})["y"], PRODUCT)
    assert_close(model.run({"x": X, "c": False})["y"], -PRODUCT)
