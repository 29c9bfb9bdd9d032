"""`triton_python_backend_utils` and the surroundings of a model.py. Expected values follow Triton's Python backend."""

import json
import queue
import textwrap

import numpy as np
import pytest

from tests.support.python_models import X_TO_Y, ensemble, python_model, tensors
from tests.support.server import (
    Server,
    adder,
    ask,
    data,
    infer_inputs,
    read_reply,
    row,
    send,
    streamed,
    tensor,
    wait_for,
    write_files,
)

DECOUPLED = "model_transaction_policy { decoupled: true }\n"
HELPERS = """
def respond(*values, **options):
    return pb_utils.InferenceResponse([pb_utils.Tensor("y", np.float32(values))], **options)

def request_to(model, value=1, **options):
    inputs = [pb_utils.Tensor("x", np.float32([value]))]
    return pb_utils.InferenceRequest(model_name=model, inputs=inputs, requested_output_names=["y"], **options)

def marker(name):
    return os.path.join(pb_utils.get_model_dir(), "..", "..", "." + name)

FINAL = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
"""
# Runs the code that a request brings, and answers with what that leaves in `result`.
SHELL = """
from .beside import VALUE

def in_another_process(number):
    return number + VALUE, pb_utils.Tensor("t", np.zeros(2)).shape()

class TritonPythonModel:
    def initialize(self, args):
        self.args = args

    def execute(self, requests):
        names = globals() | {"self": self, "request": requests[0], "result": None}
        try:
            exec(json.loads(requests[0].parameters())["code"], names)
            text = json.dumps(names["result"])
        finally:
            names.clear()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", np.array([text]))])]

    async def is_ready(self):
        return eval(getattr(self, "ready", "True"))
"""
SHELL_CONFIG = tensors("input", x="FP32") + tensors("output", y="STRING")


def model(name, config, code):
    return python_model(name, config, HELPERS + textwrap.dedent(code))


def shell(name):
    return model(name, SHELL_CONFIG, SHELL) | {f"{name}/1/beside.py": "VALUE = 7"}


def completing(name, config, line):
    code = f"""
        class TritonPythonModel:
            @staticmethod
            def auto_complete_config(config):
                config.add_input(dict(name="x", data_type="TYPE_FP32", dims=[-1]))
                config.add_output(dict(name="y", data_type="TYPE_FP32", dims=[-1]))
                {line}
                return config

            def initialize(self, args):
                self.config = json.loads(args["model_config"])

            def execute(self, requests):
                return [respond([self.config["max_batch_size"], self.config["output"][0]["label_filename"] == ""])]
    """
    return model(name, config, code)


FILES = {
    **shell("shell"),
    **shell("other"),
    "shell/1/colorsys.py": "raise ImportError('this hides the standard library')",
    "shell/1/shadowed.py": "PLACE = 'version'",
    "shell/shadowed.py": "PLACE = 'model'",
    "shell/common.py": "PLACE = 'model'",
    "plus1/1/model.onnx": adder(1),
    "spare/1/model.onnx": adder(2),
    **model(
        "annotated",
        "response_cache { enable: true }\n" + X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                (request,) = requests
                sender = request.get_response_sender()
                parameters = {"id": request.request_id(), "flags": request.flags(), "big": -2**40, "done": True}
                threading.Timer(0.01, sender.send, [respond(1, parameters=parameters)]).start()
        """,
    ),
    **model(
        "steps",
        DECOUPLED + X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                for n in range(3):
                    requests[0].get_response_sender().send(respond(n, parameters={"n": n}), FINAL * (n == 2))
        """,
    ),
    **ensemble("fan", X_TO_Y, ("steps", {"x": "x"}, {"y": "m"}), ("plus1", {"x": "m"}, {"y": "y"})),
    **model(
        "endless",
        DECOUPLED + X_TO_Y,
        """
        class TritonPythonModel:
            async def execute(self, requests):
                name, sender = requests[0].request_id(), requests[0].get_response_sender()
                sender.send(respond(1))
                while not (sender.is_cancelled() and requests[0].is_cancelled()):
                    await asyncio.sleep(0.01)
                open(marker(name), "w").close()
                error = pb_utils.TritonError("stopped", pb_utils.TritonError.CANCELLED)
                sender.send(pb_utils.InferenceResponse(error=error), FINAL)
        """,
    ),
    **model(
        "countdown",
        DECOUPLED
        + X_TO_Y
        + """max_batch_size: 2 sequence_batching {
            iterative_sequence: true
            control_input { name: "start" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } }
        }""",
        """
        class TritonPythonModel:
            left = {}

            def execute(self, requests):
                for request in requests:
                    start = pb_utils.get_input_tensor_by_name(request, "start").as_numpy().item()
                    if start:
                        self.left[request.correlation_id()] = request.inputs()[0].as_numpy().item()
                    left = self.left[request.correlation_id()] = self.left[request.correlation_id()] - 1
                    response = respond([left, start, request.flags(), len(requests)])
                    request.get_response_sender().send(response, 0 if left else FINAL)
                    if left:
                        request.set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                time.sleep(0.005)
        """,
    ),
    **model(
        "needy",
        X_TO_Y,
        """
        class TritonPythonModel:
            def initialize(self, args):
                pb_utils.load_model("plus1")
                self.family = pb_utils.MetricFamily("needy_starts", "", pb_utils.MetricFamily.COUNTER)
                self.family.Metric().increment(1)

            def execute(self, requests):
                return [request_to("plus1").exec()]
        """,
    ),
    **model(
        "evasive",
        X_TO_Y,
        """
        class TritonPythonModel:
            def execute(self, requests):
                if json.loads(requests[0].parameters()):
                    requests[0].set_release_flags(pb_utils.TRITONSERVER_REQUEST_RELEASE_RESCHEDULE)
                return [None]
        """,
    ),
    **completing("completed", 'max_batch_size: 2 input { name: "x" }', "config.set_max_batch_size(4)"),
    **completing("contradicted", "max_batch_size: 8", "config.set_max_batch_size(4)"),
    **completing("selfish", "", "pb_utils.load_model('selfish')"),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_files(tmp_path_factory.mktemp("models"), FILES)


@pytest.fixture(scope="module")
def server(root):
    with Server(root, "--allow-python", "--model-control", "lazy", "--log-requests") as running:
        yield running


def run(server, code, name="shell"):
    return json.loads(data(ask(server, name, tensor([1]), code=textwrap.dedent(code)))[0])


def error_of(server, code):
    reply = ask(server, "shell", tensor([1]), code=textwrap.dedent(code))
    assert reply.status == 500
    return reply.json["error"]


def load(server, name):
    return server.post(f"/v2/repository/models/{name}/load")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("__name__, VALUE, __import__('sys').argv", ["1.model", 7, [""]]),
        ("[__import__(name).PLACE for name in ('shadowed', 'common')]", ["version", "model"]),
        ("__import__('colorsys').ONE_THIRD", 1 / 3),
        ("__import__('c_python_backend_utils').Tensor is pb_utils.Tensor", True),
        ("self.args['model_instance_name'], self.args['model_instance_kind']", ["shell_0", "CPU"]),
        ("request.requested_output_names() == {'y'}, request.trace().get_context()", [True, None]),
        ("request.inputs()[0].triton_dtype()", 11),
        ("pb_utils.is_model_ready('shell', '1'), pb_utils.is_model_ready('shell', '2')", [True, False]),
        ("pb_utils.is_model_ready('nothing')", False),
    ],
)
def test_what_a_model_sees(server, expression, expected):
    assert run(server, f"result = {expression}") == expected


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_multiprocessing(server, method):
    code = f"""
        import multiprocessing
        with multiprocessing.get_context({method!r}).Pool(1) as pool:
            result = pool.apply(in_another_process, [1])
    """
    assert run(server, code) == [8, [2]]


def test_the_trace_context_of_the_client(server):
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
    body = {"inputs": [tensor([1])], "parameters": {"code": "result = json.loads(request.trace().get_context())"}}
    reply = server.post("/v2/models/shell/infer", body, {"traceparent": parent})
    assert json.loads(data(reply)[0]) == {"traceparent": parent}


@pytest.mark.parametrize(("expression", "status"), [("False", 400), ("1", 400), ("1 / 0", 400), ("True", 200)])
def test_is_ready_decides_at_each_check(server, expression, status):
    run(server, f"self.ready = {expression!r}", "other")
    assert server.get("/v2/models/other/ready").status == status
    with server.client("grpc") as client:
        assert client.is_model_ready("other") == (status == 200)
    assert run(server, "result = pb_utils.is_model_ready('other')") == (status == 200)


def test_auto_complete_fills_in_but_does_not_contradict(server):
    assert data(ask(server, "completed", row(1))) == [4, 1]
    assert "max_batch_size 8, and the model only takes 4" in load(server, "contradicted").json["error"]


def test_response_parameters_reach_clients_also_from_the_cache(server):
    expected = {"id": "r", "flags": 0, "big": -(2**40), "done": True}
    body = {"id": "r", "inputs": [tensor([1])]}
    assert server.post("/v2/models/annotated/infer", body).json["parameters"] == expected
    with server.client("grpc") as client:
        response = client.infer("annotated", infer_inputs("grpc", {"x": np.float32([1])})).get_response()
    assert {name: value.ListFields()[0][1] for name, value in response.parameters.items()} == expected
    assert response.parameters["done"].WhichOneof("parameter_choice") == "bool_param"


def test_a_call_carries_its_id_and_flags_and_returns_parameters(server):
    code = """
        call = request_to("annotated", 2, request_id="abc", correlation_id=5)
        call.set_flags(pb_utils.TRITONSERVER_REQUEST_FLAG_SEQUENCE_END)
        result = json.loads(call.exec().parameters())
    """
    assert run(server, code) == {"id": "abc", "flags": 2, "big": -(2**40), "done": True}


def test_each_decoupled_response_has_its_own_parameters_and_the_last_is_final(server):
    x = {"x": np.float32([1])}
    parameters = [reply.get_response().parameters for reply in streamed(server, [("steps", x, {})])]
    assert [(p["n"].int64_param, p["triton_final_response"].bool_param) for p in parameters] == [
        (0, False),
        (1, False),
        (2, True),
    ]
    assert [reply.as_numpy("y").item() for reply in streamed(server, [("fan", x, {})])] == [1, 2, 3]


def test_the_responses_of_a_decoupled_call_can_be_resumed_and_read_again(server):
    code = """
        responses = request_to("steps").exec(decoupled=True)
        parts = [next(responses)], list(responses), list(responses)
        result = [[json.loads(response.parameters())["n"] for response in part] for part in parts]
    """
    assert run(server, code) == [[0], [1, 2], [0, 1, 2]]
    assert "exec(decoupled=True)" in run(server, "result = request_to('steps').exec().error().message()")


def test_async_exec_sends_before_it_is_awaited(server):
    code = """
        async def main():
            code = "open(marker('called'), 'w').close()"
            future = request_to("other", parameters={"code": code}).async_exec()
            started = any(time.sleep(0.01) or os.path.exists(marker("called")) for _ in range(3000))
            return started, (await future).has_error()
        result = asyncio.run(main())
    """
    assert run(server, code) == [True, False]


def test_a_model_cancels_its_call(server, root):
    code = """
        responses = request_to("endless", request_id="by_model").exec(decoupled=True)
        responses.cancel()
        result = [each.has_error() and each.error().code() == pb_utils.TritonError.CANCELLED for each in responses]
    """
    assert run(server, code) == [False, True]
    assert (root / ".by_model").exists()


def test_the_calls_of_a_process_that_dies_are_cancelled(server, root):
    code = "request_to('endless', request_id='by_death').exec(decoupled=True); os._exit(1)"
    assert ask(server, "other", tensor([1]), code=code).status == 500
    wait_for((root / ".by_death").exists)


def test_a_client_cancels_its_stream(server, root):
    replies = queue.SimpleQueue()
    with server.client("grpc") as client:
        client.start_stream(lambda result, error: replies.put(result))
        client.async_stream_infer("endless", infer_inputs("grpc", {"x": np.float32([1])}), request_id="by_client")
        assert replies.get(timeout=60).as_numpy("y") == 1
        client.stop_stream(cancel_requests=True)
    wait_for((root / ".by_client").exists)


def test_an_http_client_disconnects(server, root):
    code = "open(marker('began'), 'w').close()\nwhile not request.is_cancelled(): time.sleep(0.01)"
    connection = send(server, "shell", tensor([1]), parameters={"code": code})
    wait_for((root / ".began").exists)
    connection.close()
    assert data(read_reply(send(server, "shell", tensor([1]), parameters={"code": "result = 1"}))) == ["1"]


def test_rescheduled_requests_share_batches_with_new_ones_and_can_be_cancelled(server):
    def ask_for(client, steps):
        client.async_stream_infer(
            "countdown", infer_inputs("grpc", {"x": np.float32([[steps]])}), request_id=str(steps)
        )

    replies = queue.SimpleQueue()
    with server.client("grpc") as client:
        client.start_stream(lambda result, error: replies.put(result))
        ask_for(client, 10**6)
        assert replies.get(timeout=60).as_numpy("y").tolist() == [[10**6 - 1, 1, 1, 1]]
        ask_for(client, 3)
        short = (reply for reply in iter(lambda: replies.get(timeout=60), None) if reply.get_response().id == "3")
        assert [next(short).as_numpy("y").tolist() for _ in range(3)] == [
            [[2, 1, 1, 2]],
            [[1, 0, 0, 2]],
            [[0, 0, 0, 2]],
        ]
        client.stop_stream(cancel_requests=True)
    wait_for(lambda: server.metric("opweave_requests_total", model="countdown", outcome="cancelled") == 1)


def test_rescheduling_needs_an_iterative_sequence(server):
    assert "iterative_sequence: true" in ask(server, "evasive", tensor([1]), reschedule=True).json["error"]


def test_a_request_that_gets_no_response_fails(server):
    assert "must give each request an InferenceResponse" in ask(server, "evasive", tensor([1])).json["error"]


def test_a_model_loads_and_unloads_others(server, root):
    code = f"""
        files = {{"file:1/model.onnx": open({str(root / "spare/1/model.onnx")!r}, "rb").read()}}
        result = [pb_utils.is_model_ready("uploaded")]
        pb_utils.load_model("uploaded", config="{{}}", files=files)
        (y,) = request_to("uploaded").exec().output_tensors()
        result += [pb_utils.is_model_ready("uploaded"), y.as_numpy().item()]
        pb_utils.unload_model("uploaded")
    """
    assert run(server, code) == [False, True, 3]
    ready = server.post("/v2/repository/index", {"ready": True}).json
    assert "uploaded" not in [entry["name"] for entry in ready]
    assert "TritonModelException: failed to load 'nothing'" in error_of(server, "pb_utils.load_model('nothing')")
    assert "cannot load or unload itself" in load(server, "selfish").json["error"]


def test_initialize_loads_a_model_and_its_metrics_go_when_it_unloads(server):
    assert data(ask(server, "needy", tensor([1]))) == [2]
    assert b"\nneedy_starts 1\n" in metrics_page(server)
    server.post("/v2/repository/models/needy/unload")
    wait_for(lambda: b"needy_starts" not in metrics_page(server))


def metrics_page(server):
    return server.request("GET", "/metrics", port="metrics").body


def test_models_share_a_metric_until_the_last_family_is_deleted(server):
    code = """
        self.family = pb_utils.MetricFamily("depth", "How deep.", pb_utils.MetricFamily.GAUGE)
        self.metric = self.family.Metric(labels={"kind": 'a"b'})
        self.metric.increment(-1.5)
        result = self.metric.value()
    """
    assert [run(server, code, name) for name in ("shell", "other")] == [-1.5, -3]
    run(server, "self.metric.set(9); del self.family")
    assert server.metric("depth", kind='a"b') == 9
    assert "has been deleted" in error_of(server, "self.metric.value()")
    run(server, "del self.family", "other")
    assert b"How deep" not in metrics_page(server)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("pb_utils.Tensor('', np.zeros(1))", "needs a name"),
        ("respond(1, parameters={'score': 0.5})", "a value of bool, int, str"),
        ("respond(1, parameters={'n': 2**63})", "64 bits"),
        ("pb_utils.InferenceResponse([np.zeros(1)])", "expected a Tensor, not ndarray"),
        ("request_to('m', correlation_id=1.5)", "an int or a str"),
        ("request.get_response_sender().send(flags=FINAL)", "exactly one response"),
        ("request.get_response_sender().send()", "expected an InferenceResponse"),
        ("pb_utils.load_model('m', '{}', {'1/model.onnx': b''})", "starts with 'file:'"),
        ("pb_utils.is_model_ready('m', 'latest')", "not a whole number"),
        ("pb_utils.MetricFamily('a b', '', pb_utils.MetricFamily.GAUGE)", "not a valid name"),
    ],
)
def test_misuse_raises_tritons_exception(server, code, cause):
    error = error_of(server, code)
    assert error.startswith("TritonModelException") and cause in error
