"""Each workaround for onnxruntime: that it works, and that onnxruntime still has the fault.

When a test named `test_onnxruntime_still_...` fails, remove the workaround that its docstring names.
"""

import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import StringTensorType
from sklearn.feature_extraction.text import TfidfVectorizer

import opweave
from tests.support.models import assert_same, floats, onnxruntime_answers, optimized_ops, parse, save_text

BY_VECTOR = "g (float[3, 2] x, float[3] v) => (y) { t = Transpose <perm = [1, 0]> (x)  y = MatMul(t, v) }"
LOG_SIGMOID = "g (float[1] x) => (y) { s = Sigmoid(x)  y = Log(s) }"
LOWERCASE = 'g (string[n] s) => (y) { y = StringNormalizer <case_change_action = "LOWER"> (s) }'
STEPS = {"step": np.float32(1), "other": np.float32(0.3), "zero": np.uint8(128)}
ENDLESS_LOOP = """
import sys, threading, time, os, numpy as np, onnxruntime as ort
session, options = ort.InferenceSession(sys.argv[1]), ort.RunOptions()
assert session.run(None, {"n": np.array(2), "x": np.ones((), "f")})
run = threading.Thread(target=session.run, args=(None, {"n": np.array(2**60), "x": np.ones((), "f")}, options))
run.start()
time.sleep(0.2)
options.terminate = True
run.join(0.5)
print(run.is_alive(), flush=True)
os._exit(0)
"""


def rounded(source, result, step="step"):
    return (
        f"{result}_q = QuantizeLinear({source}, {step}, zero)  {result} = DequantizeLinear({result}_q, {step}, zero) "
    )


@pytest.mark.parametrize("binary", [True, False], ids=["plain", "lowered"])
def test_a_transposed_matrix_times_a_vector(load_text, binary):
    x, v = floats(3, 2), floats(3, seed=1)
    assert_same(load_text(BY_VECTOR, binary=binary).run({"x": x, "v": v})["y"], x.T @ v)


def test_onnxruntime_still_misreads_a_transposed_matrix_before_a_vector():
    """`vectors_as_columns`, and turning off MatmulTransposeFusion."""
    x, v = floats(3, 2), floats(3, seed=1)
    assert not np.allclose(onnxruntime_answers(parse(BY_VECTOR), {"x": x, "v": v})["y"], x.T @ v, atol=1e-3)


def test_the_logarithm_of_a_tiny_sigmoid(load_text):
    assert_same(load_text(LOG_SIGMOID).run({"x": [-30]})["y"], np.float32([-30]))


def test_onnxruntime_still_loses_a_tiny_sigmoid():
    """`exact_log_sigmoids`."""
    assert abs(onnxruntime_answers(parse(LOG_SIGMOID), {"x": np.float32([-30])})["y"] + 30) > 1


def test_onnxruntime_still_cannot_stop_an_empty_loop(tmp_path):
    """`make_loops_cancellable`."""
    body = "turn (int64 i, bool on, float a) => (bool on, float a) {}"
    file = save_text(tmp_path / "m.onnx", f'g (int64 n, float x) => (y) {{ y = Loop <body = {body}> (n, "", x) }}')
    assert subprocess.check_output([sys.executable, "-c", ENDLESS_LOOP, file], text=True) == "True\n"


@pytest.mark.parametrize("binary", [True, False], ids=["plain", "lowered"])
@pytest.mark.parametrize("locale", ["", ', locale = "en_US.UTF-8"', ', locale = "en_US"'])
def test_lowercasing_needs_no_installed_locale(load_text, binary, locale):
    words = ["ÉCOLE", "Straße", "ЖИЗНЬ", "ABC"]
    model = load_text(LOWERCASE.replace('"LOWER"', f'"LOWER"{locale}'), binary=binary)
    assert model.run({"s": words})["y"].tolist() == [word.lower() for word in words]


def test_a_scikit_learn_text_model(tmp_path):
    texts = np.array(["The Quick fox", "a lazy DOG and the fox", "Dog days"], object)
    vectorizer = TfidfVectorizer(stop_words=["the"]).fit(texts)
    onnx.save(to_onnx(vectorizer, initial_types=[("text", StringTensorType([None, 1]))]), tmp_path / "m.onnx")
    (got,) = opweave.load(tmp_path / "m.onnx").run({"text": texts[:, None]}).values()
    assert_same(got, np.float32(vectorizer.transform(texts).toarray()))


def test_onnxruntime_still_asks_for_an_english_locale():
    """`use_builtin_locale`. With this variable, the C library finds no locale that is installed in its archive."""
    script = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.stdin.buffer.read())"
    environment, model = {"LOCPATH": "/nonexistent", "ORT_DISABLE_TELEMETRY": "1"}, parse(LOWERCASE).SerializeToString()
    child = subprocess.run([sys.executable, "-c", script], input=model, env=environment, capture_output=True)
    assert b"Failed to construct locale with name:en_US" in child.stderr


def test_onnxruntime_still_rounds_float_weights_between_quantised_tensors():
    """Turning off WeightBiasQuantization."""
    text = f"g (float[1, 2] x) => (y) {{ {rounded('x', 'a')}  p = Gemm(a, w)  {rounded('p', 'y')} }}"
    model = parse(text, w=np.float32([[0.3], [200]]), **STEPS)
    assert onnxruntime_answers(model, {"x": np.float32([[100, 0]])})["y"] != 30


def test_onnxruntime_still_aborts_on_a_dequantised_tensor_that_a_body_reads(tmp_path):
    """Turning off QDQPropagationTransformer. Each load has a process of its own."""
    text = """g (uint8[2, 2] q, bool c) => (y) { d = DequantizeLinear(q, step, zero)  r = Transpose(d)  y = If(c) <
        then_branch = t () => (float[2, 2] a) { a = Neg(r) }, else_branch = e () => (float[2, 2] b) { b = Abs(r) }> }"""
    file = save_text(tmp_path / "m.onnx", text, **STEPS)

    def loads(module, function):
        script = f"import sys, {module}; {module}.{function}(sys.argv[1])"
        return subprocess.run([sys.executable, "-c", script, file], cwd=tmp_path, capture_output=True).returncode

    assert loads("onnxruntime", "InferenceSession") < 0
    assert loads("opweave", "load") == 0


def test_onnxruntime_still_merges_two_roundings():
    """`session.disable_double_qdq_remover`."""
    model = parse(f"g (float[1] x) => (y) {{ {rounded('x', 'a')} {rounded('a', 'b', 'other')} y = Abs(b) }}", **STEPS)
    assert onnxruntime_answers(model, {"x": np.float32([0.4])})["y"] != 0


def test_onnxruntime_still_quantises_the_floats_of_a_product_with_quantised_weights():
    """`session.qdq_matmulnbits_accuracy_level`."""
    text = "g (float[1, 64] x) => (y) { d = DequantizeLinear(w, step)  y = MatMul(x, d) }"
    x = np.float32([[1000] + [1] * 63])
    assert onnxruntime_answers(parse(text, w=np.ones((64, 16), np.int8), **STEPS), {"x": x})["y"][0, 0] != 1063


def test_onnxruntime_still_fuses_a_sum_into_a_slow_normalisation(tmp_path, session_ops):
    """Turning off SkipLayerNormFusion. This only shows that the name still has its effect."""
    text = "g (float[n, s, 8] x, float[n, s, 8] z) => (y) { a = Add(x, z)  y = LayerNormalization(a, w, w) }"
    assert "SkipLayerNormalization" in optimized_ops(save_text(tmp_path / "m.onnx", text, w=floats(8)))
    lowered = save_text(tmp_path / "lowered.onnx", text.replace("Add", "mir.add"), w=floats(8))
    assert "SkipLayerNormalization" not in session_ops(tmp_path / "m.onnx") + session_ops(lowered)


def test_onnxruntime_lists_its_ops():
    """Lowering reads this list, which onnxruntime's documented API does not have."""
    schemas = ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    assert ("com.microsoft", "Gelu", 1) in {(schema.domain, schema.name, schema.since_version) for schema in schemas}
