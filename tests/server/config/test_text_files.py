"""What a text model's own files say, and what happens where they say nothing."""

import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest

from opweave import ModelError, TensorSpec
from opweave_server.config.pbtxt import read_spec
from opweave_server.config.task import find_task
from opweave_server.protocol.errors import BadRequest
from tests.support.server import ROOT
from tests.support.text_models import TEXTS, unpack

FLOAT, INTEGER = np.dtype(np.float32), np.dtype(np.int64)
TOKEN_VECTORS = TensorSpec("last_hidden_state", FLOAT, (None, None, 16))
POOLED = TensorSpec("sentence_embedding", FLOAT, (None, 16))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("texts"))


@pytest.fixture
def task(models, tmp_path):
    """Makes the task of a model whose files were changed: None removes one, and a dict updates its JSON."""

    def make(name, changes=(), outputs=(TOKEN_VECTORS,), shape=(None, None), **parameters):
        folder = shutil.copytree(models / name, tmp_path / str(len(list(tmp_path.iterdir()))))
        for file, change in ((folder / file, change) for file, change in dict(changes).items()):
            if change is None:
                file.unlink()
            elif isinstance(change, bytes):
                file.write_bytes(change)
            elif callable(change):
                file.write_bytes(change(file.read_bytes()))
            else:
                file.write_text(
                    json.dumps(json.loads(file.read_bytes()) | change if isinstance(change, dict) else change)
                )
        inputs = [TensorSpec(name, INTEGER, shape) for name in ("input_ids", "attention_mask")]
        return find_task(read_spec(None, parameters), folder / "model.safetensors", inputs, outputs)

    return make


def modules(*kinds):
    return [{"type": f"package.{kind}", "path": "1_Pooling" * (kind == "Pooling")} for kind in kinds]


NO_LIMIT = {"model_max_length": 10**30}
BARE = {"tokenizer_config.json": None, "config.json": None}
OLD_FLAGS = {"pooling_mode": None, "pooling_mode_lasttoken": True, "pooling_mode_cls_token": True}
FILE_CUT = {"truncation": {"max_length": 9, "direction": "Right", "strategy": "LongestFirst", "stride": 0}}


@pytest.mark.parametrize(
    ("changes", "parameters", "found"),
    [
        ({"tokenizer.json": FILE_CUT}, {}, "cut at 24 "),
        ({"sentence_bert_config.json": {"max_seq_length": 30}}, {}, "cut at 30 "),
        ({"sentence_bert_config.json": {"max_seq_length": 30, "tokenizer_args": {"model_max_length": 9}}}, {}, "at 9 "),
        ({"sentence_bert_config.json": {"config_args": {"is_decoder": True}}}, {}, "asks for is_decoder"),
        ({}, {"text_max_tokens": "7"}, "cut at 7 "),
        ({"tokenizer_config.json": NO_LIMIT}, {}, "cut at 64 "),
        ({"tokenizer_config.json": NO_LIMIT, "config.json": {"model_type": "mpnet", "pad_token_id": 1}}, {}, "at 62 "),
        (BARE | {"tokenizer.json": FILE_CUT}, {}, "cut at 9 "),
        (BARE | {"tokenizer.json": {"truncation": None}}, {}, "texts over 512 tokens refused"),
        ({}, {"shape": (1, 16)}, "texts over 16 tokens refused"),
        ({}, {"shape": (1, 32)}, "cut at 24 "),
        ({}, {"shape": (1, 16), "text_max_tokens": "16"}, "cut at 16 "),
        ({}, {"text_pooling": "CLS", "text_normalize": "true"}, "cls pooling, normalised"),
        ({"modules.json": None}, {"text_pooling": "max"}, "max pooling, normalised"),
        ({"1_Pooling/config.json": OLD_FLAGS}, {}, "cls + lasttoken pooling, not normalised, 32 dim"),
        ({}, {"outputs": [TOKEN_VECTORS, POOLED]}, "the model's own sentence_embedding"),
        ({"1_Pooling/config.json": {"include_prompt": False}}, {"outputs": [TOKEN_VECTORS, POOLED]}, "mean pooling"),
    ],
)
def test_which_file_or_parameter_decides(task, changes, parameters, found):
    assert found in task("mean", changes, **parameters).describe()


@pytest.mark.parametrize(
    ("model", "changes", "cause"),
    [
        ("mean", {"modules.json": None}, "set the parameter text_pooling"),
        ("mean", {"1_Pooling/config.json": None}, "which is missing.*text_pooling"),
        ("mean", {"1_Pooling/config.json": {"pooling_mode": "median"}}, "unknown mode 'median'.*text_pooling"),
        ("mean", {"modules.json": modules("Transformer", "Pooling", "Whitening")}, "Whitening.*text_pooling"),
        ("mean", {"modules.json": modules("Transformer", "SpladePooling")}, "SpladePooling where Pooling is due"),
        ("mean", {"modules.json": [1]}, "must have a `type`"),
        ("mean", {"modules.json": lambda text: text[:9]}, "modules.json is not valid JSON"),
        ("modules", {"2_Dense/model.safetensors": None}, "needs 2_Dense/model.safetensors"),
        ("modules", {"2_Dense/model.safetensors": lambda data: data[:50]}, "truncated"),
        ("modules", {"2_Dense/config.json": {"activation_function": "os.system"}}, "activation system"),
        ("modules", {"1_Pooling/config.json": {"pooling_mode": "mean"}}, r"no linear.weight of shape \[-1, 16\]"),
    ],
)
def test_a_step_that_no_file_gives_is_not_guessed(task, model, changes, cause):
    with pytest.raises(BadRequest, match=cause):
        task(model, changes).call("a", {})


def test_a_step_before_the_tokenizer_that_is_not_known(task):
    found = task("mean", {"sentence_bert_config.json": {"modality_config": {"text": {}, "message": {}}}})
    assert found.describe().startswith("tensors only: sentence_bert_config.json asks for a chat template")


def test_a_task_that_no_file_names(task):
    logits = [TensorSpec("logits", FLOAT, (None, 3))]
    with pytest.raises(BadRequest, match="set the parameter text_task"):
        task("nli", {"config.json": None}, logits).call("a", {})
    assert task("nli", {"config.json": None}, logits, text_task="text-classification").classes[2] == "LABEL_2"


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"text_task": "question-answering"}, "text_task cannot be honoured.*start_logits"),
        ({"text_pooling": "sum"}, "text_pooling is 'sum'"),
        ({"text_max_tokens": "0"}, "not a number of tokens"),
    ],
)
def test_a_parameter_that_cannot_be_met_fails_the_load(task, parameters, cause):
    with pytest.raises(ModelError, match=cause):
        task("mean", **parameters)


def test_a_fixed_length_is_padded_with_the_tokenizers_own_token_and_cuts_only_on_request(task):
    finder = task("entities-roberta", outputs=[TensorSpec("logits", FLOAT, (1, 8, 4))], shape=(1, 8))
    (part,) = finder.call("a", {}).parts
    # <s>, the text, </s>, and then <pad>, which is 1 in RoBERTa's vocabulary.
    assert part["input_ids"][0, 2:].tolist() == [2, 1, 1, 1, 1, 1]
    assert part["attention_mask"].tolist() == [[1, 1, 1, 0, 0, 0, 0, 0]]
    with pytest.raises(BadRequest, match=r"limit of 8 tokens.*text_max_tokens"):
        finder.call(TEXTS[0], {})
    assert finder.call(TEXTS[0], {"truncate": True}).tokens == 8


@pytest.mark.parametrize("model", ["entities", "entities-roberta"])
def test_files_that_were_saved_on_windows(task, models, model):
    names = [file.name for file in (models / model).iterdir() if file.suffix in (".txt", ".json")]
    resaved = dict.fromkeys(names, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"))
    logits = [TensorSpec("logits", FLOAT, (None, None, 4))]
    clean, other = (task(model, changes, logits).call(TEXTS, {}).parts for changes in ({}, resaved))
    assert [part["input_ids"].tolist() for part in other] == [part["input_ids"].tolist() for part in clean]


def test_a_large_request_is_queued_shortest_first_in_small_rounds(task):
    job = task("mean").call(TEXTS * 100, {})
    lengths = [[job.parts[index]["input_ids"].size for index in each] for each in job.rounds]
    in_order = [length for each in lengths for length in each]
    assert (len(in_order), in_order) == (400, sorted(in_order))
    assert max(map(len, lengths)) <= 32 and max(map(sum, lengths)) <= 512


def test_a_space_before_the_text_keeps_the_offsets(task):
    text, logits = "Anna met Bo.", [TensorSpec("logits", FLOAT, (None, None, 4))]
    plain, spaced = (
        task("entities-roberta", {"tokenizer_config.json": {"add_prefix_space": flag}}, logits).encoder
        for flag in (False, True)
    )
    ids = spaced.encode([text], add_special_tokens=False)[0].ids
    assert ids == plain.encode([f" {text}"], add_special_tokens=False)[0].ids
    assert "".join(text[span.start : span.end] for span in spaced.aligner.spans(text, ids)) == "AnnametBo."


def test_a_normaliser_that_works_on_a_texts_ends_keeps_the_offsets(task):
    normalizer = {"type": "Prepend", "prepend": " "}
    encoder, text = task("mean", {"tokenizer.json": {"normalizer": normalizer}}).encoder, "the ferry left"
    spans = encoder.aligner.spans(text, encoder.encode([text], add_special_tokens=False)[0].ids)
    assert "".join(text[span.start : span.end] for span in spans) == "theferryleft"


def test_special_tokens_in_a_text_are_split_if_the_files_say_so(task):
    splitting = task("mean", {"tokenizer_config.json": {"split_special_tokens": True}}).encoder
    assert splitting.encode(["a [SEP]"])[0].ids == task("mean").encoder.encode(["a [ sep ]"])[0].ids


def with_torch_weights(task, content):
    return task("modules", {"2_Dense/model.safetensors": None, "2_Dense/pytorch_model.bin": content})


@pytest.mark.parametrize("form", ["zip", "stream"])
def test_dense_weights_as_torch_saves_them(task, form):
    """Both files hold the tensors of the model's own safetensors file. The weight is stored transposed."""
    content = zipfile.ZipFile(ROOT / "tests/server/tasks/text/dense.zip").read(f"{form}.bin")
    found, expected = with_torch_weights(task, content).head.steps[0], task("modules").head.steps[0]
    np.testing.assert_array_equal(found.weight, expected.weight)
    np.testing.assert_array_equal(found.bias, expected.bias)
    for length in 0, 100, len(content) - 30:
        assert "truncated or damaged" in with_torch_weights(task, content[:length]).reason


def test_a_pickle_is_never_run(task, tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert "more than plain tensors" in with_torch_weights(task, pickle.dumps(Opens(), 2)).reason
    assert not (tmp_path / "ran").exists()
