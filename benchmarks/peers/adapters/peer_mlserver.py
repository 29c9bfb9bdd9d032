"""MLServer: a custom runtime in the server's own process, with debug logs, metrics and gzip off."""

import asyncio

import common
import uvloop
from mlserver import MLModel, MLServer, ModelSettings, Settings
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Onnx(MLModel):
    async def load(self):
        self.runner = common.session()
        return True

    async def predict(self, payload):
        y = self.runner.run(None, {t.name: NumpyCodec.decode_input(t) for t in payload.inputs})[0]
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output(common.OUTPUT, y)])


async def main():
    settings = Settings(
        host=common.HOST,
        http_port=common.HTTP,
        grpc_port=common.GRPC,
        debug=False,
        parallel_workers=0,
        metrics_endpoint=None,
        gzip_enabled=False,
    )
    batching = {"max_batch_size": common.MAX_BATCH, "max_batch_time": 0.001} if common.BATCH else {}
    await MLServer(settings).start([ModelSettings(name=common.NAME, implementation=Onnx, **batching)])


if __name__ == "__main__":
    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    asyncio.run(main())
