"""A wrong request gets a refusal that names the tensor and the cause, and the next request works."""

import gzip
import json
import re

import grpc
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from tests.support.server import tensor

GOOD = {"inputs": [tensor([1, 2, 3], [1, 3], name="a"), tensor([1, 1, 1], [1, 3], name="b")]}
A, B = GOOD["inputs"]


def refused(server, model, body, cause, status=400, headers=()):
    reply = server.post(f"/v2/models/{model}/infer", body, headers)
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json")
    assert re.search(cause, reply.json["error"]), reply.json
    assert server.post("/v2/models/pair/infer", GOOD).json["outputs"][0]["data"] == [2, 3, 4]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("", "not valid JSON"),
        ('{"inputs": [', "not valid JSON.*line 1"),
        (b'{"id": "\xff"}', "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ([], "JSON object with a list of 'inputs'"),
        ({"inputs": [7]}, "each input must be a JSON object"),
        ({"inputs": [A]}, "missing input 'b'"),
        ({"inputs": [A, A]}, "'a' is given twice"),
        ({"inputs": [A, B | {"name": "c"}]}, "unknown input 'c'; model 'pair' has 'a', 'b'"),
        ({"inputs": [A, B | {"name": ["b"]}]}, "unknown input"),
        ({"inputs": [A, B | {"name": "\ud800"}]}, "unknown input"),
        ({"inputs": [A, B | {"datatype": "FP64"}]}, "'b' has datatype 'FP64', and the model takes FP32"),
        ({"inputs": [A, B | {"shape": [3]}]}, r"'b' has shape \[3\], and the model takes \[-1, 3\]"),
        ({"inputs": [A, B | {"shape": [-1, 3]}]}, "'b' has shape.*not a list"),
        ({"inputs": [A, B | {"shape": None}]}, "'b' has shape None"),
        ({"inputs": [A, B | {"shape": [5, 3]}]}, "'b' has a batch size of 5, and max_batch_size is 4"),
        ({"inputs": [A, B | {"data": [1, 2]}]}, r"'b' has 2 elements, and its shape \[1, 3\] needs 3"),
        ({"inputs": [A, B | {"data": None}]}, "'b' needs either 'data' or"),
        ({"inputs": [A, B | {"parameters": 1}]}, "parameters of 'b' must be a JSON object"),
        (GOOD | {"outputs": [{"name": "z"}]}, "unknown output 'z'"),
        (GOOD | {"outputs": "sum"}, "'outputs' must be a list"),
        (GOOD | {"outputs": [{"name": "sum", "parameters": {"classification": -1}}]}, "'sum' has classification -1"),
        (GOOD | {"outputs": [{"name": "sum", "parameters": {"binary_data": "no"}}]}, "'sum' has binary_data 'no'"),
        (GOOD | {"id": 5}, "id is 5, not a string"),
        (GOOD | {"id": "\ud800"}, "not a string of Unicode text"),
        ({"inputs": [A], "a\0b": " " * 5000}, "missing input 'b'"),
        ({"inputs": [A, B | {"shape": [3, 3], "data": [0] * 9}]}, r"batch size: 'a' has \[1\], 'b' has \[3\]"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_wrong_json_requests(server, body, cause):
    refused(server, "pair", body, cause)


@pytest.mark.parametrize("padding", [0, 3000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("datatype", "value"),
    [
        ("INT8", 300),
        ("UINT8", -1),
        ("INT32", 1.5),
        ("INT64", 2**63),
        ("INT64", -(2**63) - 1),
        ("UINT64", 2**64),
        ("UINT64", -1),
        ("INT32", True),
        ("FP32", 1e39),
        ("FP16", 70000),
        ("BF16", 3.4e38),
        ("FP32", "1.5"),
        ("FP32", None),
        ("FP32", True),
        ("FP32", {}),
        ("BOOL", 2),
        ("BYTES", 1),
    ],
)
def test_values_that_do_not_fit_are_never_changed_to_fit(server, datatype, value, padding):
    data = ["" if datatype == "BYTES" else 0] * padding + [value]
    refused(
        server, datatype, {"inputs": [tensor(data, datatype=datatype)]}, f"'x' has .* at index {padding}.*{datatype}"
    )


@pytest.mark.parametrize("shape", [[3001], [2**40, 2**40], [0, 2**62, 2**62], [1] * 33])
def test_shapes_that_the_data_cannot_have(server, shape):
    refused(server, "FP32", {"inputs": [tensor([0.5] * 3000, shape)]}, "input 'x' has")


@pytest.mark.parametrize(
    ("datatype", "size", "payload", "cause"),
    [
        ("FP32", 8, b"1234", "'x' has binary_data_size 8, and 4 bytes"),
        ("FP32", 4, b"1234", r"'x' has 4 bytes, and FP32 \[2\] needs 8"),
        ("FP32", -8, b"", "'x' has binary_data_size -8"),
        ("FP32", 8, b"123456789", "1 bytes that no input"),
        ("BYTES", 5, b"\x09\0\0\0a", "'x' ends inside its element 0"),
        ("BYTES", 5, b"\x01\0\0\0a", "'x' has 1 elements"),
        ("BYTES", 12, bytes(12), "'x' has more than the 2 elements"),
    ],
)
def test_wrong_binary_data(server, datatype, size, payload, cause):
    head = {"name": "x", "datatype": datatype, "shape": [2], "parameters": {"binary_data_size": size}}
    text = json.dumps({"inputs": [head]}).encode()
    refused(server, datatype, text + payload, cause, headers={"Inference-Header-Content-Length": len(text)})


@pytest.mark.parametrize(
    ("headers", "body", "status", "cause"),
    [
        ({"Inference-Header-Content-Length": "many"}, b"{}", 400, "not a number of bytes"),
        ({"Inference-Header-Content-Length": "99"}, b"{}", 400, "is 99, and the body has 2 bytes"),
        ({"Content-Encoding": "br"}, b"{}", 501, "'br' is not supported"),
        ({"Content-Encoding": "gzip"}, b"{}", 400, "not valid gzip"),
        ({"Content-Encoding": "gzip"}, gzip.compress(b"{}")[:-4], 400, "not one whole gzip stream"),
        ({"Content-Encoding": "gzip"}, gzip.compress(bytes(16_000_001)), 413, "limit of 16000000 bytes"),
        ({}, bytes(16_000_001), 413, "limit of 16000000 bytes"),
        ({}, [bytes(1_000_000)] * 17, 413, "limit of 16000000 bytes"),
    ],
    ids=range(8),
)
def test_wrong_headers_and_sizes(server, headers, body, status, cause):
    refused(server, "FP32", iter(body) if isinstance(body, list) else body, cause, status, headers)


@pytest.mark.parametrize("shape", [[True, 3], [1, 3.0], [1.0, 3], {"1": 3}, "13"], ids=str)
def test_a_shape_is_refused_even_after_an_equal_one_has_passed(server, shape):
    assert server.post("/v2/models/pair/infer", GOOD).status == 200
    refused(server, "pair", {"inputs": [A, B | {"shape": shape}]}, "'b' has shape.*not a list")


def test_unknown_and_broken_models(server):
    refused(server, "nothing", GOOD, "^Request for unknown model: 'nothing' is not found", 404)
    refused(server, "broken", GOOD, "^Request for unknown model: 'broken' is not ready: .*truncated", 404)
    assert server.metric("opweave_unrouted_requests_total", outcome="invalid") >= 2
    assert not [sample for sample in server.samples() if "nothing" in sample.labels.values()]


def x(datatype="INT8", shape=(2,), name="x", **contents):
    return {"name": name, "datatype": datatype, "shape": shape, **({"contents": contents} if contents else {})}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"inputs": [x(int_contents=[1, 300])]}, "'x' has 300 at index 1, which is no INT8"),
        ({"inputs": [x(int_contents=[1])]}, "'x' has 1 elements"),
        ({"inputs": [x(fp32_contents=[1, 2])]}, "'x' is INT8, so its values belong in int_contents"),
        ({"inputs": [x()], "raw_input_contents": [b"1"]}, "'x' has 1 bytes"),
        ({"inputs": [x()], "raw_input_contents": [b"12", b"12"]}, "2 raw_input_contents for 1 inputs"),
        (
            {"inputs": [x(int_contents=[1, 2])], "raw_input_contents": [b"12"]},
            "'x' has contents, which cannot be mixed",
        ),
        ({"inputs": [x("FP32")], "raw_input_contents": [b"12"]}, "'x' has datatype 'FP32'"),
        ({"inputs": [x(shape=[-2])], "raw_input_contents": [b"12"]}, "'x' has shape"),
        ({"inputs": [x(name="é" * 50_000)]}, "unknown input"),
        ({}, "missing input 'x'"),
    ],
)
def test_wrong_grpc_requests(server, fields, cause):
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        with pytest.raises(grpc.RpcError) as caught:
            infer(service_pb2.ModelInferRequest(model_name="INT8", **fields))
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert cause in caught.value.details()
        good = service_pb2.ModelInferRequest(model_name="INT8", inputs=[x()], raw_input_contents=[b"12"])
        assert infer(good).raw_output_contents == [b"12"]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"\xff\xff\xff", "INVALID_ARGUMENT"),
        (service_pb2.ModelInferRequest(model_name="nothing").SerializeToString(), "NOT_FOUND"),
        (bytes(16_000_001), "RESOURCE_EXHAUSTED"),
    ],
    ids=["not protobuf", "unknown model", "too large"],
)
def test_other_grpc_refusals(server, message, code):
    with grpc.insecure_channel(server.addresses["grpc"]) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(message)
    assert caught.value.code().name == code
