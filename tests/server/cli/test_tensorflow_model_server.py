"""`opweave tensorflow_model_server`, and the image's entry point."""

import os
import subprocess

import pytest

from tests.deploy.programs import free_ports
from tests.support.saved_models import unpack
from tests.support.server import ROOT, Server, adder, opweave, wait_for, write_files


def started(*flags):
    grpc, rest = free_ports(2)
    ports = [f"--port={grpc}", f"--rest_api_port={rest}", "--metrics-port=0", "--host=127.0.0.1"]
    return Server(*flags, command="tensorflow_model_server", ports=ports)


def predicted(server, path):
    return server.post(f"/v1/models/{path}:predict", {"instances": [[1]]}).json.get("predictions")


def test_it_serves_a_base_path_and_follows_its_versions(tmp_path):
    base = unpack(tmp_path, "half_plus_two") / "half_plus_two"
    (base / "1").rename(base / "00000123")
    flags = "--enable_batching", "--rest_api_timeout_in_ms=100", "--file_system_poll_wait_seconds=0.05"
    with started("--model_name=m", f"--model_base_path={base}", *flags) as server:
        body = {"signature_name": "predict", "instances": [[1.0], [5.0]]}
        assert server.post("/v1/models/m/versions/123:predict", body).json == {"predictions": [[2.5], [4.5]]}
        assert "--enable_batching is ignored" in server.output
        write_files(base, {"124/model.onnx": adder(7)})
        wait_for(lambda: predicted(server, "m") == [[8]])
        wait_for(lambda: server.get("/v1/models/m/versions/123").json["model_version_status"][0]["state"] == "END")


def test_it_follows_its_list_of_models(tmp_path):
    write_files(tmp_path, {f"base/{version}/model.onnx": adder(version) for version in (1, 2, 3)})

    def write_list(**models):
        place = f"base_path: '{tmp_path}/base' model_platform: 'tensorflow'"
        configs = "".join(f"config {{ name: '{name}' {place} {more} }}\r\n" for name, more in models.items())
        (tmp_path / "new").write_bytes(f"\ufeff# Models\r\nmodel_config_list {{ {configs} }}".encode())
        (tmp_path / "new").replace(tmp_path / "models.config")

    def specific(version):
        policy = f"model_version_policy {{ specific {{ versions: {version} }} }}"
        return f"{policy} version_labels {{ key: 's' value: {version} }}"

    write_list(a=specific(1), b="model_version_policy { latest { num_versions: 2 } }", c="")
    with started(
        f"--model_config_file={tmp_path}/models.config", "--model_config_file_poll_wait_seconds=0.05"
    ) as server:
        paths = ["a", "a/labels/s", "b/versions/1", "b/versions/2", "c", "c/versions/2"]
        assert [predicted(server, path) for path in paths] == [[[2]], [[2]], None, [[3]], [[4]], None]
        (tmp_path / "models.config").write_text("model_config_list {")
        wait_for(lambda: "models.config:1" in server.output)
        assert predicted(server, "c") == [[4]]
        write_list(a=specific(2), d="model_version_policy { all {} }")
        paths = ["a/labels/s", "c", "d/versions/1"]
        wait_for(lambda: [predicted(server, path) for path in paths] == [[[3]], None, [[2]]])


@pytest.mark.parametrize(
    ("flags", "config", "status", "cause"),
    [
        ([], None, 2, "--model_base_path or --model_config_file"),
        (["--model_base_path=.", "--ssl_config_file=ssl"], None, 2, "--tls-cert"),
        (["--model_base_path=.", "--port=0"], None, 2, "both 0"),
        ([], "", 1, "has no model_config_list"),
        ([], "model_config_list { config { name: 'a' } }", 1, "needs a name and a base_path"),
        ([], "model_config_list { config { nme: 'a' } }", 1, 'no field named "nme"'),
    ],
)
def test_it_refuses(tmp_path, flags, config, status, cause):
    if config is not None:
        flags = [f"--model_config_file={write_files(tmp_path, {'list': config}) / 'list'}"]
    assert cause in opweave("tensorflow_model_server", "--host=127.0.0.1", *flags, status=status).stderr


LIKE_TF = "tensorflow_model_server --port=8500 --rest_api_port=8501"


@pytest.mark.parametrize(
    ("variables", "arguments", "command"),
    [
        ({}, [], "serve /models"),
        ({}, ["--help"], "--help"),
        ({"MODEL_NAME": "m"}, ["inspect", "file"], "inspect file"),
        ({"MODEL_NAME": "m"}, [], f"{LIKE_TF} --model_name=m --model_base_path=/models/m"),
        ({"MODEL_NAME": "m", "MODEL_BASE_PATH": "s3://b"}, [], f"{LIKE_TF} --model_name=m --model_base_path=s3://b/m"),
        ({}, ["--port=1"], f"{LIKE_TF} --model_name=model --model_base_path=/models/model --port=1"),
    ],
)
def test_the_images_entry_point(tmp_path, variables, arguments, command):
    (write_files(tmp_path, {"opweave": '#!/bin/sh\necho "$@"'}) / "opweave").chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", **variables}
    said = subprocess.check_output([ROOT / "deploy/image/opweave-entrypoint", *arguments], env=env, text=True)
    assert said == f"{command}\n"
