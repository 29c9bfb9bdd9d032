"""Values and shapes at the edges of what the shared op families take."""

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same, floats, save_one_op, save_text


@pytest.fixture
def run(tmp_path):
    """Runs one nd4j op whose first `fed` inputs arrive at run time, and returns its results."""

    def run(op, inputs, dtypes=None, fed=1, free=False, **attributes):
        file, inputs = tmp_path / "op.onnx", list(map(np.asarray, inputs))
        feeds = save_one_op(file, "nd4j", op, attributes, inputs, dtypes or [inputs[0].dtype], (), fed, free)
        return list(opweave.load(file).run(feeds).values())

    return run


@pytest.mark.parametrize("fed", [1, 2])
@pytest.mark.parametrize("axes", [[2, 2], [2, -1]])
def test_a_repeated_axis_counts_once(run, axes, fed):
    x = floats(2, 3, 4)
    assert_same(run("reduce_variance", [x, axes], fed=fed)[0], x.var(2))


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(("given", "taken"), [(1, 2), (2, 1)])
def test_a_float64_convolution_refuses_other_channels(tmp_path, op, given, taken):
    text = f"g (double[1, c, 3] x) => (double[1, m, 3] y) {{ z = nd4j.identity(x) y = {op}(z, w) }}"
    model = opweave.load(save_text(tmp_path / "m.onnx", text, w=np.ones((taken, taken, 1))))
    with pytest.raises(opweave.InputError, match=f"has {given} channels"):
        model.run({"x": np.ones((1, given, 3))})


@pytest.mark.parametrize("fed", [1, 2])
def test_int64_powers_are_exact(run, fed):
    bases, powers = [3, 7, -5, 2, -1, 1], [39, 21, 27, -1, -3, -2]
    assert_same(run("Pow", [bases, powers], fed=fed)[0], [int(a**b) for a, b in zip(bases, powers, strict=True)])


def test_the_contrast_of_integers_keeps_its_factor(run):
    image = np.array([[[0], [10]]], np.uint8)
    (y,) = run("adjust_contrast_v2", [image], [np.float32], targs=[0.5])
    assert_same(y, np.array([[[2.5], [7.5]]], np.float32))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_scatter_div_takes_the_lowest_integer(run, dtype):
    low = int(np.iinfo(dtype).min)
    (y,) = run("scatter_div", [np.array([low, 5], dtype), [0, 1], np.array([2, low], dtype)])
    assert_same(y, np.array([low // 2, 0], dtype))


@pytest.mark.parametrize(("channels", "biases"), [(1, 3), (3, 1)])
def test_a_bias_is_not_broadcast(run, channels, biases):
    with pytest.raises(opweave.ModelError, match=r"biasadd.*each channel"):
        run("biasadd", [floats(2, channels), floats(biases)])
    with pytest.raises(opweave.InputError, match=r"biasadd.*each channel"):
        run("biasadd", [floats(channels), floats(biases)], free=True)


def test_a_nan_reaches_the_determinant(run):
    matrices = np.array([[[np.nan, 1], [1, 1]], [[2, 1], [1, 1]]], np.float32)
    assert_same(run("matrix_determinant", [matrices])[0], np.array([np.nan, 1], np.float32))


def load_graphdef(tmp_path, text):
    (file := tmp_path / "graph.pbtxt").write_text(text)
    return opweave.load(file, outputs=["y"])


def placeholder(name, dtype, *shape):
    dims = " ".join(f"dim {{ size: {size} }}" for size in shape)
    return f"""node {{ name: "{name}" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_{dtype} }} }}
        attr {{ key: "shape" value {{ shape {{ {dims} }} }} }} }}"""


@pytest.mark.parametrize("count", [0, 2])
def test_a_tensor_array_gathers_rows_of_its_shape(tmp_path, count):
    nodes = """
        node { name: "a" op: "TensorArrayV3" input: "n" attr { key: "dtype" value { type: DT_FLOAT } } }
        node { name: "full" op: "TensorArrayScatterV3" input: ["a", "at", "x", "a:1"] }
        node { name: "y" op: "TensorArrayGatherV3" input: ["a", "at", "full"]
               attr { key: "element_shape" value { shape { dim { size: 3 } } } } }"""
    inputs = placeholder("n", "INT32") + placeholder("at", "INT32", -1) + placeholder("x", "FLOAT", -1, 3)
    feeds = {"n": np.array(count, np.int32), "at": np.arange(count, dtype=np.int32), "x": floats(count, 3)}
    assert_same(load_graphdef(tmp_path, inputs + nodes).run(feeds)["y"], feeds["x"])


def test_a_broadcast_does_not_outgrow_its_shape(tmp_path):
    inputs = placeholder("x", "FLOAT", 2, 1) + placeholder("shape", "INT32", -1)
    model = load_graphdef(tmp_path, inputs + 'node { name: "y" op: "BroadcastTo" input: ["x", "shape"] }')
    x = floats(2, 1)
    for shape in [2, 3], [4, 2, 1], [2, 0]:
        assert_same(model.run({"x": x, "shape": np.array(shape, np.int32)})["y"], np.broadcast_to(x, shape))
    for shape in [1, 3], [2]:
        with pytest.raises(opweave.InputError, match="BroadcastTo"):
            model.run({"x": x, "shape": np.array(shape, np.int32)})
