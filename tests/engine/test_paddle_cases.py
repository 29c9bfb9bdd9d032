"""Paddle models against the answers of the runtimes that their `case.json` names."""

import json

import pytest

import opweave
from tests.support.models import assert_same
from tests.support.paddle_models import case_names, recorded, unpack_cases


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
