"""The v1 REST API of TF Serving and KServe."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from opweave.graph.types import Array
from opweave_server.api.service import Service
from opweave_server.protocol import v1_codec
from opweave_server.protocol.errors import NotFound, shown
from opweave_server.protocol.signature import Signature
from opweave_server.transport.http.infer import JSON_HEADERS, HttpRequest, Options, Reply
from opweave_server.transport.http.routing import Handler, Waiter, body_of, model_route
from opweave_server.transport.http.schemas import request_body

_TF_STATES = {"READY": "AVAILABLE", "UNAVAILABLE": "END"}


class _Prediction(HttpRequest):
    def decode(self, signature: Signature) -> None:
        self._in_rows = v1_codec.decode(self, signature, self._body)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        return Reply(200, JSON_HEADERS, v1_codec.encode(self, answers, self._in_rows))


def v1_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["v1 (TF Serving, KServe)"])

    def route(method: str, tail: str, **options: Any) -> Callable[[Handler], Handler]:
        by_label = router.api_route(f"/models/{{name}}/labels/{{label}}{tail}", methods=[method], **options)
        return lambda handler: by_label(model_route(router, method, tail, **options)(handler))

    async def version_of(name: str, version: str, label: str) -> str:
        if not label:
            return version
        await service.repository.acquire(name, "")
        labels = service.repository.entries[name].labels
        if label not in labels:
            raise NotFound(f"model '{name}' has no label {shown(label)}; see the parameter version_labels")
        return labels[label]

    @route("POST", ":predict", openapi_extra=request_body({"instances": [[1, 2, 3]]}))
    async def predict(request: Request, name: str, version: str = "", label: str = "") -> Response:
        """Run a model on `instances`, a row at a time, or on `inputs`, a tensor at a time."""
        waiter = Waiter(request)
        prediction = _Prediction(await body_of(request, service), Options.of(request.headers), waiter)
        return await waiter.infer(service, name, await version_of(name, version, label), prediction)

    @router.get("/models")
    async def names() -> Response:
        return JSONResponse({"models": list(service.repository.entries)})

    @route("GET", "/metadata")
    async def metadata(name: str, version: str = "", label: str = "") -> Response:
        signature = (await service.repository.acquire(name, await version_of(name, version, label))).pipeline.signature
        names = filter(None, [v1_codec.DEFAULT_SIGNATURE, signature.file_signature])
        definitions = dict.fromkeys(names, v1_codec.signature_def(signature))
        specification = {"name": name, "signature_name": "", "version": signature.version}
        return JSONResponse(
            {"model_spec": specification, "metadata": {"signature_def": {"signature_def": definitions}}}
        )

    @route("GET", "")
    async def status(name: str, version: str = "", label: str = "") -> Response:
        """One object that suits both TF Serving's callers and KServe's."""
        version = await version_of(name, version, label)
        entry, reason = service.repository.entries.get(name), await service.readiness(name, version)
        rows = [row for row in entry.index_rows() if version in ("", row.get("version"))] if entry else []
        if not rows:
            raise NotFound(reason)
        statuses = [_version_status(row) for row in reversed(rows) if "version" in row]
        body = {"name": name, "ready": reason is None, "model_version_status": statuses}
        return JSONResponse(body, 200 if reason is None else 503)

    return router


def _version_status(row: Mapping[str, str]) -> dict[str, Any]:
    problem = "" if row.get("reason") == "unloaded" else row.get("reason", "")
    status = {"error_code": "UNKNOWN" if problem else "OK", "error_message": problem}
    return {"version": row["version"], "state": _TF_STATES.get(row["state"], row["state"]), "status": status}
