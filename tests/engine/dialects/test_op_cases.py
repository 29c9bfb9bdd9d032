"""Every case in tests/cases, with its other inputs constant, with all inputs fed, and with a free first axis."""

import json
from pathlib import Path

import numpy as np
import pytest

import opweave
from tests.support.models import assert_same, save_one_op

CASES = [
    pytest.param(domain, case, id=f"{domain}/{case['id']}")
    for domain in ("mir", "nd4j")
    for file in sorted(Path(__file__).parents[2].glob(f"cases/{domain}/*.jsonl"))
    for case in map(json.loads, file.read_text().splitlines())
]


def as_array(tensor):
    return np.array(tensor["data"], tensor["dtype"]).reshape(tensor["shape"])


@pytest.mark.parametrize("form", ["constant", "fed", "free"])
@pytest.mark.parametrize(("domain", "case"), CASES)
def test_case(domain, case, form, tmp_path):
    quantization = {
        f"{prefix}{index}": (tensor["scale"], np.array(tensor["zero_point"], tensor["dtype"]))
        for prefix, side in (("x", "inputs"), ("y", "outputs"))
        for index, tensor in enumerate(case[side])
        if "scale" in tensor
    }
    inputs, dtypes = list(map(as_array, case["inputs"])), [tensor["dtype"] for tensor in case["outputs"]]
    fed = len(inputs) if form == "fed" else 1
    file = tmp_path / "case.onnx"
    feeds = save_one_op(file, domain, case["op"], case["attrs"], inputs, dtypes, quantization, fed, form == "free")
    answers = opweave.load(file).run(feeds)
    for index, expected in enumerate(case["outputs"]):
        assert_same(answers[f"y{index}"], as_array(expected), case["rtol"], case["atol"])
