"""Paddle models against the answers of the runtimes that their `case.json` names."""

import json
import shutil

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same
from tests.support.paddle_models import case_names, op, recorded, save, unpack_cases


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpack_cases(tmp_path_factory.mktemp("cases"))


@pytest.mark.parametrize("name", list(case_names()))
def test_case(cases, name):
    spec, (feeds, wanted) = json.loads((cases / name / "case.json").read_text()), recorded(cases / name)
    answers = opweave.load(cases / name, threads=1).run(feeds)
    for key, want in wanted.items():
        assert_same(answers[key], want, spec["rtol"], spec["atol"])


@pytest.mark.parametrize("name", ["net_mobile-0", "net_mobile-0-arm", "net_loop-0", "pir_lstm-0"])
def test_a_model_without_lod_is_one_session_with_no_companions(cases, name):
    model = opweave.load(cases / name)
    assert model.report.sessions == 1
    assert {placement.runs for placement in model.report.ops} == {"onnxruntime"}
    assert not [spec.name for spec in (*model.inputs, *model.outputs) if ".lod" in spec.name]


def test_inner_tensors_bring_their_lod(cases):
    feeds, _ = recorded(cases / "net_tagger-0")
    answers = opweave.load(cases / "net_tagger-0", outputs=["gru_0.tmp_0"]).run(feeds)
    assert list(answers) == ["gru_0.tmp_0", "gru_0.tmp_0.lod"]
    assert_same(answers["gru_0.tmp_0.lod"], feeds["words.lod"])


def test_a_deep_copy_renames_the_state_that_is_not_stored(cases, tmp_path):
    program = shutil.copytree(cases / "pir_lstm", tmp_path / "copy") / "inference.json"
    assert "__non_persistable" in program.read_text()
    program.write_text(program.read_text().replace("__non_persistable", "__non_persistable_deepcopy_8"))
    feeds, wanted = recorded(cases / "pir_lstm")
    for got, want in zip(opweave.load(program).run(feeds).values(), wanted.values(), strict=True):
        assert_same(got, want, 1e-4, 1e-5)


def test_a_variable_that_a_loop_is_the_first_to_set(tmp_path):
    def filled(name, text, dtype):
        return op("fill_constant", "", f"Out={name}", shape=[1], dtype=dtype, str_value=text)

    test = op("less_than", "X=x Y=limit", "Out=going")
    body = [op("scale", "X=x", "Out=x", scale=2.0), op("cast", "X=x", "Out=whole", out_dtype=3), test]
    loop = op("while", "Condition=going X=x,limit", "Out=x,whole,going", sub_block=1)
    ops = [filled("whole", "1.77113e+27", 6), filled("limit", "10", 5), test, loop]
    model = opweave.load(save(tmp_path, {"x": (np.float32, (1,))}, ops, ["whole"], body=body))
    assert_same(model.run({"x": np.float32([3])})["whole"], np.int64([12]))
