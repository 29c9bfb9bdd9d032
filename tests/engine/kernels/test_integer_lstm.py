"""The quantised LSTM in C and in NumPy, against what LiteRT answered."""

from pathlib import Path

import numpy as np
import pytest

import opweave
from opweave.kernels.sequential import integer_lstm
from tests.support.tflite_variants import VARIANTS

RECORDED = np.load(Path(__file__).parents[2] / "cases/tflite/variants.npz")


@pytest.mark.parametrize("in_c", [True, False])
@pytest.mark.parametrize("key", [key for key in VARIANTS if key.startswith("int8_")])
def test_every_integer_agrees_with_litert(key, in_c, tmp_path, monkeypatch):
    monkeypatch.setattr(integer_lstm, "HAS_C", in_c)
    content, feeds = VARIANTS[key].build()
    (tmp_path / "model.tflite").write_bytes(content)
    expected = RECORDED[f"{key}/y0"]
    assert len(np.unique(expected)) > 20
    np.testing.assert_array_equal(opweave.load(tmp_path).run(feeds)["y0"], expected, strict=True)
