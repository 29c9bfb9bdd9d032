"""The Open Inference Protocol (KServe v2): inference and what describes models, over HTTP and over gRPC."""

import json
from collections.abc import Mapping
from typing import Any

from orjson import Fragment

from opweave import Array
from opweave_server.api import schemas
from opweave_server.api.calls import JSON_HEADERS, Call, HttpInference, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.rpcs import Fields, GrpcInference, RpcGroup, parse_message
from opweave_server.api.service import Service
from opweave_server.protocol import grpc_codec, http_codec
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.protocol.messages import Message, message_class
from opweave_server.protocol.signature import Signature
from opweave_server.protocol.typed_contents import cut_contents
from opweave_server.scheduling.offloading import SMALL_BYTES

GRPC_SERVICE = "inference.GRPCInferenceService"
ROUTES = RouteGroup("Models", Role.INFER)
RPCS = RpcGroup(GRPC_SERVICE, Role.INFER)
_BINARY_HEADERS = b"content-type: application/octet-stream\r\ninference-header-content-length: %d\r\n"


def _model_paths(tail: str) -> list[str]:
    return [f"/v2/models/{{name}}{version}{tail}" for version in ("", "/versions/{version}")]


def _model(call: Call) -> tuple[str, str]:
    return call.params.get("name", ""), call.params.get("version", "")


@ROUTES.post(*_model_paths("/infer"), openapi=schemas.INFER, compresses=True)
class Infer(HttpInference):
    """Run a model. Tensors may also follow the JSON as bytes; see Inference-Header-Content-Length."""

    reads_in_place = True

    def bytes_to_parse(self) -> int:
        length = self._json_length()
        return self.size if length is None else min(length, self.size)

    def decode(self, signature: Signature) -> None:
        body, self.body = self.body, b""
        http_codec.decode(self, signature, body, self._json_length())

    def _json_length(self) -> int | None:
        length = self.target.headers.get("inference-header-content-length")
        if length is not None and not (length.isascii() and length.isdigit() and len(length) < 20):
            raise BadRequest(f"Inference-Header-Content-Length is {shown(length)}, not a number of bytes")
        return None if length is None else int(length)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> Reply:
        parts = http_codec.encode(self, signature, answers)
        if len(parts) == 1:
            return Reply(200, JSON_HEADERS, parts[0])
        return Reply(200, _BINARY_HEADERS % len(parts[0]), b"".join(parts))


@RPCS.add("ModelInfer")
class InferRpc(GrpcInference):
    message: grpc_codec.InferMessage
    replies_in_binary = True

    @staticmethod
    def parse(message_class: Any, data: bytes, service: Service) -> grpc_codec.InferMessage:
        if message := grpc_codec.parse_by_outline(data):
            return message
        rest, contents = (len(data) > SMALL_BYTES and cut_contents(data)) or (data, [])
        return grpc_codec.from_whole(parse_message(message_class, rest, service), contents)

    def bytes_to_parse(self) -> int:
        return 0 if len(self.message.raw) else self.size

    def model(self, service: Service) -> tuple[str, str]:
        return self.message.model

    def decode(self, signature: Signature) -> None:
        grpc_codec.decode(self, signature, self.message)

    def encode(self, signature: Signature, answers: Mapping[str, Array]) -> bytes:
        return grpc_codec.encode(self, signature, answers)


@ROUTES.get("/v2")
async def server_metadata(call: Call) -> Reply:
    return json_reply(call.service.server_metadata())


@RPCS.add("ServerMetadata")
async def server_metadata_rpc(service: Service, request: Message) -> Fields:
    return service.server_metadata()


@ROUTES.get("/v2/models")
async def model_names(call: Call) -> Reply:
    return json_reply({"models": list(call.service.repository.entries)})


@ROUTES.get(*_model_paths(""))
async def model_metadata(call: Call) -> Reply:
    return json_reply(await call.service.model_metadata(*_model(call)))


@RPCS.add("ModelMetadata")
async def model_metadata_rpc(service: Service, request: Message) -> Fields:
    metadata = await service.model_metadata(request.name, request.version)
    # The message has no parameters for a tensor, so they go in the model's properties.
    metadata["properties"] = {
        f"{tensor['name']}.{key}": json.dumps(value)
        for tensor in (*metadata["inputs"], *metadata["outputs"])
        for key, value in tensor.pop("parameters", {}).items()
    }
    return metadata


@ROUTES.get(*_model_paths("/ready"))
async def model_ready(call: Call) -> Reply:
    reason = await call.service.readiness(*_model(call))
    body = {"name": call.params["name"], "ready": reason is None}
    return json_reply(body) if reason is None else json_reply(body | {"error": reason}, 400)


@RPCS.add("ModelReady")
async def model_ready_rpc(service: Service, request: Message) -> Fields:
    return {"ready": await service.readiness(request.name, request.version) is None}


@ROUTES.get(*_model_paths("/config"))
async def model_config(call: Call) -> Reply:
    return json_reply((await call.service.model_config(*_model(call))).as_json())


@RPCS.add("ModelConfig")
async def model_config_rpc(service: Service, request: Message) -> Fields:
    return {"config": (await service.model_config(request.name, request.version)).as_protobuf()}


@ROUTES.get("/v2/models/stats", *_model_paths("/stats"))
async def model_statistics(call: Call) -> Reply:
    return json_reply(await call.service.statistics(*_model(call), lambda each: Fragment(json_reply(each).body)))


@RPCS.add("ModelStatistics")
async def model_statistics_rpc(service: Service, request: Message) -> Fields:
    message = message_class("ModelStatistics")
    return await service.statistics(request.name, request.version, lambda fields: message(**fields))
