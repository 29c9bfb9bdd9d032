"""OpenAI's embeddings."""

import base64
import time
from typing import Any

from opweave import Array
from opweave_server.api.calls import Call, Reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.running import able, chosen_model, run_task
from opweave_server.protocol.errors import BadRequest, RequestError
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.tasks import options
from opweave_server.tasks.task import Task
from opweave_server.tasks.text.embedding import Embedder

_STARTED = int(time.time())
_CODES = {401: "invalid_api_key", 404: "model_not_found"}


def _error(error: RequestError) -> tuple[int, Any]:
    status = error.http_status
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return status, {"error": {"message": str(error), "type": kind, "param": None, "code": _CODES.get(status)}}


ROUTES = RouteGroup("OpenAI", Role.INFER, infers=True, errors=_error)


@ROUTES.post("/v1/embeddings", "/embeddings", example={"model": "NAME", "input": ["A cat sleeps."]})
async def embeddings(call: Call) -> Reply:
    """The vectors that sentence-transformers gives for these texts."""
    body = call.json()
    name = chosen_model(call, body.get("model"), lambda task: isinstance(task, Embedder))
    as_base64 = options.choice(body, "encoding_format", ["float", "base64"], "float") == "base64"

    def plan(task: Task) -> Job[Any]:
        texts = body.get("input")
        if texts == "" or (isinstance(texts, list) and "" in texts):
            raise BadRequest("'input' holds an empty string")
        job = able(task, Embedder, "embeddings").embed(texts, body, None, "'input'")
        usage = {"prompt_tokens": job.tokens, "total_tokens": job.tokens}
        reply = {"object": "list", "model": body.get("model") or name, "usage": usage}
        return job.then(lambda vectors: reply | {"data": _entries(vectors, as_base64)})

    return await run_task(call, name, plan)


def _entries(vectors: Array, as_base64: bool) -> list[dict[str, Any]]:
    rows = [base64.b64encode(row).decode() for row in vectors.astype("<f4")] if as_base64 else vectors
    return [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]


def model_object(name: str) -> dict[str, Any]:
    """OpenAI's description of a model. The paths that give it are those of the v1 API."""
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "opweave"}
