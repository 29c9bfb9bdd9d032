"""The package installs and works outside the checkout, with a compiler and without one."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib

import numpy as np
import pytest

from tests.support.server import ROOT, Server, adder, unavailable, write_files

EXTRAS = list(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"])


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A git repository of the working tree's files."""
    asking = [sys.executable, "-m", "pip", "index", "versions", "--retries=0", "setuptools"]
    if subprocess.run(asking, capture_output=True).returncode:
        unavailable("pip cannot reach a package index")
    folder = tmp_path_factory.mktemp("clone")
    shutil.copytree(
        ROOT, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".venv", ".tools", ".git", "tests", ".*_cache")
    )
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "test"]:
        subprocess.run(["git", *command], cwd=folder, check=True)
    subprocess.run(["git", "clean", "-qfdx"], cwd=folder, check=True)
    return folder


@pytest.mark.no_grpcio_run
@pytest.mark.timeout(900)
@pytest.mark.parametrize("extras", [[], EXTRAS], ids=["alone", "every extra"])
def test_a_fresh_install_serves(clone, tmp_path, extras):
    """As a user installs it: into an empty venv, with the newest versions that pip resolves and no lock."""
    python = tmp_path / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    package = f"{clone}[{','.join(extras)}]" if extras else f"git+{clone.as_uri()}"
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-compile", package], check=True
    )
    if extras:
        imports = "import gcsfs, s3fs, tokenizers, opweave_server.observe.spans"
        subprocess.run([python, "-I", "-c", imports], check=True)
    models, program = write_files(tmp_path / "models", {"m.onnx": adder(1)}), [python.with_name("opweave")]
    for grpc_transport in "native", "grpcio":
        with Server(models, "--grpc-transport", grpc_transport, program=program) as server:
            for transport in "http", "grpc":
                assert server.infer(transport, "m", {"x": np.array([[2]], np.float32)})["y"] == 3
            assert server.get("/docs").status == server.get("/ui").status == 200
            assert server.metric("opweave_requests_total", outcome="success") == 2
    shutil.rmtree(tmp_path / "venv")


@pytest.mark.parametrize(("source", "compiler"), [("wheel", True), ("wheel", False), ("git", False)])
def test_install(clone, tmp_path, source, compiler):
    if compiler and not shutil.which("cc"):
        unavailable("there is no C compiler")
    env = os.environ | ({} if compiler else {"CC": "/bin/false"})
    pip, package = [sys.executable, "-m", "pip", "-q", "--no-cache-dir"], f"git+{clone.as_uri()}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", clone, tmp_path / "source"], check=True)
        subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, tmp_path / "source"], env=env, check=True)
        (package,) = tmp_path.glob("opweave-*-abi3-*.whl")
    subprocess.run([*pip, "install", "--no-deps", "--target", tmp_path / "site", package], env=env, check=True)

    def installed(*arguments):
        # -S leaves out the link to the checkout. The dependencies come from this environment.
        path = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])}
        command = [sys.executable, "-S", tmp_path / "site/bin/opweave", *arguments]
        return subprocess.run(command, env=env | path, cwd=tmp_path, capture_output=True, text=True, check=True)

    listing = installed("ops", "--json")
    runs = {row["name"]: row["runs"] for row in json.loads(listing.stdout)}
    assert runs["non_max_suppression_v3"] == ("c" if compiler else "numpy")
    assert ("without a C compiler" in listing.stderr) != compiler
    np.savez(tmp_path / "in.npz", image=np.pad(np.ones((3, 3), np.float32), 2))
    assert "[2 2 5 5]" in installed("run", clone / "models/spots", "in.npz").stdout
