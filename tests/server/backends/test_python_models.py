"""model.py models, ensembles, and the streams that decoupled models answer on."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from tests.support.python_models import HEADER, X_TO_Y, ensemble, python_model, tensors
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
    streamed,
    tensor,
    wait_for,
    write_files,
)

FILES = {
    **python_model(
        "tokenizer",
        "max_batch_size: 8 dynamic_batching {}\n" + tensors("input", text="STRING") + tensors("output", ids="INT64"),
        """
        from vocabulary import WORDS

        class TritonPythonModel:
            def initialize(self, args):
                config = json.loads(args["model_config"])
                ids = pb_utils.get_output_config_by_name(config, "ids")
                self.dtype = pb_utils.triton_string_to_numpy(ids["data_type"])
                self.folder = os.path.join(args["model_repository"], args["model_version"])
                pb_utils.Logger.log_info("the tokenizer is up")

            def execute(self, requests):
                responses = []
                for request in requests:
                    (text,) = pb_utils.get_input_tensor_by_name(request, "text").as_numpy()[0]
                    if text == b"?":
                        error = pb_utils.TritonError("no questions", pb_utils.TritonError.INVALID_ARG)
                        responses.append(pb_utils.InferenceResponse(output_tensors=[], error=error))
                        continue
                    ids = np.array([[WORDS[word] for word in text.decode().split()]], self.dtype)
                    responses.append(pb_utils.InferenceResponse(output_tensors=[pb_utils.Tensor("ids", ids)]))
                return responses

            def finalize(self):
                open(os.path.join(self.folder, ".finalized"), "w").close()
        """,
    ),
    "tokenizer/1/vocabulary.py": 'WORDS = {"one": 1, "two": 2, "drei": 3}',
    **python_model(
        "mortal",
        X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                if requests[0].inputs()[0].as_numpy()[0] < 0:
                    os._exit(9)
                return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([os.getpid()]))])]
        """,
    ),
    **python_model(
        "caller",
        X_TO_Y,
        """
        class TritonPythonModel:
            async def execute(self, requests):
                x, target = requests[0].inputs()[0].as_numpy(), json.loads(requests[0].parameters())["target"]
                calls = [
                    pb_utils.InferenceRequest(model_name=target, requested_output_names=["y"], inputs=[given])
                    for given in (pb_utils.Tensor("x", value.reshape(1, 1)) for value in x)
                ]
                if target == "counter":
                    responses = [r for r in calls[0].exec(decoupled=True) if r.output_tensors()]
                else:
                    responses = [calls[0].exec(), *await asyncio.gather(*(call.async_exec() for call in calls[1:]))]
                if responses[0].has_error():
                    raise pb_utils.TritonModelException(responses[0].error().message())
                y = np.concatenate([pb_utils.get_output_tensor_by_name(r, "y").as_numpy().ravel() for r in responses])
                capsule = pb_utils.Tensor("y", y).to_dlpack()
                return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("y", capsule)])]
        """,
    ),
    **python_model(
        "counter",
        "model_transaction_policy { decoupled: true }\n" + X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                for request in requests:
                    threading.Thread(target=self.count, args=[request]).start()

            def count(self, request):
                sender = request.get_response_sender()
                for n in range(int(request.inputs()[0].as_numpy()[0])):
                    sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([n]))]))
                sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
        """,
    ),
    **python_model(
        "pair",
        "instance_group { count: 2 kind: KIND_CPU }\n" + X_TO_Y,
        """
        class TritonPythonModel:
            def initialize(self, args):
                self.name = args["model_instance_name"]

            def execute(self, requests):
                # It only answers once both instances are at work.
                folder = pb_utils.get_model_dir()
                open(os.path.join(folder, "." + self.name), "w").close()
                while len([name for name in os.listdir(folder) if name.startswith(".pair")]) < 2:
                    time.sleep(0.01)
                return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([os.getpid()]))])]
        """,
    ),
    **python_model(
        "mistyped",
        X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                name = json.loads(requests[0].parameters())["name"]
                return [pb_utils.InferenceResponse([pb_utils.Tensor(name, np.float64([0.1]))])]
        """,
    ),
    **python_model(
        "joiner",
        "max_batch_size: 2 dynamic_batching { max_queue_delay_microseconds: 60000000 }\n" + X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                sizes = np.float32([[request.inputs()[0].shape()[1] for request in requests]])
                return [pb_utils.InferenceResponse([pb_utils.Tensor("y", sizes)]) for _ in requests]
        """,
    ),
    **python_model(
        "careless",
        "model_transaction_policy { decoupled: true }\n" + X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                sender = requests[0].get_response_sender()
                sender.send(pb_utils.InferenceResponse(error=pb_utils.TritonError("a hiccup")))
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32([1]))]))
        """,
    ),
    **python_model("stillborn", X_TO_Y, "import a_missing_package"),
    "described/1/model.py": HEADER
    + """
class TritonPythonModel:
    @staticmethod
    def auto_complete_config(config):
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        config.set_max_batch_size(4)
        config.set_dynamic_batching()
        return config

    def execute(self, requests):
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", r.inputs()[0].as_numpy() * 2)]) for r in requests]
""",
    "plus1/1/model.onnx": adder(1),
    "squares/1/model.onnxtxt": "g (int64[n, k] ids) => (y) { f = Cast <to = 1> (ids)  y = mir.mul(f, f) }",
    **ensemble(
        "text",
        "max_batch_size: 8\n" + tensors("input", sentence="STRING") + tensors("output", result="FP32", tokens="INT64"),
        ("squares", {"ids": "tokens"}, {"y": "result"}),
        ("tokenizer", {"text": "sentence"}, {"ids": "tokens"}),
    ),
    **ensemble(
        "twice", "max_batch_size: 8\n" + X_TO_Y, ("plus1", {"x": "x"}, {"y": "m"}), ("gated", {"x": "m"}, {"y": "y"})
    ),
    **ensemble("nested", X_TO_Y, ("twice", {"x": "x"}, {"y": "m"}), ("plus1", {"x": "m"}, {"y": "y"})),
    **ensemble("fan", X_TO_Y, ("counter", {"x": "x"}, {"y": "m"}), ("plus1", {"x": "m"}, {"y": "y"})),
    **ensemble("no_step", X_TO_Y, ("nothing", {"x": "x"}, {"y": "y"})),
    **ensemble("no_source", X_TO_Y, ("plus1", {"x": "m"}, {"y": "y"})),
    **ensemble("wrong_type", X_TO_Y, ("squares", {"ids": "x"}, {"y": "y"})),
    **ensemble("circular", X_TO_Y, ("plus1", {"x": "m"}, {"y": "y"}), ("plus1", {"x": "y"}, {"y": "m"})),
    **ensemble("recursive", X_TO_Y, ("recursive", {"x": "x"}, {"y": "y"})),
}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    gated = {"gated/1/model.onnxtxt": f"g (float[n, 1] x) => (y) {{ y = {gate.node}(x) }}"}
    root = write_files(tmp_path_factory.mktemp("models"), FILES | gated)
    with Server(root, "--allow-python", *PLUGIN, "--threads", "1") as running:
        yield running
        running.process.terminate()
        assert running.process.wait(30) == 0 and (root / "tokenizer/1/.finalized").exists()


def sentence(text):
    return {"sentence": np.array([[text.encode()]], object)}


def test_a_tokenizer_in_an_ensemble(server, transport):
    answers = server.infer(transport, "text", sentence("two one drei"))
    assert (answers["tokens"].tolist(), answers["result"].tolist()) == ([[2, 1, 3]], [[4, 1, 9]])
    assert "tokenizer: the tokenizer is up" in server.output
    assert server.get("/v2/models/text").json["platform"] == "ensemble"


def test_empty_tensors_pass_through(server):
    reply = ask(server, "text", tensor([""], [1, 1], "BYTES", "sentence"))
    assert [(output["shape"], output["data"]) for output in reply.json["outputs"]] == [([1, 0], [])] * 2


def test_errors_of_a_step_reach_the_client_and_spare_the_others(server):
    texts = ["?", "vier", *["one"] * 30]
    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(lambda text: ask(server, "text", tensor([text], [1, 1], "BYTES", "sentence")), texts))
    assert [reply.status for reply in replies] == [400, 500, *[200] * 30]
    assert replies[0].json["error"] == "in ensemble 'text', step 'tokenizer': no questions"
    assert re.search(r"KeyError: 'vier' \(model.py, line \d+\)", replies[1].json["error"])


def test_each_step_is_batched(server, gate):
    gate.close()
    waiting = [send(server, "twice", row(0))]
    gate.wait_until_entered()
    waiting += [send(server, "twice", row(n)) for n in range(1, 6)]
    wait_for(lambda: server.metric("opweave_queue_depth", model="gated") == 5)
    waiting.pop().close()
    wait_for(lambda: server.metric("opweave_queue_depth", model="gated") == 4)
    gate.open()
    assert [data(read_reply(connection)) for connection in waiting] == [[1], [2], [3], [4], [5]]
    assert list(map(sorted, gate.batches)) == [[1], [2, 3, 4, 5]]


def test_an_ensemble_of_ensembles_without_a_batch_axis(server):
    reply = ask(server, "nested", tensor([5]))
    assert (data(reply), reply.json["outputs"][0]["shape"]) == ([7], [1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("no_step", r"config.pbtxt:5: .*step 'nothing': .*is not found"),
        ("no_source", "nothing makes the tensor 'm'"),
        ("wrong_type", r"'x' is FP32 \[-1\], and step 'squares' takes INT64"),
        ("circular", "depends on its own result"),
        ("recursive", "contain each other or themselves"),
        ("stillborn", r"model.py: ModuleNotFoundError: .*a_missing_package.*line 4"),
    ],
)
def test_models_that_cannot_load(server, name, cause):
    assert re.search(cause, index(server)[name, "1"][1])


def test_a_process_that_dies_is_replaced(server):
    (first,) = data(ask(server, "mortal", tensor([1])))
    assert first != server.process.pid
    reply = ask(server, "mortal", tensor([-1]))
    assert reply.status == 500 and "ended with status 9" in reply.json["error"]
    (second,) = data(ask(server, "mortal", tensor([1])))
    os.kill(int(second), signal.SIGKILL)
    wait_for(lambda: "was ended by SIGKILL" in server.output)
    assert len({first, second, *data(ask(server, "mortal", tensor([1])))}) == 3


def test_instances_work_at_the_same_time(server):
    waiting = [send(server, "pair", tensor([1])) for _ in range(2)]
    assert len({data(read_reply(connection))[0] for connection in waiting}) == 2


def test_calls_to_other_models(server):
    assert data(ask(server, "caller", tensor([1, 2, 3]), target="plus1")) == [2, 3, 4]
    assert data(ask(server, "caller", tensor([3]), target="counter")) == [0, 1, 2]
    assert "Request for unknown model: 'nothing'" in ask(server, "caller", tensor([1]), target="nothing").json["error"]


def test_a_config_from_the_model_itself(server):
    assert server.get("/v2/models/described/config").json["max_batch_size"] == 4
    assert data(ask(server, "described", row(4))) == [8]


def test_an_output_keeps_its_own_type_but_must_have_a_known_name(server):
    (output,) = ask(server, "mistyped", tensor([1]), name="y").json["outputs"]
    assert (output["datatype"], output["data"]) == ("FP64", [0.1])
    assert "output 'why', which its config lacks" in ask(server, "mistyped", tensor([1]), name="why").json["error"]


def test_only_equal_shapes_share_a_batch(server):
    waiting = [send(server, "joiner", row(*[0] * size)) for size in (2, 3, 3, 2)]
    assert [data(read_reply(connection)) for connection in waiting] == [[2, 2], [3, 3], [3, 3], [2, 2]]


def test_a_decoupled_model_may_go_on_after_an_error_and_forget_to_end(server):
    error, reply = streamed(server, [("careless", {"x": np.float32([1])}, {})])
    assert "a hiccup" in str(error) and reply.as_numpy("y") == 1


def described(reply):
    response, y = reply.get_response(), reply.as_numpy("y")
    return response.id, None if y is None else y.item(), response.parameters["triton_final_response"].bool_param


def test_decoupled_replies(server):
    def count(model, n, **options):
        return list(map(described, streamed(server, [(model, {"x": np.float32([n])}, {"request_id": "r"} | options)])))

    assert count("counter", 3) == [("r", n, False) for n in range(3)]
    assert count("counter", 0) == []
    assert count("counter", 1, enable_empty_final_response=True) == [("r", 0, False), ("r", None, True)]
    assert count("fan", 3, enable_empty_final_response=True) == [
        *(("r", n, False) for n in (1, 2, 3)),
        ("r", None, True),
    ]
    for transport in "http", "grpc":
        with pytest.raises(InferenceServerException, match="only answers on a gRPC stream"):
            server.infer(transport, "counter", {"x": np.float32([1])})


def test_a_stream_keeps_its_order_across_models_and_errors(server):
    models = ["twice", "plus1", "nothing", "described"] * 200
    replies = streamed(
        server, [(m, {"x": np.float32([[n]])}, {"request_id": str(n)}) for n, m in enumerate(models, 1000)]
    )
    assert len(replies) == len(models)
    for n, (model, reply) in enumerate(zip(models, replies, strict=True), 1000):
        if model == "nothing":
            assert "Request for unknown model" in str(reply)
        else:
            assert described(reply) == (str(n), 2 * n if model == "described" else n + 1, True)


def test_children_do_not_outlive_a_killed_server(tmp_path):
    write_files(tmp_path, {name: text for name, text in FILES.items() if name.startswith("mortal")})
    with Server(tmp_path, "--allow-python") as server:
        status = Path(f"/proc/{int(data(ask(server, 'mortal', tensor([1])))[0])}/stat")
        assert status.exists()

    def ended():
        try:
            return ") Z " in status.read_text()
        except OSError:
            return True

    wait_for(ended)
