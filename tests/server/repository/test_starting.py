"""The ports open before any download, and a lazy model is found however its unloads fall."""

import os
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

from tests.support.server import OPWEAVE, Server, adder, ask, row, write_files


def test_health_checks_are_answered_during_a_download(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        command = [*OPWEAVE, "serve", "hf://acme/slow", f"--http-port={port}", "--grpc-port=0", "--metrics-port=0"]
        with subprocess.Popen(command, env=os.environ | hub | {"HF_HUB_DISABLE_TELEMETRY": "1"}) as process:
            try:
                silent_hub.settimeout(60)
                with silent_hub.accept()[0]:
                    statuses = []
                    for probe in "live", "ready":
                        connection = HTTPConnection("127.0.0.1", port, timeout=30)
                        connection.request("GET", f"/v2/health/{probe}")
                        statuses.append(connection.getresponse().status == 200)
                        connection.close()
                    assert statuses == [True, False]
                    process.terminate()
                    assert process.wait(30) == 0
            finally:
                process.kill()


def test_a_request_that_races_an_unload_loads_the_model_again(tmp_path):
    with Server(write_files(tmp_path, {"m.onnx": adder(1)}), "--model-control=lazy") as server:

        def client(number):
            if number % 2:
                return server.post("/v2/repository/models/m/unload").status
            return ask(server, "m", row(1)).status

        with ThreadPoolExecutor(6) as pool:
            assert Counter(pool.map(client, range(150))) == {200: 150}
