"""Model files as people have them, and files that are not models."""

import numpy as np
import onnx
import pytest

import opweave
from opweave.runtime.cpus import available_cpus, available_memory
from tests.support.models import floats, parse, with_header

TEXT = with_header("# négation\ng (float[1] x) => (float[1] y) {\n  y = Neg(x)\n}\n")
BINARY = parse("g (float[300] x) => (float[300] y) { y = Mul(x, w) }", w=floats(300)).SerializeToString()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.onnxtxt", b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode() + b"\r\n\r\n"),
        ("Mein Modell ü.ONNXTXT", TEXT.encode()),
        ("text.onnx", b"# a comment\n" + TEXT.encode()),
        ("binary.onnxtxt", onnx.parser.parse_model(TEXT).SerializeToString()),
        ("no_suffix", onnx.parser.parse_model(TEXT).SerializeToString()),
    ],
)
def test_content_decides_the_format(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert opweave.load(str(tmp_path / name)).run({"x": np.float32([2])})["y"] == -2


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", None, "No such file"),
        ("m.onnx", b"", "is empty"),
        ("m.onnx", BINARY[:700], "truncated"),
        ("m.onnx", BINARY[:2], "truncated"),
        ("m.onnx", BINARY + bytes(1000), "truncated"),
        ("m.onnx", b"just some words\n", "not an ONNX model"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("m.onnx", b"<!DOCTYPE html><html>", "web page"),
        ("m.onnx", b"PK\x03\x04", "is a zip archive"),
        ("m.png", b"\x89PNG\r\n", "not in a format that opweave reads"),
        ("m.onnxtxt", TEXT[:-12].encode(), "not valid ONNX text.*line"),
        ("m.onnxtxt", TEXT.encode("utf-16"), "not valid ONNX text.*utf-8"),
        ("m.onnxtxt", TEXT.replace("Neg(x)", "Neg(z)").encode(), "nothing defines the tensor 'z'"),
        ("m.onnxtxt", TEXT.replace("Neg(x)", "Neg(y)").encode(), "depends on its own result"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_clear_line(tmp_path, name, content, cause):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(opweave.ModelError, match=cause) as caught:
        opweave.load(tmp_path / name)
    assert name in str(caught.value) and "\n" not in str(caught.value)


def test_every_truncation_is_refused_or_whole(tmp_path):
    for size in range(len(BINARY) - 120, len(BINARY)):
        (tmp_path / "m.onnx").write_bytes(BINARY[:size])
        try:
            model = opweave.load(tmp_path / "m.onnx")
        except opweave.ModelError:
            continue
        # Only the unused opset imports at the file's end were lost.
        np.testing.assert_array_equal(model.run({"x": np.ones(300, np.float32)})["y"], floats(300))


@pytest.mark.parametrize(
    ("location", "size", "cause"),
    [("gone.bin", 1200, "missing"), ("../w.bin", 1200, "outside its folder"), ("w.bin", 100, "ends before")],
)
def test_bad_external_data(tmp_path, location, size, cause):
    model = parse("g (float[300] x) => (float[300] y) { y = Mul(x, w) }")
    tensor = model.graph.initializer.add(name="w", data_type=1, dims=[300], data_location=1)
    tensor.external_data.add(key="location", value=location)
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    (tmp_path / "w.bin").write_bytes(bytes(size))
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(tmp_path)


def test_a_folder_must_hold_one_model(tmp_path):
    with pytest.raises(opweave.ModelError, match="holds no model file"):
        opweave.load(tmp_path)
    for name in "a.onnx", "b.onnx":
        (tmp_path / name).write_bytes(BINARY)
    with pytest.raises(opweave.ModelError, match=r"name one: a\.onnx, b\.onnx"):
        opweave.load(tmp_path)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/pod/app", {"pod/cpu.max": "50000 100000", "pod/app/cpu.max": "max 100000"}, 1),
        (
            "3:cpu,cpuacct:/docker/1",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300000", "cpu,cpuacct/cpu.cfs_period_us": "100000"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_thread_count_follows_the_cgroup(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    for name, text in {"../../../proc/self/cgroup": membership, **files}.items():
        file = (tmp_path / "sys/fs/cgroup" / name).resolve()
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n")
    assert available_cpus(tmp_path) == cores


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/a/b", "a/memory.max"), ("4:memory:/a", "memory/a/memory.limit_in_bytes")]
)
def test_the_memory_follows_the_cgroup(tmp_path, membership, file):
    for name, text in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": "123456789"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == 123456789
