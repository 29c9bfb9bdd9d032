"""Models of other frameworks are named, and the commands that the errors print really export them."""

import json
import os
import subprocess
import textwrap

import numpy as np
import pytest

import opweave
from tests.support import server
from tests.support.tflite import Op, Subgraph, Tensor, model_bytes

EXPORTERS = server.ROOT / ".tools/exporters/bin/python"
EXPORTED = {
    "dense.keras": "is a Keras model",
    "dense.h5": "is a Keras model",
    "dense.weights.h5": "only the weights of a Keras model",
    "scripted.pt": "TorchScript",
    "traced.pth": "TorchScript",
    "weights.pt": "PyTorch checkpoint",
    "net.pt2": "PyTorch exported program",
    "classifier.joblib": "pickle or joblib",
    "regressor.bin": "pickle or joblib",
    "regressor.skops": "skops",
}


def refusal(path):
    with pytest.raises(opweave.ModelError) as caught:
        opweave.load(path)
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The folder, after every printed command has run, and the messages."""
    if not EXPORTERS.exists():
        server.unavailable("torch and TensorFlow are not installed; run `make tools`")
    folder = tmp_path_factory.mktemp("exports") / "it's mine"
    folder.mkdir()
    line = [EXPORTERS, "-I", server.ROOT / "tests/support/foreign_models.py", folder]
    env = os.environ | {"KERAS_HOME": str(folder), "KERAS_BACKEND": "tensorflow"}
    with subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as process:
        assert "ready\n" in process.stdout
        messages = {name: refusal(folder / name / name) for name in EXPORTED}
        process.communicate(json.dumps([textwrap.dedent(text.partition("\n")[2]) for text in messages.values()]))
    assert process.returncode == 0
    return folder, messages


@pytest.mark.parametrize("name", EXPORTED)
def test_the_printed_command_gives_a_model_of_any_batch_size(exported, name):
    folder, messages = exported
    assert EXPORTED[name] in messages[name].partition("\n")[0]
    stem = folder / name / name.partition(".")[0]
    model, io = opweave.load(stem if stem.is_dir() else stem.with_suffix(".onnx")), np.load(folder / f"{name}.npz")
    for count in 1, 3:
        *_, answer = model.run({model.inputs[0].name: io["x"][:count]}).values()
        np.testing.assert_allclose(answer, io["y"][:count], atol=1e-5)


def compiled_tflite(op):
    """Its op reads a workspace that has no data and that nothing writes, as in the files of Arm's Vela."""
    x, workspace, y = (Tensor(np.int8, (1, 4), name=name) for name in "xwy")
    return model_bytes(Subgraph([x], [y], [Op(op, [workspace, x], [y])]))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"net.caffemodel": b"\x0a\x05LeNet\xa2\x06\x01"}, "Caffe"),
        ({"net.prototxt": b'name: "LeNet"\nlayer {}'}, "Caffe"),
        ({"net.bin": b"\0\0\0\0", "net.param": b"7767517\r\n3 3\r\n"}, "ncnn"),
        ({"net.mnn": b" \0\0\0\x1c\0"}, "MNN"),
        ({"net.bin": b"\1\2", "net.xml": b'<?xml version="1.0"?>\n<net name="n" version="11">'}, "OpenVINO IR"),
        ({"vx_net.cc": b'#include "vx_net.h"'}, "TIM-VX"),
        ({"net.nb": b"VPMN\x14\0\1\0"}, "NPU"),
        ({"net.tflite": compiled_tflite("ethos-u")}, "Ethos-U NPU. Serve the file from before Vela"),
        ({"net.tflite": compiled_tflite("vsi-npu")}, "TIM-VX"),
        ({"net.json": b'[\n  { "nodeid": 0, "depth": 0'}, "`save_model`"),
        ({"net.pkl": b"\x80\x04\x95\0\0\0\0\0\0\0\0\x8c\x0fxgboost.sklearn"}, "pickled XGBoost"),
        ({"model.plan": b"ftrt"}, "TensorRT"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sound_file_is_named_alone_and_in_its_folder(tmp_path, files, cause):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    for path in tmp_path, *tmp_path.iterdir():
        assert cause in refusal(path)


@pytest.mark.parametrize("name", ["net.keras", "net/net.keras"])
def test_the_server_names_a_file_that_it_passed_over(tmp_path, name):
    (tmp_path / "net").mkdir()
    (tmp_path / name).write_bytes(b"PK\x03\x04")
    assert "is a Keras model" in server.opweave("serve", tmp_path, *server.FREE_PORTS, status=1).stderr


def test_every_format_is_listed(tmp_path):
    (tmp_path / "notes").write_text("words")
    for text in refusal(tmp_path), refusal(tmp_path / "notes"):
        assert all(each in text for each in ("onnx (.onnx)", "lightgbm (.txt", "acuity", "ort (.ort)"))
