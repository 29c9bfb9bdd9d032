"""The compose file and the systemd unit."""

import configparser
import json
import shlex
from pathlib import Path

from tests.deploy.programs import DEPLOY, program, run
from tests.support.server import ROOT, Server


def test_the_compose_file():
    services = json.loads(run("docker-compose", "--file", ROOT / "docker-compose.yml", "config", "--format=json"))[
        "services"
    ]
    assert {port["host_ip"] for service in services.values() for port in service["ports"]} == {"127.0.0.1"}
    mounts = {v["target"]: v["source"] for each in services.values() for v in each["volumes"] if v["type"] == "bind"}
    assert [source for source in mounts.values() if not Path(source).exists()] == []
    command, *arguments = (mounts.get(argument, argument) for argument in services["opweave"]["command"])
    with Server(*arguments, command=command) as server:
        assert server.get("/v2/models/digits/ready").status == 200


def test_the_systemd_unit(tmp_path):
    unit = tmp_path / "opweave.service"
    text = (DEPLOY / "systemd/opweave.service").read_text()
    unit.write_text(text.replace("/opt/opweave/bin/opweave", program("opweave")))
    # It only prints a line about a setting that it does not know.
    assert "opweave" not in run("systemd-analyze", "verify", unit)
    # On systemd's scale of exposure, from 0 to 100.
    run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)
    settings = configparser.ConfigParser(strict=False, interpolation=None)
    settings.read_string(text)
    (tmp_path / "opweave").mkdir()
    variables = shlex.split(settings["Service"]["Environment"].replace("%C", str(tmp_path)))
    _, command, *arguments = shlex.split(settings["Service"]["ExecStart"].replace("/srv/models", str(ROOT / "models")))
    with Server(*arguments, command=command, env=[variable.split("=") for variable in variables]) as server:
        assert server.get("/v2/health/ready").status == 200
        assert list((tmp_path / "opweave").glob("opweave-*/model*")), "the models' copies are not in the cache folder"
