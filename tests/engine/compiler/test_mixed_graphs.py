"""Standard ops, lowerings and kernels in one graph: opsets, folding, partitioning, control flow, missing types."""

import math

import numpy as np
import onnx
import pytest

import opweave
import tests.support.plugin
from tests.support.models import assert_same, floats, onnxruntime_answers, parse

NEWEST = onnx.defs.onnx_opset_version()


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (9, "y = Slice <starts = [1], ends = [3], axes = [2]> (a)"),
        (9, 's = Constant <value = float[4] {1, 1, 2, 3}> ()  y = Upsample <mode = "nearest"> (a, s)'),
        (10, 's = Constant <value = float[4] {1, 1, 3, 1.7}> ()  y = Resize <mode = "nearest"> (a, s)'),
        (10, 's = Constant <value = float[4] {1, 1, 0.7, 1.6}> ()  y = Resize <mode = "nearest"> (a, s)'),
        (10, 's = Constant <value = float[4] {1, 1, 2, 1.5}> ()  y = Resize <mode = "linear"> (a, s)'),
        (10, "d = Cast <to = 11> (a)  y = Pad <pads = [0, 0, 1, 0, 0, 0, 0, 1], value = 2.0> (d)"),
        (10, "y = Clip <min = 0.1, max = 0.5> (a)"),
        (11, "y = Softmax(a)"),
        (11, "y = LogSoftmax <axis = 2> (a)"),
        (11, "u = Unsqueeze <axes = [0]> (a)  s = ReduceSum <axes = [2]> (u)  y = Squeeze <axes = [0, 2]> (s)"),
        (11, "y, z = Split <axis = 2, split = [1, 3]> (a)"),
        (11, "y = Dropout <ratio = 0.5> (a)"),
        (
            11,
            "e = Constant <value = float[0] {}> ()  s = Constant <value_ints = [2, 3, 7, 7]> () y = Resize(a, e, e, s)",
        ),
        (17, "y = ReduceMean <axes = [1, 2], keepdims = 0> (a)"),
        (17, "y, z = Split <axis = 2> (a)"),
        (17, "s = Constant <value_floats = [1.0, 2.0, 3.0, 4.0, 5.0]> ()  y = LayerNormalization(a, s)"),
        (17, "g = com.microsoft.Gelu(a)  y = Softmax(g)"),
        (26, "i = Constant <value_int = 1> ()  y = CumProd(a, i)"),
    ],
)
def test_standard_ops_keep_their_meaning_beside_source_ops(load_text, opset, nodes):
    text = "g (float[n, 3, 4, 5] x) => (y) { a = %s(x)  " + nodes + " }"
    feeds = {"x": floats(2, 3, 4, 5)}
    model = load_text(text % "mir.abs", opset)
    assert_same(model.run(feeds)["y"], onnxruntime_answers(parse(text % "Abs", opset), feeds)["y"])
    assert model.report.sessions == 1


@pytest.mark.parametrize("opset", [11, 17, NEWEST])
def test_a_mixed_file_at_old_and_new_opsets(load_text, opset):
    model = load_text(
        """g (float[n, 3] x) => (y) {
            a = Gemm <transB = 1> (x, x)
            b = test.negated(a)
            c = mir.reduceMean <reduction_dims = [1]> (b)
            d = com.microsoft.Gelu(c)
            y = mir.cappedReLU <cap = 9> (d)
        }""",
        opset,
    )
    x = floats(4, 3) - np.float32([[0], [1], [-1], [3]])
    mean = -(x @ x.T).mean(1)
    assert_same(model.run({"x": x})["y"], np.float32([max(v * (1 + math.erf(v / 2**0.5)) / 2, 0) for v in mean]))


def test_local_functions_may_hold_source_ops(load_text):
    model = load_text("""
        g (float[2] x) => (float[2] y) { y = test.Twice(x) }
        <domain: "test", opset_import: ["": 21, "mir": 1]>
        Twice (a) => (b) { b = mir.add(a, a) }""")
    assert model.run({"x": [1, 2]})["y"].tolist() == [2, 4]


def test_unsorted_nodes(load_text):
    assert load_text("g (float x) => (y) { y = mir.abs(a)  a = Neg(x) }").run({"x": 3})["y"] == 3


@pytest.mark.parametrize(
    ("nodes", "sessions", "want"),
    [
        ("y = test.negated(x)", 0, -3),
        ("a = test.negated(x)  b = Abs(x)  y = Add(a, b)", 1, 0),
        ("a = Abs(x)  b = test.negated(a)  c = Neg(x)  d = test.negated(c)  y = Mul(b, d)", 2, -9),
        ("a = Abs(x)  b = test.negated(a)  c = test.negated(b)  d = Neg(c)  e = test.negated(d)  y = Add(e, a)", 3, 6),
        ("k = Constant <value_float = 2.0> ()  a = Abs(k)  b = test.negated(a)  c = Abs(x)  y = Mul(b, c)", 1, -6),
        ("a = Abs(x)  unused = test.negated(a)  y = Neg(a)", 1, -3),
    ],
    ids=["kernel alone", "kernel first", "parallel kernels", "chain", "folded kernel", "unused kernel"],
)
def test_as_few_sessions_as_the_kernels_allow(load_text, nodes, sessions, want):
    model = load_text(f"g (float x) => (y) {{ {nodes} }}")
    assert (model.report.sessions, model.run({"x": 3})["y"]) == (sessions, want)


def test_fixed_shapes_fold_so_that_later_ops_know_theirs(load_text):
    model = load_text("""g (float[2, 3] x, float[6] z) => (y) {
        s = Shape(x)  r = Reshape(z, s)  y = mir.transpose <axis_order = [1, 0]> (r)
    }""")
    assert model.outputs[0].shape == (3, 2)


def test_random_ops_are_not_folded(load_text):
    model = load_text("g (float[8] x) => (y) { r = RandomUniform <shape = [8]> ()  y = mir.add(x, r) }")
    first, second = (model.run({"x": floats(8)})["y"] for _ in range(2))
    assert (first != second).any()


@pytest.mark.parametrize("negate", ["mir.sub(zero, %s)", "test.negated(%s)"], ids=["lowering", "kernel"])
class TestBodies:
    def test_if(self, load_text, negate):
        model = load_text(f"""g (bool c, float[n] x, int64 i) => (y) <float zero = {{0}}> {{
            a = mir.abs(x)
            y = If(c) <
                then_branch = t () => (r) {{ r = {negate % "a"} }},
                else_branch = e () => (r) {{ r = mir.gather <axis = 0> (x, i) }}
            >
        }}""")
        assert model.run({"c": True, "x": [1, -2], "i": 99})["y"].tolist() == [-1, -2]
        assert model.run({"c": False, "x": [1, -2], "i": 1})["y"].tolist() == -2
        with pytest.raises(opweave.InputError, match=r"^mir.gather \(node 'r'\)"):
            model.run({"c": False, "x": [1, -2], "i": 99})

    @pytest.mark.parametrize("opset", [11, 21])
    def test_loop_whose_variable_grows(self, load_text, negate, opset):
        text = f"""g (int64 n, float[1] x) => (grown, sums) <float zero = {{0}}, bool go = {{1}}> {{
            grown, sums = Loop(n, go, x) <body = b (int64 i, bool c, float[?] v) => (c, w, s) {{
                flipped = {negate % "v"}
                w = mir.concat <axis = 0> (v, flipped)
                size = Shape(w)
                s = mir.abs(size)
            }}>
        }}"""
        model = load_text(text, opset)
        answers = model.run({"n": 2, "x": [1]})
        assert (answers["grown"].tolist(), answers["sums"].tolist()) == ([1, -1, -1, 1], [[2], [4]])
        answers = model.run({"n": 0, "x": [1]})
        assert (answers["grown"].tolist(), answers["sums"].shape) == ([1], (0, 1))

    def test_while_loop_around_an_if(self, load_text, negate):
        model = load_text(f"""g (float x) => (y) <float zero = {{0}}, float ten = {{10}}, bool go = {{1}}> {{
            y = Loop("", go, x) <body = b (int64 i, bool c, float v) => (bool more, float w) {{
                below = Less(v, zero)
                u = If(below) <
                    then_branch = t () => (r) {{ r = {negate % "v"} }},
                    else_branch = e () => (v) {{}}
                >
                w = mir.add(u, u)
                more = Less(w, ten)
            }}>
        }}""")
        assert model.run({"x": -3})["y"] == 12

    def test_scan(self, load_text, negate):
        model = load_text(f"""g (float[2] start, float[2, n] x) => (total, running) <float zero = {{0}}> {{
            total, running = Scan(start, x) <
                num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1], scan_output_axes = [1],
                body = b (float[2] s, float[2] item) => (t, t) {{ m = {negate % "item"}  t = mir.add(s, m) }}
            >
        }}""")
        answers = model.run({"start": [0, 10], "x": [[1, 2, 3], [4, 5, 6]]})
        assert (answers["total"].tolist(), answers["running"].tolist()) == ([-6, -5], [[-3, -5, -6], [4, -1, -5]])


def test_a_constant_failure_in_a_branch_waits_for_the_branch(load_text):
    model = load_text("""g (bool c) => (y) <float[1] k = {5}, int64 i = {7}> {
        y = If(c) <then_branch = t () => (r) { r = Gather(k, i) }, else_branch = e () => (r) { r = mir.abs(k) }>
    }""")
    assert model.run({"c": False})["y"] == 5
    with pytest.raises(opweave.InputError, match="Gather"):
        model.run({"c": True})


@pytest.mark.parametrize(
    ("onnx_type", "dtype", "node", "reference"),
    [
        ("double", np.float64, "Tan(x)", np.tan),
        ("double", np.float64, "Atan(x)", np.arctan),
        ("double", np.float64, "Erf(x)", np.vectorize(math.erf)),
        ("double", np.float64, "Softplus(x)", lambda x: np.log1p(np.exp(x))),
        ("double", np.float64, "GlobalAveragePool(x)", lambda x: x.mean(2, keepdims=True)),
        ("double", np.float64, "Conv(x, x)", lambda x: (x * x).sum(keepdims=True)),
        (
            "double",
            np.float64,
            'Conv <auto_pad = "SAME_UPPER", strides = [4]> (x, x)',
            lambda x: (x * x).sum(keepdims=True),
        ),
        ("int16", np.int16, "Relu(x)", lambda x: np.maximum(x, 0)),
        ("uint16", np.uint16, "ArgMax <axis = 2> (x)", lambda x: x.argmax(2, keepdims=True)),
        ("uint64", np.uint64, "ReduceMax(x)", lambda x: x.max(keepdims=True)),
        ("bfloat16", "bfloat16", "Sub(x, x)", np.zeros_like),
    ],
)
def test_types_that_onnxruntime_lacks(load_text, onnx_type, dtype, node, reference):
    x = (
        (floats(1, 1, 4, dtype=np.float64) * (1 if onnx_type == "double" else 100))
        .astype(np.float64 if dtype is np.float64 else int)
        .astype(dtype)
    )
    model = load_text(f"g ({onnx_type}[1, 1, 4] x) => (y) {{ y = {node} }}", binary=True)
    assert_same(model.run({"x": x})["y"], reference(x), 1e-13, 0)


def test_a_float64_lstm_runs_although_onnxruntimes_kernel_only_pretends_to(load_text):
    text = "g (%s[3, 1, 2] x, %s[1, 8, 2] w) => (y) { y = LSTM <hidden_size = 2> (x, w, w) }"
    feeds = {"x": floats(3, 1, 2), "w": floats(1, 8, 2)}
    want = onnxruntime_answers(parse(text % ("float", "float")), feeds)["y"]
    model = load_text(text % ("double", "double"), binary=True)
    assert_same(model.run({name: array.astype(float) for name, array in feeds.items()})["y"], want.astype(float))


def test_unknown_ops_are_all_listed_unless_pruned(load_text):
    text = "g (float x) => (y) { a = Abs(x)  b = mir.swirl(a)  c = Frobnicate(b)  y = nd4j.twirl(c) }"
    with pytest.raises(opweave.ModelError, match=r"unknown ops: Frobnicate, mir\.swirl, nd4j\.twirl"):
        load_text(text, binary=True)
    assert load_text(text, binary=True, outputs=["a"]).run({"x": -1})["a"] == 1


def test_plugin_ops_with_attributes_and_several_results(load_text):
    model = load_text("""g (float[n] x) => (values, counts, top, at) {
        s = test.scaled <factor = 3> (x)
        values, counts = test.distinct(s)
        top, at = test.best <k = 1> (values)
    }""")
    answers = {name: array.tolist() for name, array in model.run({"x": [2, -1, 2, 1]}).items()}
    assert answers == {"values": [0, 3, 6], "counts": [1, 1, 2], "top": [6], "at": [2]}


def test_a_fraction_does_not_silently_become_an_integer(load_text):
    with pytest.raises(opweave.ModelError, match=r"0\.5 is not a value of type int32"):
        load_text("g (int32[1] x) => (y) { y = test.scaled <factor = 0.5> (x) }")


def test_an_op_cannot_be_defined_twice():
    with pytest.raises(opweave.Error, match=r"test\.scaled is already defined"):
        opweave.Dialect("test").lowering(tests.support.plugin.scaled)


def test_an_impure_kernel_is_never_dropped(load_text):
    model = load_text("g (float[1] x) => (y) { unread = test.require_positive(x)  y = Abs(x) }".replace("unread", '""'))
    assert model.run({"x": [2]})["y"] == 2
    with pytest.raises(opweave.InputError, match="not positive"):
        model.run({"x": [-2]})


@pytest.mark.parametrize(("op", "cause"), [("scribble", "read-only"), ("wrong_type", "gave float64.*declares float32")])
def test_a_faulty_kernel_is_caught(load_text, op, cause):
    x = np.float32([1])
    with pytest.raises(opweave.EngineError, match=rf"test\.{op} \(node 'y'\): .*{cause}"):
        load_text(f"g (float[1] x) => (y) {{ y = test.{op}(x) }}").run({"x": x})
    assert x == 1


def test_answers_never_share_memory_with_inputs(load_text):
    x = floats(3)
    answer = load_text("g (float[3] x) => (y) { y = test.reversed_view(x) }").run({"x": x})["y"]
    assert_same(answer, x[::-1])
    assert not np.shares_memory(answer, x)
