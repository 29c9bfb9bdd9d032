"""Tree models through the server, with rows as lists and as objects."""

import numpy as np
import pytest

from opweave.runtime.session import Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.config.pbtxt import read_spec
from tests.support.server import Server
from tests.support.trees import FEATURES, as_objects, recorded, unpack

MODELS = "xgboost_ubj", "lightgbm_multiclass"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("trees"), *MODELS)


@pytest.fixture(scope="module")
def server(root):
    with Server(root) as running:
        yield running


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("count", [1, 155])
def test_each_form_of_rows(server, root, name, count):
    rows, expected = (array[-count:] for array in recorded(root / name))
    objects = as_objects(rows)
    lists = [[row[key] for key in FEATURES] for row in objects]
    columns = {key: [row[key] for row in objects] for key in objects[0]}
    bodies = [{"instances": objects}, {"instances": lists}, {"instances": [{"features": row} for row in objects]}]
    for body in *bodies, {"inputs": columns}, {"inputs": objects}, {"inputs": {"features": lists}}:
        (answer,) = server.post(f"/v1/models/{name}:predict", body).json.values()
        np.testing.assert_allclose(answer, expected, 1e-5, 1e-5)
    for data in objects, lists:
        body = {"inputs": [{"name": "features", "datatype": "FP32", "shape": [count, 4], "data": data}]}
        answer = server.post(f"/v2/models/{name}/infer", body).json["outputs"][0]["data"]
        np.testing.assert_allclose(answer, expected.ravel(), 1e-5, 1e-5)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"age": 1, "kind": 2, "debts": 3}, "row 1 of input 'features' lacks 'städte', 'debt' and has unknown 'debts'"),
        (dict.fromkeys([*FEATURES, "x"], 1), "unknown 'x'; the model's features are 'age', 'städte', 'kind', 'debt'"),
        (dict.fromkeys(FEATURES, "red"), "no FP32 value"),
        ([1, 2, 3, 4], "row 1 of input 'features' is not an object"),
    ],
)
def test_a_wrong_row_is_named(server, row, cause):
    reply = server.post("/v1/models/xgboost_ubj:predict", {"instances": [dict.fromkeys(FEATURES), row]})
    assert reply.status == 400
    assert cause in reply.json["error"]


@pytest.mark.parametrize("name", MODELS)
def test_they_batch_and_a_few_rows_stay_on_the_loop(root, name):
    checked = load_and_check(read_spec(None), root / name, Settings())
    assert checked.decision.merger
    assert 1 < checked.first_cost().inline_rows < 1000
