"""Corners of Paddle's ops, against NumPy."""

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same, floats
from tests.support.paddle_models import op, save


def run(folder, node, **feeds):
    inputs = {name: (array.dtype, array.shape) for name, array in feeds.items()}
    return opweave.load(save(folder, inputs, [node], ["out"])).run(feeds)


@pytest.mark.parametrize("shape", [(3, 2), (4, 3, 2)])
def test_a_transposed_matrix_times_a_vector(tmp_path, shape):
    x, y = floats(*shape), floats(3)
    answers = run(tmp_path, op("matmul", "X=x Y=y", "Out=out", transpose_X=True), x=x, y=y)
    assert_same(answers["out"], np.einsum("...ki,k->...i", x, y))


def test_two_transposed_vectors_give_their_outer_product(tmp_path):
    x, y = floats(3), floats(3) + 1
    node = op("matmul", "X=x Y=y", "Out=out", transpose_X=True, transpose_Y=True, alpha=0.5)
    assert_same(run(tmp_path, node, x=x, y=y)["out"], np.outer(x, y) / 2)


def test_stack_keeps_the_sequences(tmp_path):
    ops = [op("stack", "X=x,x", "Y=pairs", axis=1), op("sequence_pool", "X=pairs", "Out=out", pooltype="SUM")]
    model, x = opweave.load(save(tmp_path, {"x": ("f4", [-1, 3], 1)}, ops, ["out"])), floats(5, 3)
    sums = np.stack([x[:2].sum(axis=0), x[2:].sum(axis=0)])
    assert_same(model.run({"x": x, "x.lod": np.array([0, 2, 5])})["out"], np.stack([sums, sums], axis=1))
