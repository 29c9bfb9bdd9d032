"""SameDiff files against NumPy."""

import itertools
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, softmax

import opweave
from opweave.errors import UnknownTensorError
from opweave.formats.flatbuffer import Table
from tests.support.models import assert_same, floats
from tests.support.nd4j import node, save_samediff

SWITCH, MERGE, CONDITION, NEXT, EXIT, ENTER = ((119, number) for number in (30, 60, 70, 80, 90, 100))
PUBLISHED = Path(__file__).parents[4] / "shared/cases/samediff/load-only"
X = floats(2, 3)


def answers(tmp_path, x, constants, *nodes, outputs=None):
    file = save_samediff(tmp_path / "model.fb", {"x": x}, constants, *nodes)
    return list(opweave.load(file, outputs).run({"x": x}).values())


@pytest.fixture
def dense(tmp_path):
    nodes = [
        node("product", "mmul", "x", "w", iargs=[0, 1]),
        node("scaled", (10, 2), "product", scalar=np.float32(2)),
        node("hidden", (10, 39), "scaled", scalar=np.float32(0)),
        node("y", (6, 0), "hidden", axes=[1], bargs=[1]),
        node("loss", "an_unknown_loss", "y", "label"),
    ]
    return save_samediff(tmp_path / "dense.fb", {"x": X, "label": X}, {"w": floats(4, 3, seed=1)}, *nodes)


def test_outputs_prune_training_ops_and_inputs(dense):
    want = np.maximum(X @ floats(4, 3, seed=1).T * 2, 0).sum(1, keepdims=True)
    assert_same(opweave.load(dense, ["y"]).run({"x": X})["y"], want)
    with pytest.raises(opweave.ModelError, match=r"unknown ops: nd4j.an_unknown_loss.*--outputs"):
        opweave.load(dense)
    with pytest.raises(UnknownTensorError):
        opweave.load(dense, ["z"])


def test_damaged_files_load_or_are_refused(dense):
    content, random = dense.read_bytes(), np.random.default_rng(0)
    dense.write_bytes(content[: len(content) // 2])
    with pytest.raises(opweave.ModelError, match="truncated or damaged"):
        opweave.load(dense)
    for at in random.integers(len(content), size=150):
        dense.write_bytes(content[:at] + random.bytes(1) + content[at + 1 :])
        with suppress(opweave.ModelError):
            opweave.load(dense, ["y"])


def test_archives_say_how_to_save_a_graph(tmp_path):
    (tmp_path / "a.sdnb").write_bytes(b"SDNB\0\0\0\1")
    with zipfile.ZipFile(tmp_path / "b.sdz", "w") as archive:
        archive.writestr("model", b"SDNB")
    for name in "a.sdnb", "b.sdz":
        with pytest.raises(opweave.ModelError, match="asFlatFile"):
            opweave.load(tmp_path / name)


@pytest.mark.parametrize(("layout", "order"), [(0, (0, 1, 2, 3)), (1, (3, 2, 0, 1)), (2, (3, 0, 1, 2))])
@pytest.mark.parametrize("op", ["conv2d", "depthwise_conv2d"])
def test_convolution_batch_norm_and_pooling(op, layout, order, tmp_path):
    x, kernel = floats(2, 3, 6, 6), floats(3, 2, 3, 2, seed=1)
    cells = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1)]), (3, 2), (2, 3))
    y = np.einsum("nchwij,ijco->" + ("nohw" if op == "conv2d" else "ncohw"), cells, kernel).reshape(2, -1, 6, 6)
    bias, mean, variance, scale = statistics = np.abs(floats(4, y.shape[1], 1, 1, seed=2))
    y = (y + bias - mean) / np.sqrt(variance + np.float32(0.01)) * scale + bias
    constants = {"k": kernel.transpose(order), **dict(zip("bmvs", statistics[..., 0, 0], strict=True))}
    nodes = [
        node("c", op, "x", "k", "b", iargs=[3, 2, 1, 1, 0, 0, 1, 1, 1, 0, layout]),
        node("n", "batchnorm", "c", "m", "v", "s", "b", iargs=[1, 1, 1], targs=[0.01]),
        *(node(name, name, "n", iargs=[2, 2, 2, 2, 0, 0, 1, 1, 0, 0, 0]) for name in ("maxpool2d", "avgpool2d")),
    ]
    got = answers(tmp_path, x, constants, *nodes, outputs=["maxpool2d", "avgpool2d"])
    for pooled, reduce in zip(got, (np.max, np.mean), strict=True):
        assert_same(pooled, reduce(y.reshape(2, -1, 3, 2, 3, 2), (3, 5)), 1e-4, 1e-5)


def lstm(x, w, r, bias, peepholes, steps, output=np.tanh):
    """One sequence, over these steps."""
    (pi, pf, po), y = np.split(peepholes, 3), np.zeros((len(x), len(r)), np.float32)
    h = c = np.zeros(len(r), np.float32)
    for step in steps:
        i, f, g, o = np.split(x[step] @ w + h @ r + bias, 4)
        c = expit(f + pf * c) * c + expit(i + pi * c) * np.tanh(g)
        y[step] = h = expit(o + po * c) * output(c)
    return y, h, c


@pytest.mark.parametrize(("direction", "short", "output"), list(itertools.product([0, 3], [0, 1], [0, 9])))
def test_lstm_layer(direction, short, output, tmp_path):
    x, lengths = floats(2, 4, 3), np.array([2, 4] if short else [4, 4])
    weights = [floats(2, *shape, seed=sum(shape)) for shape in ((3, 8), (2, 8), (8,), (6,))]
    constants = dict(zip("wrbp", weights if direction else [each[0] for each in weights], strict=True), n=lengths)
    options = {"iargs": [1, direction, 2, 0, output], "targs": [0], "bargs": [1, short, 0, 0, 1, 1, 1, 1]}
    y, h, c = answers(tmp_path, x, constants, node("y", "lstmLayer", *"xwrb", *"n" * short, "p", outputs=3, **options))
    activation = (lambda c: c / (1 + abs(c))) if output else np.tanh
    for way, row in itertools.product(range(2 if direction else 1), range(2)):
        want = lstm(x[row], *(each[way] for each in weights), range(lengths[row])[:: 1 - 2 * way], activation)
        got = y[row, :, 2 * way : 2 * way + 2], h.reshape(-1, 2, 2)[way, row], c.reshape(-1, 2, 2)[way, row]
        for pair in zip(got, want, strict=True):
            assert_same(*pair, 1e-4, 1e-5)


def loop(frame, initial, condition, following):
    """One loop's control nodes. For a variable v, `v` is its merge, `v>:1` its value in the body, `v.` its exit."""
    yield node(f"go{frame}", CONDITION, condition)
    for (name, first), later in zip(initial.items(), following, strict=True):
        yield node(f"{name}<", ENTER, first, iargs=[frame])
        yield node(name, MERGE, f"{name}<", f"{name}+")
        yield node(f"{name}>", SWITCH, name, f"go{frame}", outputs=2)
        yield node(f"{name}+", NEXT, later)
        yield node(f"{name}.", EXIT, f"{name}>")


def test_a_branch_in_a_loop_in_a_loop_with_a_tensor_array(tmp_path):
    one, constants = np.int32(1), {"zero": np.int32(0), "all": np.arange(3)}
    nodes = [
        node("list", "tensorarrayv3", "zero", outputs=2),
        *loop(1, {"i": "zero", "a": "x", "l": "list:1"}, "few", ["i1", "b.", "written"]),
        node("few", (11, 2), "i", scalar=np.int32(3)),
        node("i1", (10, 0), "i>:1", scalar=one),
        node("written", "tensorarraywritev3", "list", "i>:1", "b.", "l>:1"),
        node("bound", ENTER, "i1", iargs=[2]),
        *loop(2, {"j": "zero", "b": "a>:1"}, "more", ["j1", "either"]),
        node("more", "less", "j", "bound"),
        node("j1", (10, 0), "j>:1", scalar=one),
        node("odd", (11, 0), "j>:1", scalar=one),
        node("side", SWITCH, "b>:1", "odd", outputs=2),
        node("doubled", (10, 2), "side:1", scalar=np.float32(2)),
        node("raised", (10, 0), "side", scalar=np.float32(1)),
        node("either", MERGE, "doubled", "raised"),
        node("y", "tensorarraygatherv3", "list", "all", "l."),
    ]
    assert_same(answers(tmp_path, X, constants, *nodes)[0], np.stack([X + 1, (X + 2) * 2, ((X + 2) * 2 + 1) * 2 + 1]))
    with pytest.raises(opweave.ModelError, match="inside a branch or a loop"):
        opweave.load(tmp_path, ["doubled"])


def published(name, outputs):
    """A model from the reference cases, which may not be copied here, and its float32 weights."""
    if not PUBLISHED.is_dir():
        pytest.skip("the reference cases are not beside the checkout")
    variables = Table(memoryview((PUBLISHED / name / "model.fb").read_bytes())).tables(1)
    weights = {v.text(1): v.table(4).array(1, np.uint8).view(">f4").astype("f4") for v in variables if v.table(4)}
    return opweave.load(PUBLISHED / name, outputs), weights


def test_published_mnist_model():
    (model, weights), x = published("mnist_mlp_2022", ["softmax"]), floats(3, 784)
    hidden = np.tanh(x @ weights["w0"].reshape(784, 128) + weights["b0"])
    want = softmax(hidden @ weights["w1"].reshape(128, 10) + weights["b1"], axis=1)
    assert_same(model.run({"input": x})["softmax"], want, 1e-4, 1e-5)


def test_published_lstm_model():
    (model, weights), x = published("lstm_2022", ["out"]), floats(2, 100, 600) / 10
    w, r = weights["weights"].reshape(600, 24), weights["rWeights"].reshape(6, 24)
    (peepholes,) = (array for name, array in weights.items() if name.endswith("eepholeWeights"))
    want = np.stack([lstm(row, w, r, 0, peepholes, range(100))[0] for row in x])
    assert_same(model.run({"input": x})["out"], want, 1e-4, 1e-5)
