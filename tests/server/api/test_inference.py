"""Inference through unmodified tritonclient, and as plain JSON."""

import gzip
import json

import grpc
import ml_dtypes
import numpy as np
import pytest
import tritonclient.grpc
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from tests.support.models import assert_same, floats
from tests.support.server import CLIENTS, arrays_of, infer_inputs, tensor

NUMERIC = ["BOOL", "FP16", "FP32", "FP64", *(f"{s}INT{bits}" for s in ("", "U") for bits in (8, 16, 32, 64))]
PAIR = {"a": np.float32([[1, 5, 3], [9, 8, 9]]), "b": np.float32([[0.5, 0, 0.3], [0, 0, 0]])}


def extremes(datatype, count):
    """Random bit patterns, after the type's hardest values."""
    if datatype == "BYTES":
        return np.resize(np.array([b"", 'é\0"'.encode(), b"null"], object), count)
    dtype = np.dtype(ml_dtypes.bfloat16 if datatype == "BF16" else triton_to_np_dtype(datatype))
    bits = np.random.default_rng(0).integers(0, 2 if datatype == "BOOL" else 256, count * dtype.itemsize, np.uint8)
    values = bits.view(dtype)
    if dtype.kind in "iu":
        values[:2] = np.iinfo(dtype).min, np.iinfo(dtype).max
    elif dtype.kind != "b":
        with np.errstate(invalid="ignore"):
            values[~np.isfinite(values)] = 0
        values[:3] = ml_dtypes.finfo(dtype).max, ml_dtypes.finfo(dtype).smallest_subnormal, -0.0
    return values


def assert_identical(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    assert got.tolist() == want.tolist() if want.dtype == object else got.tobytes() == want.tobytes()


@pytest.mark.parametrize("shape", [(2, 3), (), (1, 0)], ids=["matrix", "scalar", "empty"])
@pytest.mark.parametrize("datatype", [*NUMERIC, "BYTES", "BF16"])
def test_every_datatype_as_binary(server, transport, datatype, shape):
    x = extremes(datatype, 6)[: int(np.prod(shape))].reshape(shape)
    given = CLIENTS[transport].InferInput("x", list(shape), datatype)
    given.set_data_from_numpy(x)
    with server.client(transport) as client:
        got = client.infer(datatype, [given]).as_numpy("y")
    if x.size:
        assert_identical(got, x)
    assert got.shape == shape


@pytest.mark.parametrize("count", [6, 3000], ids=["small", "large"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("datatype", [*NUMERIC, "BYTES", "BF16"])
def test_every_datatype_survives_json_exactly(server, datatype, nested, count):
    x = extremes(datatype, count).reshape(2, -1)
    plain = np.vectorize(bytes.decode, [object])(x) if datatype == "BYTES" else x
    plain = plain.astype(np.float32) if datatype == "BF16" else plain
    body = {"inputs": [tensor((plain if nested else plain.ravel()).tolist(), list(x.shape), datatype)]}
    (output,) = server.post(f"/v2/models/{datatype}/infer", body).json["outputs"]
    assert (output["name"], output["datatype"]) == ("y", datatype)
    assert_identical(np.array(output["data"], plain.dtype).reshape(output["shape"]), plain)


@pytest.mark.parametrize("datatype", NUMERIC)
def test_tritonclient_in_json(server, datatype):
    x = extremes(datatype, 6)
    wanted = [CLIENTS["http"].InferRequestedOutput("y", binary_data=False)]
    with server.client("http") as client:
        result = client.infer(datatype, infer_inputs("http", {"x": x}, binary_data=False), outputs=wanted)
    assert "data" in result.get_output("y")
    assert_same(result.as_numpy("y"), x, 0, 0)


@pytest.mark.parametrize(("data", "shape", "want"), [([2.5], [], [2.5]), (2.5, [], [2.5]), ([], [1, 0], [])])
def test_scalars_and_empty_tensors_in_json(server, data, shape, want):
    (output,) = server.post("/v2/models/FP32/infer", {"inputs": [tensor(data, shape)]}).json["outputs"]
    assert (output["shape"], output["data"]) == (shape, want)


@pytest.mark.parametrize("padding", [0, 3000], ids=["small", "large"])
@pytest.mark.parametrize("quote", ["", '"'])
@pytest.mark.parametrize("datatype", ["FP16", "FP32", "FP64"])
def test_nan_and_infinities(server, datatype, quote, padding):
    words = ["NaN", "Infinity", "-Infinity"]
    body = json.dumps({"inputs": [tensor([*words, *[0.5] * padding], datatype=datatype)]})
    for word in words:
        body = body.replace(f'"{word}"', f"{quote}{word}{quote}")
    reply = server.post(f"/v2/models/{datatype}/infer", body)
    assert reply.json["outputs"][0]["data"] == [*words, *[0.5] * padding]


def test_a_body_with_a_byte_order_mark(server):
    body = b"\xef\xbb\xbf" + json.dumps({"inputs": [tensor([1])]}, indent=1).replace("\n", "\r\n").encode()
    assert server.post("/v2/models/FP32/infer", body).json["outputs"][0]["data"] == [1]


def test_bytes_need_not_be_text_outside_onnxruntime(server, transport):
    x = np.array([b"\xff\x00", b""], object)
    assert server.infer(transport, "any_bytes", {"x": x})["y"].tolist() == [b"", b"\xff\x00"]
    with pytest.raises(InferenceServerException, match="'x' holds bytes that are not UTF-8"):
        server.infer(transport, "BYTES", {"x": x})


@pytest.mark.parametrize("datatype", [*(d for d in NUMERIC if d != "FP16"), "BYTES"])
def test_grpc_typed_contents(server, datatype):
    x = extremes(datatype, 4)
    narrow = datatype[-1] in "82" or datatype.endswith("16")
    field = datatype.lower().rstrip("0123456789") if "INT" in datatype and narrow else datatype.lower()
    given = {"name": "x", "datatype": datatype, "shape": [4], "contents": {f"{field}_contents": x.tolist()}}
    with grpc.insecure_channel(server.addresses["grpc"]) as channel:
        request = service_pb2.ModelInferRequest(model_name=datatype, inputs=[given])
        response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert_identical(tritonclient.grpc.InferResult(response).as_numpy("y"), x)


def test_ids_versions_and_requested_outputs(server, transport):
    wanted = [CLIENTS[transport].InferRequestedOutput("gap")]
    with server.client(transport) as client:
        result = client.infer("pair", infer_inputs(transport, PAIR), "3", wanted, request_id="ünique")
        response = result.get_response() if transport == "http" else result.get_response(as_json=True)
        assert (response["id"], response["model_name"], response["model_version"]) == ("ünique", "pair", "3")
        assert list(arrays_of(result)) == ["gap"]
        assert_same(result.as_numpy("gap"), PAIR["a"] - PAIR["b"])
        with pytest.raises(InferenceServerException, match="Request for unknown model: 'pair' version '2'"):
            client.infer("pair", infer_inputs(transport, PAIR), "2")
    assert_same(server.infer(transport, "pair", PAIR)["sum"], PAIR["a"] + PAIR["b"])


def test_json_and_binary_tensors_mix(server):
    http = CLIENTS["http"]
    inputs = infer_inputs("http", {"a": PAIR["a"]}, binary_data=False) + infer_inputs("http", {"b": PAIR["b"]})
    wanted = [http.InferRequestedOutput("sum", binary_data=False), http.InferRequestedOutput("gap")]
    with server.client("http") as client:
        result = client.infer("pair", inputs, outputs=wanted, query_params={"trace": "1"})
    assert "data" in result.get_output("sum") and "data" not in result.get_output("gap")
    assert_same(result.as_numpy("sum") - result.as_numpy("gap"), 2 * PAIR["b"])


def test_a_raw_request(server):
    reply = server.post("/v2/models/FP32/infer", floats(5).tobytes(), {"Inference-Header-Content-Length": "0"})
    length = int(reply.headers["Inference-Header-Content-Length"])
    assert json.loads(reply.body[:length])["outputs"][0]["shape"] == [5]
    assert (reply.body[length:], reply.headers["content-type"]) == (floats(5).tobytes(), "application/octet-stream")


@pytest.mark.parametrize("count", [4, 1_500_000])
@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compression_and_large_tensors(server, transport, algorithm, count):
    x = np.arange(count, dtype=np.float32)
    keys = ["request_compression_algorithm", "response_compression_algorithm"]
    for key in keys if transport == "http" else ["compression_algorithm"]:
        assert_identical(server.infer(transport, "FP32", {"x": x}, **{key: algorithm})["y"], x)


def test_a_gzip_body_may_have_several_members(server):
    body = json.dumps({"inputs": [tensor([1, 2])]}).encode()
    members = b"".join(map(gzip.compress, [body[:9], b"", body[9:], b""]))
    reply = server.post("/v2/models/FP32/infer", members, {"Content-Encoding": "gzip"})
    assert reply.json["outputs"][0]["data"] == [1, 2]


@pytest.mark.parametrize(
    ("accepted", "used"),
    [("gzip, deflate, br", "gzip"), ("gzip;q=0.2, deflate", "deflate"), ("gzip;q=0", None), ("br", None)],
)
def test_the_reply_encoding_is_negotiated(server, accepted, used):
    reply = server.post("/v2/models/FP32/infer", {"inputs": [tensor([1])]}, {"Accept-Encoding": accepted})
    assert (reply.status, reply.headers["content-encoding"]) == (200, used)


def test_classification(server, transport):
    def classes(model, inputs, output, count):
        wanted = [CLIENTS[transport].InferRequestedOutput(output, class_count=count)]
        return server.infer(transport, model, inputs, outputs=wanted)[output].tolist()

    assert classes("pair", PAIR, "sum", 9) == [
        [b"5.000000:1:b", b"3.300000:2", "1.500000:0:ä".encode()],
        ["9.000000:0:ä".encode(), b"9.000000:2", b"8.000000:1:b"],
    ]
    assert classes("INT8", {"x": np.int8([-128, 7, 127])}, "y", 3) == [b"127:2", b"7:1", b"-128:0"]
    assert classes("mein modell ü", {"x": np.float32([2])}, "y", 1) == [b"-2.000000:0"]


def test_quantised_tensors(server, transport):
    assert_same(server.infer(transport, "quantized", {"x": np.int8([[-1, -4]])})["y"], np.int8([[18, 6]]))
    assert_same(server.infer(transport, "quantized", {"x": np.float32([[1, -1e9]])})["y"], np.int8([[18, -128]]))


def test_quantisation_in_the_metadata_and_dequantised_outputs(server):
    assert server.get("/v2/models/quantized").json["inputs"][0]["parameters"] == {"scale": 0.5, "zero_point": -3}
    body = {"inputs": [tensor([1, -0.5], [1, 2])], "outputs": [{"name": "y", "parameters": {"dequantize": True}}]}
    (output,) = server.post("/v2/models/quantized/infer", body).json["outputs"]
    assert (output["datatype"], output["data"]) == ("FP32", [2, -1])
