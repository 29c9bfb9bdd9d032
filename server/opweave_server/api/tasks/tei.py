"""The routes of text-embeddings-inference, under each model's path, and at the root where there is one text model."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

from opweave import Array
from opweave_server.api.calls import EMPTY, Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.cohere import rerank_documents
from opweave_server.api.tasks.running import able, chosen_model, run_task, served_name
from opweave_server.protocol.errors import BadRequest, RequestError, Unavailable
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.policy import DEFAULT_QUEUE_SIZE
from opweave_server.tasks import options
from opweave_server.tasks.scores import activated, best_first
from opweave_server.tasks.task import Task, task_of
from opweave_server.tasks.text.classification import Classifier
from opweave_server.tasks.text.embedding import Embedder
from opweave_server.tasks.text.encoder import Encoder, Reading
from opweave_server.tasks.text.offsets import MOST_ALIGNED_BYTES
from opweave_server.tasks.text.task import TextTask
from opweave_server.tasks.text.texts import (
    MOST_TEXTS,
    NoTexts,
    check_size,
    listed,
    one_or_more_texts,
    one_text,
    text_list,
    text_or_pair,
)

MOST_LISTED_TOKENS = 100_000
_POOLING_NAMES = {"lasttoken": "last_token"}
_DTYPES = {"FP16": "float16", "BF16": "bfloat16"}


def _error(error: RequestError) -> tuple[int, Any]:
    kinds = {400: (422, "Validation"), 500: (424, "Backend"), 503: (429, "Overloaded")}
    status, kind = kinds.get(error.http_status, (error.http_status, "Validation"))
    if isinstance(error, NoTexts):
        status, kind = 400, "Empty"
    elif isinstance(error, _Unhealthy):
        status, kind = 503, "Unhealthy"
    return status, {"error": str(error), "error_type": kind}


class _Unhealthy(Unavailable):
    """A health check has failed."""


ROUTES = RouteGroup("text-embeddings-inference", Role.INFER, infers=True, errors=_error)


def _paths(route: str) -> tuple[str, str]:
    return f"/models/{{name:path}}/{route}", f"/{route}"


def _model(call: Call) -> str:
    return chosen_model(call, call.params.get("name"), lambda task: isinstance(task, TextTask))


async def _run(call: Call, plan: Callable[[Task, Mapping[str, Any]], Job[Any]]) -> Reply:
    return await run_task(call, _model(call), lambda task: plan(task, call.json()))


@ROUTES.post(*_paths("embed"), example={"inputs": ["A cat sleeps."]})
async def embed(call: Call) -> Reply:
    """A vector for each text, of length 1 unless `normalize` is false."""

    def plan(task: Task, body: Mapping[str, Any]) -> Job[Any]:
        return able(task, Embedder, "embeddings").embed(body.get("inputs"), body, options.flag(body, "normalize", True))

    return await _run(call, plan)


@ROUTES.post(*_paths("similarity"), example={"inputs": {"source_sentence": "A cat.", "sentences": ["A kitten."]}})
async def similarity(call: Call) -> Reply:
    def plan(task: Task, body: Mapping[str, Any]) -> Job[Any]:
        given = body["parameters"] if isinstance(body.get("parameters"), dict) else body
        return able(task, Embedder, "embeddings").similarities(body.get("inputs"), given)

    return await _run(call, plan)


@ROUTES.post(*_paths("rerank"), example={"query": "Who sleeps?", "texts": ["A cat sleeps.", "Rates rose."]})
async def rerank(call: Call) -> Reply:
    """The texts, best first. A body with `documents` in place of `texts` is answered as Cohere's."""
    body = call.json()
    if "documents" in body and "texts" not in body:
        return await rerank_documents(call, body)
    activation = "none" if options.flag(body, "raw_scores", False) else "sigmoid"
    echoes = options.flag(body, "return_text", False)

    def plan(task: Task) -> Job[Any]:
        query, texts = one_text(body.get("query"), "'query'"), text_list(body.get("texts"), "'texts'")

        def ranked(logits: Array) -> list[Any]:
            scores = activated(logits, activation)
            return [
                {"index": i, "score": scores[i]} | ({"text": texts[i]} if echoes else {}) for i in best_first(logits)
            ]

        return able(task, Classifier, "reranking").rerank(query, texts, body).then(ranked)

    return await run_task(call, _model(call), plan)


@ROUTES.post(*_paths("predict"), example={"inputs": "A warm, funny film."})
async def predict(call: Call) -> Reply:
    """Every label, best first. Two texts in a list are one pair, and a batch is a list of lists."""

    def plan(task: Task, body: Mapping[str, Any]) -> Job[Any]:
        classifier, inputs = able(task, Classifier, "classification"), body.get("inputs")
        is_batch = isinstance(inputs, list) and isinstance(listed(inputs, "'inputs'")[0], list)
        items = [text_or_pair(each, "'inputs'") for each in (listed(inputs, "'inputs'") if is_batch else [inputs])]
        # Unlike transformers, this API takes no notice of a model's problem_type.
        activation = "sigmoid" if len(classifier.classes) == 1 else "softmax"
        job = classifier.classify(items, body, "none" if options.flag(body, "raw_scores", False) else activation)
        return job if is_batch else job.then(lambda answers: answers[0])

    return await _run(call, plan)


@ROUTES.post(*_paths("tokenize"), example={"inputs": "A cat sleeps."})
async def tokenize(call: Call) -> Reply:
    """The tokens of each text, uncut. `start` and `stop` count bytes of UTF-8."""

    def plan(task: Task, body: Mapping[str, Any]) -> Job[Any]:
        encoder = able(task, TextTask, "tokenising").encoder
        prompt, special = encoder.prompt(Reading.of(body)), options.flag(body, "add_special_tokens", True)
        texts = [prompt + text for text in one_or_more_texts(body.get("inputs"), "'inputs'")]
        check_size(texts, MOST_ALIGNED_BYTES)
        _check_listed(sum(map(len, encoder.encode(texts))))
        return Job([], [], lambda _: [_tokens(encoder, text, special) for text in texts])

    return await _run(call, plan)


@ROUTES.post(*_paths("decode"), example={"ids": [101, 1037, 102]})
async def decode(call: Call) -> Reply:
    def plan(task: Task, body: Mapping[str, Any]) -> Job[Any]:
        encoder, ids = able(task, TextTask, "tokenising").encoder, body.get("ids")
        lists = listed(ids, "'ids'") if isinstance(ids, list) and ids and isinstance(ids[0], list) else [ids]
        _check_listed(sum(len(each) for each in lists if isinstance(each, list)))
        skips = options.flag(body, "skip_special_tokens", True)
        return Job([], [], lambda _: [encoder.tokenizer.decode(encoder.known_ids(each), skips) for each in lists])

    return await _run(call, plan)


def _check_listed(tokens: int) -> None:
    if tokens > MOST_LISTED_TOKENS:
        raise BadRequest(f"the request has {tokens} tokens, and the limit is {MOST_LISTED_TOKENS}")


def _tokens(encoder: Encoder, text: str, with_special: bool) -> list[dict[str, Any]]:
    whole, places = encoder.located(text)
    ids, offsets = whole.ids.tolist(), [0, *accumulate(len(character.encode()) for character in text)]
    spans = dict(zip(places, encoder.aligner.spans(text, ids[places.start : places.stop]), strict=True))
    tokens: list[dict[str, Any]] = []
    for place in range(len(ids)) if with_special else places:
        token: dict[str, Any] = {"id": ids[place], "special": place not in spans}
        if span := spans.get(place):
            token |= {"text": text[span.start : span.end], "start": offsets[span.start], "stop": offsets[span.end]}
        else:
            token |= {"text": encoder.tokenizer.id_to_token(ids[place]), "start": None, "stop": None}
        tokens.append(token)
    return tokens


@ROUTES.get(*_paths("info"))
async def info(call: Call) -> Reply:
    """The model's task and limits."""
    name, repository = _model(call), call.service.repository
    version = await repository.acquire(name, "")
    task = task_of(version.pipeline.signature)
    fields: dict[str, Any] = {
        "model_id": repository.entries[name].location.download.repository or name,
        "served_model_name": name,
        "task": task.name,
        "version": call.service.server_metadata()["version"],
        **dict.fromkeys(["model_sha", "sha", "docker_label", "max_batch_requests"]),
    }
    if isinstance(task, TextTask):
        fields |= {
            "model_dtype": _DTYPES.get(version.pipeline.signature.outputs[0].datatype, "float32"),
            "model_type": _model_type(task),
            "max_input_length": task.encoder.most_tokens,
            "auto_truncate": task.encoder.cuts,
            "max_client_batch_size": MOST_TEXTS,
            "max_batch_tokens": task.encoder.most_tokens * max(version.config.max_batch_size, 1),
            "max_concurrent_requests": DEFAULT_QUEUE_SIZE,
            "tokenization_workers": repository.resources.workers.budget,
        }
    return json_reply(fields)


def _model_type(task: TextTask) -> dict[str, Any] | None:
    if isinstance(task, Embedder):
        return {
            "embedding": {"pooling": "+".join(_POOLING_NAMES.get(mode, mode) for mode in task.head.modes) or "model"}
        }
    if isinstance(task, Classifier):
        labels = {"id2label": {str(index): label for index, label in enumerate(task.classes)}}
        numbers = {"label2id": {label: index for index, label in enumerate(task.classes)}}
        return {"reranker" if task.reranks else "classifier": {**labels, **numbers}}
    return None


@ROUTES.get("/models/{name:path}/health")
async def model_health(call: Call) -> Reply:
    if reason := await call.service.readiness(served_name(call, call.params["name"]), ""):
        raise _Unhealthy(reason)
    return EMPTY


@ROUTES.get("/health", role=Role.NONE)
async def health(call: Call) -> Reply:
    if not call.service.ready:
        raise _Unhealthy("the server is not ready")
    return EMPTY
