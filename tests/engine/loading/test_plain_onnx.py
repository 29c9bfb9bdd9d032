"""Whatever onnxruntime runs, we run, as one session."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression

import opweave
from tests.support.models import assert_same, floats, onnxruntime_answers, parse, save_text

DENSE = "g (float[n, 300] x) => (float[n, 4] y) { h = MatMul(x, w)  y = Relu(h) }"


@pytest.mark.parametrize("opset", [7, 11, 13, 17, 21, onnx.defs.onnx_opset_version()])
def test_every_opset_is_one_session(tmp_path, opset):
    w, x = floats(300, 4), floats(3, 300, seed=1)
    model = opweave.load(save_text(tmp_path / "m.onnx", DENSE, opset, w=w))
    assert_same(model.run({"x": x})["y"], np.maximum(x @ w, 0), atol=1e-4)
    assert model.report.sessions == 1
    spec = model.inputs[0]
    assert (spec.name, spec.dtype, spec.shape, spec.optional, spec.scale) == ("x", np.float32, (None, 300), False, None)


def test_a_plain_model_needs_neither_onnx_nor_a_dialect_nor_the_server(tmp_path):
    file = save_text(tmp_path / "m.onnx", DENSE, w=floats(300, 4))
    script = "import sys, opweave; opweave.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, file], text=True).split()
    assert not [m for m in modules if m == "onnx" or m.startswith(("opweave.dialects", "opweave_server"))]
    file = save_text(tmp_path / "m.onnxtxt", "g (float[1] x) => (y) { y = mir.abs(x) }")
    modules = subprocess.check_output([sys.executable, "-c", script, file], text=True).split()
    assert "opweave.dialects.mir" in modules and "opweave.dialects.nd4j" not in modules


@pytest.mark.parametrize("binary", [True, False])
def test_contrib_and_ml_ops(load_text, binary):
    text = """g (float[n, 2] x) => (float[n, 2] y) {
        a = com.microsoft.Gelu(x)
        y = ai.onnx.ml.Scaler <offset = [1.0, 2.0], scale = [3.0, 4.0]> (a)
    }"""
    feeds = {"x": floats(3, 2)}
    assert_same(load_text(text, binary=binary).run(feeds)["y"], onnxruntime_answers(parse(text), feeds)["y"])


@pytest.mark.parametrize("named", [False, True])
def test_zip_map_becomes_a_tensor_with_labels(tmp_path, named):
    iris = load_iris()
    x, target = iris.data.astype(np.float32), iris.target_names[iris.target] if named else iris.target
    classifier = LogisticRegression(max_iter=500).fit(x, target)
    onnx.save(to_onnx(classifier, x[:1]), tmp_path / "iris.onnx")
    model = opweave.load(tmp_path / "iris.onnx")
    answers = model.run({"X": x})
    assert answers["output_label"].tolist() == classifier.predict(x).tolist()
    assert_same(answers["output_probability"], classifier.predict_proba(x).astype(np.float32), atol=1e-5)
    assert model.outputs[1].shape == (None, 3)
    assert model.outputs[1].labels == tuple(map(str, classifier.classes_))


@pytest.mark.parametrize(("activation", "outputs"), [("Relu", None), ("Relu", ["h"]), ("mir.ReLU", None)])
@pytest.mark.parametrize("linked", [False, True])
def test_external_data(tmp_path, activation, outputs, linked):
    w, x, folder = floats(300, 4), floats(3, 300, seed=1), tmp_path / "model folder"
    folder.mkdir()
    proto = parse(DENSE.replace("Relu", activation), w=w)
    onnx.save(proto, folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    for name in ["m.onnx", "weights.bin"] if linked else []:
        (folder / name).symlink_to((folder / name).rename(tmp_path / f"blob of {name}"))
    (answer,) = opweave.load(folder, outputs=outputs).run({"x": x}).values()
    assert_same(answer, x @ w if outputs else np.maximum(x @ w, 0), atol=1e-4)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gather(w, i)",
        "y = mir.gather <axis = 0> (w, i)",
        "y = If(go) <then_branch = a () => (float[n, 64] p) { p = Gather(u, i) },"
        " else_branch = b () => (float[n, 64] q) { r = Gather(v, i)  q = Neg(r) }>",
    ],
)
def test_overwriting_external_data_does_not_reach_a_loaded_model(tmp_path, nodes):
    w = floats(300, 64)
    proto = parse(f"g (int64[n] i, bool go) => (float[n, 64] y) {{ {nodes} }}")
    for graph in [each.g for each in proto.graph.node[0].attribute if each.HasField("g")] or [proto.graph]:
        graph.initializer.append(onnx.numpy_helper.from_array(w, graph.node[0].input[0]))
    onnx.save(proto, tmp_path / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = opweave.load(tmp_path / "m.onnx")
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.write(bytes(2 * w.nbytes))
    assert_same(model.run({"i": [0, 299], "go": True})["y"], w[[0, 299]])


@pytest.mark.parametrize("gather", ["Gather", "mir.gather"])
def test_weights_over_two_gigabytes(tmp_path, gather):
    rows, width = 2**19 + 8, 1024
    table = np.memmap(tmp_path / "table.bin", np.float32, "w+", shape=(rows, width))
    table[3], table[-1] = 5, np.arange(width)
    table.flush()
    proto = parse(f"g (int64[n] i) => (float[n, 1024] y) {{ y = {gather} <axis = 0> (table, i) }}")
    tensor = proto.graph.initializer.add(name="table", data_type=1, dims=[rows, width], data_location=1)
    tensor.external_data.add(key="location", value="table.bin")
    (tmp_path / "big.onnx").write_bytes(proto.SerializeToString())
    assert table.nbytes > 2**31
    answer = opweave.load(tmp_path / "big.onnx").run({"i": [rows - 1, 3]})["y"]
    assert_same(answer, np.float32([np.arange(width), np.full(width, 5)]))


@pytest.mark.parametrize("binary", [True, False])
def test_text_bfloat16_and_scalars_in_one_model(load_text, binary):
    model = load_text(
        """g (string[n] s, bfloat16[n] b, float k) => (string[n] s2, bfloat16[n] b2, float k2) {
            s2 = Identity(s)  b2 = Identity(b)  k2 = Neg(k)
        }""",
        binary=binary,
    )
    b = np.array([1.5, -3e38], ml_dtypes.bfloat16)
    answers = model.run({"s": np.array(["é".encode(), "b"], object), "b": b, "k": np.float32(2)})
    assert answers["s2"].tolist() == ["é", "b"]
    assert_same(answers["b2"], b, 0, 0)
    assert_same(answers["k2"], np.float32(-2))
    assert [spec.shape for spec in model.outputs] == [(None,), (None,), ()]
    feeds = {"s": np.array([b"\xff"], object), "b": b, "k": 1}
    if binary:
        with pytest.raises(opweave.InputError, match="'s' holds bytes that are not UTF-8"):
            model.run(feeds)
    else:
        # A lowered graph that only moves its strings takes any bytes.
        assert model.run(feeds)["s2"].tolist() == [b"\xff"]


@pytest.mark.parametrize("binary", [True, False])
def test_sequences_and_optionals(load_text, binary):
    model = load_text(
        """g (seq(float[2]) s, optional(float[2]) o) => (seq(float[2]) t, bool has) {
            t = SequenceErase(s)  has = OptionalHasElement(o)
        }""",
        binary=binary,
    )
    assert [spec.optional for spec in model.inputs] == [False, True]
    answers = model.run({"s": [np.float32([1, 2]), np.float32([3, 4])]})
    assert ([item.tolist() for item in answers["t"]], answers["has"]) == ([[1, 2]], False)


def test_an_initializer_listed_as_an_input_may_be_overridden(tmp_path):
    text = "g (float[1] x, float[1] w) => (float[1] y) { y = Add(x, w) }"
    model = opweave.load(save_text(tmp_path / "m.onnx", text, w=np.float32([10])))
    assert [spec.name for spec in model.inputs] == ["x"]
    assert (model.run({"x": [1]})["y"], model.run({"x": [1], "w": [2]})["y"]) == (11, 3)


@pytest.mark.parametrize("binary", [True, False])
def test_outputs_pick_inner_tensors_and_drop_the_rest(load_text, binary):
    text = "g (float[2] x, int64 i) => (float y) { a = Neg(x)  y = Gather(a, i) }"
    model = load_text(text, binary=binary, outputs=["a", "x"])
    assert [spec.name for spec in model.inputs] == ["x"]
    assert {name: a.tolist() for name, a in model.run({"x": [1, 2]}).items()} == {"a": [-1, -2], "x": [1, 2]}
    assert list(model.run({"x": [1, 2]}, outputs=["x"])) == ["x"]
    with pytest.raises(opweave.ModelError, match="no tensor 'b'"):
        load_text(text, binary=binary, outputs=["b"])


@pytest.mark.parametrize("negate", ["Neg", "test.negated"])
def test_runs_in_many_threads(load_text, negate):
    import tests.support.plugin  # noqa: F401

    model = load_text(f"g (float[n] x) => (y) {{ a = Abs(x)  b = {negate}(a)  y = Add(b, b) }}", binary=True)
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: model.run({"x": np.full(n, n, np.float32)})["y"].tolist(), range(200))
    assert list(answers) == [[-2 * n] * n for n in range(200)]


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ({}, "missing input 'x'"),
        ({"x": np.int8([[1, 2]]), "z": 1}, "unknown input 'z'; the model has 'x'"),
        ({"x": np.int32([[1, 2]])}, "'x' is int32, and the model takes int8"),
        ({"x": np.int8([1, 2])}, r"'x' has shape \[2\], and the model takes \[n, 2\]"),
        ({"x": [[1, 300]]}, "'x' is not a int8 tensor"),
        ({"x": [[1, 0.5]]}, "'x' is float64"),
        ({"x": [[1, 2], [3]]}, "'x' is not a int8 tensor"),
    ],
)
def test_wrong_inputs(load_text, inputs, cause):
    with pytest.raises(opweave.InputError, match=cause):
        load_text("g (int8[n, 2] x) => (int8[n, 2] y) { y = Abs(x) }", binary=True).run(inputs)


def test_a_node_that_rejects_its_values_is_named(load_text):
    model = load_text("g (float[n] x, int64[2] s) => (y) { [shaper] y = Reshape(x, s) }", binary=True)
    with pytest.raises(opweave.InputError, match=r"^Reshape \(node 'shaper'\): [^/]*cannot be reshaped"):
        model.run({"x": floats(3), "s": [2, 2]})


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("divisor", ["d = Identity(b)", "f = Cast <to = 1> (b)  d = CastLike(f, b)", "d = Add(z, b)"])
def test_the_lowest_integer_over_minus_one_does_not_end_the_process(load_text, dtype, divisor):
    text = f"g ({dtype}[n] a, {dtype}[n] b) => (q, r) <{dtype} z = {{0}}> {{ {divisor}  q = Div(a, d)  r = Mod(a, d) }}"
    lowest = np.iinfo(dtype).min
    answers = load_text(text, binary=True).run({"a": [lowest, 7, -7], "b": [-1, -1, 2]})
    assert (answers["q"].tolist(), answers["r"].tolist()) == ([lowest, -7, -3], [0, 0, 1])


def test_options_are_checked(tmp_path):
    file = save_text(tmp_path / "m.onnx", DENSE, w=floats(300, 4))
    assert opweave.load(file, providers=["cpu"], threads=2).outputs[0].name == "y"
    for options, cause in [
        ({"providers": ["Abacus"]}, "'abacus' is not installed"),
        ({"threads": 0}, "at least 1"),
        ({"signature": "serve"}, "no signatures"),
    ]:
        with pytest.raises(opweave.ModelError, match=cause):
            opweave.load(file, **options)


@pytest.mark.parametrize("between", ["Identity(t)", "Mul(t, one)"])
def test_a_transposed_matrix_times_a_vector(tmp_path, between):
    text = f"g (float[3, 2] x) => (float[2] y) {{ t = Transpose<perm = [1, 0]>(x)  u = {between}  y = MatMul(u, w) }}"
    x, w = floats(3, 2), floats(3, seed=1)
    model = opweave.load(save_text(tmp_path / "m.onnx", text, w=w, one=np.float32(1)))
    assert_same(model.run({"x": x})["y"], x.T @ w)


def test_a_plain_model_imports_nothing_that_lowering_needs(tmp_path):
    text = "g (float[n, 3, 8, 8] x) => (y) { a = Conv(x, w)  b = Mul(a, k)  y = Relu(b) }"
    file = save_text(tmp_path / "m.onnx", text, w=floats(12, 3, 3, 3), k=floats(1))
    script = "import sys, opweave; opweave.load(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, file], text=True).split()
    assert not {"onnx", "ml_dtypes", *(f"opweave.{name}" for name in ("compiler", "dialects", "kernels"))} & set(
        modules
    )
