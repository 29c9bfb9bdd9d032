"""The commands, as a user types them."""

import json
import re
import socket

import numpy as np
import onnx
import pytest

from tests.support.models import assert_same, floats, onnxruntime_answers, save_text
from tests.support.server import FREE_PORTS, PLUGIN, ROOT, Server, opweave

MIXED = "g (float[n, 4] x) => (float[n, 4] y, float[n, 4] x) { a = mir.cappedReLU <cap = 1> (x)  y = Neg(a) }"


def test_ops():
    rows = json.loads(opweave("ops", "--json", *PLUGIN).stdout)
    assert {"domain": "mir", "name": "conv2D", "runs": "onnxruntime"} in rows
    assert {"domain": "test", "name": "negated", "runs": "numpy"} in rows
    assert re.search(r"^nd4j +non_max_suppression_v3 +(c|numpy)$", opweave("ops").stdout, re.MULTILINE)


def test_plugins_by_module_name_and_by_entry_point(tmp_path):
    plugin = "import opweave\n@opweave.Dialect('test').lowering\ndef triple(x):\n    return x * 3\n"
    (tmp_path / "my_ops.py").write_text(plugin)
    save_text(tmp_path / "m.onnxtxt", "g (float[1] x) => (y) { y = test.triple(x) }")
    np.savez(tmp_path / "in.npz", x=np.float32([2]))
    run = ["run", "m.onnxtxt", "in.npz"]
    assert "unknown ops: test.triple" in opweave(*run, status=1, cwd=tmp_path).stderr
    assert "[6.]" in opweave(*run, "--plugin", "my_ops", cwd=tmp_path).stdout
    assert "cannot import the plugin nothing" in opweave(*run, "--plugin", "nothing", status=1, cwd=tmp_path).stderr

    (tmp_path / "my_ops-1.dist-info").mkdir()
    (tmp_path / "my_ops-1.dist-info/METADATA").write_text("Name: my_ops\nVersion: 1\n")
    (tmp_path / "my_ops-1.dist-info/entry_points.txt").write_text("[opweave.ops]\nmine = my_ops\n")
    assert "[6.]" in opweave(*run, cwd=tmp_path, env={"PYTHONPATH": str(tmp_path)}).stdout


def test_inspect(tmp_path):
    report = json.loads(opweave("inspect", ROOT / "models/spots", "--json").stdout)
    assert (report["format"], report["sessions"], report["batching"]["batches"]) == ("onnxtxt", 2, False)
    assert (report["inputs"][0]["name"], report["inputs"][0]["shape"]) == ("image", [None, None])
    assert {"domain": "mir", "name": "reshape", "count": 2, "runs": "onnxruntime"} in report["ops"]
    assert "Batching  yes" in opweave("inspect", ROOT / "models/digits/1/model.onnx").stdout

    file = save_text(tmp_path / "m.onnx", "g (float[1] x) => (y) { a = mir.swirl(x)  y = Neg(a) }")
    assert json.loads(opweave("inspect", file, "--json").stdout)["missing"] == ["mir.swirl"]
    assert re.search(r"mir\.swirl +1 +MISSING", opweave("inspect", file).stdout)


def test_run(tmp_path):
    file, x = save_text(tmp_path / "m.onnxtxt", MIXED), floats(2, 4)
    np.savez(tmp_path / "io.npz", **{"in:x": x, "out:y": x})
    opweave("run", file, tmp_path / "io.npz", "-o", tmp_path / "out.npz", "--outputs", "a,y")
    answers = np.load(tmp_path / "out.npz")
    assert_same(answers["a"], x.clip(0, 1))
    assert_same(answers["y"], -x.clip(0, 1))
    assert "as an .npz file" in opweave("run", file, file, status=1).stderr
    np.savez(tmp_path / "wrong.npz", x=x.astype(float))
    assert "'x' is float64" in opweave("run", file, tmp_path / "wrong.npz", status=1).stderr


def test_profile(tmp_path):
    np.savez(tmp_path / "in.npz", image=floats(64, 64))
    table = opweave("run", ROOT / "models/spots", tmp_path / "in.npz", "--profile").stdout
    assert re.search(r"% +AveragePool +onnxruntime", table) and re.search(r"% +non_max_suppression_v3", table)


def test_convert(tmp_path):
    opweave("convert", save_text(tmp_path / "m.onnxtxt", MIXED, opset=11), tmp_path / "plain.onnx")
    onnx.checker.check_model(tmp_path / "plain.onnx", full_check=True)
    answers = onnxruntime_answers(tmp_path / "plain.onnx", {"x": floats(2, 4)})
    assert_same(answers["y"], -floats(2, 4).clip(0, 1))
    assert_same(answers["x"], floats(2, 4))
    assert (
        "nd4j.non_max_suppression_v3"
        in opweave("convert", ROOT / "models/spots", tmp_path / "no.onnx", status=1).stderr
    )
    assert not (tmp_path / "no.onnx").exists()


@pytest.mark.parametrize("command", [["serve", *FREE_PORTS], ["inspect"]])
@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No such file"), (b"\x08\x0a\x3a\x7f", "truncated"), (b"GIF89a", "not an ONNX model")]
)
def test_a_bad_model_file_gets_one_line(tmp_path, command, content, cause):
    if content:
        (tmp_path / "m.onnx").write_bytes(content)
    done = opweave(*command, tmp_path / "m.onnx", status=1)
    assert re.fullmatch(rf"Error: .*m\.onnx.*{cause}.*\n", done.stdout + done.stderr)


@pytest.mark.parametrize("flag", ["--http-port", "--grpc-port", "--metrics-port"])
def test_a_taken_port_gets_one_line(flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = opweave("serve", ROOT / "models", *FREE_PORTS, flag, taken.getsockname()[1], status=1)
    assert re.fullmatch(r"Error: cannot listen for \w+ on 127.0.0.1:\d+: Address already in use\n", done.stderr)


def test_other_mistakes_at_start(tmp_path):
    assert "there is no model" in opweave("serve", tmp_path, status=1).stderr
    assert "is not installed" in opweave("serve", ROOT / "models", status=1, env={"OPWEAVE_PROVIDERS": "abacus"}).stderr
    assert "not a size" in opweave("serve", ROOT / "models", "--max-request-bytes", "big", status=2).stderr


def test_every_layout_of_models(tmp_path):
    files = [
        "repo/a/7/model.onnx",
        "repo/b/model.onnxtxt",
        "repo/c.onnx",
        "repo/42/1/model.onnx",
        "d/1/x.onnx",
        "e.onnx",
    ]
    ignored = ["repo/.hidden/1/model.onnx", "repo/lost+found/model.onnx", "repo/a/v8/model.onnx", "repo/._c.onnx"]
    for name in files + ignored:
        save_text(tmp_path / name, "g (float[1] x) => (y) { y = Neg(x) }")
    (tmp_path / "repo/README.md").touch()
    with Server(tmp_path / "repo", tmp_path / "d", tmp_path / "e.onnx") as server:
        index = {row["name"]: (row["version"], row["state"]) for row in server.post("/v2/repository/index").json}
    assert index == {name: ("7" if name == "a" else "1", "READY") for name in ["a", "b", "c", "42", "d", "e"]}
