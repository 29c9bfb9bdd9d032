"""LitServe: one API process and one worker, raw bytes between them."""

from typing import Annotated

import common
import litserve
from fastapi import Depends, Request, Response


class Raw:
    """LitServe formats every request for a debug log, which is slow for bare bytes."""

    def __init__(self, body):
        self.body = body


async def read(request: Request):
    return Raw(await request.body())


class Onnx(litserve.LitAPI):
    def setup(self, device):
        self.runner = common.session()

    def decode_request(self, request: Annotated[Raw, Depends(read)]):
        return request.body

    def batch(self, inputs):
        return inputs

    def predict(self, x):
        return common.answer(self.runner, x) if common.BATCH else common.answer(self.runner, [x])[0]

    def encode_response(self, output):
        return Response(output)


if __name__ == "__main__":
    batching = {"max_batch_size": common.MAX_BATCH, "batch_timeout": 0.001} if common.BATCH else {}
    server = litserve.LitServer(Onnx(api_path=common.ROUTE, **batching), accelerator="cpu", devices=1, timeout=False)
    server.run(host=common.HOST, port=common.HTTP, log_level="error", access_log=False, generate_client_file=False)
