"""The v1 REST API of TF Serving and KServe."""

import json
from collections.abc import Mapping
from typing import Any

from opweave import Array
from opweave_server.api.calls import JSON_HEADERS, Call, HttpInference, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.service import Service
from opweave_server.api.tasks.openai import model_object
from opweave_server.api.tasks.running import served_name
from opweave_server.protocol import json_text, v1_codec
from opweave_server.protocol.errors import NotFound, shown
from opweave_server.protocol.signature import Signature
from opweave_server.protocol.tf_serving import examples
from opweave_server.protocol.tf_serving.metadata import signature_def_map

ROUTES = RouteGroup("v1 (TF Serving, KServe)", Role.INFER, infers=True)
_BY_VERSION = ("/v1/models/{name}", "/v1/models/{name}/versions/{version}")
_BY_LABEL = "/v1/models/{name}/labels/{label}"
_EXAMPLE = {"instances": [[1, 2, 3]]}
_EXAMPLES = {"examples": [{"age": 31, "colour": "red"}]}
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


class _OnExamples(HttpInference):
    outputs: tuple[str, ...]
    """TF Serving's names for the outputs of such a signature."""

    def decode(self, signature: Signature) -> None:
        document, self.body = json_text.parse(self.body), b""
        listed, context = examples.from_json(document)
        signature = self.choose(signature, document.get("signature_name"))
        examples.want_scores(self, signature, self.outputs)
        examples.read_examples(self, signature, listed, context)

    def _reply(self, results: object) -> Reply:
        return Reply(200, JSON_HEADERS, json.dumps({"results": results}, separators=(",", ":")).encode())


@ROUTES.post(*(f"{path}:classify" for path in _BY_VERSION), example=_EXAMPLES, compresses=True)
class Classify(_OnExamples):
    """Give each of the `examples` a list of labels with their scores."""

    outputs = ("scores", "classes")

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        return self._reply(examples.classifications(self, answers))


@ROUTES.post(*(f"{path}:regress" for path in _BY_VERSION), example=_EXAMPLES, compresses=True)
class Regress(_OnExamples):
    """Give each of the `examples` one number."""

    outputs = ("outputs",)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        return self._reply(examples.regressions(self, answers))


@ROUTES.post(f"{_BY_LABEL}:classify", example=_EXAMPLES, compresses=True)
async def classify_by_label(call: Call) -> Reply:
    return await call.run(Classify, version=await _version(call))


@ROUTES.post(f"{_BY_LABEL}:regress", example=_EXAMPLES, compresses=True)
async def regress_by_label(call: Call) -> Reply:
    return await call.run(Regress, version=await _version(call))


@ROUTES.get("/v1/models")
async def names(call: Call) -> Reply:
    """One object that suits both KServe's callers and OpenAI's."""
    models = list(call.service.repository.entries)
    return json_reply({"models": models, "object": "list", "data": list(map(model_object, models))})


@ROUTES.get(*(f"{path}/metadata" for path in (*_BY_VERSION, _BY_LABEL)))
async def metadata(call: Call) -> Reply:
    name = call.params["name"]
    signature = (await call.service.repository.acquire(name, await _version(call))).pipeline.signature
    specification = {"name": name, "signature_name": "", "version": signature.version}
    return json_reply({"model_spec": specification, "metadata": {"signature_def": signature_def_map(signature)}})


@ROUTES.get(*_BY_VERSION, _BY_LABEL)
async def status(call: Call) -> Reply:
    """One object that suits the callers of TF Serving, KServe and OpenAI."""
    name, version = served_name(call, call.params["name"]), await _version(call)
    statuses, reason = await version_statuses(call.service, name, version), await call.service.readiness(name, version)
    body = {"name": name, "ready": reason is None, "model_version_status": statuses}
    return json_reply(body | model_object(name), 200 if reason is None else 503)


async def _version(call: Call) -> str:
    """The version that the path names. A model's labels are only known once it has loaded."""
    if "label" not in call.params:
        return call.params.get("version", "")
    await call.service.repository.acquire(call.params["name"], "")
    return labelled_version(call.service, call.params["name"], call.params["label"])


def labelled_version(service: Service, name: str, label: str) -> str:
    service.repository.find(name, "")
    labels = service.repository.entries[name].labels
    if label not in labels:
        raise NotFound(f"model '{name}' has no label {shown(label)}; see the parameter version_labels")
    return labels[label]


async def version_statuses(service: Service, name: str, version: str) -> list[dict[str, Any]]:
    """The state of one version or of all, highest first."""
    entry = service.repository.entries.get(name)
    if not (rows := [row for row in entry.index_rows() if version in ("", row.get("version"))] if entry else []):
        raise NotFound(await service.readiness(name, version))
    return [_version_status(row) for row in reversed(rows) if "version" in row]


def _version_status(row: Mapping[str, str]) -> dict[str, Any]:
    problem = "" if row.get("reason") == "unloaded" else row.get("reason", "")
    status = {"error_code": "UNKNOWN" if problem else "OK", "error_message": problem}
    return {"version": row["version"], "state": _TF_STATES.get(row["state"], row["state"]), "status": status}
