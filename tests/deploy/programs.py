"""The outside programs that check the files in deploy/."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import yaml

from tests.support.server import ROOT, unavailable

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/opweave"
_TOOLS = [ROOT / ".tools/deploy/bin", ROOT / ".tools/cluster/bin"]
_PATH = [*_TOOLS, Path(sys.executable).parent, os.environ["PATH"], "/usr/sbin"]


def program(name):
    return shutil.which(name, path=os.pathsep.join(map(str, _PATH))) or unavailable(f"{name} is not installed")


def run(name, *arguments, status=0, **options):
    """All that a program prints."""
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@contextmanager
def running(name, *arguments, **options):
    with subprocess.Popen([program(name), *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def helm(*command, status=0, kubeconfig=None, **values):
    """Helm never sees the user's own clusters."""
    text = yaml.safe_dump({"image": {"repository": "example.com/opweave"}} | values)
    variables = {"KUBECONFIG": kubeconfig, "HOME": kubeconfig.parent} if kubeconfig else {"KUBECONFIG": os.devnull}
    return run("helm", *command, CHART, "--values=-", input=text, status=status, env=variables)


def render(**values):
    """The chart's objects, as a list for each kind."""
    objects = {}
    for each in filter(None, yaml.safe_load_all(helm("template", "test", "--namespace=serving", **values))):
        objects.setdefault(each["kind"], []).append(each)
    return objects
