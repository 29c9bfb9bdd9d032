"""Health, metadata, config, statistics, metrics and the self-descriptions."""

import re
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from tritonclient.grpc import model_config_pb2, service_pb2
from tritonclient.utils import InferenceServerException

from opweave_server.protocol.messages import POOL
from tests.support.server import ROOT, tensor


def as_json(transport):
    return {"as_json": True} if transport == "grpc" else {}


def test_health(server, transport):
    with server.client(transport) as client:
        assert client.is_server_live() and client.is_server_ready()
        assert client.is_model_ready("pair") and client.is_model_ready("pair", "3")
        assert not any(client.is_model_ready(*model) for model in [("broken",), ("nothing",), ("pair", "2")])


def test_a_broken_model_is_reported_with_its_reason(server, transport):
    assert re.search(r"^broken +- +not ready +.*broken\.onnx is truncated", server.output, re.MULTILINE)
    reply = server.get("/v2/models/broken/ready")
    assert (reply.status, reply.json["ready"]) == (400, False) and "truncated" in reply.json["error"]
    with server.client(transport) as client:
        index = client.get_model_repository_index(**as_json(transport))
    (row,) = [row for row in (index["models"] if transport == "grpc" else index) if row["name"] == "broken"]
    assert row["state"] == "UNAVAILABLE" and "truncated" in row["reason"]


def test_metadata_and_config(server, transport):
    with server.client(transport) as client:
        assert "statistics" in client.get_server_metadata(**as_json(transport))["extensions"]
        metadata = client.get_model_metadata("digits", **as_json(transport))
        config = client.get_model_config("digits", "1", **as_json(transport))
        with pytest.raises(InferenceServerException, match="Request for unknown model") as caught:
            client.get_model_metadata("nothing")
    assert caught.value.status() in ("404", "StatusCode.NOT_FOUND")
    assert (metadata["name"], metadata["versions"], metadata["platform"]) == ("digits", ["1"], "onnxruntime_onnx")
    tensors = [(t["name"], t["datatype"], [*map(int, t["shape"])]) for t in metadata["inputs"] + metadata["outputs"]]
    assert tensors == [("pixels", "FP32", [-1, 64]), ("digit", "INT64", [-1]), ("probabilities", "FP32", [-1, 10])]
    config = config.get("config", config)
    assert (config["max_batch_size"], config["input"][0]["data_type"]) == (32, "TYPE_FP32")
    assert "dynamic_batching" in config and "sequence_batching" not in config


def test_the_json_config_has_numbers_and_defaults(server):
    config = server.get("/v2/models/spots/config").json
    assert (config["max_batch_size"], config["input"][0]["dims"], config["input"][0]["optional"]) == (
        0,
        [-1, -1],
        False,
    )
    assert "dynamic_batching" not in config


def test_statistics_and_metrics_count_every_request(server, transport):
    def outcomes():
        return [server.metric("opweave_requests_total", model="digits", outcome=o) for o in ("success", "invalid")]

    before, counted = server.statistics("digits"), outcomes()
    server.infer(transport, "digits", {"pixels": np.zeros((3, 64), np.float32)})
    server.post("/v2/models/digits/infer", {"inputs": [tensor([1])]})
    after = server.statistics("digits")
    assert [after[key] - before[key] for key in ("inference_count", "execution_count")] == [3, 1]
    for key in "success", "fail", "queue", "compute_input", "compute_infer", "compute_output":
        now, then = after["inference_stats"][key], before["inference_stats"][key]
        assert now["count"] == then["count"] + 1 and now["ns"] > then["ns"]
    assert after["last_inference"] > 1.7e12 and 3 in [batch["batch_size"] for batch in after["batch_stats"]]
    assert np.subtract(outcomes(), counted).tolist() == [1, 1]
    with server.client(transport) as client:
        (seen,) = client.get_inference_statistics("digits", **as_json(transport))["model_stats"]
        assert int(seen["inference_count"]) == after["inference_count"]
        assert len(client.get_inference_statistics(**as_json(transport))["model_stats"]) > 14

    successes, labels = after["inference_stats"]["success"]["count"], {"model": "digits", "version": "1"}
    assert server.metric("opweave_request_duration_seconds_bucket", **labels, le="60.0") == successes
    for stage in "decode", "queue", "compute", "encode":
        assert server.metric("opweave_stage_duration_seconds_count", **labels, stage=stage) == successes
    assert server.metric("opweave_batch_size_sum", **labels) == after["inference_count"]
    assert min(float(s.labels["le"]) for s in server.samples() if "seconds_bucket" in s.name) == 50e-6


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [("GET", "/v3", 404), ("GET", "/v2/models/pair/infer", 405), ("GET", "/v2/models/nothing/stats", 400)],
)
def test_other_errors_are_in_the_protocols_form(server, method, path, status):
    reply = server.request(method, path)
    assert (reply.status, list(reply.json)) == (status, ["error"])


def test_the_api_docs_need_no_other_host(server):
    page = server.get("/docs").body.decode()
    assert "://" not in page
    links = re.findall(r'(?:src|href)="([^"]+)"', page)
    assert len(links) >= 2 and all(server.get(f"/{link}").status == 200 for link in links)
    assert "requestBody" in server.get("/openapi.json").json["paths"]["/v2/models/{name}/infer"]["post"]


def test_grpc_health_and_reflection(server):
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
        reflect = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo
        (listing,) = reflect(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))
        names = [service.name for service in listing.list_services_response.service]
        assert {"inference.GRPCInferenceService", "grpc.health.v1.Health"} <= set(names)
        for name in names:
            (reply,) = reflect(iter([reflection_pb2.ServerReflectionRequest(file_containing_symbol=name)]))
            file = FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0])
            assert name in [f"{file.package}.{service.name}" for service in file.service]


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_both_versions_of_reflection(server, version):
    """Their messages are the same on the wire."""
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="inference.GRPCInferenceService.ModelInfer")
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        call = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
        (reply,) = map(reflection_pb2.ServerReflectionResponse.FromString, call(iter([request.SerializeToString()])))
    assert (
        FileDescriptorProto.FromString(reply.file_descriptor_response.file_descriptor_proto[0]).package == "inference"
    )


@pytest.mark.parametrize(
    "path", ["/", "/v2/health/ready", "/v2/models/pair", "/v1/models/pair", "/v2/models/no", "/ui"]
)
def test_head_is_answered_like_get(server, path):
    get, head = server.get(path), server.request("HEAD", path)
    assert (head.status, head.headers.items(), head.body) == (get.status, get.headers.items(), b"")


def described(message):
    """Everything about a message, and those nested in it, that shows on the wire or in its text form."""

    def field(f):
        named = f.message_type or f.enum_type
        return (
            f.number,
            f.type,
            f.is_repeated,
            named and named.full_name,
            f.containing_oneof and f.containing_oneof.name,
        )

    parts = {f"{message.full_name}.{f.name}": field(f) for f in message.fields}
    parts |= {f"{enum.full_name}.{value.name}": value.number for enum in message.enum_types for value in enum.values}
    for nested in message.nested_types:
        parts |= described(nested)
    return parts


@pytest.mark.parametrize("module", [service_pb2, model_config_pb2])
def test_our_proto_matches_tritonclients_field_by_field(module):
    for theirs in module.DESCRIPTOR.message_types_by_name.values():
        ours = described(POOL.FindMessageTypeByName(theirs.full_name))
        # The open specification has this field, and Triton does not.
        ours = {name: part for name, part in ours.items() if "MetadataResponse.propert" not in name.replace(".P", ".p")}
        assert ours == described(theirs)
    for theirs in module.DESCRIPTOR.enum_types_by_name.values():
        ours = POOL.FindEnumTypeByName(theirs.full_name)
        assert {v.name: v.number for v in ours.values} == {v.name: v.number for v in theirs.values}
    for theirs in module.DESCRIPTOR.services_by_name.values():
        methods = [
            {m.name: (m.input_type.name, m.output_type.name, m.client_streaming, m.server_streaming) for m in s.methods}
            for s in (POOL.FindServiceByName(theirs.full_name), theirs)
        ]
        assert methods[0] == methods[1]


@pytest.mark.parametrize(
    ("source", "compiled"),
    [
        (
            "inference.proto health.proto reflection_v1alpha.proto tf_serving.proto",
            "server/opweave_server/protocol/inference.desc",
        ),
        ("saved_model.proto", "ops/opweave/formats/savedmodel/saved_model.desc"),
        ("example.proto", "ops/opweave/kernels/strings/example.desc"),
        ("onnx_subset.proto", "ops/opweave/graph/onnx_subset.desc"),
    ],
)
def test_the_descriptor_sets_are_up_to_date(tmp_path, source, compiled):
    arguments = ["-Iproto", "--include_imports", f"--descriptor_set_out={tmp_path / 'fresh'}", *source.split()]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *arguments], cwd=ROOT, check=True)
    assert (tmp_path / "fresh").read_bytes() == (ROOT / compiled).read_bytes(), "run `make proto`"
