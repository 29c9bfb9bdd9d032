"""`opweave tritonserver`, and the rest of what Triton's users call."""

import asyncio
import json
import os
import re
import secrets
import socket
import subprocess

import numpy as np
import pytest
import s3fs
import tritonclient.grpc.aio
import tritonclient.http.aio
from tritonclient.utils import InferenceServerException, shared_memory

from tests.support.certificates import self_signed
from tests.support.models import assert_same, parse
from tests.support.server import (
    CLIENTS,
    FREE_PORTS,
    ROOT,
    Server,
    adder,
    ask,
    data,
    index,
    infer_inputs,
    opweave,
    row,
    unavailable,
    wait_for,
    write_files,
)

LOOPBACK = [f"--{name}-{part}" for name in ("http", "grpc", "metrics") for part in ("address=127.0.0.1", "port=0")]
X = np.float32([[1], [2]])


def triton(*flags, **options):
    return Server(*flags, command="tritonserver", ports=LOOPBACK, **options)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m/1/model.onnx": adder(1)})


@pytest.fixture(scope="module")
def server(root):
    flags = "--strict-model-config=false --log-verbose 1 --allow-client-shm=1 --exit-on-error --allow-gpu-metrics=false"
    more = ["--backend-config=python,shm-default-byte-size=1", "--metrics-config", "summary_latencies=true"]
    with triton(f"--model-store={root}", *flags.split(), *more, f"--trace-config=triton,file={root}/.trace") as running:
        yield running


def test_flags_with_no_meaning_are_named(server):
    assert re.findall(r"WARNING (\S+) is ignored", server.output) == ["--allow-gpu-metrics", "--backend-config"]
    assert "DEBUG loaded m" in server.output


def test_a_broken_model_ends_the_server_or_keeps_it_unready(tmp_path):
    write_files(tmp_path, {"good/1/model.onnx": adder(1), "bad/1/model.onnx": b""})
    assert "is empty" in opweave("tritonserver", "--model-repository", tmp_path, *LOOPBACK, status=1).stderr
    for strict, status in ("true", 400), ("false", 200):
        with triton("--model-repo", tmp_path, "--exit-on-error=false", "--strict-readiness", strict) as server:
            assert server.get("/v2/health/ready").status == status and data(ask(server, "good", row(1))) == [2]
    assert (
        "not supported"
        in opweave("tritonserver", "--model-repository=.", "--http-restricted-api=a:b=c", status=2).stderr
    )


def test_a_failed_upload_leaves_the_server_ready(root):
    with triton("--model-repository", root, "--model-control-mode=explicit") as server, server.client("grpc") as client:
        with pytest.raises(InferenceServerException, match="is empty"):
            client.load_model("new", config="{}", files={"file:1/model.onnx": b""})
        assert client.is_server_ready()


def test_grpc_over_mutual_tls(root, tmp_path):
    certificate, key = self_signed(tmp_path / "server")
    flags = ["--grpc-server-cert", certificate, "--grpc-server-key", key, "--grpc-root-cert", certificate]
    with triton("--model-repository", root, "--grpc-use-ssl-mutual=true", *flags) as server:
        secure = {"ssl": True, "root_certificates": certificate}
        with server.client("grpc", **secure, private_key=key, certificate_chain=certificate) as client:
            assert client.is_server_ready()
        for options in secure, {}:
            with server.client("grpc", **options) as client, pytest.raises(InferenceServerException):
                client.is_server_ready()


def test_the_asyncio_clients(server):
    async def requests():
        for _ in range(3):
            yield {"model_name": "m", "inputs": infer_inputs("grpc", {"x": X})}

    async def main():
        results = []
        for name, module in ("http", tritonclient.http.aio), ("grpc", tritonclient.grpc.aio):
            async with module.InferenceServerClient(server.addresses[name]) as client:
                results += await asyncio.gather(*(client.infer("m", infer_inputs(name, {"x": X})) for _ in range(8)))
                if name == "grpc":
                    results += [result async for result, _ in client.stream_infer(requests())]
        return results

    assert [result.as_numpy("y").tolist() for result in asyncio.run(main())] == [[[2], [3]]] * 19


@pytest.fixture
def region():
    key = f"/opweave_test_{secrets.token_hex(4)}"
    handle = shared_memory.create_shared_memory_region("r", key, 64)
    yield key, handle
    shared_memory.destroy_shared_memory_region(handle)


def test_system_shared_memory(server, transport, region):
    (key, handle), module = region, CLIENTS[transport]
    shared_memory.set_shared_memory_region(handle, [X], offset=12)

    def infer(input_offset=4, output_size=8, name="r"):
        given, wanted = module.InferInput("x", [2, 1], "FP32"), module.InferRequestedOutput("y")
        given.set_shared_memory(name, 8, input_offset)
        wanted.set_shared_memory("r", output_size, 24)
        return client.infer("m", [given], outputs=[wanted])

    with server.client(transport) as client:
        client.unregister_system_shared_memory()
        client.unregister_cuda_shared_memory()
        client.register_system_shared_memory("r", key, 32, offset=8)
        assert key in str(client.get_system_shared_memory_status("r"))
        assert "shared_memory_byte_size" in str(infer().get_output("y"))
        assert_same(shared_memory.get_contents_as_numpy(handle, np.float32, [2, 1], offset=32).copy(), X + 1)
        for wrong, cause in [
            (lambda: infer(input_offset=28), "'x' has offset 28 .*outside the 32 bytes"),
            (lambda: infer(output_size=12), "'y' has offset 24 .*outside the 32 bytes"),
            (lambda: infer(output_size=4), "'y' has 8 bytes"),
            (lambda: infer(name="other"), "not registered"),
            (lambda: client.register_system_shared_memory("r", key, 8), "already registered"),
            (lambda: client.register_system_shared_memory("s", key, 64, offset=8), "reach past"),
            (lambda: client.register_system_shared_memory("s", "/opweave_test_absent", 8), "cannot open"),
        ]:
            with pytest.raises(InferenceServerException, match=cause) as caught:
                wrong()
            assert caught.value.status() in ("400", "StatusCode.INVALID_ARGUMENT", "StatusCode.ALREADY_EXISTS")
        client.unregister_system_shared_memory("r")
    assert server.get("/v2/systemsharedmemory/status").json == server.get("/v2/cudasharedmemory/status").json == []


def test_shared_memory_is_off_by_default(root, region):
    with triton("--model-repository", root) as server:
        reply = server.post("/v2/systemsharedmemory/region/r/register", {"key": region[0], "byte_size": 8})
    assert reply.status == 400 and "--allow-client-shm" in reply.json["error"]


def test_log_and_trace_settings(server, root, transport):
    (root / ".trace").write_text("")
    with server.client(transport) as client:
        client.update_log_settings({"log_format": "ISO8601", "log_verbose_level": 2})
        client.update_trace_settings("m", {"trace_level": ["TIMESTAMPS"], "trace_rate": "1", "trace_count": "2"})
        for n in range(3):
            client.infer("m", infer_inputs(transport, {"x": X}), request_id=str(n))
        assert "TIMESTAMPS" in str(client.get_trace_settings("m")) and "OFF" in str(client.get_trace_settings())
        client.update_trace_settings("m", {"trace_level": None})
        for change in (
            lambda: client.update_log_settings({"log_file": "f"}),
            lambda: client.update_trace_settings("", {"trace_file": "f"}),
        ):
            with pytest.raises(InferenceServerException, match="_file"):
                change()
    assert server.get("/v2/logging").json.items() >= {"log_format": "ISO8601", "log_verbose_level": 2}.items()
    assert server.get("/v2/models/m/trace/setting").json["trace_level"] == ["OFF"]
    traces = list(map(json.loads, (root / ".trace").read_text().splitlines()))
    assert [(trace["request_id"], len(trace["timestamps"])) for trace in traces] == [("0", 5), ("1", 5)]


def test_tritons_metrics_have_their_exact_names(server):
    ask(server, "m", row(1))
    text, stats = server.request("GET", "/metrics", port="metrics").body.decode(), server.statistics("m")
    stages = ["request", "queue", "compute_input", "compute_infer", "compute_output"]
    types = dict(re.findall(r"^# TYPE (nv_\S+) (\w+)$", text, re.MULTILINE))
    assert types == {
        **{f"nv_inference_{name}": "counter" for name in ("request_success", "request_failure", "count", "exec_count")},
        **{f"nv_inference_{stage}_duration_us": "counter" for stage in stages},
        **{f"nv_inference_{stage}_summary_us": "summary" for stage in stages},
        **dict.fromkeys(["nv_inference_pending_request_count", "nv_model_load_duration_secs"], "gauge"),
        **dict.fromkeys(["nv_cpu_utilization", "nv_cpu_memory_total_bytes", "nv_cpu_memory_used_bytes"], "gauge"),
    }
    values = dict(re.findall(r'^(nv_\w+)\{model="m",version="1"\} (\S+)$', text, re.MULTILINE))
    assert float(values["nv_inference_count"]) == stats["inference_count"]
    assert float(values["nv_inference_queue_duration_us"]) == pytest.approx(
        stats["inference_stats"]["queue"]["ns"] / 1e3, abs=1
    )


@pytest.fixture
def s3(tmp_path):
    """MinIO on loopback, and the environment that reaches it."""
    program = ROOT / ".tools/minio/bin/minio"
    if not program.exists():
        unavailable("MinIO is not installed; see `make tools`")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    user, password = "tester", secrets.token_hex(8)
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    settings |= {"MINIO_CALLHOME_ENABLE": "off", "HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    with subprocess.Popen(
        [program, "server", "--quiet", "--address", address, tmp_path / "data"], env=settings
    ) as minio:
        try:
            store = s3fs.S3FileSystem(
                key=user, secret=password, endpoint_url=f"http://{address}", skip_instance_cache=True
            )

            def make_bucket():
                try:
                    store.mkdir("bucket")
                except OSError:
                    return False
                return True

            wait_for(make_bucket)
            env = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_EC2_METADATA_DISABLED": "true"}
            yield store, address, env | {"AWS_ENDPOINT_URL": f"http://{address}"}
        finally:
            minio.kill()


def test_version_folders_with_leading_zeros(tmp_path):
    files = {f"m/{name}/model.onnx": adder(n) for n, name in enumerate(["1", "01", "00000123"])}
    root = write_files(tmp_path, files | {"m/config.pbtxt": "version_policy { all {} }"})
    with Server(root) as server:
        assert [data(ask(server, name, row(0))) for name in ("m", "m/versions/123", "m/versions/1")] == [[2], [2], [0]]
        assert re.search(r"m/01 is skipped: .*m/1 is the same version", server.output)
    with triton(f"--model-repository={root}") as server:
        assert server.get("/v2/models/m").json["versions"] == ["1"] and data(ask(server, "m", row(0))) == [0]
        assert "m/00000123 is skipped, as in Triton" in server.output


def test_a_completed_config_gives_one_value_a_row_as_a_column(tmp_path):
    """Triton's onnxruntime backend completes a tensor of shape [N] to `dims: [1] reshape { shape: [] }`."""
    root = write_files(tmp_path, {"m/1/model.onnx": "g (float[n] x) => (float[n] y) { y = Neg(x) }"})
    with triton(f"--model-repository={root}") as server:
        assert server.infer("grpc", "m", {"x": X})["y"].tolist() == [[-1], [-2]]
        output = server.get("/v2/models/m/config").json["output"][0]
        assert (output["dims"], output["reshape"]) == ([1], {"shape": []})


def test_an_empty_folder_in_s3_is_a_version(s3):
    store, _, env = s3
    entry = "data_type: TYPE_FP32 dims: [-1, 1]"
    tensors = f'input {{ name: "x" {entry} }} output {{ name: "y" {entry} }}'
    step = 'model_name: "m" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }'
    store.pipe("bucket/models/m/1/model.onnx", parse(adder(1)).SerializeToString())
    store.pipe("bucket/models/e/config.pbtxt", f"{tensors} ensemble_scheduling {{ step {{ {step} }} }}".encode())
    store.call_s3("put_object", Bucket="bucket", Key="models/e/3/")
    with Server("s3://bucket/models", "--model-control=poll", "--poll-seconds=0.1", env=env) as server:
        assert data(ask(server, "e/versions/3", row(0))) == [1]
        store.call_s3("put_object", Bucket="bucket", Key="models/e/2/")
        store.call_s3("delete_object", Bucket="bucket", Key="models/e/3/")
        wait_for(lambda: server.get("/v2/models/e").json["versions"] == ["2"])


def test_a_repository_in_s3(s3):
    store, address, env = s3
    store.pipe("bucket/models/m/1/model.onnx", parse(adder(1)).SerializeToString())
    store.pipe("bucket/models/m/config.pbtxt", b"max_batch_size: 3")
    polling = ["--model-control-mode=poll", "--repository-poll-secs=0.1"]
    with triton(f"--model-repository=s3://{address}/bucket/models", *polling, env=env) as server:
        assert data(ask(server, "m", row(0))) == [1] and server.get("/v2/models/m/config").json["max_batch_size"] == 3
        store.pipe("bucket/models/m/2/model.onnx", parse(adder(2)).SerializeToString())
        store.rm("bucket/models/m/1/model.onnx")
        wait_for(lambda: index(server).get(("m", "2")) == ("READY", None))
        assert data(ask(server, "m", row(0))) == [2]
    with Server("s3://bucket/models/m", env=env) as server:
        assert data(ask(server, "m", row(0))) == [2]
    failed = opweave("serve", "s3://bucket/nothing", *FREE_PORTS, status=1, env=env)
    assert "cannot read s3://bucket/nothing" in failed.stderr
