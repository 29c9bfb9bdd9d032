"""config.pbtxt, its JSON form and io.npz, through the steps of a load that need no running server."""

import io
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from google.protobuf import json_format

from fuzz.samples import Sample, clean_refusals
from opweave.runtime.session import CPU, Settings
from opweave_server.backends.engine.batching_check import load_and_check
from opweave_server.backends.samples import read_samples
from opweave_server.config import data, tensors
from opweave_server.config.audit import audit
from opweave_server.config.pbtxt import message_of, parse_spec, read_spec
from opweave_server.config.spec import ModelSpec
from opweave_server.config.task import find_task
from tests.support.models import save_text
from tests.support.server import parameters

_MODEL = "g (float[n, 4] x, float[n, 4] s) => (float[n, 4] y, float[n, 4] t) { y = Add(x, s)  t = Neg(y) }"
_CONFIGS = [
    """max_batch_size: 4  version_policy { latest { num_versions: 1 } }  instance_group [{ count: 2 }]
    input [{ name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }]
    output [{ name: "y" data_type: TYPE_FP32 dims: [4] label_filename: "labels.txt" }]
    dynamic_batching { preferred_batch_size: [2] priority_levels: 2 default_priority_level: 1 }
    model_warmup { name: "w" batch_size: 2
        inputs { key: "x" value { data_type: TYPE_FP32 dims: [4] random_data: true } }
        inputs { key: "s" value { data_type: TYPE_FP32 dims: [4] input_data_file: "row" } } }""",
    """max_batch_size: 2  sequence_batching { oldest { max_candidate_sequences: 3 } state [{
        input_name: "s" output_name: "t" data_type: TYPE_FP32 dims: [4]
        initial_state { data_type: TYPE_FP32 dims: [4] zero_data: true } }] }""",
    parameters(image_format="gray", image_input="x", image_size="2x2", image_mean="1/2", image_crop="0,0,2,2")
    + parameters(version_labels="a=1", batching="auto", io_tolerance="0.1"),
]


def _act_on(config: ModelSpec) -> None:
    audit(config, "m", False, [CPU])
    candidate = load_and_check(config, config.folder / "model.onnx", Settings()).candidate
    if config.sequences:
        data.sequence_policy(config, config.sequences, {spec.name: spec for spec in candidate.inputs})
    find_task(config, config.folder / "model.onnx", candidate.inputs, candidate.outputs)
    for side, specs in ("input", candidate.inputs), ("output", candidate.outputs):
        tensors.reshapes(config, side, [tensors.tensor_info(config, side, spec, True) for spec in specs], True)


def _as_text(folder: Path, content: bytes) -> None:
    (folder / "config.pbtxt").write_bytes(content)
    with clean_refusals():
        _act_on(read_spec(folder))


def _as_json(folder: Path, content: bytes) -> None:
    with clean_refusals():
        _act_on(parse_spec(content.decode(errors="replace"), folder))


def configs(folder: Path) -> Iterator[Sample]:
    save_text(folder / "model.onnx", _MODEL)
    (folder / "labels.txt").write_text("a\nb\n")
    (folder / "warmup").mkdir()
    (folder / "warmup/row").write_bytes(bytes(16))
    for index, text in enumerate(_CONFIGS):
        (folder / "config.pbtxt").write_text(text)
        _act_on(config := read_spec(folder))
        yield Sample(f"text {index}", text.encode(), partial(_as_text, folder))
        yield Sample(f"JSON {index}", json_format.MessageToJson(message_of(config)).encode(), partial(_as_json, folder))


def _as_arrays(file: Path, content: bytes) -> None:
    file.write_bytes(content)
    with clean_refusals():
        read_samples(file)


def arrays(folder: Path) -> Iterator[Sample]:
    for save in np.savez, np.savez_compressed:
        save(stream := io.BytesIO(), **{"in:x": np.eye(2), "out:y": np.array(["a", "bc"])})
        yield Sample(save.__name__, stream.getvalue(), partial(_as_arrays, folder / "io.npz"))


TARGETS = {"config": configs, "npz": arrays}
