"""What the page at /ui reads, and the examples at /docs, without a browser."""

import io
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from http.client import HTTPConnection
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image

from opweave_server.api.ui.live import MOST_LISTED
from tests.support.pictures import CASES, noise, saved
from tests.support.server import ROOT, Server, adder, ask, parameters, read_reply, row, wait_for, write_files
from tests.support.text_models import unpack


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    picture = "g (float[n, 3, 16, 16] x) => (y) { y = Identity(x) }"
    steps = {"image_format": "picture", "image_mean": "127.5", "image_scale": "2", "image_filter": "bilinear"}
    files = {
        "boxed/1/model.onnx": picture,
        "boxed/config.pbtxt": parameters(**steps, image_resize="letterbox", image_channels="bgr"),
    }
    root, texts = write_files(tmp_path_factory.mktemp("models"), files), unpack(tmp_path_factory.mktemp("texts"))
    with Server(root, ROOT / "models", CASES / "models/tiny-detr", texts / "reranker", texts / "mean") as running:
        yield running


def test_the_files_come_with_a_strict_policy(tasks):
    policy = tasks.get("/ui").headers["content-security-policy"]
    assert policy.startswith("default-src 'none';")
    assert not re.search(r"unsafe|\*|http|data:|blob:", policy)
    assert tasks.get("/ui/").headers["location"] == "../ui"
    for path in "static/none.js", "static/..%2Flive.py", "static/%00":
        assert tasks.get(f"/ui/{path}").status == 404
    assert tasks.post("/ui/api/model?name=none").status == 404


def test_the_preview_is_what_the_model_gets(tasks):
    photo = Image.fromarray(noise(32, 64, 3))
    expected = Image.new("RGB", (16, 16), (114,) * 3)
    expected.paste(photo.resize((16, 8), Image.Resampling.BILINEAR), (0, 4))
    preview = tasks.post("/ui/api/preview?name=boxed", saved(photo))
    np.testing.assert_array_equal(Image.open(io.BytesIO(preview.body)), expected)
    assert tasks.post("/ui/api/preview?name=boxed", b"no picture").status == 400
    assert tasks.post("/ui/api/preview?name=digits", saved(photo)).status == 400


def test_each_example_of_an_inference_at_docs_is_accepted(tasks):
    answers = {}
    for path, methods in tasks.get("/openapi.json").json["paths"].items():
        if path.endswith(("/infer", ":predict")) and "{label}" not in path:
            values = {each["name"]: each["example"] for each in methods["post"]["parameters"]}
            body = methods["post"]["requestBody"]["content"]["application/json"]["example"]
            answers[path] = tasks.post(path.format(**values), body).status
    assert {f"/v2/models/{name}/infer" for name in tasks.get("/v2/models").json["models"]} < answers.keys()
    assert answers == dict.fromkeys(answers, 200)


def test_the_sample_fits_an_input_of_each_datatype(server):
    for name in map(quote, server.get("/v2/models").json["models"]):
        for version in server.post(f"/ui/api/model?name={name}").json["versions"]:
            assert server.post(f"/v2/models/{name}/infer", {"inputs": version["example"]}).status == 200, name


def test_only_an_admin_gets_what_may_be_private(tmp_path):
    write_files(tmp_path, {"all/secret/1/model.onnx": adder(1), "keys": "guest infer\nboss admin\n"})
    np.savez(tmp_path / "all/secret/1/io.npz", x=np.array([[4321]], np.float32))
    guest, boss = ({"Authorization": f"Bearer {key}"} for key in ("guest", "boss"))
    with Server(tmp_path / "all", "--api-keys", tmp_path / "keys") as server:
        assert b"secret" not in server.get("/openapi.json").body
        server.post("/v2/models/secret/infer", {"inputs": [row("private")]}, boss)
        for path, word in ("live", b"private"), ("model?name=secret", b"4321.0"):
            assert [word in server.post(f"/ui/api/{path}", None, key).body for key in (guest, boss)] == [False, True]
            assert server.post(f"/ui/api/{path}").status == 401
        assert server.post("/ui/api/live", None, guest).json["minute"]["failures"] == 1


def test_a_foreign_page_is_no_admin_of_a_server_without_keys(tasks):
    ask(tasks, "digits", row("private", name="pixels"))
    for origin, is_admin in (f"http://{tasks.addresses['http']}", True), ("http://rebound.example", False):
        live = tasks.post("/ui/api/live", None, {"Origin": origin}).json
        assert (live["is_admin"], live["failures"][0]["message"] is not None) == (is_admin, is_admin)


def test_among_many_models_those_that_fail_or_work_are_listed(tmp_path):
    write_files(tmp_path, {f"m{number:03}.onnx": b"junk" for number in range(MOST_LISTED + 50)} | {"z.onnx": adder(1)})
    with Server(tmp_path, "--model-control", "lazy") as server:
        assert [ask(server, name, row(1)).status for name in ("z", "m249", "m249")] == [200, 404, 404]
        live = server.post("/ui/api/live").json
        assert (len(live["models"]), live["counts"]["all"]) == (MOST_LISTED, MOST_LISTED + 51)
        rows = [(each["state"], each["minute"]["successes"], each["minute"]["failures"]) for each in live["models"]]
        assert rows[-3:] == [("on demand", 0, 0), ("failed", 0, 2), ("ready", 1, 0)]
        assert [each["name"] for each in server.post("/ui/api/live?filter=M248").json["models"]] == ["m248"]


def test_a_model_that_waits_its_turn_says_so(tmp_path):
    slow = f"""
        import os, time
        class TritonPythonModel:
            def initialize(self, args):
                while not os.path.exists("{tmp_path}/go"):
                    time.sleep(0.01)
            def execute(self, requests):
                return []
    """
    config = 'backend: "python" input [{name: "x" data_type: TYPE_FP32 dims: [1]}]'
    config += ' output [{name: "y" data_type: TYPE_FP32 dims: [1]}]'
    files = {"a/1/model.py": slow, "a/config.pbtxt": config, "b.onnx": adder(1), "c.onnx": adder(1)}
    flags = ["--allow-python", "--model-control", "explicit", "--load-model", "a", "--load-model", "b"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def states():
        with suppress(ConnectionError), closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
            connection.request("POST", "/ui/api/live")
            return [model["state"] for model in read_reply(connection).json["models"]]

    def watch_the_start():
        try:
            return wait_for(lambda: states() == ["loading", "waiting", "not loaded"])
        finally:
            (tmp_path / "go").touch()

    ports = [f"--http-port={port}", "--grpc-port=0", "--metrics-port=0"]
    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(watch_the_start)
        with Server(write_files(tmp_path / "all", files), *flags, ports=ports):
            assert seen.result() and states() == ["ready", "ready", "not loaded"]
