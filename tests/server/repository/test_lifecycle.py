"""Loading, swapping, unloading and evicting models."""

import base64
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.models import parse, save_text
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
    wait_for,
    write_files,
)

READY, UNLOADED = ("READY", None), ("UNAVAILABLE", "unloaded")
POLL = ["--model-control", "poll", "--poll-seconds", "0.05"]


def serves(server, model):
    reply = ask(server, model, row(0))
    return data(reply)[0] if reply.status == 200 else None


@contextmanager
def under_load(server, model):
    """Sends requests all the while, and gives the answers."""
    answers, stop = [], threading.Event()

    def load():
        while not stop.wait(0.002) and len(answers) < 100_000:
            answers.append(serves(server, model))

    with ThreadPoolExecutor(2) as pool:
        running = [pool.submit(load) for _ in range(2)]
        try:
            yield answers
        finally:
            stop.set()
    for each in running:
        each.result()


def test_polling_swaps_versions_and_keeps_the_old_one_when_the_new_one_fails(tmp_path):
    write_files(tmp_path, {"m/1/model.onnx": adder(1), "gone/1/model.onnx": adder(0)})
    whole = parse(adder(3)).SerializeToString()
    with Server(tmp_path, *POLL) as server, under_load(server, "m") as answers:
        write_files(
            tmp_path, {"m/2/model.onnx": adder(2), "new/1/model.onnx": adder(9), ".hidden/1/model.onnx": adder(0)}
        )
        shutil.rmtree(tmp_path / "gone")
        wait_for(lambda: index(server) == {("m", "1"): UNLOADED, ("m", "2"): READY, ("new", "1"): READY})

        write_files(tmp_path, {"m/3/model.onnx": whole[:40]})
        wait_for(lambda: "truncated" in str(index(server).get(("m", "3"))))
        assert serves(server, "m") == 2

        np.savez(tmp_path / "m/3/io.npz", **{"in:x": np.float32([[1]]), "out:y": np.float32([[5]])})
        write_files(tmp_path, {"m/3/model.onnx": whole})
        wait_for(lambda: "output 'y' differs from the answer in" in str(index(server).get(("m", "3"))))
        assert serves(server, "m") == 2

        np.savez(tmp_path / "m/3/io.npz", **{"in:x": np.float32([[1]]), "out:y": np.float32([[4]])})
        wait_for(lambda: serves(server, "m") == 3)

        write_files(tmp_path, {"m/config.pbtxt": "max_batch_size: many"})
        wait_for(lambda: "config.pbtxt:1" in str(index(server).get(("m", None))))
        assert server.post("/v2/repository/models/m/load").status == 400
    assert set(answers) == {1, 2, 3}


def test_polling_waits_for_files_to_settle(tmp_path):
    whole = parse(adder(2), padding=np.zeros(100, np.float32)).SerializeToString()
    write_files(tmp_path, {"m/1/model.onnx": adder(1), "m/2/.keep": b""})
    (tmp_path / "m/2").rename(tmp_path / ".staging")
    with Server(tmp_path, *POLL) as server:
        (tmp_path / ".staging").rename(tmp_path / "m/2")
        with (tmp_path / "m/2/model.onnx").open("wb", buffering=0) as file:
            for at in range(0, len(whole), 4):
                file.write(whole[at : at + 4])
                threading.Event().wait(0.02)
        wait_for(lambda: serves(server, "m") == 2)
        assert "truncated" not in server.output


def test_polling_follows_a_kubernetes_volume(tmp_path):
    write_files(
        tmp_path, {"..first/m.onnx": adder(1), "..second/m.onnx": adder(2), "lost+found/1/model.onnx": adder(0)}
    )
    (tmp_path / "..data").symlink_to("..first")
    (tmp_path / "m.onnx").symlink_to("..data/m.onnx")
    with Server(tmp_path, *POLL) as server, under_load(server, "m") as answers:
        (tmp_path / "..data_tmp").symlink_to("..second")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        shutil.rmtree(tmp_path / "..first")
        wait_for(lambda: serves(server, "m") == 2)
        assert index(server) == {("m", "1"): READY}
    assert None not in answers


@pytest.fixture(scope="module")
def explicit(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("gate"))
    steps = 'step { model_name: "a" input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } }'
    files = {
        **{f"{name}/1/model.onnx": adder(1) for name in ("a", "b", "first")},
        "gated/1/model.onnxtxt": f"g (float[n, 1] x) => (y) {{ y = {gate.node}(x) }}",
        "both/config.pbtxt": f"""max_batch_size: 2 ensemble_scheduling {{ {steps} }}
            input {{ name: "x" data_type: TYPE_FP32 dims: 1 }} output {{ name: "y" data_type: TYPE_FP32 dims: 1 }}""",
    }
    root = write_files(tmp_path_factory.mktemp("outer") / "models", files)
    save_text(root.parent / "outside/1/model.onnx", adder(1))
    with Server(root, "--model-control", "explicit", "--load-model", "first", "--allow-python", *PLUGIN) as server:
        assert index(server) == {(name, None): (None, None) for name in ("a", "b", "both", "gated")} | {
            ("first", "1"): READY
        }
        yield server, root, gate


def test_load_and_unload(explicit, transport):
    server, root, _ = explicit
    with server.client(transport) as client:
        assert serves(server, "b") is None
        client.load_model("b")
        assert serves(server, "b") == 1
        client.load_model("b", config=json.dumps({"max_batch_size": 5}))
        assert server.get("/v2/models/b/config").json["max_batch_size"] == 5
        client.load_model("b")
        assert server.get("/v2/models/b/config").json["max_batch_size"] == 32
        client.unload_model("b")
        client.unload_model("nothing")
        assert not client.is_model_ready("b")
        wait_for(lambda: index(server)["b", "1"] == UNLOADED)

        write_files(root, {f"late_{transport}/4/model.onnx": adder(4)})
        client.load_model(f"late_{transport}")
        assert serves(server, f"late_{transport}") == 4
        with pytest.raises(InferenceServerException, match="not in the repository"):
            client.load_model("nothing")
    assert {row["state"] for row in server.post("/v2/repository/index", {"ready": True}).json} == {"READY"}


def test_an_ensemble_brings_its_steps_and_takes_them_away(explicit):
    server = explicit[0]
    with server.client("http") as client:
        client.load_model("both")
        assert (serves(server, "both"), serves(server, "a")) == (1, 1)
        client.unload_model("both", unload_dependents=True)
        assert (serves(server, "both"), serves(server, "a")) == (None, None)


def chain(*models):
    names = ["x", *(f"t{n}" for n in range(len(models) - 1)), "y"]
    step = 'step { model_name: "%s" input_map { key: "x" value: "%s" } output_map { key: "y" value: "%s" } }'
    steps = " ".join(step % each for each in zip(models, names, names[1:], strict=False))
    edges = 'input { name: "x" data_type: TYPE_FP32 dims: 1 } output { name: "y" data_type: TYPE_FP32 dims: 1 }'
    return f"max_batch_size: 2 {edges} ensemble_scheduling {{ {steps} }}"


def test_an_ensemble_follows_its_steps(explicit):
    server, root, gate = explicit
    steps = {"held/1/model.onnxtxt": (root / "gated/1/model.onnxtxt").read_bytes(), "step/1/model.onnx": adder(1)}
    write_files(root, steps | {"e/config.pbtxt": chain("held", "step", "first")})
    with server.client("http") as client:
        client.load_model("e")
        client.unload_model("step")
        assert not client.is_model_ready("e")
        write_files(root, {"step/2/model.onnx": adder(10)})
        client.load_model("e")
        assert client.is_model_ready("e") and serves(server, "e") == 11
        gate.close()
        running = send(server, "e", row(0))
        gate.wait_until_entered()
        client.unload_model("e", unload_dependents=True)
        gate.open()
        assert data(read_reply(running)) == [11]
        wait_for(lambda: not client.is_model_ready("step"))
        assert client.is_model_ready("first")


def test_ensembles_that_contain_each_other_fail_even_when_loaded_at_once(explicit):
    server, root, _ = explicit
    write_files(root, {"ping/config.pbtxt": chain("pong"), "pong/config.pbtxt": chain("ping")})
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda name: server.post(f"/v2/repository/models/{name}/load"), ["ping", "pong"]))
    assert [reply.status for reply in replies] == [400, 400]


def test_a_warm_up_may_call_a_model_that_has_yet_to_load(tmp_path):
    caller = """
        import triton_python_backend_utils as pb
        class TritonPythonModel:
            def execute(self, requests):
                call = pb.InferenceRequest(model_name="b", inputs=requests[0].inputs(), requested_output_names=["y"])
                return [call.exec()]
    """
    config = """input { name: "x" data_type: TYPE_FP32 dims: [1, 1] }
        output { name: "y" data_type: TYPE_FP32 dims: [1, 1] }
        model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: [1, 1] zero_data: true } } }"""
    write_files(tmp_path, {"a/1/model.py": caller, "a/config.pbtxt": config, "b.onnx": adder(4)})
    with Server(tmp_path, "--model-control", "lazy", "--memory-budget", "1GB", "--allow-python") as server:
        assert serves(server, "a") == 4


def test_unloading_lets_the_work_in_flight_finish(explicit):
    server, _, gate = explicit
    server.post("/v2/repository/models/gated/load")
    gate.close()
    running = send(server, "gated", row(8))
    gate.wait_until_entered()
    assert server.post("/v2/repository/models/gated/unload").status == 200
    assert index(server)["gated", "1"][0] == "UNLOADING"
    gate.open()
    assert data(read_reply(running)) == [8]
    wait_for(lambda: index(server)["gated", "1"] == UNLOADED)


def test_uploads(explicit, transport):
    server, root, _ = explicit
    model = parse(adder(7)).SerializeToString()
    with server.client(transport) as client:
        client.load_model("sent", config="{}", files={"file:1/model.onnx": model})
        assert serves(server, "sent") == 7 and not (root / "sent").exists()
        for config, files, cause in [
            (None, {"file:1/model.onnx": model}, "needs the parameter 'config'"),
            ("{}", {"file:../first/1/model.onnx": model}, "plain path inside"),
            ("{}", {"file:/tmp/model.onnx": model}, "plain path inside"),
            ("{}", {"file:1/model.onnx": model[:20]}, "truncated"),
            ("{", {"file:1/model.onnx": model}, "config in the request is not valid"),
            ('{"backend": "python"}', {"file:1/model.py": b"print()"}, "never comes from an uploaded file"),
            ('{"default_model_filename": "m.PY"}', {"file:1/m.PY": b"print()"}, "never comes from an uploaded file"),
        ]:
            with pytest.raises(InferenceServerException, match=cause):
                client.load_model("sent", config=config, files=files)
            assert serves(server, "sent") == 7


@pytest.mark.parametrize("name", ["..%2Foutside", "../outside", "..", "%2Ftmp"])
def test_a_name_cannot_leave_the_repository(explicit, name):
    files = {"config": "{}", "file:1/model.onnx": base64.b64encode(parse(adder(7)).SerializeToString()).decode()}
    for body in {}, {"parameters": files}:
        reply = explicit[0].post(f"/v2/repository/models/{name}/load", body)
        assert reply.status == 400 and "is not a model name" in reply.json["error"]


def test_lazy_loading_happens_once_and_is_retried_when_the_files_change(tmp_path):
    counter = """
        import triton_python_backend_utils as pb
        print("imported")
        class TritonPythonModel:
            def execute(self, requests):
                return [pb.InferenceResponse([pb.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
    """
    config = (
        'input { name: "x" data_type: TYPE_FP32 dims: [1, 1] } output { name: "y" data_type: TYPE_FP32 dims: [1, 1] }'
    )
    write_files(tmp_path, {"m/1/model.py": counter, "m/config.pbtxt": config, "bad.onnx": b"", "other.onnx": adder(1)})
    with Server(tmp_path, "--model-control", "lazy", "--allow-python") as server, ThreadPoolExecutor(16) as pool:
        assert server.get("/v2/health/ready").status == 200 and "imported" not in server.output
        assert server.get("/v2/models/m/ready").status == 200
        assert list(pool.map(lambda _: serves(server, "m"), range(16))) == [0] * 16
        assert server.output.count("imported") == 1 and ("other", None) in index(server)
        assert server.get("/v2/models/other").json["versions"] == ["1"]
        assert "is empty" in ask(server, "bad", row(0)).json["error"]
        write_files(tmp_path, {"bad.onnx": adder(5)})
        assert serves(server, "bad") == 5
        write_files(tmp_path, {"late.onnx": adder(6)})
        assert (serves(server, "late"), serves(server, "never")) == (6, None)


def test_the_budget_evicts_the_least_recently_used(tmp_path):
    text = "g (float[n, 1] x) => (y) { i = Cast <to = 7> (x)  y = Gather(table, i) }"
    for n, name in enumerate("abc"):
        save_text(tmp_path / f"{name}.onnx", text, table=np.full(20_000_000, n, np.float32))
    save_text(tmp_path / "huge.onnx", text, table=np.zeros(56_000_000, np.float32))

    def loaded():
        return "".join(name for (name, _), state in index(server).items() if state == READY)

    with Server(tmp_path, "--model-control", "lazy", "--memory-budget", "220MB") as server:
        assert [serves(server, name) for name in "aba"] == [0, 1, 0] and loaded() == "ab"
        assert (serves(server, "c"), loaded()) == (2, "ac")
        assert (serves(server, "b"), loaded()) == (1, "bc")
        assert server.statistics("b")["inference_count"] == 2
        assert "--memory-budget is 220000000" in ask(server, "huge", row(0)).json["error"]
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda name: serves(server, name), "abc" * 2)) == [0, 1, 2] * 2
