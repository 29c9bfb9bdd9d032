"""Converter output for single ops and small nets: the answers, the optimised graphs, and the conversion to ONNX."""

import json
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import opweave
from opweave.exporting import convert
from opweave.formats import Selection
from opweave.loading import load_with
from opweave.runtime.session import Settings
from tests.support.archives import extract
from tests.support.models import assert_same, onnxruntime_answers

ARCHIVES = sorted(Path(__file__).parents[2].glob("cases/tflite/*.tar.gz"))


def case_names(archive):
    with tarfile.open(archive) as opened:
        return sorted({name.split("/")[0] for name in opened.getnames()})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cases")
    for archive in ARCHIVES:
        extract(archive, folder)
    return folder


@pytest.mark.parametrize("name", [name for archive in ARCHIVES for name in case_names(archive)])
def test_case_agrees_with_litert_as_it_is_and_as_plain_onnx(cases, name, tmp_path):
    spec, stored = json.loads((cases / name / "case.json").read_text()), np.load(cases / name / "io.npz")
    feeds, wanted = ({k.removeprefix(p): stored[k] for k in stored if k.startswith(p)} for p in ("in:", "out:"))
    model = opweave.load(cases / name, threads=1)
    runs = [model.run(feeds), model.run(feeds)]
    if all(placement.runs == "onnxruntime" for placement in model.report.ops):
        convert(cases / name, tmp_path / "plain.onnx", Selection())
        runs.append(onnxruntime_answers(tmp_path / "plain.onnx", feeds))
    else:
        with pytest.raises(opweave.ModelError, match="only run as our kernels: tflite"):
            convert(cases / name, tmp_path / "plain.onnx", Selection())
    for answers in runs:
        for key, want in wanted.items():
            assert_same(answers[key], want, spec["rtol"], spec["atol"])


@pytest.mark.parametrize("name", ["convnet_fp16_1", "convnet_dyn_1", "convnet_int8_1", "unet_f32_1", "unet_int8_1"])
def test_a_conv_net_transposes_only_where_data_enters_and_leaves(cases, name, tmp_path, session_ops):
    convert(cases / name, tmp_path / "plain.onnx", Selection())
    ops = [node.op_type for node in onnx.load(tmp_path / "plain.onnx").graph.node]
    layers = [index for index, op in enumerate(ops) if op.startswith("Conv")]
    assert len(layers) > 2
    assert ops[: layers[0]].count("Transpose") == 1
    assert ops[layers[0] : layers[-1]].count("Transpose") == 0
    assert ops[layers[-1] :].count("Transpose") <= 1
    # onnxruntime runs integer layers channels last, and has to transpose around a DepthToSpace between them.
    running = session_ops(cases / name)
    assert running["Transpose"] <= 2 + 2 * running["DepthToSpace"]


@pytest.mark.parametrize(
    "name",
    [
        *("convnet_int8_1", "unet_int8_1", "attention_int8_1", "legacy_uint8_1"),
        *(f"{op}_int8_{n}" for op in ("conv_2d", "depthwise_conv_2d", "transpose_conv") for n in (1, 2, 3)),
        *(f"{op}_int8_{n}" for op in ("fully_connected", "batch_matmul") for n in (1, 2)),
    ],
)
def test_quantised_layers_run_in_integer_kernels(cases, name, session_ops):
    source = Counter({placement.op: n for placement, n in opweave.load(cases / name).report.ops.items()})
    layers = sum(
        source[op] for op in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL")
    )
    ops = session_ops(cases / name)
    assert ops["QLinearConv"] + ops["QGemm"] + ops["QLinearMatMul"] == layers > 0


def test_dynamic_range_weights_are_not_dequantised_in_every_call(cases, session_ops):
    assert not session_ops(cases / "convnet_hybrid_1")["DequantizeLinear"]


def test_a_quantised_lstm_for_one_row_takes_a_batch(cases):
    stored = np.load(cases / "int8_lstm_long/io.npz")
    model = load_with(cases / "int8_lstm_long", Selection(), Settings(free_batch=True))
    x = stored[f"in:{model.inputs[0].name}"]
    assert_same(model.run({model.inputs[0].name: np.concatenate([x[:, ::-1], x])})["y"][1:], stored["out:y"])
