"""The image that `make test-image` has built, run as a container engine would run it. `make test` leaves this out."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.deploy.programs import free_ports, run
from tests.support import server as support
from tests.support.server import ROOT, Server

IMAGE = "localhost/opweave"
PORTS = dict(zip(["http", "grpc", "metrics"], free_ports(3), strict=True))
_ENTER = """
root=$1 && shift
mount --bind $root $root && mount -o remount,bind,ro $root
mount -t proc proc $root/proc && mount -t tmpfs tmpfs $root/tmp && mount --rbind /dev $root/dev
mount --bind -o ro {models} $root/models
exec chroot --userspec={user} $root env -i "$@"
"""


@pytest.fixture(scope="module")
def config():
    return json.loads(run("buildah", "inspect", "--type=image", IMAGE))["Docker"]["config"]


@pytest.fixture(scope="module")
def root():
    container = run("buildah", "from", "--pull-never", IMAGE).strip()
    yield Path(run("buildah", "mount", container).strip())
    run("buildah", "rm", container)


@pytest.fixture
def inside(root, config):
    """Put before a command, it runs that as PID 1, as the image's user, on a read-only root, and on loopback."""
    script = _ENTER.format(models=shlex.quote(str(ROOT / "models")), user=config["User"])
    variables = [*config["Env"], "OPWEAVE_HOST=127.0.0.1", *(f"OPWEAVE_{k.upper()}_PORT={v}" for k, v in PORTS.items())]
    return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script, "sh", str(root), *variables]


def test_its_size(root):
    size = int(run("du", "--summarize", "--bytes", root).split()[0])
    print(f"{size / 1e6:.0f} MB unpacked")
    assert size < 600e6


def test_it_is_not_root_and_cannot_write(inside):
    assert run(*inside, "sh", "-c", "echo $$ $(id -u)") == "1 1000\n"
    assert "Read-only file system" in run(*inside, "touch", "/var/tmp/file", status=1)


def test_everything_imports_from_bytecode(inside):
    modules = "opweave.kernels._native, opweave.dialects.nd4j, opweave_server.cli.serve, onnx.reference, scipy.linalg"
    modules += ", scipy.special, PIL.Image, s3fs, gcsfs, tokenizers, opentelemetry.sdk.trace, huggingface_hub"
    lines = run(*inside, "python", "-v", "-c", f"import {modules}").splitlines()
    loaded = [line for line in lines if line.startswith("# code object from") and "/opt/opweave" in line]
    assert loaded
    assert [line for line in loaded if ".pyc" not in line] == []


def test_text_changes_its_case(inside):
    graph = 'g (string[n] s) => (string[n] y) { y = StringNormalizer<case_change_action = "LOWER">(s) }'
    script = f"""
import numpy, opweave, pathlib
(file := pathlib.Path("/tmp/m.onnxtxt")).write_text('<ir_version: 10, opset_import: ["": 21]> {graph}')
print(ascii(opweave.load(file).run({{"s": numpy.array(["\\xc9T\\xc9"], object)}})["y"][0]))
"""
    assert run(*inside, "python", "-c", script) == ascii("été") + "\n"


@pytest.mark.parametrize("way", ["default", "tritonserver as an argument", "tritonserver as the command"])
def test_it_answers_and_stops(inside, config, monkeypatch, way):
    triton = ["tritonserver", "--model-repository=/models"]
    triton += [
        flag for name, port in PORTS.items() for flag in (f"--{name}-address=127.0.0.1", f"--{name}-port={port}")
    ]
    line = config["Entrypoint"] + ([] if way == "default" else triton)
    command, *arguments = triton if way.endswith("command") else line
    health = [*inside, *config["Healthcheck"]["Test"][1:]]
    monkeypatch.setattr(support, "OPWEAVE", inside)
    assert subprocess.run(health).returncode == 1
    with Server(*arguments, command=command, ports=[]) as server:
        for transport in "http", "grpc":
            answers = server.infer(transport, "spots", {"image": np.pad(np.ones((3, 3), np.float32), 2)})
            assert [[2, 2, 5, 5]] in [array.tolist() for array in answers.values()]
        assert subprocess.run(health).returncode == 0
        pid = server.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGTERM)
        assert server.process.wait(30) == 0
