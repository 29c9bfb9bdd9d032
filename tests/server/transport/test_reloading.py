"""SIGHUP, and the labels of keys in the log."""

import http.client
import json
import signal
import ssl
from contextlib import closing
from pathlib import Path

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from opweave import Error
from opweave_server.transport.access import Keys
from tests.support.certificates import self_signed
from tests.support.server import Server, adder, row, wait_for, write_files


def hang_up(server):
    before = server.output.count("SIGHUP")
    server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: server.output.count("SIGHUP") > before)


def status(server, key, path="/v2/models/m/infer"):
    return server.post(path, {"inputs": [row(1)]}, {"authorization": f"Bearer {key}"}).status


def test_keys_are_read_again_and_logged_by_label(tmp_path):
    root, keys = write_files(tmp_path / "models", {"m.onnx": adder(1)}), tmp_path / "keys"
    keys.write_text("old-secret infer\n")
    with Server(
        root, "--api-keys", keys, "--log-requests", "--log-format", "json", "--model-control", "lazy"
    ) as server:
        assert status(server, "old-secret") == 200
        keys.write_text("new-secret admin billing\n")
        hang_up(server)
        assert [status(server, key) for key in ("old-secret", "new-secret")] == [401, 200]
        keys.write_text("half-written")
        hang_up(server)
        headers = {"authorization": "Bearer new-secret"}
        server.infer("grpc", "m", {"x": np.ones((1, 1), np.float32)}, headers=headers)
        with server.client("grpc") as client:
            client.unload_model("m", headers=headers)
        assert status(server, "new-secret", "/v2/repository/models/m/unload") == 200
        wait_for(lambda: server.output.count("admin call") == 2)
        lines = [json.loads(line) for line in server.output.splitlines() if line.startswith("{")]
        assert [line["key"] for line in lines if "key" in line] == ["line 1", *["billing"] * 4]
        assert "secret" not in server.output and "half-written" not in server.output


def test_a_label_may_not_be_a_key(tmp_path):
    (tmp_path / "keys").write_text("one infer two\ntwo admin\n")
    with pytest.raises(Error, match="must not be a key"):
        Keys(tmp_path / "keys")


def test_new_connections_get_the_new_certificate(tmp_path):
    def https(trusted):
        context = ssl.create_default_context(cadata=trusted)
        return closing(http.client.HTTPSConnection(server.addresses["http"], context=context, timeout=30))

    def is_live(connection):
        connection.request("GET", "/v2/health/live")
        with connection.getresponse() as reply:
            reply.read()
            return reply.status == 200

    certificate, key = self_signed(tmp_path / "server")
    old = Path(certificate).read_text()
    root = write_files(tmp_path / "models", {"m.onnx": adder(1)})
    with Server(root, "--tls-cert", certificate, "--tls-key", key) as server, https(old) as earlier:
        assert is_live(earlier)
        new = Path(self_signed(tmp_path / "server")[0]).read_text()
        hang_up(server)
        Path(key).write_text("half-written")
        hang_up(server)
        with https(new) as later, https(old) as stale:
            assert is_live(earlier) and is_live(later)
            with pytest.raises(ssl.SSLCertVerificationError):
                is_live(stale)
        with grpc.secure_channel(server.addresses["grpc"], grpc.ssl_channel_credentials(new.encode())) as channel:
            assert service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive(service_pb2.ServerLiveRequest()).live
