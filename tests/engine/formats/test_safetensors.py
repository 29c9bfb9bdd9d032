"""Checkpoints of transformers. The answers are that library's, recorded by tests/support/record_transformers.py."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import opweave
from opweave.formats import find_model_file, identify, model_files
from opweave.formats.safetensors import read_tensors

ARCHIVE = Path(__file__).with_name("transformers.zip")
CASES = sorted({name.split("/")[0] for name in zipfile.ZipFile(ARCHIVE).namelist()})


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    shutil.unpack_archive(ARCHIVE, folder := tmp_path_factory.mktemp("transformers"))
    return folder


@pytest.fixture
def bert(cases, tmp_path):
    return shutil.copytree(cases / "BertModel", tmp_path / "my bert")


def recorded(folder):
    with np.load(folder / "io.npz") as io:
        return [{key.split(":")[1]: io[key] for key in io if key.startswith(side)} for side in ("in:", "out:")]


def check(folder):
    feeds, expected = recorded(folder)
    model = opweave.load(folder, threads=1)
    assert [spec.name for spec in model.inputs] == list(feeds)
    answers = model.run(feeds)
    assert list(answers) == list(expected)
    for name, answer in answers.items():
        np.testing.assert_allclose(answer, expected[name], rtol=1e-4, atol=2e-5, strict=True)
    return model


def edit_config(folder, **settings):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def edit_header(folder, edit):
    content = (file := folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = edit(content[8:end].decode()).encode()
    file.write_bytes(len(header).to_bytes(8, "little") + header + content[end:])


@pytest.mark.parametrize("name", CASES)
def test_the_answers_of_transformers(cases, name):
    check(cases / name)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("MPNetModel", ("batch_size", "sequence_length", 8)),
        ("BertForTokenClassification", ("batch_size", "sequence_length", 3)),
        ("RobertaForSequenceClassification", ("batch_size", 3)),
        ("DistilBertForQuestionAnswering", ("batch_size", "sequence_length")),
        ("ViTModel", ("batch_size", 5, 8)),
    ],
)
def test_the_batch_and_the_length_are_free(cases, name, shape):
    assert opweave.load(cases / name).outputs[0].dims == shape


def test_old_names_and_a_header_that_is_not_padded(bert):
    edit_header(bert, lambda text: text.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta").strip())
    check(bert)
    edit_header(bert, lambda text: text + " ")
    check(bert)


def test_the_hidden_state_of_a_model_with_a_head(cases):
    model = opweave.load(cases / "BertForTokenClassification", outputs=["last_hidden_state", "logits"])
    feeds, expected = recorded(cases / "BertForTokenClassification")
    head = read_tensors(cases / "BertForTokenClassification/model.safetensors")
    logits = model.run(feeds)["last_hidden_state"] @ head["classifier.weight"].T + head["classifier.bias"]
    np.testing.assert_allclose(logits, expected["logits"], atol=2e-5)


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_narrow_floats_are_read_as_float32(cases, name):
    narrow, wide = (read_tensors(cases / each / "model.safetensors") for each in (name, "BertModel"))
    for key, array in wide.items():
        np.testing.assert_allclose(narrow[key], array, rtol=2**-8, atol=1e-7, strict=True)


def test_shards_are_part_of_the_model(cases):
    file = find_model_file(cases / "sharded")
    assert {*identify(file).files(file)} == {*file.parent.iterdir()} - {file.with_name("io.npz")}


@pytest.mark.parametrize("other", ["model.py", "model.tflite"])
def test_the_weights_beside_another_model_are_not_served(bert, other):
    (bert / other).touch()
    assert [file.name for file in model_files(bert)] == ([] if other == "model.py" else [other])


@pytest.mark.parametrize(
    ("name", "ids", "cause"),
    [
        ("BertModel", [[3] * 15], "at most 14 tokens"),
        ("RobertaModel", [[3] * 13], "at most 12 tokens"),
        ("MPNetModel", [[20]], "below 20"),
    ],
)
def test_tokens_that_the_model_has_no_row_for(cases, name, ids, cause):
    model = opweave.load(cases / name)
    with pytest.raises(opweave.InputError, match=cause):
        model.run({spec.name: np.ones_like(ids) for spec in model.inputs} | {"input_ids": np.int64(ids)})


@pytest.mark.parametrize(
    ("settings", "cause", "task"),
    [
        ({"model_type": "albert", "architectures": ["AlbertForTokenClassification"]}, "type 'albert'", "token-cl"),
        ({"architectures": ["BertForMultipleChoice"]}, "BertForMultipleChoice", "multiple-choice"),
        ({"position_embedding_type": "relative_key"}, "relative_key", "feature-extraction"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map", "feature-extraction"),
        ({"is_decoder": True}, "is_decoder", "feature-extraction"),
        ({"hidden_act": "mish"}, "mish", "feature-extraction"),
    ],
)
def test_any_other_model_gets_an_export_command(bert, settings, cause, task):
    edit_config(bert, **settings)
    with pytest.raises(
        opweave.ModelError, match=f"(?s){cause}.*optimum-cli export onnx --model '.*my bert' --task {task}"
    ):
        opweave.load(bert)


@pytest.mark.parametrize(("settings", "last_package"), [({}, "timm"), ({"use_timm_backbone": False}, "onnxruntime")])
def test_the_export_command_installs_timm_for_a_backbone_that_needs_it(bert, settings, last_package):
    edit_config(bert, model_type="detr", backbone="resnet50", **settings)
    with pytest.raises(opweave.ModelError, match=f"pip install .* {last_package}\n"):
        opweave.load(bert)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda folder: edit_config(folder, num_hidden_layers=10**9), "no tensor 'encoder.layer.2"),
        (lambda folder: edit_config(folder, num_attention_heads=3), "3 heads"),
        (lambda folder: edit_config(folder, architectures=["BertForQuestionAnswering"]), "no tensor 'qa_outputs"),
        (lambda folder: (folder / "config.json").unlink(), "needs the model's config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda folder: edit_header(folder, lambda text: text.replace("[20,8]", "[21,8]")), "do not fit its shape"),
        (lambda folder: edit_header(folder, lambda text: text.replace("[6,8]", "[8,6]")), r"is \[8, ?6\], not"),
        (lambda folder: edit_header(folder, lambda text: text.replace("F32", "I32")), "int32, not floating"),
        (lambda folder: (f := folder / "model.safetensors").write_bytes(f.read_bytes()[:-9]), "is truncated"),
        (lambda folder: (f := folder / "model.safetensors").write_bytes(f.read_bytes()[:99]), "is truncated"),
    ],
)
def test_damage_is_named(bert, damage, cause):
    damage(bert)
    with pytest.raises(opweave.ModelError, match=cause):
        opweave.load(bert)


def test_a_timm_model_gets_its_own_export_command(bert):
    (bert / "config.json").write_text('{"architecture": "resnet18"}')
    with pytest.raises(opweave.ModelError, match=r"(?s)is a timm model.*create_model\('local-dir:.*my bert'"):
        opweave.load(bert)


def test_a_missing_shard_is_named(cases, tmp_path):
    folder = shutil.copytree(cases / "sharded", tmp_path / "m")
    next(folder.glob("model-00002-*")).unlink()
    with pytest.raises(opweave.ModelError, match=r"'model-00002-.*', which is missing"):
        opweave.load(folder)
