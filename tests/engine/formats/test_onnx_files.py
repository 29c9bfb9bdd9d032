"""The reader and the writer of ONNX, against the `onnx` package and onnxruntime."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opweave
from opweave.formats import ONNX, Selection
from opweave.graph.names import name_values
from opweave.graph.protos import model_proto
from tests.support.models import assert_same, floats, onnxruntime_answers, parse

HEADER = '<domain: "test", opset_import: ["": 21, "test": 1]>'
SCALED = "scaled <by: float = 2.0> (a) => (b) { k = Constant <value_float: float = @by> ()  b = Mul(a, k) }"
FUNCTIONS = {
    "a default and an argument": ("t = test.scaled(x)  y = test.scaled <by = 5.0> (t)", SCALED),
    "an argument handed on": (
        "y = test.outer <factor = 3.0> (x)",
        "outer <factor> (a) => (b) { k = Neg(a)  b = test.scaled <by: float = @factor> (k) }",
        SCALED,
    ),
    "an absent input": (
        "y = test.clipped(x)",
        "clipped (a, top) => (b) { k = Constant <value_float = 0.5> ()  b = Clip(a, k, top) }",
    ),
    "a constant result": (
        "t, u = test.pair(x)  y = Add(t, u)",
        "pair (a) => (b, c) { b = Abs(a)  c = Constant <value_floats = [1.0, 2.0, 3.0]> () }",
    ),
    "a body with a constant result": (
        "y = test.choose(x)",
        """choose (a) => (b) { s = ReduceSum(a)  c = Cast <to = 9> (s)  b = If(c) <
            then_branch = t () => (float[3] k) { k = Constant <value_floats = [1.0, 2.0, 3.0]> () },
            else_branch = e () => (float[3] n) { n = Neg(a) }> }""",
    ),
}


def read(model, folder):
    onnx.save(model, folder / "m.onnx")
    return ONNX.read(folder / "m.onnx", Selection())


def written(source):
    name_values(source.graph, {value.name: value for value in source.graph.outputs})
    model, weights = model_proto(source.graph, source.opsets)
    return onnx.load_from_string(model.SerializeToString()), weights


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("count", [15, 4503])
@pytest.mark.parametrize("code", range(1, 27), ids=onnx.TensorProto.DataType.Name)
def test_every_type_of_tensor_is_read_and_written(tmp_path, code, count, raw):
    dtype = helper.tensor_dtype_to_np_dtype(code)
    numbers = np.random.default_rng(code).choice([-2, -1, 1] if "int" in dtype.name else [0.5, 1, 2], (3, count // 3))
    want = numbers.astype(str).astype(object) if dtype.kind == "O" else numbers.astype(dtype)
    model = parse("g () => (y) { y = Identity(w) }")
    listed = helper.make_tensor("w", code, want.shape, want.ravel())
    model.graph.initializer.append(numpy_helper.from_array(want, "w") if raw else listed)
    source = read(model, tmp_path)
    again, weights = written(source)
    back = weights["w"] if weights else numpy_helper.to_array(again.graph.initializer[0])
    for got in source.graph.nodes[0].inputs[0].const, back:
        assert got.dtype == dtype and got.tolist() == want.tolist()


def test_attributes_and_types_come_back_as_they_were(tmp_path):
    attributes = {"f": 1.0, "i": -3, "s": "é", "bytes": b"\xff", "fs": [1.0, 2.0], "ints": [1], "ss": ["a", "b"]}
    attributes |= {"t": numpy_helper.from_array(floats(2), ""), "tp": helper.make_tensor_type_proto(7, ["n", 2])}
    model = parse(
        "g (seq(map(string, float[1])) x, optional(seq(int8[n, 2])) o, bool k) => (y) { y = test.f(x, o, k) }"
    )
    model.graph.node[0].attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
    again, _ = written(read(model, tmp_path))
    next(each for each in again.graph.node[0].attribute if each.name == "t").t.ClearField("name")
    assert again.graph.node[0].attribute == model.graph.node[0].attribute
    assert again.graph.input == model.graph.input


@pytest.mark.parametrize("place", ["initializer", "list of floats", "constant", "external"])
def test_weights_are_not_copied(tmp_path, place):
    w, model = floats(1000, 1000), parse("g (float[1] x) => (y) { y = Add(x, w) }")
    tensor = helper.make_tensor("w", 1, w.shape, w) if place == "list of floats" else numpy_helper.from_array(w, "w")
    if place == "constant":
        model.graph.node.insert(0, helper.make_node("Constant", [], ["w"], value=tensor))
    else:
        model.graph.initializer.append(tensor)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=place == "external")
    tracemalloc.start()
    got = ONNX.read(tmp_path / "m.onnx", Selection()).graph.nodes[0].inputs[1].const
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < w.nbytes / 2
    assert_same(got, w, 0, 0)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_inlined(tmp_path, name):
    nodes, *functions = FUNCTIONS[name]
    model = parse(f"g (float[3] x) => (float[3] y) {{ {nodes} }}")
    model.functions.extend(onnx.parser.parse_function(HEADER + text) for text in functions)
    again, _ = written(read(model, tmp_path))
    assert not again.functions
    for feeds in {"x": floats(3)}, {"x": np.float32([1, -1, 0])}:
        want = onnxruntime_answers(model, feeds)["y"]
        assert_same(onnxruntime_answers(again, feeds)["y"], want)
        assert_same(opweave.load(tmp_path / "m.onnx").run(feeds)["y"], want)


def test_a_function_that_calls_itself_is_refused(tmp_path):
    model = parse("g (float[3] x) => (y) { y = test.f(x) }")
    model.functions.append(onnx.parser.parse_function(HEADER + "f (a) => (b) { b = test.f(a) }"))
    with pytest.raises(opweave.ModelError, match=r"test\.f calls itself"):
        read(model, tmp_path)


def test_weights_of_more_than_two_gigabytes(tmp_path):
    """The file of weights is sparse, and only its last row is ever read."""
    rows, last = 2200, floats(1 << 18)
    with (tmp_path / "weights").open("wb") as file:
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())
    model = parse("g (int64 i) => (y) { row = Gather(w, i)  y = Neg(row) }")
    table = model.graph.initializer.add(name="w", data_type=1, dims=[rows, last.size], data_location=1)
    table.external_data.add(key="location", value="weights")
    again, weights = written(read(model, tmp_path))
    assert again.ByteSize() < 1000 and weights["w"].nbytes > 2**31
    assert_same(opweave.load(tmp_path / "m.onnx").run({"i": rows - 1})["y"], -last)
