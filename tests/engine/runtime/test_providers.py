"""Every session that answers a call runs on the providers that were asked for."""

import numpy as np
import onnxruntime as ort
import pytest

from opweave import ModelError, load
from opweave.formats import Selection
from opweave.loading import load_with
from opweave.runtime.session import CPU, Session, Settings
from tests.support.models import assert_same, save_text

# The only other provider in onnxruntime's CPU wheel. It takes no standard op, so nothing leaves the process.
OTHER = "AzureExecutionProvider"
MATRIX = np.float32([[4, 0], [0, 9]])
LOOP = """g (float[2, 2] x) => (y) {
    turns = Constant<value = int64 {1}>()  a = Abs(x)
    b = Loop<body = turn (int64 i, bool going, float[2, 2] m) => (bool on, float[2, 2] next) {
        on = Identity(going)  c = Relu(m)  d = nd4j.cholesky(c)  next = Neg(d)
    }>(turns, "", a)
    y = Neg(b)
}"""


@pytest.fixture
def providers_run(monkeypatch):
    used, real = [], Session.run
    monkeypatch.setattr(Session, "run", lambda s, *given: used.append(s._session.get_providers()) or real(s, *given))
    return used


@pytest.mark.skipif(OTHER not in ort.get_available_providers(), reason="this onnxruntime has only one provider")
@pytest.mark.parametrize(("text", "sessions"), [("g (float[2, 2] x) => (y) { y = Sqrt(x) }", 1), (LOOP, 4)])
def test_plain_models_partitions_bodies_and_cached_plans(text, sessions, tmp_path, providers_run):
    file = save_text(tmp_path / "m.onnx", text)
    for providers in [CPU], [OTHER, CPU], [OTHER, CPU]:
        model = load_with(file, Selection(), Settings(providers=providers, plan_cache=tmp_path / "plans"))
        providers_run.clear()
        assert_same(model.run({"x": MATRIX})["y"], np.sqrt(MATRIX))
        assert providers_run == [providers] * sessions


def test_a_missing_provider_is_an_error(tmp_path):
    with pytest.raises(ModelError, match="'absent' is not installed"):
        load(save_text(tmp_path / "m.onnx", LOOP), providers=["absent"])
