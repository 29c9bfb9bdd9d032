"""onnxruntime's own format. It writes the files here, and gives the answers."""

import numpy as np
import pytest
from sklearn.datasets import load_iris
from sklearn.ensemble import RandomForestClassifier

import opweave
from tests.support.models import assert_same, floats, onnxruntime_answers, parse, save_ort

CONVOLUTIONS = """g (float[n, 8, 6, 6] x) => (float[n, 3] y) {
    a = Conv <pads = [1, 1, 1, 1]> (x, w)  b = Relu(a)  c = GlobalAveragePool(b)  d = Flatten(c)
    e = MatMul(d, v)  f = Add(e, k)  y = Tanh(f)
}"""
LOOP = """g (float[n, 8, 6, 6] x) => (float[n, 8, 6, 6] y, string[2] names) <int64 turns = {3}> {
    going = Constant <value = bool {1}> ()
    names = Constant <value = string[2] {"a", "bc"}> ()
    y = Loop (turns, going, x) <body = b (int64 i, bool c, float[n, 8, 6, 6] s) => (bool d, float[n, 8, 6, 6] t) {
        d = Identity(c)  u = LeakyRelu <alpha = 0.3> (s)  t = Mul(u, x)
    }>
}"""
# These names are those of quantisation parameters in ONNX's text form, where they would change what `x` means.
NAMES = "g (int8[n] x) => (y, z) { y = DequantizeLinear(x, x_scale, x_zero_point)  z = Neg(x) }"


@pytest.mark.parametrize("level", ["DISABLE_ALL", "ENABLE_EXTENDED", "ENABLE_ALL"])
@pytest.mark.parametrize("text", [CONVOLUTIONS, LOOP], ids=["convolutions", "loop"])
def test_the_answers_of_onnxruntime(tmp_path, text, level):
    model, feeds = parse(text, w=floats(16, 8, 3, 3) / 9, v=floats(16, 3), k=floats(3)), {"x": floats(2, 8, 6, 6)}
    save_ort(tmp_path / "model.ort", model, level)
    loaded = opweave.load(tmp_path)
    assert (loaded.report.format, loaded.inputs[0].dims) == ("ort", ("n", 8, 6, 6))
    for name, expected in onnxruntime_answers(model, feeds).items():
        assert_same(loaded.run(feeds)[name], expected, 1e-4, 1e-5)


def test_names_do_not_quantise_a_tensor(tmp_path):
    file = save_ort(tmp_path / "model.ort", parse(NAMES, x_scale=np.array(0.5, "f"), x_zero_point=np.array(1, "b")))
    assert opweave.load(file).inputs[0].quantization is None


def test_a_classifier_of_scikit_learn(tmp_path):
    from skl2onnx import to_onnx

    x, y = load_iris(return_X_y=True)
    forest = RandomForestClassifier(3, random_state=0).fit(x := x.astype(np.float32), y)
    answers = opweave.load(save_ort(tmp_path / "model.ort", to_onnx(forest, x))).run({"X": x})
    np.testing.assert_allclose(answers["output_probability"], forest.predict_proba(x), atol=1e-6)


def test_a_truncated_file(tmp_path):
    file = save_ort(tmp_path / "model.ort", parse("g (float[n] x) => (y) { y = Neg(x) }"))
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(opweave.ModelError, match="truncated or damaged"):
        opweave.load(file)
