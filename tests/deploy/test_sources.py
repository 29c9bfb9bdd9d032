"""What the server makes of the places that a deployment points it at."""

import os
import subprocess
from pathlib import Path

import pytest

from opweave_server.repository.sources import Sources
from tests.deploy.programs import program
from tests.support.server import FREE_PORTS, OPWEAVE, Server, adder, ask, data, row, write_files


@pytest.mark.parametrize(
    ("address", "files", "names"),
    [
        ("shop=m/x.onnx", ["m/x.onnx"], ["shop"]),
        ("shop=m", ["m/1/model.onnx", "m/config.pbtxt"], ["shop"]),
        ("shop=m", ["m/only/1/model.onnx"], ["only"]),
        ("shop=m", ["m/x.onnx", "m/y.onnx"], ["x", "y"]),
        ("date=2024/x.onnx", ["date=2024/x.onnx"], ["x"]),
        ("lr=0.1.onnx", ["lr=0.1.onnx"], ["lr=0.1"]),
        ("shop=date=2024/x.onnx", ["date=2024/x.onnx"], ["shop"]),
    ],
)
def test_a_path_may_name_its_model(tmp_path, monkeypatch, address, files, names):
    monkeypatch.chdir(write_files(tmp_path, dict.fromkeys(files, b"")))
    assert list(Sources([address], Path("scratch")).scan()) == names


def test_a_named_folder_loads_on_demand(tmp_path):
    write_files(tmp_path, {"own/1/model.onnx": adder(1), "own/config.pbtxt": 'name: "own"'})
    with Server(f"shop={tmp_path / 'own'}", "--model-control=lazy") as server:
        assert data(ask(server, "shop", row(2))) == [3]


@pytest.mark.parametrize(("closed", "mode"), [(".", 0), (".", 0o444), ("m/1", 0), ("m/1/model.onnx", 0)])
def test_an_unreadable_folder_gets_one_line(tmp_path, closed, mode):
    root = write_files(tmp_path / "models", {"m/1/model.onnx": adder(1)})
    # Root reads anything, until it gives up the right to.
    user = [program("setpriv"), "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    (root / closed).chmod(mode)
    done = subprocess.run([*user, *OPWEAVE, "serve", root, *FREE_PORTS], capture_output=True, text=True, timeout=60)
    (root / closed).chmod(0o700)
    (line,) = (done.stdout + done.stderr).splitlines()
    assert done.returncode == 1
    assert str(root) in line
    assert "Permission denied" in line
