"""Cohere's reranking. The reply also has the fields that Jina's and vLLM's clients read."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from opweave import Array
from opweave_server.api.calls import Call, Reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.running import able, chosen_model, run_task
from opweave_server.protocol.errors import BadRequest, RequestError, shown
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.tasks import options
from opweave_server.tasks.scores import activated, best_first
from opweave_server.tasks.task import Task
from opweave_server.tasks.text.classification import Classifier
from opweave_server.tasks.text.texts import listed, one_text, text_list


def _error(error: RequestError) -> tuple[int, Any]:
    return error.http_status, {"message": str(error)}


ROUTES = RouteGroup("Cohere", Role.INFER, infers=True, errors=_error)
_EXAMPLE = {"model": "NAME", "query": "Who sleeps?", "documents": ["A cat sleeps.", "Rates rose."]}


@ROUTES.post("/v1/rerank", "/v2/rerank", example=_EXAMPLE)
async def rerank(call: Call) -> Reply:
    """The documents, best first, with the sigmoid of the model's score."""
    return await rerank_documents(call, call.json())


async def rerank_documents(call: Call, body: Mapping[str, Any]) -> Reply:
    model = call.params.get("name") or body.get("model")
    name = chosen_model(call, model, lambda task: isinstance(task, Classifier) and task.reranks)
    most, echoes = options.count(body, "top_n", 0, least=0), options.flag(body, "return_documents", False)

    def plan(task: Task) -> Job[Any]:
        reranker, documents = able(task, Classifier, "reranking"), listed(body.get("documents"), "'documents'")
        fields = list(dict.fromkeys(text_list(body.get("rank_fields") or ["text"], "'rank_fields'")))
        texts = [_text_of(document, fields) for document in documents]
        if most_tokens := options.count(body, "max_tokens_per_doc", None):
            texts = reranker.encoder.shortened(texts, most_tokens)
        job = reranker.rerank(one_text(body.get("query"), "'query'"), texts, body)

        def reply(logits: Array) -> dict[str, Any]:
            scores = activated(logits, "sigmoid")
            results = [
                {"index": index, "relevance_score": scores[index]}
                | ({"document": _echo(documents[index], texts[index])} if echoes else {})
                for index in best_first(logits, most or None)
            ]
            usage = {"total_tokens": job.tokens}
            return {"id": str(uuid.uuid4()), "model": model or name, "results": results, "usage": usage}

        return job.then(reply)

    return await run_task(call, name, plan)


def _text_of(document: Any, fields: Sequence[str]) -> str:
    if not isinstance(document, dict):
        return one_text(document, "'documents'")
    if missing := [field for field in fields if field not in document]:
        raise BadRequest(f"a document has no field {shown(missing[0])}")
    return "\n".join(one_text(document[field], "'documents'") for field in fields)


def _echo(document: Any, text: str) -> dict[str, Any]:
    """Only a document's texts come back, because JSON that was nested without limit could not be written."""
    fields = document if isinstance(document, dict) else {"text": document}
    return {"text": text} | {key: value for key, value in fields.items() if isinstance(value, str)}
