"""Inference requests in each encoding. Each is decoded, and its input is encoded again as the answer."""

import gzip
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
from google.protobuf.message import DecodeError

from fuzz.samples import Sample
from opweave.graph.types import Quantization
from opweave_server.protocol import grpc_codec, http_codec, json_text, v1_codec
from opweave_server.protocol.binary import write_binary
from opweave_server.protocol.datatypes import dtype_of
from opweave_server.protocol.errors import RequestError
from opweave_server.protocol.messages import message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.protocol.tf_serving import examples, tensors
from opweave_server.transport.http.compression import inflate

_DATATYPES = ("BOOL", "UINT8", "INT8", "INT64", "UINT64", "FP16", "BF16", "FP32", "FP64", "BYTES")
_Message = message_class("ModelInferRequest")
_Predict = message_class("PredictRequest", "tensorflow.serving")
Codec = Callable[[Request, Signature, bytes], object]


def echo_v2(request: Request, signature: Signature, content: bytes) -> object:
    """A NUL parts the JSON from the binary tensors, in place of the header."""
    text, parted, binary = content.partition(b"\0")
    http_codec.decode(request, signature, text + binary, len(text) if parted else None)
    return http_codec.encode(request, signature, request.inputs)


def echo_compressed(request: Request, signature: Signature, content: bytes) -> object:
    return echo_v2(request, signature, inflate(content, "gzip", 1 << 24))


def echo_v1(request: Request, signature: Signature, content: bytes) -> object:
    in_rows = v1_codec.decode(request, signature, content)
    return v1_codec.encode(request, request.inputs, in_rows)


def echo_grpc(request: Request, signature: Signature, content: bytes) -> object:
    try:
        message = grpc_codec.parse_by_outline(content) or grpc_codec.from_whole(_Message.FromString(content))
    except DecodeError:
        return None
    grpc_codec.decode(request, signature, message)
    return grpc_codec.encode(request, signature, request.inputs)


def echo_predict(request: Request, signature: Signature, content: bytes) -> object:
    try:
        message = _Predict.FromString(content)
    except DecodeError:
        return None
    tensors.read_inputs(request, signature, message.inputs)
    tensors.write_tensor(answer := type(message.inputs["x"])(), signature.inputs[0].datatype, request.inputs["x"])
    return answer.SerializeToString()


def echo_examples(request: Request, signature: Signature, content: bytes) -> object:
    examples.read_examples(request, signature, *examples.from_json(json_text.parse(content)))
    examples.want_scores(request, signature, ["x"])
    return repr(examples.classifications(request, request.inputs))


def _outcome(codec: Codec, signature: Signature, content: bytes) -> object:
    request = Request(len(content))
    try:
        return codec(request, signature, content), repr(request.parameters)
    except RequestError as error:
        return str(error)


def _consume(codec: Codec, signature: Signature, sound: bytes, content: bytes) -> None:
    """Decoding by a known layout, that of the sound request or its own, must agree with decoding in full."""
    with patch.object(http_codec, "cut_json", _no_cut), patch.object(grpc_codec, "cut_message", _no_cut):
        in_full = _outcome(codec, signature, content)
    _outcome(codec, signature, sound)
    assert _outcome(codec, signature, content) == _outcome(codec, signature, content) == in_full


def _no_cut(_: bytes) -> None:
    return None


def _bodies(datatype: str) -> Iterator[tuple[Codec, bytes]]:
    rows = {"BOOL": [[True, False]], "BYTES": [["a", ""]]}.get(datatype, [[1, 2]])
    head, raw = {"name": "x", "datatype": datatype, "shape": [1, 2]}, write_binary(np.array(rows, dtype_of(datatype)))
    wanted = {"classification": int(datatype not in ("BOOL", "BYTES")), "binary_data": False, "dequantize": True}
    options = {"id": "i", "parameters": {"priority": 1}, "outputs": [{"name": "x", "parameters": wanted}]}
    plain = json.dumps({"inputs": [head | {"data": rows[0]}]}).encode()
    yield from ((echo_v2, body) for body in (plain, plain + b" " * 4096, b"\0" + raw))
    yield echo_compressed, gzip.compress(plain, mtime=0)
    for padding in b"", b" " * 4096:
        yield echo_v2, json.dumps({"inputs": [head | {"data": rows}], **options}).encode() + padding
    yield (
        echo_v2,
        json.dumps({"inputs": [head | {"parameters": {"binary_data_size": len(raw)}}]}).encode() + b"\0" + raw,
    )
    for document in {"instances": [{"x": rows[0]}]}, {"inputs": rows, "signature_name": "serving_default"}:
        yield echo_v1, json.dumps(document).encode()
    outputs = [{"name": "x", "parameters": {"classification": {"int64_param": wanted["classification"]}}}]
    yield echo_grpc, _Message(inputs=[head], raw_input_contents=[raw], outputs=outputs, id="i").SerializeToString()
    yield (
        echo_examples,
        json.dumps({"examples": [{"x": rows[0]}, {}], "context": {"x": rows[0], "b": {"b64": ""}}}).encode(),
    )
    predict = _Predict()
    tensors.write_tensor(predict.inputs["x"], datatype, np.array(rows, dtype_of(datatype)))
    yield echo_predict, predict.SerializeToString()
    if datatype == "INT8":
        yield echo_grpc, _Message(inputs=[head | {"contents": {"int_contents": rows[0]}}]).SerializeToString()
        yield echo_v2, plain.replace(b"INT8", b"FP32")


def _requests(codecs: tuple[Codec, ...], _folder: Path) -> Iterator[Sample]:
    for datatype in _DATATYPES:
        quantization = Quantization.of(0.5, 3, np.int8) if datatype == "INT8" else None
        ports = [TensorInfo("x", datatype, None, quantization=quantization, labels=["a"])]
        signature = Signature("m", "1", ports, ports, Regions(allowed=True), batched=datatype.startswith("FP"))
        for codec, body in _bodies(datatype):
            if codec in codecs:
                yield Sample(f"{codec.__name__} {datatype}", body, partial(_consume, codec, signature, body))


TARGETS = {
    "v2": partial(_requests, (echo_v2, echo_compressed)),
    "v1": partial(_requests, (echo_v1,)),
    "tf-serving": partial(_requests, (echo_predict, echo_examples)),
    "grpc": partial(_requests, (echo_grpc,)),
}
