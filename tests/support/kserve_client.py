"""Calls the model `m` through the KServe SDK, and prints what it saw.

It runs in an environment of its own, because the SDK and tritonclient cannot be imported together.
"""

import asyncio
import json
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(binary, name="x"):
    given = InferInput(name, [2, 1], "FP32")
    given.set_data_from_numpy(np.float32([[1], [2]]), binary_data=binary)
    return InferRequest("m", [given])


async def main(url, grpc_address):
    v1, v2 = (InferenceRESTClient(RESTConfig(protocol=protocol)) for protocol in ("v1", "v2"))
    rpc = InferenceGRPCClient(grpc_address)
    health = [await v1.is_server_live(url), await v1.is_model_ready(url, "m")]
    health += [await v2.is_server_live(url), await v2.is_server_ready(url), await v2.is_model_ready(url, "m")]
    health += [await rpc.is_server_live(), await rpc.is_server_ready(), await rpc.is_model_ready("m")]
    responses = {
        "json": await v2.infer(url, request(False), "m"),
        "binary": await v2.infer(url, request(True), "m"),
        "grpc contents": await rpc.infer(request(False)),
        "grpc raw": await rpc.infer(request(True)),
    }
    seen = {key: response.outputs[0].as_numpy().tolist() for key, response in responses.items()}
    seen |= {"health": health, "v1": (await v1.infer(url, {"instances": [[1], [2]]}, "m"))["predictions"]}
    try:
        await v2.infer(url, request(False, "z"), "m")
    except httpx.HTTPStatusError as error:
        seen["error"] = str(error)
    print(json.dumps(seen))


asyncio.run(main(f"http://{sys.argv[1]}", sys.argv[2]))
