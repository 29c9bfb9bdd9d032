"""Properties of generated graphs: optimised equals unoptimised, and batched equals solo.

A graph is a run of layers over channels-last images, each of which reads any earlier tensor. The reference is
onnxruntime on the graph as written, with all of its own rewrites off.
"""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime as ort
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from opweave import formats
from opweave.batching.merging import Merger
from opweave.loading import load_with
from opweave.loading.lowered import load_lowered
from opweave.loading.lowering import read_and_lower
from opweave.rewrites.passes import Target
from opweave.runtime.session import Settings
from tests.engine.rewrites.test_rewrites import run_lowered
from tests.support.models import assert_same, floats

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=100)
INPUT = (6, 6, 3)
CHANNELS = st.sampled_from([1, 4, 8, 10, 16, 20, 24])


class Net:
    """Each layer takes a tensor's name and its height, width and channels, and gives those of its result."""

    def __init__(self, draw):
        self.draw, self.nodes, self.weights, self.tensors = draw, [], [], [("x", INPUT)]

    def node(self, op, *inputs, **attributes):
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.nodes.append(helper.make_node(op, names, [f"v{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape):
        return floats(*shape, seed=len(self.weights)) / np.float32(np.sqrt(np.prod(shape[1:])))

    def pick(self, *options):
        return self.draw(st.sampled_from(options))

    def channels_first(self, op, x, *inputs, **attributes):
        inner = self.node(op, self.node("Transpose", x, perm=[0, 3, 1, 2]), *inputs, **attributes)
        return self.node("Transpose", inner, perm=[0, 2, 3, 1])

    def convolved(self, x, shape, count, size=1, group=1, stride=1):
        weights = [self.random(count, shape[2] // group, size, size), self.random(count)][: self.pick(1, 2)]
        y = self.channels_first("Conv", x, *weights, group=group, pads=[size // 2] * 4, strides=[stride] * 2)
        return y, (-(-shape[0] // stride), -(-shape[1] // stride), count)

    def convolution(self, x, shape):
        return self.convolved(x, shape, self.draw(CHANNELS), self.pick(1, 3), stride=self.pick(1, 2))

    def depthwise(self, x, shape):
        return self.convolved(x, shape, shape[2], 3, group=shape[2])

    def activation(self, x, shape):
        op = self.pick("Relu", "Sigmoid", "HardSwish", "Clip", "PRelu", "Softmax")
        return self.node(op, x, *{"Clip": np.float32([-0.5, 1]), "PRelu": [self.random(shape[2])]}.get(op, ())), shape

    def affine(self, x, shape):
        return self.node(self.pick("Mul", "Add", "Sub"), x, self.random(self.pick(1, shape[2]))), shape

    def pair(self, x, shape):
        other = self.pick(*(name for name, each in self.tensors if each == shape))
        return self.node(self.pick("Add", "Mul", "Max"), x, other), shape

    def residual(self, x, shape):
        more = self.pick(0, 4, 16)
        branch, made = self.convolved(x, shape, shape[2] + more)
        shortcut = self.node("Pad", x, np.int64([0] * 7 + [more])) if more else x
        return self.activation(self.node("Add", shortcut, branch), made)

    def gate(self, x, shape):
        pooled, _ = self.convolved(self.node("ReduceMean", x, np.int64([1, 2])), (1, 1, shape[2]), shape[2])
        gated = self.node("Mul", x, self.node("Sigmoid", pooled))
        return (self.node("Add", gated, x) if self.pick(False, True) else gated), shape

    def rim(self, x, shape):
        return self.node("Pad", x, np.int64([0, 1, 0, 0, 0, 0, 2, 0])), (shape[0] + 1, shape[1] + 2, shape[2])

    def pool(self, x, shape):
        op = self.pick("MaxPool", "AveragePool")
        return self.channels_first(op, x, kernel_shape=[3, 3], pads=[1] * 4), shape

    def enlarge(self, x, shape):
        y = self.channels_first("Resize", x, "", np.float32([1, 1, 2, 1]), mode=self.pick("nearest", "linear"))
        return y, (shape[0] * 2, *shape[1:])

    def concat(self, x, shape):
        other, its = self.pick(*(tensor for tensor in self.tensors if tensor[1][:2] == shape[:2]))
        return self.node("Concat", x, other, axis=-1), (*shape[:2], shape[2] + its[2])

    def reshape(self, x, shape):
        flat = self.node("Reshape", x, np.int64([1, self.pick(-1, np.prod(shape))]))
        swapped = shape[1], shape[0], shape[2]
        return self.node("Reshape", flat, np.int64([self.pick(1, -1), *swapped])), swapped


LAYERS = "convolution depthwise activation affine pair residual gate rim pool enlarge concat reshape"


@st.composite
def graphs(draw):
    """A model for one row."""
    net = Net(draw)
    for layer in ["convolution", *draw(st.lists(st.sampled_from(LAYERS.split()), min_size=2, max_size=8))]:
        net.tensors.append(getattr(net, layer)(*net.pick(*[net.tensors[-1]] * 8, *net.tensors)))
    last, shape = net.pick(net.convolution, net.activation)(*net.tensors[-1])
    net.nodes.append(helper.make_node("Identity", [last], ["y"]))
    edges = [[helper.make_tensor_value_info(name, 1, [1, *sizes])] for name, sizes in (("x", INPUT), ("y", shape))]
    graph = helper.make_graph(net.nodes, "generated", *edges, net.weights)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


@contextmanager
def saved(model):
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "m.onnx"))
        yield Path(folder, "m.onnx")


def check(model, rows, answers):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    session = ort.InferenceSession(model.SerializeToString(), options)
    for row, got in zip(rows, answers, strict=True):
        (want,) = session.run(["y"], row)
        assert_same(got, want, rtol=1e-4, atol=1e-5 * max(1, np.abs(want).max()))


@SEEDED
@given(graphs(), st.sampled_from([0, 8, 16]))
def test_optimised_equals_unoptimised(model, block):
    row = {"x": floats(1, *INPUT)}
    with saved(model) as file:
        lowered = read_and_lower(file, formats.ONNX, formats.Selection(), Target(channel_block=block))
    check(model, [row], [run_lowered(lowered, row)])


@SEEDED
@given(graphs(), st.sampled_from([0, 8, 16]))
def test_a_rewritten_plain_file_equals_the_file(model, block):
    row = {"x": floats(1, *INPUT)}
    with saved(model) as file, mock.patch("opweave.rewrites.passes.float_block", return_value=block):
        check(model, [row], [load_with(file, formats.Selection(), Settings()).run(row)["y"]])


@SEEDED
@given(graphs(), st.integers(2, 5), st.booleans())
def test_batched_equals_solo(model, count, lowered):
    rows = [{"x": floats(1, *INPUT, seed=seed)} for seed in range(count)]
    with saved(model) as file:
        if lowered:
            freed = load_lowered(file, formats.ONNX, formats.Selection(), Settings(free_batch=True))
        else:
            freed = load_with(file, formats.Selection(), Settings(free_batch=True))
    check(model, rows, [answers["y"] for answers in Merger(["x"], True).run(freed.run_checked, rows, ["y"])])


def test_a_long_chain_needs_no_deep_stack(load_text):
    steps = "".join(f"v{i + 1} = Flatten(v{i}) " for i in range(1500))
    text = f"""g (float[1, 2] x) => (y) <float step = {{0.5}}, uint8 zero = {{0}}> {{
        v0 = mir.abs(x) {steps} y = QuantizeLinear(v1500, step, zero) }}"""
    assert_same(load_text(text).run({"x": [[-1, 2]]})["y"], np.uint8([[2, 4]]))
