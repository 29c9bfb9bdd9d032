"""Which files make up a model."""

import shutil

import numpy as np
import pytest

import opweave
from opweave.formats import Selection, find_model_file, identify
from opweave.loading import load_with
from opweave.runtime.session import Settings
from opweave_server.repository.sources.disk import discover, fingerprint
from tests.engine.formats import test_folders
from tests.engine.formats.test_folders import W


def save_text(folder):
    (folder / "m.onnxtxt").write_text("""<ir_version: 10, opset_import: ["": 21, "mir": 1]>
        g (float[300] x) => (float[300] y) <float[300] w = ["location": "w.bin"]> { y = mir.add(x, w) }""")
    (folder / "w.bin").write_bytes(W.tobytes())


@pytest.fixture(
    params=[save_text, *(getattr(test_folders, f"save_{name}") for name in ("onnx", "paddle", "joined", "acuity"))]
)
def file(request, tmp_path):
    (tmp_path / "model").mkdir()
    request.param(tmp_path / "model")
    (tmp_path / "model/notes.md").touch()
    return find_model_file(tmp_path / "model")


def change_weights(file):
    (weights,) = (path for path in file.parent.iterdir() if W.tobytes() in path.read_bytes())
    changed = weights.with_name("changed")
    changed.write_bytes(weights.read_bytes().replace(W.tobytes(), (-W).tobytes()))
    changed.replace(weights)


@pytest.mark.parametrize("file", [save_text, test_folders.save_onnx, test_folders.save_joined], indirect=True)
def test_fetching_each_listed_file_in_turn_brings_the_whole_model(file, tmp_path):
    (copy := tmp_path / "copy").mkdir()
    for path in identify(file).files(copy / file.name):
        if (file.parent / path.name).exists():
            shutil.copy(file.parent / path.name, path)
    test_folders.check(copy)
    assert not (copy / "notes.md").exists()


def test_the_plan_cache_follows_the_weights(file, tmp_path):
    for expected in W, -W:
        model = load_with(file, Selection(), Settings(plan_cache=tmp_path / "plans"))
        (answer,) = model.run({model.inputs[0].name: np.zeros(300, np.float32)}).values()
        np.testing.assert_array_equal(answer, expected)
        if expected is W:
            change_weights(file)


def test_polling_follows_the_weights_of_a_bare_file_and_nothing_else(file):
    (location,) = discover([file]).values()
    before = fingerprint(location)
    (file.parent / "notes.md").write_text("more")
    (file.parent / "log").touch()
    assert fingerprint(location) == fingerprint(location) == before
    change_weights(file)
    assert fingerprint(location) != before


@pytest.mark.parametrize("place", ["onnx/model.onnx", "model.onnx"])
def test_a_folder_of_the_hub_is_one_model(tmp_path, place):
    (tmp_path / "onnx").mkdir()
    test_folders.save_onnx((tmp_path / place).parent)
    (tmp_path / place).with_name("m.onnx").rename(tmp_path / place)
    for name in "config.json", "model.safetensors", "64.tflite", "onnx/model_O2.onnx":
        (tmp_path / name).write_text("{}")
    test_folders.check(tmp_path)
    assert list(discover([tmp_path])) == [tmp_path.name]
    assert opweave.load(tmp_path).report.format == "onnx"
