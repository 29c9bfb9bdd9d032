"""Runs schemathesis against a server of its own, on loopback: python -m fuzz.api [EXAMPLES_FOR_EACH_ROUTE]"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.server import ROOT, Server

# Made-up names would only ever get a 404.
_SETTINGS = """
[parameters]
"path.name" = "digits"
"path.version" = "1"
"""


def main(examples: str = "50") -> int:
    with tempfile.TemporaryDirectory() as folder, Server(ROOT / "models", "--model-control", "lazy") as server:
        address, status = f"http://{server.addresses['http']}", 0
        for settings in _SETTINGS, "":
            Path(folder, "schemathesis.toml").write_text(settings)
            command = [Path(sys.executable).with_name("schemathesis"), "run", f"{address}/openapi.json"]
            options = ["--checks", "not_a_server_error", "--max-examples", examples, "--max-redirects", "0"]
            status |= subprocess.call([*command, *options, "--phases", "examples,coverage,fuzzing"], cwd=folder)
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
