"""TFLite's ops over their types and options, against what LiteRT answered."""

from pathlib import Path

import numpy as np
import pytest

import opweave
from tests.support.tflite_variants import VARIANTS

RECORDED = np.load(Path(__file__).parents[2] / "cases/tflite/variants.npz")


@pytest.mark.parametrize("key", VARIANTS)
def test_an_op_agrees_with_litert(key, tmp_path):
    variant = VARIANTS[key]
    forms = {content: (form, feeds) for form in variant.forms for content, feeds in [variant.build(form)]}
    for content, (form, feeds) in forms.items():
        (tmp_path / f"{form}.tflite").write_bytes(content)
        answers = opweave.load(tmp_path / f"{form}.tflite", threads=1).run(feeds)
        assert len(answers) == len(variant.op.outputs)
        for name, got in answers.items():
            want = RECORDED[f"{key}/{name}"]
            assert (got.dtype, got.shape) == (want.dtype, want.shape), form
            if want.dtype.kind in "fc":
                np.testing.assert_allclose(got, want, 1e-5, variant.atol, err_msg=form)
            elif variant.atol < 1:
                np.testing.assert_array_equal(got, want, err_msg=form)
            else:
                np.testing.assert_allclose(got.astype(int), want.astype(int), 0, variant.atol, err_msg=form)
