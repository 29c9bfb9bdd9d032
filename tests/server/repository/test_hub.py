"""hf:// addresses, against a stand-in hub on loopback and against one real model."""

import hashlib
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download

from tests.support import paddle_models, text_models
from tests.support.models import assert_same, parse
from tests.support.server import FREE_PORTS, Server, opweave, unavailable

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40, "release/2": "c" * 40}


class Hub(BaseHTTPRequestHandler):
    """A private repository, acme/adder, whose revisions add different numbers, and the server's `others`."""

    def do_GET(self):
        self.server.asked.append(self.path)
        url = re.fullmatch(
            r"/(?:api/models/(\w+/\w+)(?:/revision/([^?]+))?|(\w+/\w+)/resolve/([^/]+)/([^?]+)).*", self.path
        )
        if (
            not url
            or (url[1] or url[3]) not in ["acme/adder", *self.server.others]
            or self.headers["Authorization"] != "Bearer secret"
        ):
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        if statuses := self.server.failures.get(url[5]):
            return self.reply(statuses.pop(0), {"Retry-After": 0})
        revision = unquote(url[2] or url[4] or "main")
        commit = COMMITS.get(revision, revision)
        if commit not in self.server.files:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = self.server.others.get(url[1] or url[3]) or self.server.files[commit]
        if url[1]:
            listing = {"id": "acme/adder", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(listing).encode())
        if url[5] not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.reply(
            200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[url[5]]).hexdigest()}, files[url[5]]
        )

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as http:
        http.files, http.others, http.asked, http.failures = {}, {}, [], {}
        for addend, commit in enumerate(COMMITS.values(), 1):
            folder = tmp_path / commit
            folder.mkdir()
            model = parse("g (float[n, 300] x) => (y) { y = Add(x, w) }", w=np.full(300, addend, np.float32))
            onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="model.onnx_data")
            http.files[commit] = {f"onnx/{file.name}": file.read_bytes() for file in folder.iterdir()} | {
                "README.md": b""
            }
        threading.Thread(target=http.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{http.server_port}"
        http.env = {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), "HF_TOKEN": "secret"}
        http.env |= {"HF_HUB_CACHE": str(tmp_path / "cache/hub"), "HF_HUB_DISABLE_XET": "1"}
        yield http
        http.shutdown()


@pytest.mark.parametrize(("revision", "addend"), [("", 1), ("@refs/pr/1", 2), ("@release%2F2", 3), ("/.", 1)])
def test_tokens_revisions_external_data_and_a_restart_without_the_hub(hub, revision, addend):
    for _ in "online", "offline":
        with Server(f"hf://acme/adder{revision}/onnx/model.onnx", env=hub.env) as server:
            assert (server.infer("http", "adder", {"x": np.zeros((1, 300), np.float32)})["y"] == addend).all()
        hub.shutdown()
        hub.server_close()


def test_a_repository_alone_gives_its_model_also_without_the_hub(hub):
    files = hub.files[COMMITS["main"]]
    hub.files[COMMITS["main"]] = {name.removeprefix("onnx/"): content for name, content in files.items()}
    assert "Add" in opweave("inspect", "hf://acme/adder", env=hub.env).stdout
    assert "Add" in opweave("inspect", "hf://acme/adder", env=hub.env | {"HF_HUB_OFFLINE": "1"}).stdout
    hub.files[COMMITS["release/2"]] = {"net.tflite": b""}
    told = opweave("inspect", "hf://acme/adder@release%2F2", status=1, env=hub.env).stderr
    assert re.search("has none of onnx/model.onnx.*are:\n  hf://acme/adder@release%2F2/net.tflite\n$", told)


def text_repository(folder):
    text_models.unpack(folder.parent)
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_text_model_comes_with_all_its_modules(hub, tmp_path):
    hub.others["acme/sentences"] = text_repository(tmp_path / "models/modules")
    for env in hub.env, hub.env | {"HF_HUB_OFFLINE": "1"}:
        with Server("hf://acme/sentences", env=env) as server:
            reply = server.post("/v1/embeddings", {"model": "acme/sentences", "input": text_models.TEXTS})
        vectors = [item["embedding"] for item in reply.json["data"]]
        assert vectors == text_models.near(text_models.RECORDED["modules"]["vectors"])


@pytest.mark.parametrize(
    ("card", "config", "found"),
    [
        ("base_model: acme/source", {}, "cut at 24 tokens, mean pooling, not normalised"),
        ("", {"_name_or_path": "acme/source"}, "cut at 24 tokens, mean pooling, not normalised"),
        ("base_model: acme/gone", {}, "set the parameter text_pooling"),
        ("base_model: acme/source\nbase_model_relation: finetune", {}, "set the parameter text_pooling"),
        ("base_model: acme/source", {"num_hidden_layers": 2}, "set the parameter text_pooling"),
    ],
)
def test_a_conversion_takes_the_files_of_the_source_that_it_names(hub, tmp_path, card, config, found):
    source = hub.others["acme/source"] = text_repository(tmp_path / "models/mean")
    graph = """g (int64[n, t] input_ids) => (float[n, t, 16] last_hidden_state) {
        last_hidden_state = Gather(w, input_ids)
    }"""
    hub.others["acme/export"] = {
        "onnx/model.onnx": parse(graph, w=np.zeros((999, 16), np.float32)).SerializeToString(),
        "README.md": f"---\nlicense: mit\n{card}\n---\n".encode(),
        "config.json": json.dumps(json.loads(source["config.json"]) | config).encode(),
        "tokenizer.json": source["tokenizer.json"],
    }
    assert found in opweave("inspect", "hf://acme/export", env=hub.env).stdout
    assert not any(path.endswith("model.safetensors") for path in hub.asked)


def test_paddle_weights_come_along_and_nothing_is_asked_for_twice(hub, tmp_path):
    ops, weights = [paddle_models.op("elementwise_add", "X=x Y=w", "Out=y")], {"w": np.float32([5])}
    folder = paddle_models.save(tmp_path / "paddle", {"x": ("f4", [1])}, ops, ["y"], weights)
    for name, source in {"net.pdmodel": "__model__", "net.pdiparams": "w"}.items():
        hub.files[COMMITS["main"]][name] = (folder / source).read_bytes()
    for _ in range(2):
        assert "elementwise_add" in opweave("inspect", "hf://acme/adder/net.pdmodel", env=hub.env).stdout
    assert sum(path.endswith("tokenizer.json") for path in hub.asked) == 1
    assert all(path.startswith("/acme/adder/resolve/") for path in hub.asked)


@pytest.mark.parametrize(
    ("address", "env", "cause"),
    [
        ("acme/adder/onnx/", {}, "names no file.*are:\n  hf://acme/adder/onnx/model.onnx\n$"),
        ("acme/adder/model.onnx", {}, "does not exist.*are:\n  hf://acme/adder/onnx/model.onnx\n$"),
        ("acme/adder@v9/onnx/model.onnx", {}, "no revision 'v9'"),
        ("acme/adder/onnx/model.onnx", {"HF_TOKEN": "wrong"}, "if it is private, set HF_TOKEN"),
        ("acme/adder/onnx/model.onnx", {"HF_HUB_OFFLINE": "1"}, "not in the cache.*offline mode is enabled"),
        ("acme/adder@release/2/onnx/model.onnx", {}, "no revision 'release'.*%2F"),
        ("acme/adder@release%2F2/model.onnx", {}, "are:\n  hf://acme/adder@release%2F2/onnx/model.onnx\n$"),
        ("models/acme/adder/model.onnx", {}, "does not exist.*are:"),
        ("datasets/acme/adder/model.onnx", {}, "not of the form"),
        ("acme", {}, "not of the form"),
    ],
)
def test_mistakes_in_an_address(hub, address, env, cause):
    assert re.search(cause, opweave("serve", f"hf://{address}", *FREE_PORTS, status=1, env=hub.env | env).stderr)


def test_a_refusal_by_the_hub_is_named(hub):
    hub.failures["onnx/model.onnx"] = [403]
    assert "403 Forbidden" in opweave("inspect", "hf://acme/adder/onnx/model.onnx", status=1, env=hub.env).stderr


def test_a_rate_limit_is_waited_out_and_a_lost_tokenizer_is_logged(hub):
    hub.failures = {"onnx/model.onnx": [429, 429], "tokenizer.json": [403]}
    with Server("hf://acme/adder/onnx/model.onnx", env=hub.env) as server:
        assert server.output.count("HTTP Error 429") == 1
        assert re.search("WARNING only tensors will be served.*403 Forbidden", server.output)


def test_listing_a_silent_hub_times_out(hub):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = hub.env | {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "1"}
        assert "timed out" in opweave("inspect", "hf://acme/adder/onnx/", status=1, env=env).stderr


def test_minilm_gives_onnxruntimes_answers_to_32_clients(transport):
    try:
        file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        unavailable(f"the model cannot be downloaded: {error}")
    reference, rng = ort.InferenceSession(file), np.random.default_rng(0)

    def sentence(length):
        ids = np.int64([[101, *rng.integers(1000, 30000, length - 2), 102]])
        return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}

    sentences = [sentence(length) for length in rng.integers(3, 40, 96)]
    sentences[5]["attention_mask"][:] = 0
    sentences[6]["attention_mask"][:, -1] = 0
    with Server("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx") as server, ThreadPoolExecutor(32) as pool:
        assert "padded along 'attention_mask' and packed" in server.output
        answers = list(pool.map(lambda inputs: server.infer(transport, "all-MiniLM-L6-v2", inputs), sentences))
    for inputs, answer in zip(sentences, answers, strict=True):
        assert_same(answer["last_hidden_state"], reference.run(None, inputs)[0], rtol=1e-4, atol=2e-5)
