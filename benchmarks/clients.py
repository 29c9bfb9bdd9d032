"""Light clients that check every answer, for the load benchmarks. They only ever call a server of their own."""

import asyncio
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import grpc
import numpy as np
import orjson
from tritonclient.grpc import service_pb2

from tests.support.server import Server

INFER = "/inference.GRPCInferenceService/ModelInfer"
_STATUSES = {
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.DEADLINE_EXCEEDED: 0,
}


class Outcome(NamedTuple):
    status: int
    """As HTTP would say it, or 0 if the client gave up."""
    values: list[float] | None = None
    says_when_to_retry: bool = False


@contextmanager
def server_on_its_own_core(*arguments: object) -> Iterator[Server]:
    """The server gets the first core, and this process the second."""
    cores = sorted(os.sched_getaffinity(0))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    os.sched_setaffinity(0, cores[:1])
    try:
        with Server(*arguments) as server:
            os.sched_setaffinity(0, cores[1:2])
            yield server
    finally:
        os.sched_setaffinity(0, cores)


class HttpClient:
    def __init__(self, server: Server) -> None:
        self._address = server.addresses["http"].split(":")
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(self, method: str, path: str, body: bytes, patience: float) -> tuple[int, bytes, bytes]:
        reader, writer = link = self._idle.pop() if self._idle else await asyncio.open_connection(*self._address)
        writer.write(
            b"%s %s HTTP/1.1\r\ncontent-length: %d\r\n\r\n%s" % (method.encode(), path.encode(), len(body), body)
        )
        try:
            async with asyncio.timeout(patience):
                head = await reader.readuntil(b"\r\n\r\n")
                reply = await reader.readexactly(int(head.partition(b"content-length:")[2]))
        except TimeoutError:
            writer.close()
            return 0, b"", b""
        self._idle.append(link)
        return int(head[9:12]), head, reply

    async def infer(self, model: str, x: np.ndarray, patience: float) -> Outcome:
        request = {"inputs": [{"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.ravel()}]}
        body = orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)
        status, head, reply = await self.call("POST", f"/v2/models/{model}/infer", body, patience)
        values = orjson.loads(reply)["outputs"][0]["data"] if status == 200 else None
        return Outcome(status, values, b"retry-after" in head)


class GrpcClient:
    def __init__(self, server: Server) -> None:
        self._channel = grpc.aio.insecure_channel(server.addresses["grpc"], [("grpc.enable_http_proxy", 0)])
        self._call = self._channel.unary_unary(INFER, response_deserializer=service_pb2.ModelInferResponse.FromString)

    async def infer(self, model: str, x: np.ndarray, patience: float) -> Outcome:
        inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
        request = service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[x.tobytes()])
        try:
            reply = await self._call(request.SerializeToString(), timeout=patience)
        except grpc.aio.AioRpcError as error:
            hints = dict(iter(error.trailing_metadata()))
            return Outcome(_STATUSES.get(error.code(), error.code().value[0]), None, "grpc-retry-pushback-ms" in hints)
        return Outcome(200, np.frombuffer(reply.raw_output_contents[0], np.float32).tolist())
