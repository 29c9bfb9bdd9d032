"""Models that take text, through the tokenizer.json beside them."""

import json

import numpy as np
import onnxruntime as ort
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, Truncation

from tests.support.models import assert_same, floats, save_text
from tests.support.server import Server, parameters, tensor, unavailable

WORDS = ["[PAD]", "[CLS]", "[UNK]", "red", "green", "grün", "blue"]
TABLE = floats(len(WORDS), 4)
ENCODER = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 4] last_hidden_state) {
    rows = Gather(table, input_ids)
    axis = Constant <value_int = 1> ()
    last_hidden_state = CumSum <reverse = 0> (rows, axis)
}"""
TEMPLATE = [{"SpecialToken": {"id": "[CLS]", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "post_processor": {
        "type": "TemplateProcessing",
        "single": TEMPLATE,
        "pair": [*TEMPLATE, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"[CLS]": {"id": "[CLS]", "ids": [1], "tokens": ["[CLS]"]}},
    },
    "model": {"type": "WordLevel", "vocab": {word: at for at, word in enumerate(WORDS)}, "unk_token": "[UNK]"},
}
CONFIGS = {
    "plain": parameters(text_pooling="mean"),
    "unsaid": "",
    "short": parameters(text_pooling="MEAN", text_normalize="false", text_max_tokens="3"),
    "cls": parameters(text_pooling="cls") + "response_cache { enable: true }",
    "unpooled": parameters(text_pooling="none"),
    "damaged": "",
    "lacking": parameters(text_pooling="mean"),
}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("texts")
    for name, config in CONFIGS.items():
        save_text(root / name / "1/model.onnx", ENCODER, table=TABLE)
        (root / name / "config.pbtxt").write_text(config)
        if name != "lacking":
            (root / name / "1/tokenizer.json").write_text(
                "{" if name == "damaged" else json.dumps(TOKENIZER), "utf-8-sig"
            )
    for side in "left", "right":
        graph = ENCODER.replace("n, t", "2, 4").replace("CumSum <reverse = 0> (rows, axis)", "Identity(rows)")
        save_text(root / side / "1/model.onnx", graph, table=TABLE)
        (root / side / "config.pbtxt").write_text(parameters(text_pooling="weightedmean"))
        (root / side / "tokenizer.json").write_text(json.dumps(TOKENIZER))
        (root / side / "tokenizer_config.json").write_text(json.dumps({"pad_token": "blue", "padding_side": side}))
    return root


@pytest.fixture(scope="module")
def texts(repository):
    with Server(repository) as server:
        yield server


def text(*sentences):
    return {"text": np.array([each.encode() for each in sentences], object)}


def ids(*row):
    return {"input_ids": np.int64([row]), "attention_mask": np.ones((1, len(row)), np.int64)}


def hidden(*row):
    return TABLE[list(row)].cumsum(axis=0)


def unit(vector):
    return vector / np.linalg.norm(vector)


def test_a_mean_leaves_out_the_padding_and_is_normalised(texts, transport):
    answers = texts.infer(transport, "plain", text("red grün blue", "pink"))
    assert list(answers) == ["embedding"]
    assert_same(answers["embedding"], [unit(hidden(1, 3, 5, 6).mean(axis=0)), unit(hidden(1, 2).mean(axis=0))])


def test_the_parameters(texts):
    assert_same(texts.infer("http", "short", text("red green blue"))["embedding"], [hidden(1, 3, 4).mean(axis=0)])
    for _ in range(2):
        assert_same(texts.infer("http", "cls", text("red green"))["embedding"], [unit(TABLE[1])])
    assert texts.statistics("cls")["inference_stats"]["cache_hit"]["count"] == 1
    assert_same(texts.infer("http", "unpooled", text("blue"))["last_hidden_state"], [hidden(1, 6)])


@pytest.mark.parametrize(("side", "padded"), [("left", [6, 6, 1, 3]), ("right", [1, 3, 6, 6])])
def test_a_graph_of_a_fixed_shape(texts, side, padded):
    got = texts.infer("http", side, text("red", "green", "red green"))["embedding"]
    rows = [[1, 3], [1, 4], [1, 3, 4]]
    assert_same(got, np.float32([unit(np.arange(1, len(row) + 1) @ TABLE[row]) for row in rows]))
    body = {"inputs": [tensor(["red", "red"], None, "BYTES", "text")], "outputs": [{"name": "last_hidden_state"}]}
    (output,) = texts.post(f"/v2/models/{side}/infer", body).json["outputs"]
    assert_same(np.float32(output["data"]).reshape(2, 4, 4)[0], TABLE[padded])
    body = {"inputs": [tensor(["red green red blue"], None, "BYTES", "text")]}
    assert "limit of 4 tokens" in texts.post(f"/v2/models/{side}/infer", body).json["error"]
    reply = texts.post(f"/v2/models/{side}/infer", body | {"parameters": {"truncate": True}})
    assert_same(
        np.float32(reply.json["outputs"][0]["data"]).ravel(), unit(np.float32([1, 2, 3, 4]) @ TABLE[[1, 3, 4, 3]])
    )


def test_outputs_may_be_named_with_either_input(texts):
    outputs = [{"name": "last_hidden_state"}, {"name": "embedding"}]
    by_ids = [tensor([1, 3], [1, 2], "INT64", "input_ids"), tensor([1, 1], [1, 2], "INT64", "attention_mask")]
    for inputs in by_ids, [tensor(["red"], [1, 1], "BYTES", "text")]:
        tokens, pooled = texts.post("/v2/models/plain/infer", {"inputs": inputs, "outputs": outputs}).json["outputs"]
        assert_same(np.float32(tokens["data"]).reshape(2, 4), hidden(1, 3))
        assert_same(np.float32(pooled["data"]).ravel(), unit(hidden(1, 3).mean(axis=0)))


@pytest.mark.parametrize("model", ["plain", "damaged", "unsaid"])
def test_clients_that_send_ids_see_no_change(texts, model):
    metadata = texts.get(f"/v2/models/{model}").json
    assert [port["name"] for port in metadata["inputs"] + metadata["outputs"]] == [*ids(1), "last_hidden_state"]
    answers = texts.infer("grpc", model, ids(1, 4))
    assert list(answers) == ["last_hidden_state"]
    assert_same(answers["last_hidden_state"], [hidden(1, 4)])


@pytest.mark.parametrize(
    ("model", "body", "cause"),
    [
        ("plain", {"text": [{"b64": "/w=="}]}, "not UTF-8"),
        ("plain", {"text": ["a"] * 2049}, "2049 texts"),
        ("plain", {"text": []}, "0 texts"),
        ("plain", {"text": ["a"], "input_ids": [[1]]}, "takes the place of all other inputs"),
        ("unsaid", {"text": ["a"]}, "set the parameter text_pooling"),
        ("damaged", {"text": ["a"]}, "tokenizer.json, which is not valid"),
    ],
)
def test_bad_input(texts, model, body, cause):
    reply = texts.post(f"/v1/models/{model}:predict", {"inputs": body})
    assert (reply.status, cause in reply.json["error"]) == (400, True)


def test_a_parameter_without_a_tokenizer_fails_the_load(texts):
    assert "text_pooling cannot be honoured: text needs a tokenizer.json" in texts.output


def test_minilm_turns_sentences_into_embeddings():
    name = "Xenova/all-MiniLM-L6-v2"
    try:
        session = ort.InferenceSession(hf_hub_download(name, "onnx/model.onnx"))
    except Exception as error:
        unavailable(f"the model cannot be downloaded: {error}")
    sentences = ["A cat sleeps on the sofa.", "The kitten is napping on a couch.", "Interest rates rose. " * 200]
    with Server(f"hf://{name}/onnx/model.onnx") as server:
        reply = server.post("/v2/models/all-MiniLM-L6-v2/infer", {"inputs": [tensor(sentences, None, "BYTES", "text")]})
    (output,) = reply.json["outputs"]
    got = np.float32(output["data"]).reshape(3, 384)
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).compile()
    for sentence, embedding in zip(sentences, got, strict=True):
        # The length is in the files of the model that this one was converted from. Its own tokenizer.json says 128.
        feeds = ids(*tokenizer.encode(sentence, padding=None, truncation=Truncation(256)).ids)
        (tokens,) = session.run(None, feeds | {"token_type_ids": feeds["input_ids"] * 0})
        assert_same(embedding, unit(tokens[0].mean(axis=0)), rtol=1e-4, atol=1e-5)
    assert got[0] @ got[1] > 0.5 > got[0] @ got[2]
