"""What is read or written a piece at a time, so as not to hold the interpreter's lock, equals what is read whole."""

import base64

import numpy as np
import pytest
from tritonclient.grpc import service_pb2

from opweave_server.protocol.base64_text import decode_base64
from opweave_server.protocol.errors import BadRequest
from opweave_server.protocol.typed_contents import cut_contents, parsed_pieces

RNG = np.random.default_rng(0)
VALUES = {
    "int64_contents": (RNG.integers(-(2**62), 2**62, 50_000) >> RNG.integers(0, 62, 50_000)).tolist(),
    "bool_contents": [True, False, False] * 50_000,
    "fp32_contents": RNG.random(50_000, np.float32).tolist(),
    "fp64_contents": RNG.random(50_000).tolist(),
    "bytes_contents": [b"%d" % number for number in range(50_000)] + [bytes(100_000), b""],
}


@pytest.mark.parametrize("field", VALUES)
def test_typed_contents(field):
    inputs = [{"name": "empty"}, {"name": "x", "shape": [2, 3], "contents": {field: VALUES[field]}}]
    request = service_pb2.ModelInferRequest(model_name="m", id="7", inputs=inputs)
    rest, (empty, contents) = cut_contents(request.SerializeToString())
    request.inputs[1].ClearField("contents")
    assert service_pb2.ModelInferRequest.FromString(rest) == request and not empty
    pieces = [getattr(piece, field) for piece in parsed_pieces(contents)]
    assert [value for piece in pieces for value in piece] == VALUES[field]
    assert max(map(len, pieces)) < len(VALUES[field]) / 2
    with pytest.raises(BadRequest, match="not a valid ModelInferRequest"):
        list(parsed_pieces(contents[:-1]))


@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes, base64.urlsafe_b64encode])
@pytest.mark.parametrize("size", [3 << 18, (3 << 18) - 1, 2_000_000])
def test_base64(encode, size):
    content = RNG.bytes(size)
    for text in encode(content), "data:a/b;base64," + encode(content).decode().rstrip("=\n"):
        assert decode_base64(text, "it") == content


def test_base64_takes_no_padding_at_the_end_of_a_piece():
    with pytest.raises(BadRequest, match="padding before its end"):
        decode_base64(base64.b64encode(bytes((3 << 18) - 1)) + b"AAAA", "it")
