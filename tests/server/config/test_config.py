"""config.pbtxt: what its fields do, and what its mistakes say."""

import pickle
import re

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from opweave_server.config.pbtxt import read_spec
from tests.support.models import save_text
from tests.support.server import (
    PLUGIN,
    Gate,
    Server,
    adder,
    arrays_of,
    ask,
    data,
    index,
    infer_inputs,
    parameters,
    row,
    tensor,
    write_files,
)

X_AND_Y = """
input [{ name: "x" data_type: TYPE_FP32 dims: [1] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [1] }]
"""
RAGGED = """
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1] }, { name: "told" data_type: TYPE_INT32 dims: [4] }]
batch_input [
  { kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_INT32 source_input: "x" },
  { kind: BATCH_ACCUMULATED_ELEMENT_COUNT target_name: "ends" data_type: TYPE_INT32 source_input: "x" },
  { kind: BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO target_name: "offsets" data_type: TYPE_INT32 source_input: "x" },
  { kind: BATCH_ITEM_SHAPE target_name: "shapes" data_type: TYPE_INT32 source_input: "x" }
]
batch_output [{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }]
dynamic_batching { preferred_batch_size: [2] max_queue_delay_microseconds: 60000000 }
"""
RAGGED_GRAPH = """g (float[?] x, int32[n] counts, int32[n] ends, int32[?] offsets, int32[n, 1] shapes)
=> (float[?] y, int32[n, 4] told) <int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}> {
    y = Neg(x)
    starts = Slice(offsets, zero, last)
    a = Unsqueeze(counts, one)  b = Unsqueeze(ends, one)  c = Unsqueeze(starts, one)
    told = Concat <axis = 1> (a, b, c, shapes)
}"""
PAIRS = """
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }]
output [{ name: "y" data_type: TYPE_FP32 dims: [-1, 2] }]
batch_input [{ kind: BATCH_ELEMENT_COUNT target_name: "counts" data_type: TYPE_FP32 source_input: "x" }]
batch_output [{ kind: BATCH_SCATTER_WITH_INPUT_SHAPE target_name: "y" source_input: "x" }]
"""
PAIRS_GRAPH = """g (float[t] x, float[r] counts) => (float[t, 2] y) <int64[1] one = {1}> {
    column = Unsqueeze(x, one)  scaled = Mul(column, counts)  y = Concat <axis = 1> (column, scaled)
}"""
MISTAKES = {
    "syntax": ("max_batch_size: 4\n\nmax_bach_size: 4", r'3:1: .*no field named "max_bach_size"'),
    "shape": (
        '# dims\nmax_batch_size: 4\ninput [\n {\n name: "x"\n dims: [3, 2]\n }\n]',
        r"6: input.dims: 'x' is \[-1, 3, 2\] here, and \[-1, 1\] in the model",
    ),
    "type": ('output { name: "y"\n data_type: TYPE_INT8 }', "2: output.data_type: 'y' is TYPE_INT8 here, and float32"),
    "input_name": ('input { name: "x" }\ninput { name: "w" }', "2: input.name: the model has no input 'w'; it has 'x'"),
    "output_name": ('\noutput { name: "w" }', "2: output.name: the model has no tensor 'w'"),
    "model_name": ('name: "other"', "1: name: it is 'other'"),
    "labels": ('output { name: "y" label_filename: "../shape/config.pbtxt" }', "label_filename: .*outside the model's"),
    "warmup_size": (
        'model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 dims: [99999, 99999] zero_data: true } } }',
        "model_warmup.inputs: 'x' .* passes the limit",
    ),
    "warmup_file": (
        'model_warmup { inputs { key: "x" value { data_type: TYPE_FP32 input_data_file: "../../shape/1" } } }',
        "model_warmup.inputs: .*outside the model's",
    ),
    "enum": ('\ninput { name: "x" data_type: 77 }', "2: input.data_type: 77 is not one of TYPE_INVALID"),
    "required": ('input { name: "x" optional: true }', "input.optional: the model cannot run without 'x'"),
    "reshape": ('input { name: "x" dims: [2] reshape { shape: [1] } }', "input.reshape: .*do not hold the same"),
    "platform": ('platform: "tensorrt_plan"', "platform: opweave does not run 'tensorrt_plan'"),
    "agents": ('\n\nmodel_repository_agents { agents { name: "checksum" } }', "3: model_repository_agents"),
    "preferred": ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 8 }", "preferred_batch_size"),
    "priority": ("dynamic_batching { priority_levels: 2 }", "default_priority_level: a level must be from 1"),
    "version": ("version_policy { specific { versions: [5] } }", "there is no version 5"),
    "filename": ('default_model_filename: "net.onnx"', "default_model_filename: there is no 'net.onnx'"),
    "warmup": ('model_warmup { name: "w" inputs { key: "z" value { data_type: TYPE_FP32 dims: 1 } } }', "'w' fails"),
}
FOREIGN = {
    "model.plan": "TensorRT engine.*ONNX file",
    "model.pt": "(?s)PyTorch model.*torch.onnx.export",
    "model.savedmodel/saved_model.pb": "SavedModel",
    "model.py": "only runs with --allow-python",
}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, gate):
    files = {f"{name}/{n}/model.onnx": adder(n) for name in ("all", "latest", "specific") for n in (1, 2, 10)}
    files |= {f"{name}/config.pbtxt": text for name, (text, _) in MISTAKES.items()}
    files |= {f"foreign{n}/1/{name}": b"\0" for n, name in enumerate(FOREIGN)}
    files |= {
        f"{name}/1/model.onnx": adder(1)
        for name in [*MISTAKES, "windows", "unbatched", "whole", "noisy", "cached", "gpu"]
    }
    warm_inputs = 'inputs { key: "x" value { data_type: TYPE_FP32 dims: 1 %s } }'
    files |= {
        "all/config.pbtxt": "version_policy { all {} }",
        "latest/config.pbtxt": "version_policy: { latest: { num_versions: 2 } }",
        "specific/config.pbtxt": 'version_policy { specific { versions: [1,5] }} metric_tags {key: "team" value: "ä"}',
        "windows/config.pbtxt": f"\ufeff# für\nmax_batch_size: 2{X_AND_Y}\n\n".replace("\n", "\r\n").encode(),
        "unbatched/config.pbtxt": "max_batch_size: 0",
        "whole/config.pbtxt": 'input { name: "x" dims: [-1, 1] }',
        "subset/config.pbtxt": 'input [{ name: "x" }, { name: "b" }] output { name: "y" }',
        "subset/1/model.onnx/model.onnx": """g (float[1] x, float[1] b) => (y, z) {
            y = Abs(t)  t = Neg(x)  z = Add(x, b) }""",
        "renamed/config.pbtxt": 'default_model_filename: "net.onnx"',
        "renamed/1/net.onnx": adder(5),
        "renamed/1/model.onnx": adder(1),
        "reshaped/config.pbtxt": """max_batch_size: 4
            input [{ name: "x" data_type: TYPE_FP32 dims: [4] reshape { shape: [2, 2] } }]
            output [{ name: "y" data_type: TYPE_FP32 dims: [1] reshape { shape: [] } }]""",
        "reshaped/1/model.onnx": "g (float[n, 2, 2] x) => (float[n] y) { y = Det(x) }",
        "defaulted/config.pbtxt": 'input { name: "w" optional: true }',
        "optional/1/model.onnx": "g (float[1] x, optional(float[1]) o) => (bool y) { y = OptionalHasElement(o) }",
        "noisy/config.pbtxt": """
            instance_group [{ gpus: [0] }, { gpus: [1] }]
            optimization { cuda { graphs: true } }
            parameters { key: "enable_mem_arena" value { string_value: "0" } }
            parameters { key: "intra_op_thread_count" value { string_value: "2" } }""",
        "gpu/config.pbtxt": 'instance_group [{ kind: KIND_GPU gpus: [0, 1] count: 2 }, { name: "b" kind: KIND_MODEL }]',
        "pairs/config.pbtxt": PAIRS,
        "pairs/1/model.onnx": PAIRS_GRAPH,
        "cached/config.pbtxt": "response_cache { enable: true }",
        "ragged/config.pbtxt": RAGGED,
        "ragged/1/model.onnx": RAGGED_GRAPH,
        "warm/config.pbtxt": f"""max_batch_size: 4
            parameters {{ key: "batching" value {{ string_value: "off" }} }}
            model_warmup {{ name: "a" batch_size: 3 count: 2 {warm_inputs % 'input_data_file: "seven"'} }}
            model_warmup {{ name: "b" {warm_inputs % "zero_data: true"} }}""",
        "warm/warmup/seven": np.float32([7, 8]).tobytes(),
        "warm/1/model.onnxtxt": f"g (float[n, 1] x) => (y) {{ y = {gate.node}(x) }}",
    }
    root = write_files(tmp_path_factory.mktemp("models"), files)
    save_text(
        root / "defaulted/1/model.onnx", "g (float[1] x, float[1] w) => (y) { y = Add(x, w) }", w=np.float32([10])
    )
    with Server(root, *PLUGIN) as running:
        yield running


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_names_its_file_line_and_field(server, name):
    reason = server.get(f"/v2/models/{name}/ready").json["error"]
    assert re.search(rf"{name}/config\.pbtxt:\d", reason) and re.search(MISTAKES[name][1], reason), reason


def test_models_that_need_exporting_are_refused_by_name(server):
    for n, cause in enumerate(FOREIGN.values()):
        assert re.search(cause, index(server)[f"foreign{n}", "1"][1])


@pytest.mark.parametrize(("name", "versions"), [("all", [1, 2, 10]), ("latest", [2, 10]), ("specific", [1])])
def test_version_policies(server, name, versions):
    assert server.get(f"/v2/models/{name}").json["versions"] == list(map(str, versions))
    assert data(ask(server, name, row(0))) == [versions[-1]]
    for version in 1, 2, 10:
        reply = ask(server, f"{name}/versions/{version}", row(0))
        assert data(reply) == [version] if version in versions else reply.status == 404
    assert len(server.get(f"/v2/models/{name}/stats").json["model_stats"]) == len(versions)


def test_metric_tags(server):
    assert [s for s in server.samples() if s.name == "opweave_queue_depth" and s.labels.get("team") == "ä"]
    (tagged,) = [
        s for s in server.samples() if s.name == "nv_inference_count_total" and s.labels["model"] == "specific"
    ]
    assert tagged.labels == {"_team": "ä", "model": "specific", "version": "1"}


def test_max_batch_size(server):
    two, three = tensor([1, 2], [2, 1]), tensor([1, 2, 3], [3, 1])
    assert data(ask(server, "windows", two)) == [2, 3] and ask(server, "windows", three).status == 400
    for name, batches in ("unbatched", "no: its config"), ("whole", "yes"):
        config = server.get(f"/v2/models/{name}/config").json
        assert (config["max_batch_size"], config["input"][0]["dims"]) == (0, [-1, 1])
        assert re.search(rf"^{name} +1 +ready +{batches}", server.output, re.MULTILINE)
        assert data(ask(server, name, three)) == [2, 3, 4]


def test_default_model_filename(server):
    assert data(ask(server, "renamed", row(0))) == [5]


def test_some_of_the_outputs_of_a_model_in_a_folder_of_its_own(server):
    reply = ask(server, "subset", tensor([3]), tensor([1], name="b"))
    assert [(output["name"], output["data"]) for output in reply.json["outputs"]] == [("y", [3])]


def test_reshape(server, transport):
    assert [t["shape"] for key in ("inputs", "outputs") for t in server.get("/v2/models/reshaped").json[key]] == [
        [-1, 4],
        [-1, 1],
    ]
    answer = server.infer(transport, "reshaped", {"x": np.float32([[1, 0, 0, 2], [3, 0, 0, 3]])})
    assert answer["y"].tolist() == [[2], [9]]


def test_optional_inputs(server):
    x = tensor([1])
    assert [data(ask(server, "defaulted", *given)) for given in ([x], [x, tensor([2], name="w")])] == [[11], [3]]
    assert [data(ask(server, "optional", *given)) for given in ([x], [x, tensor([2], name="o")])] == [[False], [True]]
    assert [i["optional"] for i in server.get("/v2/models/optional/config").json["input"]] == [False, True]


def test_a_field_with_no_meaning_gets_one_warning(server):
    warnings = re.findall(r"WARNING .*noisy/config.pbtxt:(\d): (\S+)", server.output)
    parameters = [("4", "parameters.key"), ("5", "parameters.key")]
    assert sorted(warnings) == [("2", "instance_group.gpus"), ("3", "optimization.cuda"), *parameters]
    assert data(ask(server, "noisy", row(0))) == [1]


def test_the_response_cache(server):
    assert [data(ask(server, "cached", row(n))) for n in (1, 2, 1, 1)] == [[2], [3], [2], [2]]
    stats = server.statistics("cached")
    assert [stats["inference_stats"][key]["count"] for key in ("cache_hit", "cache_miss", "success")] == [2, 2, 4]
    assert stats["execution_count"] == server.metric("nv_cache_num_hits_per_model_total", model="cached") == 2


def test_ragged_batches(server):
    with server.client("http", concurrency=2) as client:
        first = client.async_infer("ragged", infer_inputs("http", {"x": np.float32([[1, 2, 3]])}))
        second = client.async_infer("ragged", infer_inputs("http", {"x": np.float32([[4]])}))
        first, second = arrays_of(first.get_result()), arrays_of(second.get_result())
        with pytest.raises(InferenceServerException, match="unknown input 'counts'"):
            client.infer("ragged", infer_inputs("http", {"counts": np.int32([1])}))
    assert (first["y"].tolist(), second["y"].tolist()) == ([[-1, -2, -3]], [[-4]])
    told = [first["told"].tolist(), second["told"].tolist()]
    assert told in ([[[3, 3, 0, 3]], [[1, 4, 3, 1]]], [[[3, 4, 1, 3]], [[1, 1, 0, 1]]])


def test_a_ragged_batch_counts_for_each_request_and_scatters_by_the_outputs_dims(server):
    answer = server.infer("http", "pairs", {"x": np.float32([[1, 2], [3, 4]])})
    assert answer["y"].tolist() == [[[1, 4], [2, 8]], [[3, 12], [4, 16]]]


def test_the_published_config_is_filled_in(server):
    def groups(name):
        return [(g["name"], g["kind"], g["count"], g["gpus"]) for g in configs[name]["instance_group"]]

    configs = {name: server.get(f"/v2/models/{name}/config").json for name in ("whole", "gpu")}
    assert groups("whole") == [("whole", "KIND_CPU", 1, [])]
    assert groups("gpu") == [("gpu_0", "KIND_CPU", 2, []), ("b", "KIND_MODEL", 1, [])]
    names = [configs["whole"][key] for key in ("platform", "backend", "default_model_filename")]
    assert names == ["onnxruntime_onnx", "onnxruntime", "model.onnx"]


def test_kind_gpu_runs_on_the_cpu_with_one_warning(server):
    (warning,) = re.findall(r"WARNING .*/gpu/config.pbtxt.*", server.output)
    assert "KIND_GPU" in warning and data(ask(server, "gpu", row(0))) == [1]


def test_a_missing_specific_version_is_logged(server):
    assert re.search(r"WARNING .*specific/config.pbtxt:1: .*there is no version 5", server.output)


def test_a_spec_can_be_handed_to_another_process(tmp_path):
    spec = read_spec(write_files(tmp_path, {"config.pbtxt": RAGGED}), {"precision": "int8"})
    assert pickle.loads(pickle.dumps(spec)) == spec and spec.parameter("precision") == "int8"


def test_the_parameter_flag_counts_where_the_config_is_silent(tmp_path):
    files = {"bare.onnx": adder(1), "own/1/model.onnx": adder(1), "own/config.pbtxt": parameters(batching="auto")}
    with Server(write_files(tmp_path, files), "--parameter", "batching=off") as running:
        batching = dict(re.findall(r"^(bare|own) +1 +ready +(yes|no)", running.output, re.MULTILINE))
    assert batching == {"bare": "no", "own": "yes"}


def test_warm_up_runs_before_ready_and_is_not_counted(server, gate):
    assert gate.batches == [[7, 7, 7], [7, 7, 7], [0]]
    assert server.statistics("warm")["execution_count"] == 0
