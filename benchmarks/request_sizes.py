"""How the time and memory of decoding a request and encoding its answer grow with its size.

python -m benchmarks.request_sizes
"""

import gzip
import json
import time
import timeit
import tracemalloc
from collections.abc import Iterator
from functools import partial

from fuzz.requests import Codec, echo_compressed, echo_grpc, echo_v1, echo_v2
from opweave_server.protocol.messages import message_class
from opweave_server.protocol.request import Request
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo
from tests.support.models import floats

FEW, MANY, WIDTH = 30_000, 300_000, 10


def requests(count: int) -> Iterator[tuple[str, Codec, str, bytes]]:
    x = floats(count // WIDTH, WIDTH)
    head = {"name": "x", "datatype": "FP32", "shape": list(x.shape)}

    def body(**fields: object) -> bytes:
        return json.dumps({"inputs": [head | fields]}).encode()

    yield "JSON, flat", echo_v2, "FP32", body(data=x.ravel().tolist())
    yield "JSON, nested", echo_v2, "FP32", body(data=x.tolist())
    yield "JSON, with NaN", echo_v2, "FP32", body(data=[*x.ravel().tolist()[1:], "NaN"])
    yield "JSON, text", echo_v2, "BYTES", body(datatype="BYTES", data=["word"] * count)
    yield "JSON, gzip", echo_compressed, "FP32", gzip.compress(body(data=x.ravel().tolist()))
    yield "binary", echo_v2, "FP32", body(parameters={"binary_data_size": x.nbytes}) + b"\0" + x.tobytes()
    yield "v1", echo_v1, "FP32", json.dumps({"instances": x.tolist()}).encode()
    message = message_class("ModelInferRequest")
    yield "gRPC, raw", echo_grpc, "FP32", message(inputs=[head], raw_input_contents=[x.tobytes()]).SerializeToString()
    typed = message(inputs=[head | {"contents": {"fp32_contents": x.ravel().tolist()}}])
    yield "gRPC, typed", echo_grpc, "FP32", typed.SerializeToString()


def cost(codec: Codec, datatype: str, body: bytes) -> tuple[float, int]:
    """CPU seconds, and the peak of what Python and NumPy allocate. The parsers' own buffers are not seen."""
    ports = [TensorInfo("x", datatype, None)]
    call = partial(codec, Request(len(body)), Signature("m", "1", ports, ports, Regions(allowed=False)), body)
    seconds = min(timeit.repeat(call, timer=time.process_time, number=1, repeat=7))
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def main() -> None:
    print(f"{f'{MANY} against {FEW} elements':32}{'time':>8}{'memory':>8}{'peak / body':>13}")
    for (name, *few), (_, *many) in zip(requests(FEW), requests(MANY), strict=True):
        (short, small), (long, large) = cost(*few), cost(*many)
        print(f"{name:32}{long / short:8.1f}{large / small:8.1f}{large / len(many[-1]):13.1f}")


if __name__ == "__main__":
    main()
