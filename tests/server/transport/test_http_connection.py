"""HTTP/1.1 itself, which the short path and the long path must speak alike."""

import gzip
import json
import re
import resource
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPSConnection

import numpy as np
import pytest

from tests.support.certificates import self_signed
from tests.support.server import Server, adder, tensor, write_files


def infer(value, extra=b"", compressed=False):
    body = json.dumps({"inputs": [tensor([value])]}).encode()
    if compressed:
        body, extra = gzip.compress(body), extra + b"Content-Encoding: gzip\r\n"
    return b"POST /v2/models/FP32/infer HTTP/1.1\r\nHost: h\r\n%sContent-Length: %d\r\n\r\n%s" % (
        extra,
        len(body),
        body,
    )


CLOSE = b"Connection: close\r\n"
both_paths = pytest.mark.parametrize("compressed", [False, True], ids=["short path", "long path"])


def connect(server):
    host, port = server.addresses["http"].split(":")
    return socket.create_connection((host, port), timeout=30)


@pytest.fixture
def link(server):
    with connect(server) as connected:
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield connected


def until_closed(link):
    return link.makefile("rb").read()


def answers(text):
    return [float(value) for value in re.findall(rb'"data":\[(.*?)\]', text)]


def test_pipelined_replies_keep_their_order_across_both_paths(link):
    requests = [infer(n, compressed=n % 3 == 0) for n in range(200)]
    link.sendall(b"".join([*requests, b"HEAD /v2 HTTP/1.1\r\n\r\n", infer(200, CLOSE)]))
    text = until_closed(link)
    assert answers(text) == list(range(201))
    assert text.count(b"HTTP/1.1 ") == 202 and b"error" not in text


@both_paths
def test_a_request_that_arrives_byte_by_byte(link, compressed):
    for byte in infer(1, compressed=compressed) + infer(2, CLOSE, compressed):
        link.send(bytes([byte]))
    assert answers(until_closed(link)) == [1, 2]


@both_paths
def test_chunked_bodies(link, compressed):
    head, body = infer(7, CLOSE, compressed).split(b"\r\n\r\n", 1)
    head = re.sub(rb"Content-Length: \d+", b"Transfer-Encoding: chunked", head)
    link.sendall(head + b"\r\n\r\n5\r\n%s\r\n%x\r\n%s\r\n0\r\n\r\n" % (body[:5], len(body) - 5, body[5:]))
    assert answers(until_closed(link)) == [7]


@both_paths
def test_expect_100_continue(link, compressed):
    head, body = infer(7, CLOSE + b"Expect: 100-continue\r\n", compressed).split(b"\r\n\r\n", 1)
    link.sendall(head + b"\r\n\r\n")
    assert link.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    link.sendall(body)
    assert answers(until_closed(link)) == [7]


def test_an_offer_of_http2_is_declined_without_losing_the_body(link):
    link.sendall(
        infer(7, b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AA\r\n") + infer(8, CLOSE)
    )
    assert answers(until_closed(link)) == [7, 8]


@pytest.mark.parametrize("extra", [b"", b"Expect: 100-continue\r\n", b"Connection: Upgrade\r\nUpgrade: h2c\r\n"])
def test_http_1_0_gets_one_reply_and_closes(link, extra):
    link.sendall(infer(7, extra).replace(b"HTTP/1.1", b"HTTP/1.0"))
    text = until_closed(link)
    assert text.startswith(b"HTTP/1.1 200") and answers(text) == [7]


@both_paths
@pytest.mark.parametrize(
    ("usual", "rare"),
    [(b"POST /", b"POST http://h:8000/"), (b"Content-Length: ", b"Content-Length: " + b"0" * 5000)],
    ids=["whole URL", "leading zeros"],
)
def test_rare_forms_of_a_head(link, compressed, usual, rare):
    link.sendall(infer(7, CLOSE, compressed).replace(usual, rare))
    assert answers(until_closed(link)) == [7]


def chunked(value, coding=b"chunked", trailers=b""):
    head, body = infer(value).split(b"\r\n\r\n")
    head = re.sub(rb"Content-Length: \d+", b"Transfer-Encoding: " + coding, head)
    return b"%s\r\n\r\n%x\r\n%s\r\n0\r\n%s\r\n" % (head, len(body), body, trailers)


def test_trailers_count_for_neither_their_request_nor_the_next(link):
    link.sendall(chunked(7, trailers=b"Content-Encoding: gzip\r\n") + infer(8, CLOSE))
    assert answers(until_closed(link)) == [7, 8]


@pytest.mark.parametrize(
    ("text", "status"),
    [
        pytest.param(b"what is this\r\n\r\n", b"400", id="not HTTP"),
        pytest.param(b"GET / HTTP/1.1\r\nX: " + b"a" * 600_000, b"431", id="endless header"),
        pytest.param(infer(2, b"X: %s\r\n" % (b"a" * 66_000)), b"431", id="long header"),
        pytest.param(chunked(2, trailers=b"X: " + b"a" * 2_000_000), b"431", id="endless trailer"),
        pytest.param(infer(2, b"Transfer-Encoding: chunked\r\n"), b"400", id="length and chunks"),
        pytest.param(infer(2, b"Content-Length: 1\r\n"), b"400", id="two lengths"),
        pytest.param(chunked(2, b"gzip, chunked"), b"400", id="another transfer coding"),
        pytest.param(b"CONNECT h:1 HTTP/1.1\r\n\r\n", b"405", id="tunnel"),
    ],
)
def test_what_is_not_http_ends_the_connection_after_the_replies_before_it(link, text, status):
    link.sendall(infer(1) + text)
    replies = until_closed(link)
    assert re.findall(rb"HTTP/1.1 (\d+)", replies) == [b"200", status] and answers(replies) == [1]


def binary_infer(values, extra=b""):
    described = {
        "name": "x",
        "datatype": "FP32",
        "shape": values.shape,
        "parameters": {"binary_data_size": values.nbytes},
    }
    head = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
    extra += b"Inference-Header-Content-Length: %d\r\nContent-Length: %d\r\n" % (len(head), len(head) + values.nbytes)
    return b"POST /v2/models/FP32/infer HTTP/1.1\r\n%s\r\n%s%s" % (extra, head, values.tobytes())


@pytest.mark.parametrize("piece", [1000, 100_000, 10_000_000])
def test_large_binary_bodies_among_pipelined_requests(link, piece):
    arrays = [np.random.default_rng(n).random(size, np.float32) for n, size in enumerate([300_001, 40_000, 500_000])]
    text = b"".join([binary_infer(arrays[0]), infer(1), binary_infer(arrays[1]), binary_infer(arrays[2], CLOSE)])
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(until_closed, link)
        for at in range(0, len(text), piece):
            link.sendall(text[at : at + piece])
    replies = reading.result().split(b"HTTP/1.1 200 OK")[1:]
    assert answers(replies.pop(1)) == [1]
    assert all(reply.endswith(array.tobytes()) for reply, array in zip(replies, arrays, strict=True))


@pytest.fixture
def model(tmp_path):
    return write_files(tmp_path, {"m.onnx": adder(1)}) / "m.onnx"


def test_a_tls_handshake_that_never_ends_is_closed(model, tmp_path):
    certificate, key = self_signed(tmp_path / "server")
    flags = ["--tls-cert", certificate, "--tls-key", key, "--idle-seconds", 2]
    with Server(model, *flags) as server, connect(server) as silent:
        assert until_closed(silent) == b""


def test_an_idle_tls_client_does_not_hold_up_the_exit(model, tmp_path):
    certificate, key = self_signed(tmp_path / "server")
    context = ssl.create_default_context(cafile=certificate)
    with (
        Server(model, "--tls-cert", certificate, "--tls-key", key, "--drain-seconds", 20) as server,
        context.wrap_socket(connect(server), server_hostname="127.0.0.1") as idle,
    ):
        idle.sendall(b"GET /v2 HTTP/1.1\r\n\r\n")
        assert idle.recv(10_000).startswith(b"HTTP/1.1 200")
        server.process.terminate()
        assert server.process.wait() == 0
        assert "without waiting" not in server.output


def test_a_slow_tls_reader_gets_its_whole_reply(tmp_path):
    certificate, key = self_signed(tmp_path / "server")
    graph = "g (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }"
    flags = ["--tls-cert", certificate, "--tls-key", key, "--idle-seconds", 2]
    with Server(write_files(tmp_path, {"big.onnx": graph}) / "big.onnx", *flags) as server:
        context = ssl.create_default_context(cafile=certificate)
        with closing(HTTPSConnection(server.addresses["http"], context=context)) as connection:
            inputs = [tensor([6_000_000], datatype="INT64", name="size")]
            connection.request("POST", "/v2/models/big/infer", json.dumps({"inputs": inputs}))
            reply, body = connection.getresponse(), b""
            while part := reply.read(500_000):
                body += part
                time.sleep(0.1)
    assert json.loads(body)["outputs"][0]["data"] == [0] * 6_000_000


def test_the_soft_limit_on_files_does_not_bound_connections(model):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, hard))
        try:
            server = stack.enter_context(Server(model))
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        for _ in range(300):
            stack.enter_context(connect(server))
        assert server.get("/v2/health/ready").status == 200
