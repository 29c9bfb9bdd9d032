"""libnd4j's ops against TensorFlow's recorded answers, NumPy, SciPy and plain loops, and on bad input."""

import colorsys
import json
import math
import subprocess
import sys
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from scipy import integrate

import opweave
from opweave.kernels.indexing import rows
from tests.support.models import assert_same, floats, save_one_op, save_text
from tests.support.nd4j import load_op, run_op

CASES = list(map(json.loads, (Path(__file__).parents[2] / "cases/nd4j.jsonl").read_text().splitlines()))
X, SQUARE, RGB = floats(4, 6, dtype=float), floats(3, 3, dtype=float), np.abs(np.sin(floats(5, 3, dtype=float)))
IMAGE, SIDE, IDS = np.arange(16.0).reshape(1, 4, 4, 1), floats(3, 2, dtype=float), np.array([2, 0, 2, 1])
BLOCKS = np.stack([IMAGE[0, i::2, j::2] for i in (0, 1) for j in (0, 1)])
SINGULAR, NO_PADDING = np.arange(1.0, 10).reshape(3, 3), np.zeros((2, 2), int)
BOXES = np.array([[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]])


def as_array(tensor):
    return np.array(tensor["data"], object if tensor["dtype"] == "str" else tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.parametrize("fed", [1, 9])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_agrees_with_tensorflow(case, fed, tmp_path):
    inputs, file = list(map(as_array, case["inputs"])), tmp_path / "case.onnx"
    dtypes = [tensor["dtype"] if tensor else "int32" for tensor in case["outputs"]]
    feeds = save_one_op(file, "nd4j", case["op"], case["attrs"], inputs, dtypes, fed=fed)
    for got, want in zip(opweave.load(file).run(feeds).values(), case["outputs"], strict=True):
        if want:
            assert_same(got, as_array(want), case["rtol"], case["atol"])


def in_hsv(change):
    return np.array([colorsys.hsv_to_rgb(*change(*colorsys.rgb_to_hsv(*pixel))) for pixel in RGB])


def folded(combine):
    result = X[:3].copy()
    for row, update in zip(IDS, X, strict=True):
        result[row] = combine(result[row], update)
    return result


def by_segment(reduce, ids):
    return np.array([reduce(X[ids == segment], axis=0) for segment in range(3)])


def beta(limit):
    return integrate.quad(lambda t: t * (1 - t) ** 2, 0, limit)[0]


REDUCTIONS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min, "mean": np.mean}
SCATTERS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "max": np.maximum}
SCATTERS |= {"min": np.minimum, "upd": lambda a, b: b}
REFERENCES = [
    *((f"segment_{k}", [X, np.sort(IDS)], {}, by_segment(f, np.sort(IDS))) for k, f in REDUCTIONS.items()),
    *((f"unsorted_segment_{k}", [X, IDS, 3], {}, by_segment(f, IDS)) for k, f in REDUCTIONS.items()),
    *((f"scatter_{k}", [X[:3], IDS, X], {}, folded(f)) for k, f in SCATTERS.items()),
    *((f"scatter_nd_{k}", [X[:3], IDS[:, None], X], {}, folded(SCATTERS[k[:3]])) for k in ("add", "sub", "update")),
    ("unsorted_segment_sqrt_n", [X, IDS, 3], {}, by_segment(np.sum, IDS) / np.sqrt([[1], [1], [2]])),
    ("segment_max", [[-np.inf, -2, -3], [0, 2, 2]], {}, [-np.inf, 0, -2]),
    ("segment_min", [np.arange(99.0), np.repeat([0, 2, 2], 33)], {}, [0.0, 0, 33]),
    ("segment_mean", [np.arange(99.0), np.repeat([0, 2, 2], 33)], {}, [16, 0, 65.5]),
    ("scatter_div", [[7, -7], [0, 1], [2, 2]], {}, [3, -3]),
    ("scatter_nd", [[[0, 1], [0, 1]], [2, 3], [1, 2]], {}, [[0, 5]]),
    ("adjust_hue", [RGB], {"targs": [-0.25]}, in_hsv(lambda h, s, v: ((h - 0.25) % 1, s, v))),
    ("adjust_saturation", [RGB, 1.7], {}, in_hsv(lambda h, s, v: (h, min(s * 1.7, 1), v))),
    ("argmax", [X, [0, 1]], {}, X.argmax()),
    ("batch_to_space", [BLOCKS, NO_PADDING], {"iargs": [2]}, IMAGE),
    ("space_to_batch", [IMAGE, NO_PADDING], {"iargs": [2]}, BLOCKS),
    ("space_to_batch_nd", [IMAGE, [2, 2], NO_PADDING], {}, BLOCKS),
    ("extract_image_patches", [IMAGE], {"iargs": [2, 2, 2, 2, 1, 1, 0]}, BLOCKS.transpose(3, 1, 2, 0)),
    ("betainc", [2.0, 3.0, 0.4], {}, beta(0.4) / beta(1)),
    ("zeta", [2.0, 1.0], {}, math.pi**2 / 6),
    ("polygamma", [1.0, 0.5], {}, math.pi**2 / 2),
    ("bincount", [[1, 1, 5], [1.0, 2, 4], 0, 3], {}, [0.0, 3, 0]),
    ("broadcast_dynamic_shape", [[2, 1], [3, 1, 4]], {}, [3, 2, 4]),
    ("cholesky", [[[4.0, 2], [2, 10]]], {}, [[2.0, 0], [1, 3]]),
    ("compare_and_bitpack", [[1.0, 0, 0, 0, 0, 0, 1, 1], 0.5], {}, np.uint8([131])),
    ("confusion_matrix", [[1, 1, 0], [0, 0, 1]], {}, [[0, 1], [2, 0]]),
    ("diag", [X[:1]], {}, np.diag(X[0])),
    ("dynamic_partition", [X, IDS], {"iargs": [3], "outputs": 3}, X[1:2]),
    ("dynamic_stitch", [[2, 0], [0], [1, 2], [3]], {}, [3, 0, 1]),
    ("fake_quant_with_min_max_vars", [[-1, 0.4, 1.6, 9], 0.0, 3.0], {"iargs": [2]}, [0.0, 0, 2, 3]),
    ("fake_quant_with_min_max_vars_per_channel", [[[2.9, 2.9]], [0.0, 0], [3.0, 6]], {"iargs": [2]}, [[3.0, 2]]),
    ("fill", [[2, 1]], {"iargs": [7]}, np.int32([[7], [7]])),
    ("in_top_k", [X, IDS], {"iargs": [3]}, (X[range(4), IDS][:, None] < X).sum(1) < 3),
    ("lu", [[[1.0, 2], [2, 6]]], {}, [[2, 6], [0.5, -1]]),
    ("matrix_determinant", [[[1.0, 2], [3, 4]]], {}, -2.0),
    ("matrix_inverse", [np.diag([1e-20, 1e20])], {}, np.diag([1e20, 1e-20])),
    ("matrix_set_diag", [np.zeros((2, 3)), [1.0, 2]], {}, [[1.0, 0, 0], [0, 2, 0]]),
    ("solve", [SQUARE, SQUARE.T @ SIDE], {"bargs": [1]}, SIDE),
    ("triangular_solve", [SQUARE, np.tril(SQUARE) @ SIDE], {}, SIDE),
    ("moments", [X], {"iargs": [1], "targs": [1.0]}, X.mean(1, keepdims=True)),
    ("normalize_moments", [2.0, X, X], {"targs": [1.0]}, X / 2 + 1),
    ("non_max_suppression", [BOXES, [0.9, 0.8, 0.5], 3, 0.5, 0.5], {}, np.int32([0, 2])),
    ("nth_element", [X, 1], {"iargs": [1]}, np.sort(X)[:, -2]),
    ("onehot", [IDS], {"iargs": [0, 3]}, np.eye(3, dtype=np.float32)[IDS].T),
    ("parallel_stack", [X, -X], {}, [X, -X]),
    ("stack", [X, -X], {"iargs": [-1]}, np.stack([X, -X], -1)),
    ("unstack", [X], {"iargs": [1], "outputs": 6}, X[:, 0]),
    ("split", [1, X], {"iargs": [2], "outputs": 2}, X[:, :3]),
    ("range", [7, 0, -3], {}, [7, 4, 1]),
    ("roll", [X, [-7, 2], [1, 0]], {}, np.roll(X, (-7, 2), (1, 0))),
    ("sequence_mask", [[1, 3], 2], {}, np.array([[1, 0, 0], [1, 1, 1]], bool)),
    ("slice", [X, [1, 2], [-1, 3]], {}, X[1:, 2:5]),
    ("strided_slice", [X, [1, -1], [0, 0], [1, -2]], {"iargs": [0, 0, 2, 0, 1]}, X[1, ::-2]),
    ("top_k", [[1.0, 5, 2, 9], 2], {"bargs": [0]}, [5.0, 9]),
    ("xw_plus_b", [X, X, X[0, :4]], {"iargs": [1]}, X @ X.T + X[0, :4]),
    ("selu", [[1.0, -np.inf]], {}, [1.0507009873554805, -1.7580993408473766]),
    ("reduce_max", [[1, np.nan, 3]], {}, np.nan),
    ("reduce_variance", [np.tile(np.float16([1, 3]), 40_000)], {}, np.float16(1)),
]


@pytest.mark.parametrize(("op", "inputs", "options", "want"), REFERENCES, ids=[entry[0] for entry in REFERENCES])
def test_op_agrees_with_its_definition(op, inputs, options, want, tmp_path):
    assert_same(run_op(tmp_path, op, *inputs, **options)[0], want, rtol=1e-9, atol=1e-12)


LIMIT = "limit of 268435456 elements"
REFUSED = [
    ("scatter_add", [X, [-1], X[:1]], {}, "index -1 is outside"),
    ("scatter_upd", [X.astype(np.float16), [4], X[:1]], {}, "index 4 is outside"),
    ("scatter_nd_add", [X, [[0, 6]], [1.0]], {}, "index 6 is outside"),
    ("scatter_nd_add", [X, [[1, -1]], [1.0]], {}, "index -1 is outside"),
    ("scatter_add", [X, [0], X[:1, :3]], {}, "updates"),
    ("segment_sum", [X, IDS], {}, "not sorted"),
    ("unsorted_segment_sum", [X, IDS, 2], {}, "index 2 is outside"),
    ("unsorted_segment_sum_bp", [X, -IDS, X[:3], 3], {}, "index -2 is outside"),
    ("dynamic_partition", [X, IDS], {"iargs": [2], "outputs": 2}, "index 2 is outside"),
    ("dynamic_stitch", [[-1], [1.0]], {}, "index -1 is outside"),
    ("embedding_lookup", [X, [-1]], {}, "negative"),
    ("embedding_lookup", [X, [4]], {}, "out of"),
    ("in_top_k", [X, -IDS], {"iargs": [1]}, "not a class"),
    ("confusion_matrix", [[0], [3]], {"iargs": [2]}, "index 3 is outside"),
    ("bincount", [[-1, 2]], {}, "index -1 is outside"),
    ("nth_element", [X, 6], {}, "outside the last axis"),
    ("matrix_inverse", [SINGULAR], {}, "singular"),
    ("matrix_inverse", [SINGULAR / 10], {}, "singular"),
    ("solve", [SINGULAR * 0, SIDE], {}, "singular"),
    ("triangular_solve", [SINGULAR - 1, SIDE], {}, "singular"),
    ("cholesky", [-np.eye(2)], {}, "positive definite"),
    ("fill", [[1 << 32, 1 << 32], 1.0], {}, LIMIT),
    ("fill", [[-1, 2], 1.0], {}, "negative"),
    ("range", [0, 1 << 40, 1], {}, LIMIT),
    ("range", [0.0, np.inf, 1.0], {}, LIMIT),
    ("range", [0, 1, 0], {}, "step is 0"),
    ("onehot", [IDS, 1 << 27], {}, LIMIT),
    ("lin_space", [0.0, 1.0, 1 << 40], {}, LIMIT),
    ("sequence_mask", [[1 << 40]], {}, LIMIT),
    ("bincount", [[1 << 40]], {}, LIMIT),
    ("segment_sum", [[1.0], [1 << 40]], {}, LIMIT),
    ("scatter_nd", [[[0]], [1.0], [1 << 40]], {}, LIMIT),
    ("tile", [X, [1 << 20, 1 << 20]], {}, LIMIT),
    ("space_to_batch", [IMAGE, [[0, 1 << 20]] * 2], {"iargs": [2]}, LIMIT),
    ("check_numerics", [[np.nan]], {}, "holds NaN"),
]


@pytest.mark.parametrize(("op", "inputs", "options", "cause"), REFUSED, ids=[entry[0] for entry in REFUSED])
def test_bad_values_name_the_op_the_node_and_the_cause(op, inputs, options, cause, tmp_path):
    run = load_op(tmp_path, op, *inputs, **options)
    with pytest.raises(opweave.InputError, match=rf"nd4j.{op} \(node '.*'\).*{cause}"):
        run(*inputs)


@pytest.mark.parametrize(
    ("op", "inputs", "cause"),
    [("solve", [X], "missing"), ("rint", [X, X], "at most 1"), ("depth_to_space", [IMAGE], "at least 2 iargs")],
)
def test_wrong_count_of_arguments(op, inputs, cause, tmp_path):
    with pytest.raises(opweave.ModelError, match=rf"nd4j.{op} \(node .*{cause}"):
        load_op(tmp_path, op, *inputs)


def test_scipy_is_only_imported_for_a_model_that_needs_it(tmp_path):
    file = save_text(tmp_path / "m.onnx", "g (float[2,2] x) => (float[2,2] y) { y = nd4j.matrix_inverse(x) }")
    script = f"import opweave, sys; opweave.load({str(file)!r}); assert 'scipy' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("order", [np.sort, np.asarray])
@pytest.mark.parametrize("width", [0, 1, 2, 37])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64, np.longlong])
def test_c_kernels_agree_with_their_twins(dtype, width, order, monkeypatch):
    random = np.random.default_rng(width)
    ids = order(random.integers(7, size=301, dtype=np.int32 if width % 2 else np.int64))
    updates, keys = random.choice([-3, -1, 1, 2], (301, width)).astype(dtype), random.integers(-9000, 9000, 20_000)
    if updates.dtype.kind == "f":
        updates[5:6] = np.nan

    def results():
        targets = [np.full((8, width), 100, dtype) for _ in get_args(rows.Combiner)]
        for target, combiner in zip(targets, get_args(rows.Combiner), strict=True):
            rows.combine_rows(target, ids, updates, combiner)
        numbered = rows.number_values(keys.astype(dtype) * np.sign(keys + 0.5).astype(dtype))
        return [*targets, rows.count_ids(ids, 8), *rows.group_rows(updates, ids, 8), *numbered]

    assert rows.HAS_C
    with np.errstate(all="ignore"):
        in_c = results()
        monkeypatch.setattr(rows, "HAS_C", False)
        for got, want in zip(in_c, results(), strict=True):
            np.testing.assert_array_equal(got, want, strict=True)


def test_unique_joins_the_zeros_and_keeps_each_nan(tmp_path):
    assert run_op(tmp_path, "unique", [0.0, -0.0, 1], outputs=2)[1].tolist() == [0, 0, 1]
    assert run_op(tmp_path, "unique", [np.nan, 1, np.nan], outputs=2)[1].tolist() == [0, 1, 2]
