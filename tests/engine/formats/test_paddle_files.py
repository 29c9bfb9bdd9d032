"""The forms that Paddle's files come in, and damaged ones."""

import shutil

import numpy as np
import pytest

import opweave
from opweave.formats import Selection, identify
from opweave.formats.paddle import lite
from opweave.loading.lowering import read_and_lower
from opweave.rewrites.passes import Target
from tests.support.models import assert_same, floats
from tests.support.paddle_models import op, recorded, save, split_lite_file, unpack_cases

OLD, META_1, META_2 = "net_quant-0-arm-2019/model.nb", "floor-1/model.nb", "net_mobile-0-arm/model.nb"
PDMODEL, PIR = "jit_conv-0/inference.pdmodel", "pir_conv-0/inference.json"
FILES = [OLD, META_1, META_2, PDMODEL, PIR, "fc-0/__model__", "mul-0/model"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return unpack_cases(tmp_path_factory.mktemp("cases"), *(file.split("/")[0] for file in FILES), "tanh-1")


@pytest.fixture
def cases(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "cases")


def assert_answers(path, case):
    feeds, wanted = recorded(case)
    answers = opweave.load(path).run(feeds)
    for name, want in wanted.items():
        assert_same(answers[name], want, 1e-3, 1e-4)


def test_the_two_file_form(cases):
    folder = split_lite_file(cases / OLD, cases / "two")
    assert_answers(folder, (cases / OLD).parent)
    (folder / "param.nb").unlink()
    with pytest.raises(opweave.ModelError, match=r"weights are missing.*param\.nb"):
        opweave.load(folder)


@pytest.mark.parametrize("file", [OLD, META_2, PDMODEL, PIR])
def test_content_decides_the_format(cases, file):
    assert_answers((cases / file).rename((cases / file).with_suffix(".bin")), (cases / file).parent)


def test_json_as_an_editor_saves_it(cases):
    (cases / PIR).write_bytes(b"\xef\xbb\xbf" + (cases / PIR).read_bytes().replace(b"{", b"{\r\n"))
    assert_answers((cases / PIR).parent, (cases / PIR).parent)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.97])
@pytest.mark.parametrize("file", [*FILES, "jit_conv-0/inference.pdiparams", "fc-0/w.w_0"])
def test_a_truncated_file(cases, file, share):
    content = (cases / file).read_bytes()
    (cases / file).write_bytes(content[: max(int(len(content) * share), 3)])
    with pytest.raises(opweave.ModelError, match=r"truncated|end before|holds no model"):
        opweave.load((cases / file).parent)


@pytest.mark.parametrize("file", ["fc-0/w.w_0", "mul-0/params", "pir_conv-0/inference.pdiparams"])
def test_missing_weights(cases, file):
    (cases / file).unlink()
    with pytest.raises(opweave.ModelError, match=f"weights are missing.*{file.split('/')[1]}"):
        opweave.load((cases / file).parent)


def test_weights_of_another_model(cases):
    weights = cases / "jit_conv-0/inference.pdiparams"
    for content in weights.read_bytes() * 2, (cases / "mul-0/params").read_bytes():
        weights.write_bytes(content)
        with pytest.raises(opweave.ModelError, match=r"inference\.pdiparams do not match"):
            opweave.load(weights.parent)


@pytest.mark.parametrize(("start", "cause"), [(b"\x07\x00", r"unknown \.nb meta version 7"), (b"VPMN", "NPU")])
def test_other_nb_files(cases, start, cause):
    (cases / META_2).write_bytes(start + (cases / META_2).read_bytes()[len(start) :])
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(cases / META_2)


def test_token_ids_have_a_shape_that_the_file_leaves_out(tmp_path, monkeypatch):
    case, read = unpack_cases(tmp_path, "net_tagger-0-arm") / "net_tagger-0-arm", lite.read_program

    def as_in_meta_version_0(*arguments):
        program = read(*arguments)
        del program.blocks[0].variables["words"]
        return program

    monkeypatch.setattr(lite, "read_program", as_in_meta_version_0)
    words = opweave.load(case).inputs[0]
    assert (words.dtype, words.shape) == (np.int64, (None, 1))
    assert_answers(case, case)


def test_a_file_without_ranks_takes_any(cases):
    model = opweave.load(cases / "tanh-1")
    for x in floats(3, 2), floats(4), floats(2, 1, 3):
        assert_same(model.run({"x": x})["tmp_0.out"], np.tanh(x))


@pytest.mark.parametrize(
    ("ops", "cause"),
    [
        ([op("graph_op", "Inputs=x", "Out=y")], "Huawei NPU.*Export for the CPU"),
        ([op("odd", "X=x", "Out=t"), op("odder", "X=t", "Out=y")], "unknown ops: paddle.odd, paddle.odder"),
        ([op("relu", "X=t", "Out=y")], "'t', which nothing has set"),
        ([op("relu", "X=x Gain=x", "Out=y")], "input 'Gain'"),
    ],
)
def test_refused_programs(tmp_path, ops, cause):
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(save(tmp_path, {"x": ("f4", [-1, 2])}, ops, ["y"]))


@pytest.mark.parametrize("name", ["prior_box-0", "density_prior_box-0", "anchor_generator-0"])
def test_priors_of_a_fixed_size_fold(tmp_path, name):
    file = unpack_cases(tmp_path, name) / name / "model"
    file = file if file.exists() else file.with_name("__model__")
    lowered = read_and_lower(file, identify(file), Selection(), Target())
    assert {node.op for node in lowered.graph.nodes} <= {"Identity"}


def test_a_lite_input_takes_two_levels_of_lod(tmp_path):
    case = unpack_cases(tmp_path, "net_tagger-0-arm") / "net_tagger-0-arm"
    (feeds, wanted), model = recorded(case), opweave.load(case)
    nested = feeds | {"words.lod": np.int64([0, 1, len(feeds["words.lod"]) - 1]), "words.lod1": feeds["words.lod"]}
    for name, answer in model.run(nested).items():
        # Pooling uses up the finer level, and leaves the other.
        is_pooled = name.endswith(".lod") and not np.array_equal(wanted[name], feeds["words.lod"])
        np.testing.assert_allclose(answer, nested["words.lod"] if is_pooled else wanted[name], atol=1e-5)
