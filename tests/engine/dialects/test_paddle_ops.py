"""Corners of Paddle's ops, against NumPy."""

import json

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same, floats
from tests.support.paddle_models import message, op, save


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


def pir_op(name, inputs, result, **attributes):
    def described(value):
        if isinstance(value, list):
            return {"#": "0.a_array", "D": list(map(described, value))}
        return {"#": "1.a_dtype" if value == "float32" else "", "D": value}

    return {
        "#": f"1.{name}",
        "I": [{"%": number} for number in inputs],
        "O": [{"%": result, "TT": {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [-1, 2]]}}],
        "A": [{"N": key, "AT": described(value)} for key, value in attributes.items()],
    }


def test_pir_constants(tmp_path):
    """Paddle 3 saves `to_tensor` as an `assign_value_` into a tensor, and the 2 of `2 ** x` in the shape of `x`."""
    ops = [
        pir_op("data", [], 1) | {"A": [{"N": "name", "AT": {"#": "0.a_str", "D": "x"}}]},
        pir_op("full", [], 2, shape=[1, 2], value=0.0, dtype="float32"),
        pir_op("assign_value_", [2], 3, shape=[1, 2], values=[3.0, 5.0], dtype="float32"),
        pir_op("full_batch_size_like", [1], 4, shape=[-1, 2], value=2.0, dtype="float32"),
        pir_op("elementwise_pow", [4, 1], 5),
        pir_op("add", [5, 3], 6),
        pir_op("fetch", [6], 7) | {"A": [{"N": "name", "AT": {"#": "0.a_str", "D": "out"}}]},
    ]
    file, x = tmp_path / "inference.json", floats(3, 2)
    file.write_text(json.dumps({"base_code": {"magic": "pir"}, "program": {"regions": [{"blocks": [{"ops": ops}]}]}}))
    assert_same(opweave.load(file).run({"x": x})["out"], 2**x + np.float32([3, 5]))


@pytest.mark.parametrize(("version", "remainder"), [(1008005, np.fmod), (2006002, np.mod)])
def test_the_sign_of_a_remainder_follows_the_release(tmp_path, version, remainder):
    inputs = dict.fromkeys("xy", ("i8", [4]))
    file = save(tmp_path, inputs, [op("elementwise_mod", "X=x Y=y", "Out=out")], ["out"]) / "__model__"
    file.write_bytes(file.read_bytes() + message("Program", version={"version": version}).SerializeToString())
    x, y = np.int64([-3, 2, -1, 19]), np.int64([2, -3, 4, 5])
    assert_same(opweave.load(file).run({"x": x, "y": y})["out"], remainder(x, y))


@pytest.mark.parametrize("name", [b"weight", b"elementwise_add"])
def test_a_name_that_is_not_utf8_is_an_error(tmp_path, name):
    ops = [op("elementwise_add", "X=x Y=weight", "Out=out")]
    file = save(tmp_path, {"x": ("f4", [2])}, ops, ["out"], {"weight": floats(2)}) / "__model__"
    file.write_bytes(file.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(opweave.ModelError):
        opweave.load(file)


def test_deformable_conv(tmp_path):
    """Every tap moves one row down and half a column to the right, which is a convolution of a moved image."""
    x, w, mask = floats(2, 3, 5, 6), floats(4, 3, 2, 2), floats(2, 4, 4, 5)
    offsets = np.tile(np.float32([1, 0.5]).reshape(1, 2, 1, 1), (2, 4, 4, 5))
    padded = np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 1)])
    windows = np.lib.stride_tricks.sliding_window_view((padded[..., 1:, :-1] + padded[..., 1:, 1:]) / 2, (2, 2), (2, 3))
    want = np.einsum("nchwij,ocij,nijhw->nohw", windows, w, mask.reshape(2, 2, 2, 4, 5))
    node = op("deformable_conv", "Input=x Offset=offsets Filter=w Mask=mask", "Output=out")
    assert_same(run(tmp_path, node, x=x, offsets=offsets, w=w, mask=mask)["out"], want, 1e-4, 1e-5)


def test_im2sequence_keeps_to_the_real_sizes(tmp_path):
    x, real = floats(2, 3, 4, 5), np.float32([[8, 9], [5, 4]])
    node = op("im2sequence", "X=x Y=real", "Out=out", kernels=[2, 2], out_stride=[2, 2])
    answers = run(tmp_path, node, x=x, real=real)
    cells = [(image, *cell) for image, counts in enumerate([(3, 4), (2, 1)]) for cell in np.ndindex(counts)]
    assert_same(answers["out"], np.array([x[n, :, i : i + 2, j : j + 2].ravel() for n, i, j in cells]))
    assert answers["out.lod"].tolist() == [0, 12, 14]
