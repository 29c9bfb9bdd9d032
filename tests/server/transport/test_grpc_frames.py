"""The native gRPC transport, frame by frame: odd framing, floods, flow control, memory and the end of a connection."""

import gzip
import struct
from contextlib import ExitStack, suppress
from http.client import HTTPException

import numpy as np
import pytest

from tests.support import frames
from tests.support.frames import (
    CANCEL,
    DATA,
    ENHANCE_YOUR_CALM,
    GOAWAY,
    LIVE,
    PING,
    RESET,
    STREAM,
    WINDOW_UPDATE,
    Peer,
    call,
    data_frames,
    first_output,
    frame,
    headers,
    infer_request,
    message,
)
from tests.support.server import PLUGIN, Gate, Server, adder, wait_for, write_files

pytestmark = pytest.mark.no_grpcio_run
ONE = infer_request("m", x=np.ones((1, 1), np.float32))
HELD = infer_request("held", x=np.ones((1, 1), np.float32))
MB = 1 << 20


def zeros(megabytes):
    return infer_request("big", size=np.array([megabytes * MB // 4]))


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def root(tmp_path_factory, gate):
    files = {
        "m.onnx": adder(1),
        "big.onnx": "g (int64[1] size) => (float[n] y) { y = ConstantOfShape(size) }",
        "held.onnxtxt": f"g (float[n, 1] x) => (float[n, 1] y) {{ y = {gate.node}(x) }}",
    }
    return write_files(tmp_path_factory.mktemp("models"), files)


@pytest.fixture(scope="module")
def server(root):
    """Requests may hold 64 MiB."""
    flags = ["--grpc-transport", "native", "--max-memory", "128MiB", "--max-request-bytes", "40MiB"]
    with Server(root, *PLUGIN, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def impatient(root):
    with Server(root, *PLUGIN, "--grpc-transport", "native", "--idle-seconds", 1.5) as running:
        yield running


@pytest.fixture
def peer(server):
    with Peer(server) as connected:
        yield connected


def answers(peer, stream):
    peer.send(call(stream, ONE))
    fields, body = peer.reply(stream)
    return fields["grpc-status"] == "0" and body == message(body[5:]) and first_output(body[5:]) == [2]


def has_room(server, megabytes):
    """Whether a message of this size is taken in whole."""
    with Peer(server) as peer:
        peer.send(headers(1, LIVE))
        peer.upload(1, message(b"\x0a\x80\x80\x40".join([b"", *[bytes(MB)] * megabytes])))
        return 1 not in peer.statuses and peer.reply(1)[0]["grpc-status"] == "0"


@pytest.mark.parametrize("size", [1, 3, 5, 6, 1000])
def test_a_message_may_be_divided_anywhere(peer, size):
    peer.send(headers(1) + data_frames(1, message(ONE), size))
    assert first_output(peer.reply(1)[1][5:]) == [2]
    peer.send(headers(3, STREAM) + data_frames(3, message(ONE) * 3, size))
    fields, body = peer.reply(3)
    assert fields["grpc-status"] == "0" and body == message(body[5 : len(body) // 3]) * 3


@pytest.mark.parametrize(
    ("changes", "body", "status", "cause"),
    [
        ({}, message(ONE, flag=1), "13", "compressed flag 1, and grpc-encoding is identity"),
        ({"grpc-encoding": "gzip"}, message(ONE, flag=2), "13", "compressed flag 2"),
        ({"grpc-encoding": "gzip"}, message(ONE, flag=1), "3", "not valid gzip"),
        ({"grpc-encoding": "gzip"}, message(gzip.compress(bytes(41 * MB)), flag=1), "8", "--max-memory"),
        ({"grpc-encoding": "snappy"}, message(ONE), "12", "'snappy' is not supported"),
        ({"grpc-timeout": "soon"}, message(ONE), "13", "grpc-timeout is 'soon'"),
        ({}, message(ONE)[:-1], "3", "ended before its message"),
        ({}, b"\0\xff\xff\xff\xff", "8", "--max-request-bytes"),
    ],
    ids=range(8),
)
def test_a_wrong_call_fails_alone(peer, changes, body, status, cause):
    peer.send(headers(1, changes=changes) + data_frames(1, body))
    fields, _ = peer.reply(1)
    assert (fields[":status"], fields["grpc-status"]) == ("200", status) and cause in fields["grpc-message"]
    assert fields["grpc-accept-encoding"] == "identity,deflate,gzip"
    assert answers(peer, 3)


@pytest.mark.parametrize("changes", [{"content-type": "application/json"}, {":method": "GET"}])
def test_what_is_not_grpc_gets_an_http_status(peer, changes):
    peer.send(call(1, ONE, changes=changes))
    assert peer.reply(1)[0][":status"] == "415"


def test_a_stream_that_ends_inside_a_message_fails(peer):
    peer.send(headers(1, STREAM) + data_frames(1, message(ONE)[:-1]))
    assert peer.reply(1)[0]["grpc-status"] == "13"


@pytest.mark.parametrize("timeout", ["99999999H", "1M", "9S", "9000m", "9000000u", "9" * 19 + "n"])
def test_each_unit_of_a_timeout(peer, timeout):
    peer.send(call(1, ONE, changes={"grpc-timeout": timeout}))
    assert peer.reply(1)[0]["grpc-status"] == "0"


def test_the_server_keeps_a_deadline_that_its_client_does_not(server, peer, gate):
    gate.close()
    peer.send(call(1, HELD, changes={"grpc-timeout": "200m"}))
    assert peer.reply(1)[0]["grpc-status"] == "4"
    gate.open()
    wait_for(lambda: server.metric("opweave_requests_total", model="held", outcome="cancelled"))


def test_a_call_that_is_reset_in_the_same_packet_does_no_harm(peer):
    peer.send(call(1, ONE) + frame(RESET, 1, CANCEL.to_bytes(4)))
    assert answers(peer, 3)


def test_a_stream_that_its_client_leaves_open_is_closed_after_its_status(peer):
    peer.send(headers(1) + data_frames(1, message(ONE), end=False))
    assert peer.reply(1)[0]["grpc-status"] == "0"
    assert peer.until(RESET).payload == frames.NO_ERROR.to_bytes(4)


FLOODS = {
    "resets": lambda: b"".join(headers(n) + frame(RESET, n, CANCEL.to_bytes(4)) for n in range(3, 60_000, 2)),
    "pings": lambda: frame(PING, 0, bytes(8)) * 10,
    "pings in bulk": lambda: frame(PING, 0, bytes(8)) * 30_000,
    "settings": lambda: frame(frames.SETTINGS) * 30_000,
    "empty data": lambda: frame(DATA, 1) * 30_000,
    "window updates": lambda: frame(WINDOW_UPDATE, 0, (1).to_bytes(4)) * 30_000,
    "priorities": lambda: frame(frames.PRIORITY, 1, bytes(5)) * 30_000,
    "unknown frames": lambda: frame(0x77) * 30_000,
    "endless headers": lambda: headers(3, flags=0) + frame(frames.CONTINUATION, 3) * 100,
    "headers that expand": lambda: frame(
        frames.HEADERS, 3, headers(3)[9:] + b"\x40\x01a\x7f\x81\x1e" + b"b" * 3968 + b"\xbe" * 9000, frames.END_HEADERS
    ),
    "too many calls": lambda: b"".join(headers(n) for n in range(3, 2 * 4200, 2)),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_ends_its_own_connection(server, peer, flood):
    with Peer(server) as other:
        with suppress(ConnectionError):
            peer.send(headers(1) + FLOODS[flood]())
        last = [each.payload for each in peer.frames() if each.kind == GOAWAY]
        if flood in ("resets", "pings", "window updates"):
            assert int.from_bytes(last[0][4:8]) == ENHANCE_YOUR_CALM
        assert answers(other, 1)


def test_a_busy_client_may_acknowledge_every_reply(peer):
    """As gRPC's clients do, with pings and window updates. In all they are far more than the budget for a flood."""
    more = frame(WINDOW_UPDATE, 0, (100).to_bytes(4))
    for first in range(1, 12_000, 200):
        streams = range(first, first + 200, 2)
        peer.send(b"".join(call(n, ONE) + more * 4 for n in streams) + frame(PING, 0, bytes(8)))
        assert peer.reply(streams[-1])[0]["grpc-status"] == "0"


def test_a_stream_is_not_read_from_while_its_replies_are_unread(server):
    """The client keeps to the server's windows, and never opens its own."""
    request = message(infer_request("m", x=np.ones((4000, 1), np.float32)))
    with Peer(server, window=0) as peer:
        window, sent = peer.settings[4], 0
        peer.send(headers(1, STREAM))
        while (turns := min(window, MB) // len(request)) and sent < 60 * MB:
            peer.send(frame(DATA, 1, request) * turns)
            sent, window = sent + turns * len(request), window - turns * len(request)
            window += sum(int.from_bytes(f.payload) for f in peer.settle() if (f.kind, f.stream) == (WINDOW_UPDATE, 1))
        assert sent < 24 * MB and not peer.statuses
        peer.send(b"".join(frame(WINDOW_UPDATE, stream, (1 << 30).to_bytes(4)) for stream in (0, 1)))
        assert next(each for each in peer.frames() if (each.kind, each.stream) == (WINDOW_UPDATE, 1))


def test_half_sent_messages_count_against_the_memory(server):
    with Peer(server) as peer:
        for stream in 1, 3, 5:
            peer.send(headers(stream))
            peer.upload(stream, message(bytes(30 * MB))[:-1])
        peer.settle()
        assert peer.statuses == {5: "14"}
        assert answers(peer, 7)
        assert not has_room(server, 25)
    wait_for(lambda: has_room(server, 25))


def test_unread_replies_count_against_the_memory(server):
    with Peer(server, window=0) as peer:
        for stream in 1, 3:
            peer.send(call(stream, zeros(10)))
            assert "grpc-status" not in peer.until(frames.HEADERS).fields
        peer.send(call(5, zeros(10)))
        assert "too many unread replies" in peer.reply(5)[0]["grpc-message"]
        with Peer(server) as other:
            assert answers(other, 1)
        peer.send(frame(RESET, 1, CANCEL.to_bytes(4)))
        peer.settle()
        peer.send(call(7, zeros(10)))
        assert "grpc-status" not in peer.until(frames.HEADERS).fields
    wait_for(lambda: has_room(server, 25))


def test_open_streams_count_against_the_memory(server):
    with ExitStack() as stack:
        for peer in [stack.enter_context(Peer(server)) for _ in range(2)]:
            peer.send(b"".join(headers(n, "/grpc.health.v1.Health/Watch") for n in range(1, 5000, 2)))
        assert "--max-memory" in peer.until(frames.HEADERS).fields["grpc-message"]
    wait_for(lambda: has_room(server, 25))


def test_stalled_calls_are_ended(impatient):
    with Peer(impatient, window=0) as peer:
        peer.send(headers(1) + headers(3, STREAM) + frame(DATA, 3, message(ONE)[:-1]) + call(5, zeros(1)))
        peer.send(headers(7, STREAM))
        ends = {}
        for each in peer.frames():
            if each.kind == PING:
                peer.send(frame(PING, 0, each.payload, frames.ACK))
            elif each.kind == RESET or "grpc-status" in each.fields:
                ends.setdefault(each.stream, each.fields.get("grpc-message") or int.from_bytes(each.payload))
            if len(ends) == 3:
                break
    assert ends == {1: "the request took too long to arrive", 3: "the request took too long to arrive", 5: CANCEL}


def test_a_client_that_reads_nothing_from_its_socket_is_dropped(impatient):
    with Peer(impatient, window=1 << 30) as peer:
        peer.send(frame(WINDOW_UPDATE, 0, (1 << 30).to_bytes(4)) + call(1, zeros(30)))
        with pytest.raises(ConnectionError):
            wait_for(lambda: peer.send(frame(WINDOW_UPDATE, 0, (1).to_bytes(4))))


def test_an_idle_connection_is_seen_off_with_no_call_lost(impatient):
    with Peer(impatient) as peer:
        assert peer.goaway() == (2**31 - 1, 0, b"")
        # This call was on its way when the warning came.
        ping = peer.until(PING).payload
        peer.send(headers(1) + frame(PING, 0, ping, frames.ACK))
        assert peer.goaway() == (1, 0, b"")
        peer.send(data_frames(1, message(ONE)))
        assert peer.reply(1)[0]["grpc-status"] == "0"
        assert [each.kind for each in peer.frames()] == []


def test_bytes_that_are_not_http2_close_the_connection(server):
    with pytest.raises((ConnectionError, HTTPException)):
        server.request("GET", "/", port="grpc")
    with Peer(server) as peer:
        peer.send(frame(WINDOW_UPDATE, 0, struct.pack(">I", 0)))
        assert peer.goaway()[1] == 1 and not list(peer.frames())
