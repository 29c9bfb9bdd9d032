"""LoD at a model's edges, and sequence ops against plain loops."""

import itertools

import numpy as np
import pytest

import opweave
from opweave.kernels.sequential import recurrent
from tests.engine.kernels.test_nms import needs_c
from tests.support.models import assert_same, floats
from tests.support.paddle_models import op, save

OFFSETS = np.array([0, 3, 3, 4, 8])
SPANS = list(itertools.pairwise(OFFSETS))
ROWS = floats(8, 3)


def run(folder, ops, outputs=("y",), weights=()):
    return opweave.load(save(folder, {"x": ("f4", [-1, 3], 1)}, ops, outputs, weights)).run(
        {"x": ROWS, "x.lod": OFFSETS}
    )


@pytest.fixture(scope="module")
def summing(tmp_path_factory):
    ops = [op("sequence_pool", "X=x", "Out=y", pooltype="SUM")]
    return opweave.load(save(tmp_path_factory.mktemp("sum"), {"x": ("f4", [-1, 3], 2)}, ops, ["y"]))


def test_without_companions_the_input_is_one_sequence(summing):
    assert [(spec.name, spec.optional) for spec in summing.inputs] == [("x", False), ("x.lod", True), ("x.lod1", True)]
    answers = summing.run({"x": ROWS})
    assert_same(answers["y"], ROWS.sum(axis=0, keepdims=True))
    assert answers["y.lod"].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("lods", "cause"),
    [
        ({"x.lod1": [0, 5, 3, 8]}, "'x.lod1' fall"),
        ({"x.lod1": [0, 7]}, "end at 7, and there are 8 rows"),
        ({"x.lod1": [1, 8]}, "starts at 0"),
        ({"x.lod1": []}, "starts at 0"),
        ({"x.lod": [0, 3], "x.lod1": [0, 4, 8]}, "end at 3, and there are 2 sequences"),
        ({"x.lod": [0, 8]}, "'x.lod1' is missing"),
    ],
)
def test_bad_offsets(summing, lods, cause):
    with pytest.raises(opweave.InputError, match=cause):
        summing.run({"x": ROWS, **lods})


def test_crf_decoding_finds_the_best_of_all_paths(tmp_path):
    moves = floats(5, 3, seed=1)

    def best(rows):
        def score(path):
            steps = sum(moves[2 + a, b] for a, b in itertools.pairwise(path))
            return moves[0, path[0]] + moves[1, path[-1]] + steps + rows[range(len(rows)), path].sum()

        return max(itertools.product(range(3), repeat=len(rows)), key=score) if len(rows) else ()

    answers = run(tmp_path, [op("crf_decoding", "Emission=x Transition=w", "ViterbiPath=y")], weights={"w": moves})
    assert answers["y"].ravel().tolist() == [tag for start, end in SPANS for tag in best(ROWS[start:end])]


def test_an_lod_passes_through_a_slice_of_columns(tmp_path):
    ops = [op("slice", "Input=x", "Out=t", axes=[1], starts=[1], ends=[3])]
    answers = run(tmp_path, [*ops, op("sequence_pool", "X=t", "Out=y", pooltype="SUM")])
    assert_same(answers["y"], [ROWS[start:end, 1:].sum(axis=0) for start, end in SPANS])


def test_adaptive_max_pooling_at_a_free_size(tmp_path):
    ops, x = [op("pool2d", "X=x", "Out=y", pooling_type="max", ksize=[3, 2], adaptive=True)], floats(1, 1, 7, 3)
    y = opweave.load(save(tmp_path, {"x": ("f4", [-1, 1, -1, -1])}, ops, ["y"])).run({"x": x})["y"]
    assert_same(y[0, 0], [[x[0, 0, top : top + 3, left : left + 2].max() for left in (0, 1)] for top in (0, 2, 4)])


def test_sequence_conv(tmp_path):
    weights = floats(9, 2, seed=1)
    ops = [op("sequence_conv", "X=x Filter=w", "Out=y", contextLength=3, contextStart=-1)]
    padded = [np.pad(ROWS[start:end], [(1, 1), (0, 0)]) for start, end in SPANS]
    expected = [rows[at : at + 3].ravel() @ weights for rows in padded for at in range(len(rows) - 2)]
    assert_same(run(tmp_path, ops, weights={"w": weights})["y"], expected, atol=1e-5)


def test_padding_and_back(tmp_path):
    ops = [op("sequence_pad", "X=x PadValue=w", "Out=y Length=n"), op("sequence_unpad", "X=y Length=n", "Out=z")]
    answers = run(tmp_path, [*ops, op("sequence_mask", "X=n", "Y=m")], ["y", "z", "m"], {"w": np.float32([9])})
    assert_same(answers["y"], [np.pad(ROWS[a:b], [(0, 4 - b + a), (0, 0)], constant_values=9) for a, b in SPANS])
    assert_same(answers["m"], (answers["y"][..., 0] != 9).astype(np.int64))
    assert_same(answers["z"], ROWS)
    assert_same(answers["z.lod"], OFFSETS)


@needs_c
@pytest.mark.parametrize("width", [1, 7, 33])
@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)))
def test_the_gru_in_c_agrees_with_its_twin(width, flags):
    weights = floats(width, 2 * width, seed=1) / width, floats(width, width, seed=2) / width
    for activations in (1, 2), (1, 3), (2, 0):
        arguments = floats(8, 3 * width), OFFSETS, *weights, floats(4, width), recurrent.GruForm(*activations, *flags)
        assert_same(recurrent.gru_in_c(*arguments), recurrent.gru_in_numpy(*arguments), 1e-4, 1e-5)


@needs_c
@pytest.mark.parametrize("tags", [1, 5, 57])
def test_viterbi_in_c_agrees_with_its_twin(tags):
    arguments = floats(8, tags), OFFSETS, floats(tags + 2, tags, seed=1)
    assert_same(recurrent.viterbi_in_c(*arguments), recurrent.viterbi_in_numpy(*arguments))


@needs_c
@pytest.mark.parametrize("offsets", [[0, 9], [0, 9, 8], [-1, 8]])
def test_the_c_kernels_check_their_offsets(offsets):
    with pytest.raises(ValueError, match="do not fit"):
        recurrent.viterbi_in_c(ROWS, np.array(offsets), floats(5, 3))
    with pytest.raises(ValueError, match="do not fit"):
        first = floats(len(offsets) - 1, 1)
        recurrent.gru_in_c(ROWS, np.array(offsets), floats(1, 2), floats(1, 1), first, recurrent.GruForm(1, 2))
