"""The real server, in a process of its own, on loopback."""

import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

from tests.support.models import save_text

ROOT = Path(__file__).parents[2]
OPWEAVE = [sys.executable, "-m", "opweave_server"]
PLUGIN = ["--plugin", str(ROOT / "tests/support/plugin.py")]
FREE_PORTS = ["--http-port", "0", "--grpc-port", "0", "--metrics-port", "0"]
CLIENTS = {"http": tritonclient.http, "grpc": tritonclient.grpc}


def opweave(*arguments, status=0, env=(), cwd=None):
    """Runs a command to its end."""
    command = [*OPWEAVE, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | dict(env), cwd=cwd, timeout=120)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.01)
    return result


def unavailable(reason):
    """For a test that needs something from outside, which CI must have."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


class Server:
    def __init__(self, *arguments, command="serve", env=(), ports=FREE_PORTS, program=OPWEAVE):
        self._log = Path(tempfile.mkstemp(suffix=".log")[1])
        with self._log.open("w") as log:
            line = [*program, command, *map(str, arguments), *ports]
            self.process = subprocess.Popen(line, stdout=log, stderr=log, env=os.environ | dict(env))
        try:
            wait_for(lambda: "/metrics\n" in self.output or self.process.poll() is not None, 240)
            assert self.process.poll() is None, self.output
        except BaseException:
            self.process.kill()
            raise
        found = dict(re.findall(r"^(HTTP|gRPC|metrics) +(?:https?://)?([\d.]+:\d+)", self.output, re.MULTILINE))
        self.addresses = {name.lower(): address for name, address in found.items()}

    @property
    def output(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        output = self.output
        self._log.unlink()
        assert "Traceback" not in output, output

    def connection(self, port="http"):
        return http.client.HTTPConnection(self.addresses[port], timeout=60)

    def request(self, method, path, body=None, headers=(), port="http"):
        with closing(self.connection(port)) as connection:
            connection.request(method, path, json.dumps(body) if isinstance(body, dict | list) else body, dict(headers))
            return read_reply(connection)

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body=None, headers=()):
        return self.request("POST", path, body, headers)

    def client(self, transport, **options):
        return CLIENTS[transport].InferenceServerClient(self.addresses[transport], **options)

    def infer(self, transport, model, inputs, **options):
        """All outputs, by name, through tritonclient."""
        with self.client(transport) as client:
            return arrays_of(client.infer(model, infer_inputs(transport, inputs), **options))

    def statistics(self, model):
        return self.get(f"/v2/models/{model}/stats").json["model_stats"][0]

    def metric(self, name, **labels):
        """The sum of a metric's samples that have these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())

    def samples(self):
        text = self.request("GET", "/metrics", port="metrics").body.decode()
        return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def read_reply(connection):
    reply = connection.getresponse()
    body = reply.read()
    plain = reply.headers["content-type"] == "application/json" and not reply.headers["content-encoding"]
    document = json.loads(body) if plain and body else None
    return SimpleNamespace(status=reply.status, headers=reply.headers, body=body, json=document)


def infer_inputs(transport, inputs, **options):
    tensors = []
    for name, array in inputs.items():
        tensors.append(CLIENTS[transport].InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)))
        tensors[-1].set_data_from_numpy(array, **options)
    return tensors


def arrays_of(result):
    response = result.get_response()
    names = (
        [o["name"] for o in response["outputs"]] if isinstance(response, dict) else [o.name for o in response.outputs]
    )
    return {name: result.as_numpy(name) for name in names}


def tensor(data, shape=None, datatype="FP32", name="x"):
    return {"name": name, "datatype": datatype, "shape": [len(data)] if shape is None else shape, "data": data}


class Gate:
    """Holds the batches of a model that has `gate.node` in it. See `gate` in plugin.py."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        self.node = f'test.gate <folder = "{folder}">'

    def close(self):
        for name in "batches", "entered":
            (self.folder / name).unlink(missing_ok=True)
        (self.folder / "closed").touch()

    def wait_until_entered(self):
        wait_for((self.folder / "entered").exists)

    def open(self):
        (self.folder / "closed").unlink(missing_ok=True)

    @property
    def batches(self):
        """The first value of each row, for each batch since the gate was closed."""
        return list(map(json.loads, (self.folder / "batches").read_text().splitlines()))


def send(server, model, *inputs, **more):
    """Sends a JSON request without waiting. `read_reply` takes the connection that it returns."""
    connection = server.connection()
    connection.request("POST", f"/v2/models/{model}/infer", json.dumps({"inputs": inputs, **more}))
    return connection


def write_files(root, files):
    """Each value is a file's text or bytes. For a model file, it is the graph's text."""
    for name, content in files.items():
        file = root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str) and file.suffix in (".onnx", ".onnxtxt"):
            save_text(file, content)
        else:
            file.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return root


def adder(addend):
    return f"g (float[n, 1] x) => (float[n, 1] y) <float k = {{{addend}}}> {{ y = Add(x, k) }}"


def row(*values, name="x"):
    return tensor(list(values), [1, len(values)], name=name)


def data(reply, index=0):
    assert reply.status == 200, reply.body
    return reply.json["outputs"][index]["data"]


def ask(server, model, *inputs, **parameters):
    return server.post(f"/v2/models/{model}/infer", {"inputs": inputs, "parameters": parameters})


def index(server):
    """The state and reason of each model and version."""
    rows = server.post("/v2/repository/index").json
    return {(row["name"], row.get("version")): (row.get("state"), row.get("reason")) for row in rows}


def streamed(server, requests):
    """Sends (model, inputs, options) on one gRPC stream. Gives each reply's result, or its error."""
    replies = []
    with server.client("grpc") as client:
        client.start_stream(lambda result, error: replies.append(error or result))
        for model, inputs, options in requests:
            client.async_stream_infer(model, infer_inputs("grpc", inputs), **options)
        client.stop_stream()
    return replies


def parameters(**given):
    """Lines of a config.pbtxt."""
    return "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n' for key, value in given.items()
    )
