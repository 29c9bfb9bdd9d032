"""Keys, TLS, and web pages of other origins."""

import gzip
import http.client
import json
import re
import socket
import ssl
from contextlib import closing

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.utils import InferenceServerException

from opweave import Error
from opweave_server.api.routes import Role
from opweave_server.api.table import ROUTES
from opweave_server.transport.access import Keys
from tests.support.certificates import self_signed
from tests.support.server import (
    FREE_PORTS,
    Server,
    adder,
    data,
    infer_inputs,
    opweave,
    read_reply,
    row,
    write_files,
)

KEYS = {"none": None, "wrong": "inference-secre", "infer": "inference-secret", "admin": "admin-secret"}
FRIEND = "https://friend.example"
X = {"x": np.ones((1, 1), np.float32)}
BODY = json.dumps({"inputs": [row(1)]})
INFER = "/v2/models/m/infer"
# What is not listed here must ask for an admin, so a new route fails the walk until it is guarded or listed.
OPEN = (
    r"GET (/|/health|/v2/health/\w+|/docs.*|/openapi.json|/ui/?|/ui/access|/ui/static/.*)"
    r"|Server(Live|Ready)|Check|List|Watch"
)
FOR_INFER = (
    r"GET (/v2|/v2/models|/v2/models/stats|/v2/models/x(/versions/x)?(/ready|/config|/stats)?|/v1/.*)"
    r"|POST (.*/infer|.*:predict|/v2/repository/index|/models/.*|/v1/.*|/v2/rerank|/ui/api/.*)"
    r"|GET (/info|/models/.*)|POST /(|embed|embeddings|similarity|rerank|predict|tokenize|decode)"
    r"|ServerMetadata|Model(Ready|Metadata|Config|Statistics|Infer|StreamInfer)|RepositoryIndex|ServerReflectionInfo"
    r"|Predict|Classify|Regress|GetModel(Status|Metadata)"
)


def bearer(caller):
    return {"authorization": f"Bearer {KEYS[caller]}"} if KEYS[caller] else {}


def expected_refusal(call, caller):
    if re.fullmatch(OPEN, call) or caller == "admin":
        return None
    return "no key" if caller != "infer" else None if re.fullmatch(FOR_INFER, call) else "not admin"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), {"m.onnx": adder(1)})


@pytest.fixture(scope="module")
def guarded(root, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.txt"
    keys.write_bytes(f"\ufeff# Équipe\r\n{KEYS['infer']}\tinfer\r\n\r\n {KEYS['admin']} ADMIN \r\n\r\n".encode())
    flags = ["--api-keys", keys, "--cors-origin", "https://Friend.example:443/", "--log-requests"]
    with Server(root, *flags, "--model-control", "lazy", "--allow-shared-memory") as server:
        yield server
        assert "secre" not in server.output


@pytest.fixture(scope="module")
def keyless(root):
    with Server(root, "--model-control", "explicit", "--load-model", "m", "--cors-origin", FRIEND) as server:
        yield server


def routes():
    """Every route of the table, the undocumented ones too."""
    return [(route.method, re.sub(r"\{.*?\}", "x", route.path)) for route in ROUTES]


@pytest.mark.parametrize("caller", KEYS)
def test_every_route_asks_for_its_role(guarded, caller):
    found = {}
    for method, path in routes():
        status = guarded.request(method, path, "{}" if method == "POST" else None, bearer(caller)).status
        found[f"{method} {path}"] = {401: "no key", 403: "not admin"}.get(status)
    assert {"POST /v2/logging", "POST /v2/cudasharedmemory/unregister", "POST /v2/models/x/infer"} <= found.keys()
    assert found == {call: expected_refusal(call, caller) for call in found}


class _AsAdmin(grpc.StreamStreamClientInterceptor):
    def intercept_stream_stream(self, continuation, details, requests):
        return continuation(details._replace(metadata=list(bearer("admin").items())), requests)


@pytest.mark.parametrize("caller", KEYS)
def test_every_rpc_asks_for_its_role(guarded, caller):
    found, refusals = {}, {grpc.StatusCode.UNAUTHENTICATED: "no key", grpc.StatusCode.PERMISSION_DENIED: "not admin"}
    with grpc.insecure_channel(guarded.addresses["grpc"]) as channel:
        reflected = ProtoReflectionDescriptorDatabase(grpc.intercept_channel(channel, _AsAdmin()))
        pool = DescriptorPool(reflected)
        for service in reflected.get_services():
            for method in pool.FindServiceByName(service).methods:
                call = channel.stream_stream(f"/{service}/{method.name}")
                replies = call(iter([b""]), metadata=list(bearer(caller).items()), timeout=30)
                try:
                    found[method.name] = next(replies) and None
                except grpc.RpcError as error:
                    found[method.name] = refusals.get(error.code())
                replies.cancel()
    assert {"ModelStreamInfer", "Watch", "RepositoryModelLoad", "ServerReflectionInfo"} <= found.keys()
    assert {name: refusal or None for name, refusal in found.items()} == {n: expected_refusal(n, caller) for n in found}


def test_each_request_of_a_connection_needs_its_own_key(guarded):
    """A proxy sends the requests of many clients down one connection."""
    before = guarded.metric("opweave_unrouted_requests_total", outcome="denied")
    callers = ["infer", "none", "admin", "wrong", "infer"]
    with closing(guarded.connection()) as connection:
        statuses = []
        for extra in {}, {"Connection": "Upgrade", "Upgrade": "h2c"}, {"Content-Encoding": "gzip"}:
            for caller in callers:
                body = gzip.compress(BODY.encode()) if "Content-Encoding" in extra else BODY
                connection.request("POST", INFER, body, bearer(caller) | extra)
                statuses.append(read_reply(connection).status)
    assert statuses == [200, 401, 200, 401, 200] * 3
    assert guarded.metric("opweave_unrouted_requests_total", outcome="denied") == before + 6


@pytest.mark.parametrize(
    "path", ["/v2/health/live/../../logging", "/ui/static/../api/x", "/v2/%6cogging", "//v2/logging", "/v2/logging?/ui"]
)
def test_no_spelling_of_a_path_gets_past_the_key(guarded, path):
    assert guarded.get(path).status in (401, 404)
    assert guarded.request("GET", path, headers=bearer("infer")).status in (403, 404)


def test_a_large_body_without_a_key_is_refused_before_it_is_whole(guarded):
    with socket.create_connection(tuple(guarded.addresses["http"].split(":")), timeout=30) as link:
        link.sendall(b"POST /v2/models/m/infer HTTP/1.1\r\nContent-Length: 100000000\r\n\r\n" + bytes(100_000))
        assert re.match(rb"HTTP/1.1 401 .*www-authenticate: Bearer", link.recv(1000), re.DOTALL)


def test_tritonclient_with_a_key(guarded, transport):
    with guarded.client(transport) as client:
        assert client.is_server_ready()
        assert client.infer("m", infer_inputs(transport, X), headers=bearer("infer")).as_numpy("y") == 2
        with pytest.raises(InferenceServerException, match="needs a valid key"):
            client.infer("m", infer_inputs(transport, X))
        with pytest.raises(InferenceServerException, match="role admin"):
            client.unload_model("m", headers=bearer("infer"))


def test_the_metrics_port_is_open_and_has_the_probes(guarded):
    for path in "/metrics", "/v2/health/live", "/v2/health/ready":
        assert guarded.request("GET", path, port="metrics").status == 200
    assert guarded.request("POST", INFER, port="metrics").status == 404


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("secret infer\nsecret2\n", "line 2: it must be a key and then its role"),
        ("admin secret\n", "line 1: it must be a key and then its role"),
        ("secreté admin\n", "line 1: a key must be printable ASCII"),
        ("secret admin\n".encode("utf-16"), "saved as UTF-8"),
        ("\n# secret admin\n", "holds no key"),
    ],
)
def test_a_wrong_key_file_is_named_and_not_quoted(tmp_path, content, cause):
    with pytest.raises(Error, match=cause) as raised:
        Keys(write_files(tmp_path, {"keys": content}) / "keys")
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_only_the_bearer_scheme_counts(tmp_path):
    keys = Keys(write_files(tmp_path, {"keys": "k admin\nk infer\n"}) / "keys")
    given = [b"bearer  k ", b"Basic k", b"k", b"Bearer K", b"Bearer ", b""]
    assert [keys.caller(header).role for header in given] == [Role.ADMIN] + [Role.NONE] * 5


def test_cors_only_for_listed_origins(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    for origin, allowed in (FRIEND, FRIEND), ("https://other.example", None), (f"{FRIEND}.other.example", None):
        replies = [
            guarded.request("OPTIONS", INFER, headers={"Origin": origin} | asking),
            guarded.post(INFER, BODY, {"Origin": origin} | bearer("infer")),
            guarded.post(INFER, BODY, {"Origin": origin}),
        ]
        assert [reply.headers["access-control-allow-origin"] for reply in replies] == [allowed] * 3
        assert [reply.status for reply in replies] == [200 if allowed else 400, 200, 401]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": FRIEND},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_a_foreign_page_cannot_drive_a_server_without_keys(keyless, headers):
    admin = [(m, path) for m, path in routes() if expected_refusal(f"{m} {path}", "infer")]
    for method, path in [*admin, ("POST", "/v2/repository/models/m/unload")]:
        assert keyless.request(method, path, headers=headers | {"Content-Type": "text/plain"}).status == 403, path
    assert data(keyless.post(INFER, BODY)) == [2]


def test_the_servers_own_page_can(keyless):
    assert keyless.post("/v2/logging", {}, {"Origin": f"http://{keyless.addresses['http']}"}).status == 200
    assert "anyone who can reach" not in keyless.output


def test_listening_beyond_loopback_without_keys_warns(root):
    with Server(root, "--host", "0.0.0.0") as server:
        assert re.search("anyone who can reach HTTP on 0.0.0.0:.* or gRPC .*--api-keys", server.output)


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_on_both_ports(root, tmp_path, mutual):
    (certificate, key), known, stranger = (self_signed(tmp_path / name) for name in ("server", "known", "stranger"))

    def over_http(pair):
        context = ssl.create_default_context(cafile=certificate)
        if pair:
            context.load_cert_chain(*pair)
        with closing(http.client.HTTPSConnection(server.addresses["http"], context=context, timeout=30)) as link:
            for _ in range(2):
                link.request("POST", INFER, BODY.ljust(900_000), {"Inference-Header-Content-Length": 900_000})
                assert data(read_reply(link)) == [2]
            link.request("POST", INFER, BODY)
            return data(read_reply(link))[0]

    def over_grpc(pair):
        own = {"certificate_chain": pair[0], "private_key": pair[1]} if pair else {}
        with server.client("grpc", ssl=True, root_certificates=certificate, **own) as client:
            return client.infer("m", infer_inputs("grpc", X)).as_numpy("y")

    with Server(root, "--tls-cert", certificate, "--tls-key", key, *["--tls-client-ca", known[0]] * mutual) as server:
        for call in over_http, over_grpc:
            assert call(known if mutual else None) == 2
            for pair in [None, stranger] * mutual:
                with pytest.raises((OSError, InferenceServerException)):
                    call(pair)
        for transport in "http", "grpc":
            with pytest.raises((OSError, http.client.HTTPException, InferenceServerException)):
                server.infer(transport, "m", X)
        assert server.metric("opweave_requests_total", outcome="success") == 4


def test_wrong_tls_files_get_one_line(root, tmp_path):
    (certificate, key), (_, other) = self_signed(tmp_path / "a"), self_signed(tmp_path / "b")
    for flags, status, cause in [
        (["--tls-cert", certificate], 2, "needs both"),
        (["--tls-cert", certificate, "--tls-key", other], 1, "key values mismatch"),
        (["--tls-cert", certificate, "--tls-key", key, "--tls-client-ca", key], 1, "a.key is not usable"),
    ]:
        assert cause in opweave("serve", root, *FREE_PORTS, *flags, status=status).stderr
