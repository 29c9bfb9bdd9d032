"""Each `_bp` op against central differences of its forward op, on seeded shapes, axes and flags."""

import numpy as np
import pytest

from opweave.builder.registry import all_ops
from tests.support.nd4j import load_op, run_op

GRADIENTS = [name for domain, name in all_ops() if domain == "nd4j" and name.endswith("_bp")]
STEP = 1e-6


def problem(name, random):
    """The inputs that have a gradient, the others, and the attributes."""
    x = random.standard_normal(random.integers(2, 5, 3))
    if name.startswith("reduce"):
        axes = [int(axis) - 3 * int(random.integers(2)) for axis in random.permutation(3)[: random.integers(1, 4)]]
        if name == "reduce_prod":
            x.flat[0] = 0
        inputs = [x, random.standard_normal(x.shape)] if name == "reduce_dot" else [x]
        return inputs, [], {"iargs": axes, "bargs": random.integers(2, size=2).tolist()}
    if "segment" in name or name == "dynamic_partition":
        x.flat[0], ids = 0, random.integers(3, size=len(x))
        return [x], [np.sort(ids) if name.startswith("segment") else ids], {"iargs": [3]}
    flag = int(random.integers(2))
    w = random.standard_normal((3, x.shape[2]) if flag else (x.shape[2], 3))
    return {
        "biasadd": ([x, random.standard_normal(x.shape[1 if flag else 2])], [], {"bargs": [flag]}),
        "xw_plus_b": ([x[0], w, random.standard_normal(3)], [], {"iargs": [flag]}),
        "slice": ([x], [], {"iargs": [flag, 0, 1, 1, -1, 1]}),
        "strided_slice": ([x], [], {"iargs": [0, 0, 2, 0, flag, 1, -1, 3, 0, 1, -2]}),
        "dropout": ([x], [], {"iargs": [flag], "targs": [0.5]}),
        "alpha_dropout": ([x], [], {"iargs": [flag], "targs": [0.5, 1.5, 0.25, -2.0]}),
    }[name]


def forward_op(folder, name, inputs, attributes):
    """Two of the forward ops are not among libnd4j's parity ops, and are made from those that are."""
    if name == "reduce_dot":
        total = load_op(folder, "reduce_sum", inputs[0], **attributes)
        return lambda x, y: total(x * y)
    if name == "alpha_dropout":
        kept = run_op(folder, "dropout", np.ones_like(inputs[0]), **attributes)[0] != 0
        return lambda x: [1.5 * np.where(kept, x, -2) + 0.25]
    return load_op(folder, name, *inputs, outputs=3 if name == "dynamic_partition" else 1, **attributes)


def test_there_are_thirty():
    assert len(GRADIENTS) == 30


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("name", GRADIENTS)
def test_gradient_agrees_with_finite_differences(name, seed, tmp_path):
    random = np.random.default_rng([seed, *name.encode()])
    inputs, others, attributes = problem(name[:-3], random)
    forward = forward_op(tmp_path, name[:-3], inputs + others, attributes)
    weights = [random.standard_normal(y.shape) for y in forward(*inputs, *others)]
    gradients = run_op(tmp_path, name, *inputs, *others, *weights, outputs=len(inputs), **attributes)

    def results(index, at, step):
        moved = [x.copy() for x in inputs]
        moved[index][at] += step
        return forward(*moved, *others)

    for index, gradient in enumerate(gradients):
        assert (gradient.shape, gradient.dtype) == (inputs[index].shape, np.float64)
        for at in np.ndindex(gradient.shape):
            pairs = zip(results(index, at, STEP), results(index, at, -STEP), weights, strict=True)
            slope = sum(((up - down) * weight).sum() for up, down, weight in pairs) / (2 * STEP)
            assert gradient[at] == pytest.approx(slope, rel=1e-5, abs=1e-6)


def test_dropout_keeps_its_share_and_follows_its_seed(tmp_path):
    ones = np.ones(20_000, np.float32)
    first, again, other = (run_op(tmp_path, "dropout", ones, iargs=[seed], targs=[0.25])[0] for seed in (0, 0, 7))
    assert set(first) == {0, 4} and first.mean() == pytest.approx(1, abs=0.05)
    assert (first == again).all() and (first != other).any()


def test_ties(tmp_path):
    x = np.array([2.0, 2.0, 1.0])
    assert run_op(tmp_path, "reduce_max_bp", x, 3.0)[0].tolist() == [3, 0, 0]
    assert run_op(tmp_path, "segment_max_bp", x, [0, 0, 0], [3.0])[0].tolist() == [3, 3, 0]
