"""The cache of compiled plans."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import tests.support.plugin  # noqa: F401
from opweave.formats import Selection
from opweave.loading import load_with, lowering
from opweave.runtime.session import Settings
from tests.engine.formats import test_acuity
from tests.support import paddle_models
from tests.support.models import assert_same, floats, parse, save_text
from tests.support.tflite import Op, Subgraph, Tensor, const, save

X = floats(1, 300)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "plans"


@pytest.fixture
def compiles(monkeypatch):
    """The files that were compiled rather than found."""
    files, real = [], lowering.compile_file
    monkeypatch.setattr(lowering, "compile_file", lambda file, *rest: files.append(file) or real(file, *rest))
    return files


def load(path, cache, selection=None, **settings):
    return load_with(path, selection or Selection(), Settings(plan_cache=cache, **settings))


def shifting(file, shift):
    x, inner, y = Tensor(shape=X.shape, name="x"), Tensor(name="inner"), Tensor(name="y")
    ops = [Op("ADD", [x, const(np.full(X.shape, shift, np.float32))], [inner]), Op("NEG", [inner], [y])]
    return save(file, Subgraph([x], [y], ops))


def check(model, shift):
    assert_same(model.run({"x": X})["y"], -(X + np.float32(shift)))


def test_a_plan_is_found_by_content(tmp_path, cache, compiles):
    file = shifting(tmp_path / "a.tflite", 1)
    check(load(file, cache), 1)
    check(load(shutil.copy(file, tmp_path / "b.tflite"), cache, threads=2), 1)
    assert len(compiles) == 1
    check(load(shifting(file, 2), cache), 2)
    assert_same(load(file, cache, Selection(["inner"])).run({"x": X})["inner"], X + 2)
    assert load(file, cache, free_batch=True).inputs[0].shape == (None, 300)
    assert len(compiles) == len(list(cache.iterdir())) == 4


def test_another_engine_or_cpu_has_its_own_plans(tmp_path, cache, compiles, monkeypatch):
    file = shifting(tmp_path / "a.tflite", 1)
    load(file, cache)
    monkeypatch.setattr("opweave.loading.cache._engine", lambda: ("another",))
    check(load(file, cache), 1)
    assert len(compiles) == 2


def test_a_cached_plan_runs_without_onnx(tmp_path, cache):
    file = shifting(tmp_path / "a.tflite", 1)
    load(file, cache)
    script = f"""
import sys, pathlib, opweave.loading as loading
settings = loading.Settings(plan_cache=pathlib.Path({str(cache)!r}))
model = loading.load_with(pathlib.Path({str(file)!r}), loading.formats.Selection(), settings)
print(model.run(dict(x=[[2.0] * 300]))["y"][0, 0], "onnx" in sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["-3.0", "False"]


def test_paddle_weights_in_files_of_their_own_count(tmp_path, cache, compiles):
    for shift in 1, 2, 1:
        ops = [paddle_models.op("elementwise_add", "X=x Y=w", "Out=y")]
        weights = {"w": np.full(300, shift, np.float32)}
        folder = paddle_models.save(tmp_path / "m", {"x": (np.float32, X.shape)}, ops, ["y"], weights)
        assert_same(load(folder, cache).run({"x": X})["y"], X + shift)
    assert len(compiles) == 2


def test_external_data_counts(tmp_path, cache, compiles):
    for shift in 1, 2, 1:
        model = parse("g (float[1, 300] x) => (y) { y = mir.add(x, w) }", w=np.full(X.shape, shift, np.float32))
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data")
        assert_same(load(tmp_path / "m.onnx", cache).run({"x": X})["y"], X + shift)
    assert len(compiles) == 2


def test_acuity_weights_count(tmp_path, cache, compiles):
    test_acuity.write(tmp_path / "m")
    assert all(load(tmp_path / "m", cache).run({"input0": test_acuity.X})["output0"].any() for _ in range(2))
    (weights,) = tmp_path.glob("m/*.export.data")
    weights.write_bytes(bytes(weights.stat().st_size))
    assert not load(tmp_path / "m", cache).run({"input0": test_acuity.X})["output0"].any()
    assert len(compiles) == 2


@pytest.mark.parametrize("name", ["net_tagger-0", "net_loop-0", "net_mobile-0-arm"])
def test_kernels_and_bodies_come_back(name, tmp_path, cache, compiles):
    folder = paddle_models.unpack_cases(tmp_path, name) / name
    (feeds, wanted), spec = paddle_models.recorded(folder), json.loads((folder / "case.json").read_text())
    first, second = load(folder, cache), load(folder, cache)
    assert (len(compiles), second.report.ops, second.report.traits) == (1, first.report.ops, first.report.traits)
    for key, want in wanted.items():
        assert_same(second.run(feeds)[key], want, spec["rtol"], spec["atol"])


def changed_weight(content):
    return content.replace(np.float32([1, 1]).tobytes(), np.float32([1, 9]).tobytes(), 1)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda content: content[:-30], changed_weight])
def test_a_damaged_entry_is_rebuilt(damage, tmp_path, cache, compiles):
    file = shifting(tmp_path / "a.tflite", 1)
    load(file, cache)
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    check(load(file, cache), 1)
    check(load(file, cache), 1)
    assert (len(compiles), list(cache.iterdir())) == (2, [entry])


def test_an_entry_cannot_name_foreign_code(tmp_path, cache, compiles):
    file, mark = shifting(tmp_path / "a.tflite", 1), tmp_path / "mark"
    load(file, cache)
    with zipfile.ZipFile(next(cache.iterdir()), "w") as entry:
        entry.writestr("records.json", json.dumps(["record", "os", "mkdir", ["dict", ["tuple", "path", str(mark)]]]))
    check(load(file, cache), 1)
    assert len(compiles) == 2 and not mark.exists()


def test_a_folder_that_cannot_be_written_is_only_noted(tmp_path):
    file = shifting(tmp_path / "a.tflite", 1)
    model = load(file, Path(file) / "below a file")
    check(model, 1)
    assert "its plan is not cached: cannot write to" in model.report.notes[0]


def test_a_plugins_op_is_never_cached(tmp_path, cache):
    model = load(save_text(tmp_path / "m.onnxtxt", "g (float[1, 300] x) => (y) { y = test.scaled(x) }"), cache)
    assert "test.scaled comes from a plugin" in model.report.notes[0] and not cache.exists()


def test_an_int8_plan_is_cached_apart_from_the_float_one(tmp_path, cache, compiles):
    w = floats(300, 16)
    file = save_text(tmp_path / "m.onnx", "g (float[1, 300] x) => (y) { p = MatMul(x, w)  y = mir.abs(p) }", w=w)
    for precision, products in [("int8", 1), ("float32", 0)] * 2:
        model = load(file, cache, precision=precision)
        assert model.report.int8_products == products
        assert_same(model.run({"x": X})["y"], np.abs(X @ w), 0, 1 if products else 1e-4)
    assert len(compiles) == 2
