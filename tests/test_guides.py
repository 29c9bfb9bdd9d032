"""Follows the README and each guide from top to bottom, as a reader would.

An `sh` or `python` block is run, and a `text` or `json` block right after it is what it must print. There, `...` stands
for any text, spacing does not count, and decimals may differ in their last places. A command that starts a server runs
until the next one does. The lines that install things are left out, since `make tools` has installed them.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from tests.support.server import ROOT, unavailable, wait_for

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))]
STEP = re.compile(r"^```(sh|python)\n(.*?)^```\n(?:```(?:text|json)\n(.*?)^```\n)?", re.DOTALL | re.MULTILINE)
INSTALLING = re.compile(r"^(make \w+|pip install|\. \.venv/bin/activate).*\n", re.MULTILINE)
SERVING = re.compile(r"opweave (serve|tritonserver|tensorflow_model_server) ")
DECIMAL = re.compile(r"(?<![\d.])(-?\d+\.\d+(?:e-?\d+)?)(?!\d|\.\d)")
TENSORFLOW = ROOT / ".tools/tfserving/bin/python"


def is_shown(printed, shown):
    parts = DECIMAL.split(shown)
    words = [".*?".join(re.escape("".join(piece.split())) for piece in part.split("...")) for part in parts[::2]]
    found = re.fullmatch(r"(-?\d+\.\d+(?:e-?\d+)?)".join(words), "".join(printed.split()))
    return bool(found) and all(
        float(got) == pytest.approx(float(wanted), abs=_tolerance(wanted))
        for got, wanted in zip(found.groups(), parts[1::2], strict=True)
    )


def _tolerance(decimal):
    """Another CPU may round a score that is shown to two places the other way."""
    return 0.011 if len(decimal.partition(".")[2]) == 2 else 0.002


def free_ports(*usual):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in usual]
        return {port: str(taken.getsockname()[1]) for port, taken in zip(usual, sockets, strict=True)}


def require_what_it_uses(text):
    for program in "curl", "openssl":
        if f"{program} " in text and not shutil.which(program):
            unavailable(f"{program} is not installed")
    if "import tensorflow" in text and not TENSORFLOW.exists():
        unavailable("TensorFlow is not installed; see `make tools`")
    for repository in set(re.findall(r"hf://([\w-]+/[\w.-]+)", text)):
        try:
            hf_hub_download(repository, "config.json")
        except Exception as error:
            unavailable(f"{repository} cannot be downloaded: {error}")


class Reader:
    """Two terminals in a folder that stands for a clone, with free ports in place of the usual ones."""

    def __init__(self, folder):
        self.folder = folder
        for name in "models", "examples":
            shutil.copytree(ROOT / name, folder / name)
        self.ports = free_ports("8000", "8001", "8002", "8500", "8501")
        self.listeners = {"http": self.ports["8000"], "grpc": self.ports["8001"], "metrics": self.ports["8002"]}
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.options = {"cwd": folder, "env": os.environ | {"PATH": path, "no_proxy": "localhost,127.0.0.1"}}

    def on_free_ports(self, text):
        return re.sub(rf"(?<=[:=])({'|'.join(self.ports)})\b", lambda port: self.ports[port[0]], text)

    def run(self, language, code):
        if language == "python":
            command = [TENSORFLOW if "import tensorflow" in code else sys.executable, "-c", code]
        else:
            # A terminal remembers the functions that earlier blocks defined.
            (self.folder / "functions").touch()
            command = ["bash", "-ec", f". ./functions\n{code}declare -f > functions"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, **self.options)
        assert done.returncode == 0, code + done.stderr
        return done.stdout

    @contextmanager
    def serving(self, code):
        """Gives what the server has printed by the time it is ready, and ends it with Ctrl-C."""
        flags = [] if "--rest_api_port" in code else [f"--{name}-port={port}" for name, port in self.listeners.items()]
        command, log = ["bash", "-c", " ".join(["exec", code.strip(), *flags])], self.folder / "server.log"
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **self.options) as server:
            try:
                wait_for(lambda: re.search("^gRPC ", log.read_text(), re.MULTILINE) or server.poll() is not None, 240)
                assert server.poll() is None, log.read_text()
                yield log.read_text()
                server.send_signal(signal.SIGINT)
                assert server.wait(60) == 0
                assert "Traceback" not in log.read_text()
            finally:
                server.kill()


@pytest.mark.no_grpcio_run
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_reader_sees_what_the_page_shows(page, tmp_path):
    reader = Reader(tmp_path)
    steps = STEP.findall(reader.on_free_ports(page.read_text()))
    assert any(shown for _, _, shown in steps)
    require_what_it_uses("".join(code for _, code, _ in steps))
    with ExitStack() as server:
        for language, block, shown in steps:
            code = INSTALLING.sub("", block)
            if SERVING.match(code):
                server.close()
                printed = server.enter_context(reader.serving(code))
            else:
                printed = reader.run(language, code)
            assert not shown or is_shown(printed, shown), f"{code}printed:\n{printed}"


def test_the_pages_name_make_targets_that_exist():
    named = {target for page in PAGES for target in re.findall(r"^make (\w+)", page.read_text(), re.MULTILINE)}
    assert {"serve", "test"} <= named <= set(re.findall(r"^(\w+):", (ROOT / "Makefile").read_text(), re.MULTILINE))


@pytest.mark.parametrize(
    ("printed", "shown", "same"),
    [
        ('{"a":0.12345,"ms":7}', '{"a": 0.1236, "ms": ...}', True),
        ("0.81 cat", "0.80 cat", True),
        ("0.83 cat", "0.80 cat", False),
        ("0.80 dog", "0.80 cat", False),
        ("470.1", "470.0", False),
        ("127.0.0.2", "127.0.0.1", False),
        ("7 and more", "7", False),
    ],
)
def test_a_wrong_output_is_noticed(printed, shown, same):
    assert is_shown(printed, shown) == same
