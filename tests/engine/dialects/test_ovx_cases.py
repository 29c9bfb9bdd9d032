"""ovxlib's own answers, for each op in an ONNX file and in an Acuity export."""

import json
from pathlib import Path

import numpy as np
import pytest

import opweave
from opweave.builder.registry import all_ops
from tests.support.models import assert_same
from tests.support.ovx import Op, Tensor, save_export, save_onnx

CASES = list(map(json.loads, (Path(__file__).parents[2] / "cases/ovx.jsonl").read_text().splitlines()))


def tensor(given):
    data = np.array(given["data"], given["dtype"]).reshape(given["shape"])
    return Tensor(data.dtype, data.shape, data, given.get("scale"), given.get("zero_point", 0), given.get("quant_axis"))


@pytest.mark.parametrize("form", ["fed onnx", "export"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case, form, tmp_path):
    inputs, outputs = ([each and tensor(each) for each in case[side]] for side in ("inputs", "outputs"))
    results = list(filter(None, outputs))
    expected = [result.data for result in results]
    for result in results:
        result.data = None
    fed, ops = list(filter(None, inputs)), [Op(case["op"], inputs, outputs, case["attrs"])]
    fed = fed[:1] if form == "export" else fed
    file = (
        save_export(tmp_path, fed, results, ops) if form == "export" else save_onnx(tmp_path / "m", fed, results, ops)
    )
    answers = opweave.load(file).run({f"input{index}": each.data for index, each in enumerate(fed)})
    for index, want in enumerate(expected):
        assert_same(answers[f"output{index}"], want, case["rtol"], case["atol"])


def test_all_193_ops_are_there():
    ops = {name: op for (domain, name), op in all_ops().items() if domain == "ovx"}
    assert len(ops) == 193
    assert [name for name, op in ops.items() if op.runs == "refused"] == ["NBG"]
