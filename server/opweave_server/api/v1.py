"""The v1 REST API of TF Serving and KServe."""

from collections.abc import Mapping
from typing import Any

from opweave.graph.types import Array
from opweave_server.api.calls import JSON_HEADERS, Call, HttpInference, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.tasks.openai import model_object
from opweave_server.api.tasks.running import served_name
from opweave_server.protocol import v1_codec
from opweave_server.protocol.errors import NotFound, shown
from opweave_server.protocol.signature import Signature

ROUTES = RouteGroup("v1 (TF Serving, KServe)", Role.INFER, infers=True)
_BY_VERSION = ("/v1/models/{name}", "/v1/models/{name}/versions/{version}")
_BY_LABEL = "/v1/models/{name}/labels/{label}"
_EXAMPLE = {"instances": [[1, 2, 3]]}
_TF_STATES = {"READY": "AVAILABLE", "UNAVAILABLE": "END"}


@ROUTES.post(*(f"{path}:predict" for path in _BY_VERSION), example=_EXAMPLE, compresses=True)
class Predict(HttpInference):
    """Run a model on `instances`, a row at a time, or on `inputs`, a tensor at a time."""

    reads_in_place = True

    def decode(self, signature: Signature) -> None:
        body, self.body = self.body, b""
        self._in_rows = v1_codec.decode(self, signature, body)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        return Reply(200, JSON_HEADERS, v1_codec.encode(self, answers, self._in_rows))


@ROUTES.post(f"{_BY_LABEL}:predict", example=_EXAMPLE, compresses=True)
async def predict_by_label(call: Call) -> Reply:
    """Run the version that has this label."""
    return await call.run(Predict, version=await _version(call))


@ROUTES.get("/v1/models")
async def names(call: Call) -> Reply:
    """One object that suits both KServe's callers and OpenAI's."""
    models = list(call.service.repository.entries)
    return json_reply({"models": models, "object": "list", "data": list(map(model_object, models))})


@ROUTES.get(*(f"{path}/metadata" for path in (*_BY_VERSION, _BY_LABEL)))
async def metadata(call: Call) -> Reply:
    name = call.params["name"]
    signature = (await call.service.repository.acquire(name, await _version(call))).pipeline.signature
    names = filter(None, [v1_codec.DEFAULT_SIGNATURE, signature.file_signature])
    definitions = dict.fromkeys(names, v1_codec.signature_def(signature))
    specification = {"name": name, "signature_name": "", "version": signature.version}
    return json_reply({"model_spec": specification, "metadata": {"signature_def": {"signature_def": definitions}}})


@ROUTES.get(*_BY_VERSION, _BY_LABEL)
async def status(call: Call) -> Reply:
    """One object that suits the callers of TF Serving, KServe and OpenAI."""
    name, version = served_name(call, call.params["name"]), await _version(call)
    entry, reason = call.service.repository.entries.get(name), await call.service.readiness(name, version)
    rows = [row for row in entry.index_rows() if version in ("", row.get("version"))] if entry else []
    if not rows:
        raise NotFound(reason)
    statuses = [_version_status(row) for row in reversed(rows) if "version" in row]
    body = {"name": name, "ready": reason is None, "model_version_status": statuses}
    return json_reply(body | model_object(name), 200 if reason is None else 503)


async def _version(call: Call) -> str:
    """The version that the path names. A model's labels are only known once it has loaded."""
    if "label" not in call.params:
        return call.params.get("version", "")
    name, label, repository = call.params["name"], call.params["label"], call.service.repository
    await repository.acquire(name, "")
    labels = repository.entries[name].labels
    if label not in labels:
        raise NotFound(f"model '{name}' has no label {shown(label)}; see the parameter version_labels")
    return labels[label]


def _version_status(row: Mapping[str, str]) -> dict[str, Any]:
    problem = "" if row.get("reason") == "unloaded" else row.get("reason", "")
    status = {"error_code": "UNKNOWN" if problem else "OK", "error_message": problem}
    return {"version": row["version"], "state": _TF_STATES.get(row["state"], row["state"]), "status": status}
