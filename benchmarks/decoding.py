"""The CPU time of decoding a small request: in full, and by a known layout. Run `python -m benchmarks.decoding`."""

import json
import time
import timeit
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np

from opweave_server.protocol import grpc_codec, http_codec
from opweave_server.protocol.messages import message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo

CALLS = 200


def main() -> None:
    tensors, kind = [TensorInfo("x", "FP32", (None, 64))], message_class("ModelInferRequest")
    signature = Signature("m", "1", tensors, tensors, Regions(allowed=False))
    x, head = np.random.default_rng(0).random(64, np.float32), {"name": "x", "datatype": "FP32", "shape": [1, 64]}
    text = json.dumps({"inputs": [head | {"data": x.tolist()}]}).encode()
    header = json.dumps({"inputs": [head | {"parameters": {"binary_data_size": x.nbytes}}]}).encode()
    binary, message = header + x.tobytes(), kind(inputs=[head], raw_input_contents=[x.tobytes()]).SerializeToString()

    named = {"id": "1", "outputs": [{"name": "x", "parameters": {"binary_data": False}}]}
    with_options = json.dumps(json.loads(text) | named).encode()

    def parsed() -> grpc_codec.InferMessage:
        return grpc_codec.parse_by_outline(message) or grpc_codec.from_whole(kind.FromString(message))

    ways = {
        "JSON": lambda: http_codec.decode(Request(0), signature, text, None),
        "JSON with an id and outputs": lambda: http_codec.decode(Request(0), signature, with_options, None),
        "binary": lambda: http_codec.decode(Request(0), signature, binary, len(header)),
        "gRPC": lambda: grpc_codec.decode(Request(0), signature, parsed()),
    }
    for name, decode in ways.items():
        microseconds = []
        for in_full in True, False:
            with ExitStack() as patches:
                for module, cutter in [(http_codec, "cut_json"), (grpc_codec, "cut_message")] * in_full:
                    patches.enter_context(patch.object(module, cutter, lambda _: None))
                microseconds.append(
                    min(timeit.repeat(decode, timer=time.thread_time, number=CALLS, repeat=200)) / CALLS * 1e6
                )
        print(f"{name:28}{microseconds[0]:5.1f} µs in full, {microseconds[1]:.1f} µs by its layout")


if __name__ == "__main__":
    main()
