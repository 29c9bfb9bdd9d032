"""KServe's Python model server with logs off. Its batcher is a Kubernetes sidecar, so it has no batch variant."""

import asyncio
import logging

import common
import grpc
import kserve
import uvicorn
import uvloop


class Onnx(kserve.Model):
    def load(self):
        self.runner, self.ready = common.session(), True

    async def predict(self, payload, headers=None, response_headers=None):
        y = self.runner.run(None, {t.name: t.as_numpy() for t in payload.inputs})[0]
        output = kserve.InferOutput(common.OUTPUT, list(y.shape), "FP32")
        binary = payload.from_grpc or payload.use_binary_outputs
        output.set_data_from_numpy(y, binary_data=binary)
        return kserve.InferResponse(
            payload.id or "1", self.name, [output], use_binary_outputs=binary, requested_outputs=payload.request_outputs
        )


def loopback_only():
    """KServe has no setting for the address and would listen on every interface."""
    config, add_port = uvicorn.Config.__init__, grpc.aio._server.Server.add_insecure_port
    uvicorn.Config.__init__ = lambda self, *a, **k: config(self, *a, **{**k, "host": common.HOST, "access_log": False})
    grpc.aio._server.Server.add_insecure_port = lambda self, _: add_port(self, f"{common.HOST}:{common.GRPC}")


if __name__ == "__main__":
    loopback_only()
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.set_event_loop(asyncio.new_event_loop())
    logging.disable(logging.INFO)
    model = Onnx(common.NAME)
    model.load()
    kserve.ModelServer(http_port=common.HTTP, grpc_port=common.GRPC, workers=1, enable_latency_logging=False).start(
        [model]
    )
