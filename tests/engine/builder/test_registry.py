"""What a dialect registers, seen through ONNX files that use its ops."""

import numpy as np
import pytest

import opweave
from opweave import Dialect, Value

dialect = Dialect("registered", ignored=["device"])


@dialect.lowering(aliases=["times"])
def scale(x: Value, *, factor: float) -> Value:
    return x * factor


@dialect.kernel(returns=opweave.like("x"), aliases=["minus"])
def negate(x):
    return -x


def run(folder, node):
    (file := folder / "model.onnxtxt").write_text(
        f'<ir_version: 10, opset_import: ["": 21, "registered": 1]> g (float[1] x) => (float[1] y) {{ y = {node}(x) }}'
    )
    return opweave.load(file).run({"x": np.float32([3])})["y"].item()


@pytest.mark.parametrize(
    ("node", "answer"),
    [("scale<factor=2.0>", 6), ('times<factor=4.0, device="gpu">', 12), ("negate", -3), ('minus<device="gpu">', -3)],
)
def test_aliases_and_ignored_attributes(tmp_path, node, answer):
    assert run(tmp_path, f"registered.{node}") == answer


def test_any_other_attribute_is_refused(tmp_path):
    with pytest.raises(opweave.ModelError, match="no attribute 'bias'"):
        run(tmp_path, 'registered.times<factor=4.0, device="gpu", bias=1.0>')


def test_an_alias_may_not_be_taken():
    with pytest.raises(opweave.Error, match=r"registered\.times is already defined"):
        dialect.lowering(name="other", aliases=["times"])(scale)
