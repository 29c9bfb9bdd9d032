"""XGBoost and LightGBM files. The predictions are those libraries'."""

import json
import re

import numpy as np
import pytest

import opweave
from opweave.formats import Selection, model_files
from opweave.kernels.numeric import forest
from opweave.loading import load_with
from opweave.runtime.session import Settings
from tests.support.models import assert_same
from tests.support.trees import CASES, as_objects, recorded, unpack


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("trees"), *CASES)


def check(model, folder):
    rows, expected = recorded(folder)
    assert_same(answer := model.run({"features": rows})["prediction"], expected, 1e-5, 1e-5)
    return rows, answer


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_the_librarys_predictions_in_any_batch(cases, name, in_c, monkeypatch):
    monkeypatch.setattr(forest, "HAS_C", in_c)
    rows, whole = check(model := opweave.load(cases / name), cases / name)
    for part in slice(0, 0), slice(5, 6), slice(120, 127), slice(None, None, 3):
        np.testing.assert_array_equal(model.run({"features": rows[part]})["prediction"], whole[part], strict=True)


def test_a_cached_plan(cases, tmp_path):
    for _ in range(2):
        model = load_with(cases / "xgboost_ubj", Selection(), Settings(plan_cache=tmp_path))
        check(model, cases / "xgboost_ubj")
    assert not model.report.notes and any(tmp_path.iterdir())


def test_rows_as_mappings(cases):
    model, (rows, expected) = opweave.load(cases / "lightgbm_binary"), recorded(cases / "lightgbm_binary")
    assert_same(model.run({"features": as_objects(rows)})["prediction"], expected, 1e-5, 1e-5)
    with pytest.raises(opweave.InputError, match="lacks 'städte', 'kind', 'debt'"):
        model.run({"features": [{"age": 1}]})


@pytest.mark.parametrize(
    ("name", "saved_as"), [("lightgbm_binary", "a.txt"), ("lightgbm_binary", "a.model"), ("xgboost_dart", "a.json")]
)
def test_a_file_that_windows_saved_among_others(cases, name, saved_as, tmp_path):
    text = next((cases / name).glob("model.*")).read_text("utf-8")
    text = json.dumps(json.loads(text), indent=2) if saved_as == "a.json" else text
    (tmp_path / saved_as).write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "labels.txt").write_text("tree\nbush\n")
    (tmp_path / "settings.json").write_text('{"learner":{"generic_param":{}}}')
    assert model_files(tmp_path) == [tmp_path / saved_as]
    check(opweave.load(tmp_path), cases / name)


def test_a_model_without_names_has_xgboosts_own(cases, tmp_path):
    text = (cases / "xgboost_dart/model.json").read_text("utf-8")
    (tmp_path / "a.json").write_text(re.sub(r'(?<="feature_names":\[)[^]]*', "", text))
    assert opweave.load(tmp_path).inputs[0].labels == ("f0", "f1", "f2", "f3")


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "cause"),
    [
        ("xgboost_dart", r'"left_children":\[1', '"left_children":[99', "tree 0 .* node 0 points outside the tree"),
        ("xgboost_dart", r'"right_children":\[2', '"right_children":[-1', "node 0 points outside the tree"),
        ("xgboost_dart", r'"left_children":\[1,3', '"left_children":[1,0', "node 1 points to node 0"),
        ("xgboost_dart", r'"split_indices":\[\d', '"split_indices":[4', "feature 4, and the model has 4"),
        ("xgboost_dart", r'"split_indices":\[\d,', '"split_indices":[', "differ in length"),
        ("xgboost_dart", r'"tree_info":\[0', '"tree_info":[1', "output 1, and the model has 1"),
        ("xgboost_dart", r'"categories":\[\d+', '"categories":[4000000000', "category that is not between"),
        ("xgboost_dart", r'"categories_sizes":\[\d+', '"categories_sizes":[999', "outside its list of categories"),
        ("xgboost_dart", r'"num_class":"0"', '"num_class":"9999999999"', "9999999999 classes"),
        ("xgboost_dart", r'"name":"dart"', '"name":"gblinear"', "booster is gblinear"),
        ("xgboost_dart", r"reg:squarederror", "reg:new", "objective is reg:new"),
        ("xgboost_dart", r"weight_drop.*", "", "truncated or damaged"),
        ("xgboost_ubj", r"(?s)tree_param.*", "", "ends in the middle"),
        ("lightgbm_binary", r"left_child=-?\d+", "left_child=6", "tree 0 .* node 0 points outside the tree"),
        ("lightgbm_binary", r"left_child=-?\d+", "left_child=-8", "node 0 points outside the tree"),
        ("lightgbm_binary", r"num_leaves=7", "num_leaves=2000000000", "left_child has 6 entries"),
        ("lightgbm_binary", r"cat_boundaries=0", "cat_boundaries=-1", "do not match its cat_boundaries"),
        ("lightgbm_binary", r"(?s)Tree=1.*(?=Tree=2)", "", "lists 3 trees, and it has 2"),
        ("lightgbm_binary", r"(?s)Tree=2.*", "", "is truncated"),
        ("lightgbm_binary", r"is_linear=0", "is_linear=1", "linear_tree"),
    ],
)
def test_what_is_wrong_is_named(cases, tmp_path, name, pattern, replacement, cause):
    file = next((cases / name).glob("model.*"))
    (tmp_path / file.name).write_bytes(re.sub(pattern.encode(), replacement.encode(), file.read_bytes(), count=1))
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(tmp_path)
