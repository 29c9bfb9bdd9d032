"""What workers take and give back: memory, threads, files and the processes themselves."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import psutil
import pytest

from opweave_server.observe.process_metrics import tree_usage
from tests.support.models import parse
from tests.support.python_models import X_TO_Y, python_model
from tests.support.server import (
    PLUGIN,
    Gate,
    Server,
    adder,
    ask,
    data,
    index,
    read_reply,
    row,
    send,
    tensor,
    wait_for,
    write_files,
)

MEGABYTE = 10**6
# It fills as many float32 as it is told to.
HUNGRY = """g (int64[1] count) => (float y) {
    ones = ConstantOfShape <value = float[1] {1}> (count)  y = ReduceMax <keepdims = 0> (ones)
}"""
HUNGRY_PROGRAM = """
class TritonPythonModel:
    def execute(self, requests):
        ones = np.ones(int(requests[0].inputs()[0].as_numpy()[0]), np.float32)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", ones[:1])])]
"""
LOOKUP = "g (int64[n] ids) => (float[n, m] y) { y = Gather(table, ids) }"


def save_table(file, rows, **options):
    """A model that answers each id with 256 ones."""
    model = parse(LOOKUP)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((rows, 256), np.float32), "table"))
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(model, file, **options)


def look_up(server, model, number):
    return set(data(ask(server, model, tensor([number], datatype="INT64", name="ids"))))


def fill(server, megabytes, model="hungry"):
    return ask(server, model, tensor([megabytes * MEGABYTE // 4], datatype="INT64", name="count"))


def resident(server):
    return tree_usage(server.process.pid).resident_bytes / MEGABYTE


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    files = {"hungry.onnx": HUNGRY, "twin.onnx": HUNGRY, **python_model("program", X_TO_Y, HUNGRY_PROGRAM)}
    root = write_files(tmp_path_factory.mktemp("models"), files)
    save_table(root / "large.onnx", 100_000)
    flags = ["--max-memory", "800MB", "--threads", 2, "--allow-python", "--model-control", "lazy"]
    with Server(root, *flags) as running:
        yield running


def test_a_run_that_needs_too_much_memory_fails_at_once_and_alone(server):
    reply = fill(server, 500)
    assert reply.status == 413 and "--max-memory" in reply.json["error"]
    assert data(fill(server, 1)) == [1]
    assert server.metric("opweave_worker_restarts_total") == 0


def test_a_run_may_take_more_than_its_share_and_gives_it_back(server):
    fill(server, 1)
    before = resident(server)
    assert data(fill(server, 300)) == [1]
    wait_for(lambda: resident(server) < before + 50)


def test_runs_that_only_fit_one_at_a_time_take_turns(server):
    with ThreadPoolExecutor(2) as pool:
        replies = pool.map(partial(fill, server, 250), ["hungry", "twin"])
        assert list(map(data, replies)) == [[1], [1]]


def test_a_python_model_cannot_take_more_either(server):
    assert "MemoryError" in ask(server, "program", tensor([500 * MEGABYTE // 4])).json["error"]
    assert data(ask(server, "program", tensor([1000]))) == [1]


def test_python_models_share_the_memory_for_runs(tmp_path):
    keeps = HUNGRY_PROGRAM.replace("ones = ", "ones = self.kept = ")
    write_files(tmp_path, python_model("a", X_TO_Y, keeps) | python_model("b", X_TO_Y, keeps))
    with Server(tmp_path, "--allow-python", "--max-memory", "400MB") as server:
        before = resident(server)
        for name, megabytes in ("a", 150), ("b", 100):
            assert data(ask(server, name, tensor([megabytes * MEGABYTE // 4]))) == [1]
        wait_for(lambda: server.metric("opweave_worker_restarts_total", model="a") == 1)
        assert data(ask(server, "a", tensor([1]))) == [1]
        assert resident(server) < before + 200
        assert server.metric("opweave_worker_restarts_total", model="b") == 0


READS_ITS_FILES = """
import pathlib, helper

class TritonPythonModel:
    def initialize(self, args):
        self.number = float(pathlib.Path(args["model_repository"], "number").read_text())
        self.is_at_home = args["model_repository"] == %r

    def execute(self, requests):
        y = np.float32([os.getpid(), self.is_at_home, self.number, helper.NUMBER])
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", y)])]
"""


def test_a_python_model_restarts_as_it_was_loaded(tmp_path):
    files = python_model("m", X_TO_Y, READS_ITS_FILES % str(tmp_path / "m"))
    write_files(tmp_path, files | {"m/number": "3", "m/1/helper.py": "NUMBER = 4"})
    (tmp_path / "m/loop").symlink_to(".")

    def after_a_kill():
        os.kill(int(data(ask(server, "m", tensor([0])))[0]), 9)
        return data(ask(server, "m", tensor([0])))[1:]

    with Server(tmp_path, "--allow-python") as server:
        assert after_a_kill() == [True, 3, 4]
        (tmp_path / "m/number").write_text("55")
        assert after_a_kill() == [False, 3, 4]
        shutil.rmtree(tmp_path / "m")
        assert after_a_kill() == [False, 3, 4]


def test_the_metrics_count_every_process_and_unloading_returns_memory(server):
    before = server.metric("process_resident_memory_bytes") / MEGABYTE
    assert look_up(server, "large", 0) == {1}
    assert server.metric("process_resident_memory_bytes") / MEGABYTE > before + 90
    assert server.metric("opweave_processes") == 1 + len(psutil.Process(server.process.pid).children(recursive=True))
    seconds = server.metric("process_cpu_seconds_total")
    assert seconds > sum(psutil.Process(server.process.pid).cpu_times()[:2])
    server.post("/v2/repository/models/large/unload")
    wait_for(lambda: index(server)["large", "1"][0] == "UNAVAILABLE")
    assert resident(server) < before + 20


@pytest.mark.parametrize("has_scratch", [True, False])
def test_a_loaded_model_does_not_depend_on_its_files(tmp_path, has_scratch):
    save_table(tmp_path / "m/1/model.onnx", 10_000, save_as_external_data=True, location="weights")
    scratch = tmp_path / ".scratch"
    if has_scratch:
        scratch.mkdir()
    with Server(tmp_path, env={"TMPDIR": str(scratch)}) as server:
        assert ("has no copy" in server.output) != has_scratch
        for content in np.full((10_000, 256), 2, np.float32).tobytes(), b"":
            (tmp_path / "m/1/weights").write_bytes(content)
            assert look_up(server, "m", 9_999) == {1}
        assert server.metric("opweave_worker_restarts_total") == 0


@pytest.mark.parametrize("budget", [1, 3])
def test_models_in_different_workers_share_the_budget_of_threads(tmp_path, budget):
    gate = Gate(tmp_path / ".gate")
    graph = f"g (float[n, k] x) => (float[n, k] y) {{ y = {gate.node}(x) }}"
    write_files(tmp_path, {"a.onnxtxt": graph, "b.onnxtxt": graph})
    with Server(tmp_path, *PLUGIN, "--threads", budget) as server:
        gate.close()
        # Rows of different lengths never share a batch.
        waiting = [send(server, "a", row(*[1] * length)) for length in range(1, 6)]
        wait_for(lambda: server.metric("opweave_queue_depth") == 5 - budget)
        # A model that has no run may start one, since those that fill the budget are slow. It gets no second.
        waiting += [send(server, "b", row(*[1] * length)) for length in range(1, 4)]
        wait_for(lambda: server.metric("opweave_queue_depth", model="b") == 2)
        gate.open()
        assert {read_reply(connection).status for connection in waiting} == {200}


def test_a_lone_large_run_gets_help(tmp_path):
    products = "  ".join(f"h{n + 1} = MatMul(h{n}, h0)" for n in range(20))
    write_files(tmp_path, {"m.onnx": f"g (float[n, n] h0) => (float[n, n] h20) {{ {products} }}"})
    with Server(tmp_path, "--threads", 2) as server:
        (worker,) = psutil.Process(server.process.pid).children()[0].children()

        def seconds():
            """Of the threads that run at the loader's policy, which onnxruntime's helpers inherit."""
            return sum(t.user_time for t in worker.threads() if os.sched_getscheduler(t.id) == os.SCHED_BATCH)

        before, identity = seconds(), np.eye(512, dtype=np.float32)
        wait_for(lambda: (server.infer("http", "m", {"h0": identity})["h20"] == identity).all() and seconds() > before)


def test_many_strings_go_to_a_worker_and_back(tmp_path):
    strings = np.array([b"%d" % number for number in range(50_000)], object)
    with Server(write_files(tmp_path, {"m.onnx": "g (string[n] x) => (string[n] y) { y = Identity(x) }"})) as server:
        assert server.infer("http", "m", {"x": strings})["y"].tolist() == strings.tolist()


LINGERING = """
import subprocess

class TritonPythonModel:
    def initialize(self, args):
        subprocess.Popen(["sleep", "600"], start_new_session=True)

    def execute(self, requests):
        open(os.environ["OPWEAVE_MODEL_DIR"] + "/hung", "w").close()
        time.sleep(600)
"""


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_nothing_outlives_the_server(tmp_path, ending):
    root = write_files(tmp_path / "models", {"hungry.onnx": HUNGRY, **python_model("m", X_TO_Y, LINGERING)})
    (scratch := tmp_path / "scratch").mkdir()
    with Server(root, "--allow-python", "--drain-seconds", 0, env={"TMPDIR": str(scratch)}) as server:
        connection = send(server, "m", tensor([1]))
        wait_for((root / "m/1/hung").exists)
        descendants = psutil.Process(server.process.pid).children(recursive=True)
        assert len(descendants) >= 4 and list(scratch.iterdir())
        getattr(server.process, ending)()
        wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in descendants))
        wait_for(lambda: not list(scratch.iterdir()))
        connection.close()


def test_a_start_removes_the_scratch_of_a_killed_server_and_no_other(tmp_path):
    root = write_files(tmp_path / "models", {"m.onnx": adder(1)})
    scratch = write_files(tmp_path / "scratch", {"opweave-notes/lock": ""})
    environment = {"TMPDIR": str(scratch)}
    with Server(root, env=environment):
        kept = set(scratch.iterdir())
        with Server(root, env=environment) as killed:
            (left,) = set(scratch.iterdir()) - kept
            # As when a container is killed: no process is left to clean up.
            front = psutil.Process(killed.process.pid)
            processes = [front, *front.children(recursive=True)]
            for process in processes:
                process.suspend()
            for process in reversed(processes):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        wait_for(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes))
        assert list(left.glob("*/m.onnx"))
        with Server(root, env=environment):
            assert not left.exists()
            assert len(kept) == 2 and kept < set(scratch.iterdir())


def test_the_library_starts_no_process(tmp_path):
    script = "import sys, opweave, psutil; opweave.load(sys.argv[1]); print(psutil.Process().children())"
    file = write_files(tmp_path, {"m.onnx": adder(1)}) / "m.onnx"
    assert subprocess.check_output([sys.executable, "-c", script, file], text=True) == "[]\n"
