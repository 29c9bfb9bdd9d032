"""HTTP/2 frames and gRPC messages, written from their specifications, for what no real client would send."""

import socket
import struct
from itertools import takewhile
from types import SimpleNamespace

import hpack
import numpy as np
from tritonclient.grpc import service_pb2

DATA, HEADERS, PRIORITY, RESET, SETTINGS, _, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = range(10)
END_STREAM, ACK, END_HEADERS = 1, 1, 4
NO_ERROR, CANCEL, ENHANCE_YOUR_CALM = 0, 8, 11
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
INFER, STREAM, LIVE = (
    f"/inference.GRPCInferenceService/{name}" for name in ("ModelInfer", "ModelStreamInfer", "ServerLive")
)


def frame(kind, stream=0, payload=b"", flags=0):
    return len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + payload


def headers(stream, path=INFER, changes=(), flags=END_HEADERS):
    fields = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    fields |= {"content-type": "application/grpc", "te": "trailers", **dict(changes)}
    # Fields that are never indexed leave the table alone, so blocks may be sent in any order.
    return frame(HEADERS, stream, hpack.Encoder().encode([(*field, True) for field in fields.items()]), flags)


def message(data, flag=0):
    return struct.pack(">BI", flag, len(data)) + data


def data_frames(stream, data, size=16384, end=True):
    frames = [frame(DATA, stream, data[at : at + size]) for at in range(0, len(data), size)]
    return b"".join(frames) + frame(DATA, stream, flags=END_STREAM) * end


def call(stream, request, path=INFER, changes=()):
    return headers(stream, path, changes) + data_frames(stream, message(request))


def infer_request(model, **inputs):
    kinds = {"float32": "FP32", "int64": "INT64"}
    tensors = [{"name": name, "datatype": kinds[x.dtype.name], "shape": x.shape} for name, x in inputs.items()]
    raw = [x.tobytes() for x in inputs.values()]
    return service_pb2.ModelInferRequest(model_name=model, inputs=tensors, raw_input_contents=raw).SerializeToString()


def first_output(reply):
    return np.frombuffer(service_pb2.ModelInferResponse.FromString(reply).raw_output_contents[0], np.float32).tolist()


class Peer:
    """A bare HTTP/2 client. It acknowledges settings, and does nothing else unasked."""

    def __init__(self, server, window=65535):
        self.socket = socket.create_connection(tuple(server.addresses["grpc"].split(":")), timeout=30)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file, self._decoder = self.socket.makefile("rb"), hpack.Decoder()
        self.statuses, self._unacknowledged = {}, 1
        self.send(PREFACE + frame(SETTINGS, 0, struct.pack(">HI", 4, window)))
        self.settings = dict(struct.iter_unpack(">HI", self.until(SETTINGS).payload))
        self.send(frame(SETTINGS, flags=ACK))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def send(self, data):
        self.socket.sendall(data)

    def frames(self):
        """Until the server closes the connection."""
        try:
            while head := self._file.read(9):
                kind, flags, stream = struct.unpack(">BBI", head[3:])
                payload = self._file.read(int.from_bytes(head[:3]))
                fields = dict(self._decoder.decode(payload)) if kind == HEADERS else {}
                self._unacknowledged -= kind == SETTINGS and flags == ACK
                if "grpc-status" in fields:
                    self.statuses[stream] = fields["grpc-status"]
                yield SimpleNamespace(kind=kind, flags=flags, stream=stream, payload=payload, fields=fields)
        except ConnectionResetError:
            return

    def until(self, kind):
        return next(each for each in self.frames() if each.kind == kind)

    def settle(self):
        """The frames that come until the server has read all that was sent."""
        self.send(frame(SETTINGS))
        self._unacknowledged += 1
        return list(takewhile(lambda _: self._unacknowledged, self.frames()))

    def upload(self, stream, data, step=1 << 20):
        """Sends in steps that are well within the server's windows, until the call has a status."""
        for at in range(0, len(data), step):
            self.settle()
            if stream not in self.statuses:
                self.send(data_frames(stream, data[at : at + step], end=False))

    def goaway(self):
        """The next GOAWAY's last stream, error code and text."""
        payload = self.until(GOAWAY).payload
        return *struct.unpack_from(">II", payload), payload[8:]

    def reply(self, stream):
        """The headers and trailers of a call, and its body."""
        fields, body = {}, b""
        for each in self.frames():
            if each.stream == stream and each.kind in (HEADERS, DATA):
                fields, body = fields | each.fields, body + each.payload * (each.kind == DATA)
                if each.flags & END_STREAM:
                    return fields, body
        raise EOFError
