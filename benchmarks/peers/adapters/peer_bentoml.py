"""BentoML with one worker; metrics and access logs off.

plain: a mounted ASGI route, the one way to get a raw body. batch: its adaptive batcher, which takes only JSON.
"""

import os
import sys
from pathlib import Path

import bentoml
import common
import numpy as np
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

state = {}


async def raw(request):
    return Response(common.answer(state["runner"], [await request.body()])[0])


@bentoml.service(workers=1, metrics={"enabled": False}, logging={"access": {"enabled": False}})
@bentoml.asgi_app(Starlette(routes=[] if common.BATCH else [Route(common.ROUTE, raw, methods=["POST"])]), path="/")
class Onnx:
    def __init__(self):
        state["runner"] = common.session()

    @bentoml.api(batchable=True, max_batch_size=common.MAX_BATCH, route=common.ROUTE if common.BATCH else "/unused")
    async def infer(self, inputs: list[dict]) -> list[dict]:
        feeds = [{"x": np.array(t["data"], np.float32).reshape(t["shape"])} for t in inputs]
        return [{"shape": y.shape, "data": y.ravel().tolist()} for y in common.run_batch(state["runner"], feeds)]


if __name__ == "__main__":
    os.environ["BENTOML_HOME"] = str(Path.cwd())
    os.execv(
        sys.executable,
        [
            sys.executable,
            "-m",
            "bentoml",
            "serve",
            "peer_bentoml:Onnx",
            "--do-not-track",
            "--host",
            common.HOST,
            "--port",
            str(common.HTTP),
        ],
    )
