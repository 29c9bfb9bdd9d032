"""The text tasks through each API's routes, against what their own libraries answer."""

import json
import math
import os
import shutil
import subprocess

import numpy as np
import openai
import pytest
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError

from tests.support.server import ROOT, Server, opweave, parameters, tensor, unavailable
from tests.support.text_models import QUERY, RECORDED, TEXTS, near, unpack

LOGITS = RECORDED["reranker"]
RANKED = [[index, 1 / (1 + math.exp(-LOGITS[index]))] for index in np.argsort(LOGITS)[::-1].tolist()]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = unpack(tmp_path_factory.mktemp("texts"))
    shutil.copytree(root / "mean", root / "ids/1")
    (root / "ids/config.pbtxt").write_text(parameters(text_token_ids="true"))
    return root


@pytest.fixture(scope="module")
def texts(root):
    with Server(root, ROOT / "models/digits") as server:
        server.base = f"http://{server.addresses['http']}"
        yield server


@pytest.fixture(scope="module")
def client(texts):
    with openai.OpenAI(base_url=f"{texts.base}/v1", api_key="none", max_retries=0) as client:
        yield client


def hub_client(server, model):
    return InferenceClient(model=f"{server.base}/models/{model}", token="none", provider="hf-inference")


def fields(items, *keys):
    return [{key: item[key] for key in keys} for item in items]


@pytest.mark.parametrize("model", ["modules", "shortened", "mean"])
def test_embeddings_are_those_of_sentence_transformers(texts, client, model):
    expected = RECORDED[model]
    for more in {}, {"encoding_format": "float"}:
        reply = client.embeddings.create(model=model, input=TEXTS, **more)
        assert [item.embedding for item in reply.data] == near(expected["vectors"])
    assert hub_client(texts, model).feature_extraction(TEXTS[1]).tolist() == near(expected["vectors"][1])
    assert hub_client(texts, model).sentence_similarity(TEXTS[0], TEXTS[1:]) == near(expected["similarities"])
    assert texts.post(f"/models/{model}/embed", {"inputs": TEXTS, "dimensions": 5}).json == near(expected["five"])
    answers = texts.infer("grpc", model, {"text": np.array([text.encode() for text in TEXTS], object)})
    assert answers["embedding"].tolist() == near(expected["vectors"])


def test_a_request_chooses_a_prompt(texts):
    vectors = hub_client(texts, "modules").feature_extraction(TEXTS, prompt_name="query")
    assert vectors.tolist() == near(RECORDED["modules"]["query"])


def test_tokens_are_counted_without_padding(texts, client):
    before = texts.metric("opweave_tokens_total", model="mean")
    assert client.embeddings.create(model="mean", input=TEXTS).usage.total_tokens == RECORDED["mean"]["tokens"]
    assert texts.metric("opweave_tokens_total", model="mean") - before == RECORDED["mean"]["tokens"]


def test_the_largest_request_keeps_its_order_and_runs_in_batches(texts, client):
    before = texts.statistics("mean")["execution_count"]
    reply = client.embeddings.create(model="mean", input=TEXTS * 512)
    np.testing.assert_allclose([item.embedding for item in reply.data], RECORDED["mean"]["vectors"] * 512, atol=1e-4)
    assert 2048 / 32 <= texts.statistics("mean")["execution_count"] - before < 2048 / 4


def test_token_ids_need_a_parameter(texts, client):
    (tokens,) = texts.post("/models/ids/tokenize", {"inputs": TEXTS[0]}).json
    ids = [token["id"] for token in tokens]
    short = [token["id"] for token in texts.post("/models/ids/tokenize", {"inputs": TEXTS[2]}).json[0]]
    for given in short, [short]:
        (item,) = client.embeddings.create(model="ids", input=given).data
        assert item.embedding == near(RECORDED["mean"]["vectors"][2])
        with pytest.raises(openai.BadRequestError, match="text_token_ids"):
            client.embeddings.create(model="mean", input=given)
    assert texts.post("/models/ids/decode", {"ids": ids}).json == [TEXTS[0].lower()]


def test_openais_list_of_models_and_its_errors(client):
    assert {"mean", "digits"} <= {model.id for model in client.models.list()}
    assert client.models.retrieve("mean").object == "model"
    with pytest.raises(openai.NotFoundError) as caught:
        client.embeddings.create(model="absent", input="a")
    assert (caught.value.code, caught.value.type) == ("model_not_found", "invalid_request_error")


def test_coheres_and_langchains_clients(texts):
    python = ROOT / ".tools/clients/bin/python"
    if not python.exists():
        unavailable("cohere and LangChain are not installed; see `make tools`")
    command = [python, "-P", ROOT / "tests/support/text_clients.py", texts.base, json.dumps([QUERY, TEXTS])]
    seen = json.loads(subprocess.check_output(command, env=os.environ | {"LANGSMITH_TRACING": "false"}))
    assert seen["v1"] == near([[index, score, TEXTS[index]] for index, score in RANKED])
    assert seen["v2"] == near(RANKED[:2])
    assert seen["error"] == {"message": "'documents' has 0 texts, not from 1 to 2048"}
    assert seen["langchain"] == near(RECORDED["mean"]["vectors"])
    assert "check_embedding_ctx_length=False" in seen["ids"]


def test_rerank_has_two_meanings(texts):
    reply = texts.post("/models/reranker/rerank", {"query": QUERY, "texts": TEXTS, "return_text": True})
    assert reply.json == near([{"index": i, "score": score, "text": TEXTS[i]} for i, score in RANKED])
    reply = texts.post("/rerank", {"query": QUERY, "documents": TEXTS, "top_n": 0})
    assert reply.json["results"] == near([{"index": i, "relevance_score": score} for i, score in RANKED])


def test_a_document_is_cut_where_the_request_says(texts):
    body = {"query": QUERY, "documents": [f"{TEXTS[2]} {TEXTS[0]}"], "max_tokens_per_doc": 1}
    assert texts.post("/v2/rerank", body).json["results"][0]["relevance_score"] == near(dict(RANKED)[2])


def test_pairs_through_v1_and_v2(texts, transport):
    pairs = np.array([[QUERY.encode(), text.encode()] for text in TEXTS], object)
    expected = near([[logit] for logit in LOGITS])
    assert texts.infer(transport, "reranker", {"text": pairs})["logits"].tolist() == expected
    rows = [{"text": QUERY, "text_pair": text} for text in TEXTS]
    assert texts.post("/v1/models/reranker:predict", {"instances": rows}).json["predictions"] == expected


def test_classes_of_texts_and_pairs(texts):
    found = hub_client(texts, "nli").text_classification(TEXTS[3], top_k=2)
    assert fields(found, "label", "score") == near(RECORDED["classes"][3][:2])
    assert texts.post("/models/nli", {"inputs": TEXTS, "parameters": {"top_k": None}}).json == near(RECORDED["classes"])
    assert texts.post("/models/nli?top_k=3", TEXTS[1].encode()).json == near([RECORDED["classes"][1]])
    assert texts.post("/models/nli/predict", {"inputs": TEXTS[:2]}).json == near(RECORDED["pair"])
    batch = texts.post("/models/nli/predict", {"inputs": [TEXTS[:2], TEXTS[2:3]]}).json
    assert batch == near([RECORDED["pair"], RECORDED["classes"][2]])


def test_the_classification_extension_has_the_labels_of_config_json(texts):
    outputs = [{"name": "logits", "parameters": {"classification": 3}}]
    body = {"inputs": [tensor(TEXTS[:1], None, "BYTES", "text")], "outputs": outputs}
    (output,) = texts.post("/v2/models/nli/infer", body).json["outputs"]
    assert [each.split(":")[2] for each in output["data"]] == [each["label"] for each in RECORDED["classes"][0]]


@pytest.mark.parametrize("call", RECORDED["zero_shot"])
def test_zero_shot(texts, call):
    found = hub_client(texts, "nli").zero_shot_classification(TEXTS[3], **call["parameters"])
    assert fields(found, "label", "score") == near(call["expected"])


@pytest.mark.parametrize("call", RECORDED["entities"])
def test_entities(texts, call):
    text, expected = TEXTS[call["text"]], call["expected"]
    found = hub_client(texts, call["model"]).token_classification(text, **call["parameters"])
    assert fields(found, *(expected[0] if expected else ())) == near(expected)
    assert [each.word for each in found] == [text[each["start"] : each["end"]] for each in expected]


@pytest.mark.parametrize("call", RECORDED["answers"])
def test_answers(texts, call):
    found = hub_client(texts, call["model"]).question_answering(
        "Who leaves?", TEXTS[call["text"]], **call["parameters"]
    )
    expected = call["expected"]
    found, expected = (found, expected) if isinstance(expected, list) else ([found], [expected])
    assert fields(found, "score", "start", "end", "answer") == near(expected)


def test_several_inputs_give_an_answer_each(texts):
    for model, inputs in ("entities", [*TEXTS, ""]), ("answers", [{"question": QUERY, "context": t} for t in TEXTS]):
        body = {"parameters": {"doc_stride": 4}}
        alone = [texts.post(f"/models/{model}", body | {"inputs": each}).json for each in inputs]
        assert texts.post(f"/models/{model}", body | {"inputs": inputs}).json == near(alone)


@pytest.mark.parametrize("case", RECORDED["offsets"])
def test_tokens_and_their_places_in_odd_texts(texts, case):
    body = {"inputs": case["text"], "add_special_tokens": False}
    (tokens,) = texts.post(f"/models/{case['model']}/tokenize", body).json
    assert [token["id"] for token in tokens] == case["ids"]
    in_bytes = [[len(case["text"][:place].encode()) for place in pair] for pair in case["offsets"]]
    assert [[token["start"], token["stop"]] for token in tokens] == in_bytes


def test_what_was_found_is_shown(texts, root):
    found = "feature-extraction: cut at 24 tokens, mean pooling, not normalised, 16 dimensions"
    assert found in texts.output
    assert found in opweave("inspect", root / "mean").stdout
    assert texts.post("/ui/api/model?name=mean").json["versions"][0]["task"] == found
    info = hub_client(texts, "mean").get_endpoint_info()
    assert (info["max_input_length"], info["model_type"]) == (24, {"embedding": {"pooling": "mean"}})
    assert "reranker" in texts.get("/models/reranker/info").json["model_type"]
    assert hub_client(texts, "mean").health_check()


def test_the_root_stands_for_the_only_text_model(root):
    with Server(root / "mean", ROOT / "models/digits") as server:
        assert server.post("/embed", {"inputs": TEXTS, "normalize": False}).json == near(RECORDED["mean"]["vectors"])
        assert (server.get("/info").json["served_model_name"], server.get("/health").status) == ("mean", 200)


QUESTION = {"question": "Who?", "context": TEXTS[3]}
MESSAGES = {
    "/v1/embeddings": lambda body: body["error"]["message"],
    "/v2/rerank": lambda body: body["message"],
}


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/v1/embeddings", {"model": "mean", "input": []}, 400, "has 0 texts"),
        ("/v1/embeddings", {"model": "mean", "input": ["a"] * 2049}, 400, "has 2049 texts"),
        ("/v1/embeddings", {"model": "mean", "input": ["a", ""]}, 400, "empty string"),
        ("/v1/embeddings", {"model": "mean", "input": ["a", 1]}, 400, "where a text is due"),
        ("/v1/embeddings", {"model": "mean", "input": [["a"]]}, 400, "a text or a list of texts"),
        ("/v1/embeddings", {"model": "mean"}, 400, "'input' holds None"),
        ("/v1/embeddings", {"model": "mean", "input": "\ud800"}, 400, "not valid Unicode"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "dimensions": 17}, 400, "vectors have 16"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "dimensions": 0}, 400, "'dimensions' is 0"),
        ("/v1/embeddings", {"model": "mean", "input": "a", "encoding_format": "int8"}, 400, "float, base64"),
        ("/v1/embeddings", {"model": "ids", "input": [2**40]}, 400, "token ids from 0 to"),
        ("/v1/embeddings", {"model": "ids", "input": [[1], 1]}, 400, "token ids from 0 to"),
        ("/v1/embeddings", {"model": "ids", "input": [1] * 25}, 400, "limit of 24"),
        ("/v1/embeddings", {"model": "nli", "input": "a"}, 400, "its task is text-classification"),
        ("/v1/embeddings", {"model": "digits", "input": "a"}, 400, "only takes tensors"),
        ("/v1/embeddings", {"input": "a"}, 400, "names no model"),
        ("/v1/embeddings", "{", 400, "not valid JSON"),
        ("/v2/rerank", {"model": "nli", "query": "a", "documents": ["b"]}, 400, "has 3 labels"),
        ("/v2/rerank", {"query": "a", "documents": [{"title": "b"}]}, 400, "no field 'text'"),
        ("/v2/rerank", {"documents": ["b"]}, 400, "'query' holds None"),
        ("/v2/rerank", {"query": "a" * 9000, "documents": ["b"] * 2048}, 400, "more than 16777216 bytes"),
        ("/models/mean/embed", {"inputs": []}, 400, "has 0 texts"),
        ("/models/mean/embed", {"inputs": TEXTS, "truncate": False}, 422, "is longer than the model's limit of 24"),
        ("/models/modules/embed", {"inputs": "a", "prompt_name": "x"}, 422, "there is no prompt 'x'"),
        ("/models/nli/predict", {"inputs": ["a", "b", "c"]}, 422, "3 texts where a pair is due"),
        ("/models/reranker/predict", {"inputs": "a"}, 422, "single text where a pair is due"),
        ("/models/mean/decode", {"ids": [-1]}, 422, "token ids from 0 to"),
        ("/embed", {"inputs": "a"}, 422, "names no model"),
        ("/v1/models/reranker:predict", {"inputs": {"text": ["a", "b"]}}, 400, "single text where a pair is due"),
        ("/v1/models/nli:predict", {"inputs": {"text": ["a", "b"], "text_pair": ["c"]}}, 400, "'text_pair' has 1"),
        ("/v1/models/nli:predict", {"inputs": {"text_pair": ["c"]}}, 400, "missing input 'text'"),
        ("/models/mean", b"\xff\xd8\xff\xe0", 400, "not UTF-8"),
        ("/models/mean", {"text": "a"}, 400, "no 'inputs'"),
        ("/models/absent", {"inputs": "a"}, 404, "is not found"),
        ("/models/reranker", {"inputs": "a", "candidate_labels": ["b"]}, 400, "label 'entailment'"),
        ("/models/nli", {"inputs": "a", "candidate_labels": []}, 400, "'candidate_labels' has 0"),
        ("/models/nli", {"inputs": "a", "candidate_labels": "b", "hypothesis_template": "{:>9}"}, 400, "one {}"),
        ("/models/nli", {"inputs": "a", "candidate_labels": ["b " * 99]}, 400, "cannot be tokenised"),
        ("/models/entities", {"inputs": "a", "aggregation_strategy": "all"}, 400, "none, simple"),
        ("/models/entities", {"inputs": TEXTS[3], "stride": 62}, 400, "cannot overlap by 62"),
        ("/models/entities", {"inputs": TEXTS[3], "truncate": False}, 400, "limit of 64"),
        ("/models/answers", {"inputs": "a"}, 400, "'question' and 'context'"),
        ("/models/answers", {"inputs": QUESTION | {"context": " "}}, 400, "gives no tokens"),
        ("/models/answers", {"inputs": QUESTION, "max_seq_len": 65}, 400, "takes 64 tokens"),
        ("/models/answers", {"inputs": QUESTION | {"context": "a " * 99999}}, 400, "windows, and the limit"),
    ],
    ids=lambda value: str(value)[:30].encode("ascii", "replace").decode(),
)
def test_bad_input_gets_its_cause_in_each_apis_form(texts, path, body, status, cause):
    reply = texts.post(path, body)
    assert cause in MESSAGES.get(path, lambda body: body["error"])(reply.json)
    assert reply.status == status
    assert ("error_type" in reply.json) == path.endswith(("/embed", "/predict", "/decode"))


def test_hugging_faces_client_shows_the_cause(texts):
    with pytest.raises(BadRequestError, match="'top_k' is -1"):
        hub_client(texts, "nli").text_classification("a", top_k=-1)


def test_entities_of_a_text_that_is_cut_on_the_left(texts):
    text, given = "the ferry left . " * 100, {"ignore_labels": []}
    right, left = (
        texts.post("/models/entities", {"inputs": text, "parameters": given | {"truncation_direction": side}}).json
        for side in ("right", "left")
    )
    assert (right[0]["start"], left[-1]["end"], len(left)) == (0, len(text) - 1, len(right))
    assert right[-1]["end"] < left[0]["start"]
