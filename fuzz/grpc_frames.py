"""The native gRPC transport: the cutting of messages, and a whole connection on a client's bytes."""

import asyncio
import gzip
from collections.abc import Iterator
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np

from fuzz.samples import Sample
from opweave_server.api.table import RPCS
from opweave_server.protocol.errors import RequestError, TooLarge
from opweave_server.protocol.memory import MemoryAccount
from opweave_server.protocol.shared_memory import Regions
from opweave_server.protocol.signature import Signature, TensorInfo
from opweave_server.transport.access import Access
from opweave_server.transport.grpc.native.connection import GrpcConnection
from opweave_server.transport.grpc.native.framing import Malformed, MessageReader
from opweave_server.transport.grpc.settings import GrpcSettings
from opweave_server.transport.grpc.site import GrpcSite
from opweave_server.transport.timeouts import Timeouts
from tests.support import frames
from tests.support.frames import call, data_frames, frame, headers, message

_LIMIT, _LONG_LIMIT = 100, 3000
_TENSORS = [TensorInfo("x", "FP32", None)]
_SIGNATURE = Signature("m", "1", _TENSORS, _TENSORS, Regions(allowed=False))
_SERVED = {"ModelInfer", "ModelStreamInfer", "ServerLive", "Watch", "ServerReflectionInfo"}


def _pieces(content: bytes) -> Iterator[bytes]:
    random, at = Random(content), 0
    while at < len(content):
        yield content[at : (at := at + random.choice([1, 2, 5, 9, 40, 600, 1000]))]


def _plainly_cut(content: bytes) -> Iterator[object]:
    while len(content) >= 5:
        end = 5 + int.from_bytes(content[1:5])
        if content[0] > 1:
            yield Malformed
            return
        if end - 5 > _LONG_LIMIT:
            yield TooLarge
        elif end <= len(content):
            yield content[5:end], bool(content[0])
        content = content[end:]


def _cut(content: bytes) -> Iterator[object]:
    reader = MessageReader(_LONG_LIMIT, "gzip")
    for piece in _pieces(content):
        reader.feed(piece)
        while True:
            try:
                if not (taken := reader.take()):
                    break
                yield taken
            except TooLarge:
                yield TooLarge
            except Malformed:
                yield Malformed
                return


def _compare_cuts(content: bytes) -> None:
    assert list(_cut(content)) == list(_plainly_cut(content))


def _echo(request) -> None:
    try:
        request.decode(_SIGNATURE)
        request.send(request.encode(_SIGNATURE, request.inputs))
    except RequestError as error:
        request.refuse(error)


async def _connect(content: bytes) -> None:
    """No fault of ours may come up, and all memory must be given back."""
    loop, problems, memory = asyncio.get_running_loop(), [], MemoryAccount(1 << 20)
    loop.set_exception_handler(lambda _, context: problems.append(context))

    def count(error: RequestError) -> RequestError:
        problems.extend([error] * (error.outcome == "error"))
        return error

    repository = SimpleNamespace(tracer=SimpleNamespace(wants_all=True))
    service = SimpleNamespace(repository=repository, memory=memory, max_request_bytes=_LIMIT, count=count, submit=_echo)
    site = GrpcSite(Mock(**vars(service), ready=True), [rpc for rpc in RPCS if rpc.method in _SERVED], Access())
    connection = GrpcConnection(site, Timeouts(60, None), GrpcSettings(), set())
    connection.connection_made(Mock(asyncio.Transport, is_closing=lambda: False))
    for piece in frames.PREFACE + frame(frames.SETTINGS), *_pieces(content):
        connection.data_received(piece)
        await asyncio.sleep(0)
    connection.go_away()
    for _ in range(5):
        await asyncio.sleep(0)
    connection.connection_lost(None)
    ends = await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
    await loop.shutdown_default_executor()
    problems += [end for end in ends if isinstance(end, Exception)]
    assert not problems and memory.held == 0, (problems, memory.held)


def _messages(_folder: Path) -> Iterator[Sample]:
    for sizes in (0, 0, 3), (_LONG_LIMIT, 1, _LONG_LIMIT + 1, 7), (300, 0, 60, 2), (900, 2000, 700):
        content = b"".join(message(Random(size).randbytes(size), size % 2) for size in sizes)
        yield Sample(str(sizes), content, _compare_cuts)


def _connections(_folder: Path) -> Iterator[Sample]:
    request = frames.infer_request("m", x=np.ones(2, np.float32))
    zipped = message(gzip.compress(request, mtime=0), 1)
    others = frame(frames.PING, 0, bytes(8)) + frame(frames.WINDOW_UPDATE, 0, (9).to_bytes(4))
    samples = {
        "unary": call(1, request) + others + call(3, b"", frames.LIVE, {"grpc-timeout": "5S"}) + call(5, bytes(200)),
        "gzip": headers(1, changes={"grpc-encoding": "gzip"}) + data_frames(1, zipped, 7),
        "stream": headers(1, frames.STREAM)
        + data_frames(1, message(request) + message(bytes(120)) + message(b"\xff"), 30),
        "reset": headers(1, frames.STREAM)
        + data_frames(1, message(request) * 2, end=False)
        + frame(frames.RESET, 1, bytes(4)),
        "watch": call(1, b"", "/grpc.health.v1.Health/Watch") + frame(frames.GOAWAY, 0, bytes(8)),
        "reflection": call(1, b"\x3a\0", "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"),
    }
    for name, content in samples.items():
        yield Sample(name, content, lambda content: asyncio.run(_connect(content)))


TARGETS = {"grpc-messages": _messages, "grpc-connection": _connections}
