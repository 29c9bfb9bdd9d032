"""Plain ONNX conv nets, in the forms that exporters write, against onnxruntime on the file as it is."""

import numpy as np
import onnx
import pytest

import opweave
from opweave.rewrites import passes
from opweave.rewrites.general import affine, exported
from tests.support.models import assert_same, floats, onnxruntime_answers, parse, save_text
from tests.support.passes import after_passes

WEIGHTS = {
    "w": floats(20, 3, 3, 3),
    "same": floats(20, 20, 1, 1) / 4,
    "c": floats(20),
    "d": floats(20, seed=1),
    "variance": floats(20, seed=2) ** 2,
    "channels": floats(20, 1, 1),
    "nchw": np.int64([1, 20, 1, 1]),
    **{
        name: np.float32(number) for name, number in {"zero": 0, "two": 2, "three": 3, "six": 6, "sixth": 1 / 6}.items()
    },
}
RELU6 = "s = Add(a, three)  r = Clip(s, zero, six)"


def check(tmp_path, opset, nodes, *functions):
    """The ops that follow the first convolution once these passes have run."""
    file = save_text(
        tmp_path / "m.onnx", f"g (float[n, 3, h, w] x) => (y) {{ a = Conv(x, w) {nodes} }}", opset, **WEIGHTS
    )
    model, feeds = after_passes(file, *functions), {"x": floats(2, 3, 6, 7)}
    want = onnxruntime_answers(file, feeds)["y"]
    assert_same(model.run(feeds)["y"], want, 1e-4, 1e-4)
    assert_same(opweave.load(file, threads=1).run(feeds)["y"], want, 1e-4, 1e-4)
    return " ".join(model.ops[1:])


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        (f"{RELU6}  m = Mul(a, r)  y = Div(m, six)", "HardSigmoid Mul"),
        (f"{RELU6}  m = Mul(r, a)  y = Mul(sixth, m)", "HardSigmoid Mul"),
        (f"{RELU6}  g = Div(r, six)  y = Mul(a, g)", "HardSigmoid Mul"),
        (f"{RELU6}  y = Div(six, r)", "Add Clip Div"),
        (f"{RELU6}  y = Div(r, three)", "Add Clip Div"),
        ("s = Add(a, two)  r = Clip(s, zero, six)  y = Div(r, six)", "Add Clip Div"),
        ("s = Add(a, three)  r = Clip(s, zero)  y = Div(r, six)", "Add Clip Div"),
    ],
)
def test_hard_sigmoids(tmp_path, opset, nodes, ops):
    assert check(tmp_path, opset, nodes, exported.fuse_hard_sigmoids) == ops


@pytest.mark.parametrize("moved", ["b = Reshape(c, nchw)", "i = Identity(channels)  b = Identity(i)"])
def test_moved_constants(tmp_path, moved):
    assert check(tmp_path, 13, f"{moved}  y = Add(a, b)", exported.fold_moved_constants) == "Add"


@pytest.mark.parametrize(
    ("nodes", "ops"),
    [
        ("y = BatchNormalization <epsilon = 0.25> (a, c, d, c, variance)", ""),
        ("r = Relu(a)  b = BatchNormalization(r, c, d, d, variance)  y = Conv(b, same)", "Relu Conv"),
        ("b = BatchNormalization(a, c, d, d, variance)  y = Add(a, b)", "BatchNormalization Add"),
        ("s = Sub(a, channels)  y = Div(s, six)", ""),
        ("y = Sub(channels, a)", "Sub"),
        ("y = Div(a, zero)", "Div"),
    ],
)
def test_batch_norms_quotients_and_differences(tmp_path, nodes, ops):
    assert check(tmp_path, 15, nodes, affine.fold_affine) == ops


def test_shapes_that_the_file_declares_for_another_input_size(tmp_path, monkeypatch):
    monkeypatch.setattr(passes, "float_block", lambda: 16)
    text = """g (float[1, 3, 8, 8] x) => (y) { a = Conv(x, w)  p = GlobalAveragePool(a)  q = Conv(p, same)
        g = Sigmoid(q)  y = Mul(a, g) }"""
    model, feeds = onnx.shape_inference.infer_shapes(parse(text, **WEIGHTS)), {"x": floats(1, 3, 5, 9)}
    for name, dim in zip("hw", model.graph.input[0].type.tensor_type.shape.dim[2:], strict=True):
        dim.dim_param = name
    onnx.save(model, tmp_path / "m.onnx")
    want = onnxruntime_answers(parse(text.replace("8, 8", "h, w"), **WEIGHTS), feeds)["y"]
    assert_same(opweave.load(tmp_path / "m.onnx").run(feeds)["y"], want, 1e-4, 1e-4)
