"""Two replicas behind HAProxy. No client here ever retries, and nor does the proxy."""

import itertools
import json
import re
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection

import numpy as np
import pytest
import tritonclient.grpc

from tests.deploy.programs import DEPLOY, free_ports, running
from tests.support.server import Server, adder, data, infer_inputs, read_reply, row, wait_for, write_files

PORTS = [8000, 8001, 8100, 8101, 8102, 8200, 8201, 8202]


class Replicas(ExitStack):
    def __init__(self, folder, *flags):
        super().__init__()
        self._folder, self._flags = folder, flags
        self._models = write_files(folder / "models", {"add.onnx": adder(1)})
        self._ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self._log = folder / "haproxy.log"
        self.clients = []

    def start(self, number):
        ports = [self._ports[8100 + 100 * number + offset] for offset in range(3)]
        flags = [f"--{name}-port={port}" for name, port in zip(["http", "grpc", "metrics"], ports, strict=True)]
        return self.enter_context(Server(self._models, *self._flags, ports=flags))

    def balance(self, by):
        """By request, as deploy/haproxy has it, or by connection, as a Kubernetes Service does."""
        text = (DEPLOY / "haproxy/haproxy.cfg").read_text().replace("defaults\n", "defaults\n  retries 0\n")
        if by == "connection":
            text = text.replace("mode http", "mode tcp").replace(" proto h2", "").replace("leastconn", "roundrobin")
        config = self._folder / "haproxy.cfg"
        config.write_text(re.sub(r"\b8\d0\d\b", lambda port: str(self._ports[int(port[0])]), text))
        with self._log.open("w") as log:
            self.enter_context(running("haproxy", "-db", "-f", config, stderr=log))
        wait_for(lambda: all(_listens(self._ports[port]) for port in PORTS[:2]))

    def wait_until_missed(self):
        """HAProxy takes a replica to be up until its first check, on each of the two ports."""
        wait_for(lambda: self._log.read_text().count("is DOWN") == 2)

    @contextmanager
    def under_load(self, transports):
        stop = threading.Event()

        def client(transport):
            with transport(self._ports) as add_one:
                for value in itertools.count():
                    assert add_one(value) == value + 1
                    if stop.wait(0.005):
                        return

        with ThreadPoolExecutor(len(transports)) as pool:
            self.clients = [pool.submit(client, transport) for transport in transports]
            try:
                yield
            finally:
                stop.set()
        for each in self.clients:
            each.result()

    def wait_until_used(self, server, requests=50):
        def used():
            for each in self.clients:
                assert not each.done(), each.exception()
            return answered(server) >= goal

        goal = answered(server) + requests
        wait_for(used, 60)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def answered(server):
    return server.statistics("add")["inference_count"]


@contextmanager
def http(ports):
    def add_one(value):
        connection.request("POST", "/v2/models/add/infer", json.dumps({"inputs": [row(value)]}))
        return data(read_reply(connection))[0]

    with closing(HTTPConnection("127.0.0.1", ports[8000], timeout=60)) as connection:
        yield add_one


@contextmanager
def grpc(ports):
    def add_one(value):
        return (
            client.infer("add", infer_inputs("grpc", {"x": np.float32([[value]])}), client_timeout=60)
            .as_numpy("y")
            .item()
        )

    # A connection of its own, which grpcio would otherwise share among the clients.
    options = [("grpc.use_local_subchannel_pool", 1)]
    with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{ports[8001]}", channel_args=options) as client:
        yield add_one


@pytest.mark.parametrize(
    ("by", "flags"), [("request", ["--drain-delay=2"]), ("connection", ["--drain-delay=3", "--max-connection-age=1"])]
)
def test_restarts_in_turn_lose_no_request(tmp_path, by, flags):
    with Replicas(tmp_path, *flags) as replicas:
        servers = [replicas.start(0), replicas.start(1)]
        replicas.balance(by)
        with replicas.under_load([http, grpc] * 2):
            for number, old in enumerate(servers):
                replicas.wait_until_used(old)
                old.process.terminate()
                assert old.process.wait(60) == 0
                replicas.wait_until_used(replicas.start(number))


def test_a_connection_age_spreads_grpc_clients_onto_a_new_replica(tmp_path):
    with Replicas(tmp_path, "--max-connection-age=1") as replicas:
        first = replicas.start(0)
        replicas.balance("connection")
        replicas.wait_until_missed()
        with replicas.under_load([grpc] * 2):
            replicas.wait_until_used(first)
            replicas.wait_until_used(replicas.start(1))
