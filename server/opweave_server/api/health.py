"""Liveness and readiness: the v2 protocol's, KServe's, and gRPC's standard health service."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from opweave_server.api.calls import Call, Reply, json_reply
from opweave_server.api.routes import Role, RouteGroup
from opweave_server.api.rpcs import Fields, RpcGroup, Stream, parse_message
from opweave_server.api.service import Service
from opweave_server.api.v2 import GRPC_SERVICE
from opweave_server.protocol.errors import BadRequest, NotFound, shown
from opweave_server.protocol.messages import Message, message_class

ROUTES = RouteGroup("Server", Role.NONE)
_V2 = RpcGroup(GRPC_SERVICE, Role.NONE)
_STANDARD = RpcGroup("grpc.health.v1.Health", Role.NONE)
# The empty name stands for the whole server.
_CHECKED = ("", GRPC_SERVICE)
_WATCH_SECONDS = 0.2
_CheckRequest = message_class("HealthCheckRequest", "grpc.health.v1")
_CheckResponse = message_class("HealthCheckResponse", "grpc.health.v1")
_watchers: dict[Service, set[asyncio.Event]] = {}


@ROUTES.get("/")
async def kserve_liveness(call: Call) -> Reply:
    return json_reply({"status": "alive"})


@ROUTES.get("/v2/health/live")
async def live(call: Call) -> Reply:
    return json_reply({"live": True, "ready": call.service.ready})


@ROUTES.get("/v2/health/ready")
async def ready(call: Call) -> Reply:
    """200 once start-up has finished, and until the server drains."""
    return json_reply({"live": True, "ready": call.service.ready}, 200 if call.service.ready else 400)


@_V2.add("ServerLive")
async def live_rpc(service: Service, request: Message) -> Fields:
    return {"live": True}


@_V2.add("ServerReady")
async def ready_rpc(service: Service, request: Message) -> Fields:
    return {"ready": service.ready}


def _status(service: Service, name: str) -> Fields:
    return {"status": "SERVICE_UNKNOWN" if name not in _CHECKED else "SERVING" if service.ready else "NOT_SERVING"}


@_STANDARD.add("Check")
async def check(service: Service, request: Message) -> Fields:
    if request.service not in _CHECKED:
        raise NotFound(f"there is no service {shown(request.service)}")
    return _status(service, request.service)


@_STANDARD.add("List")
async def check_all(service: Service, request: Message) -> Fields:
    return {"statuses": {name: _status(service, name) for name in _CHECKED}}


@_STANDARD.add("Watch")
async def watch(service: Service, stream: Stream) -> None:
    if (data := await stream.read()) is None:
        raise BadRequest("the call ended before its message")
    name, last = parse_message(_CheckRequest, data, service).service, None
    with _watching(service) as changed:
        while True:
            if (status := _status(service, name)) != last:
                await stream.write(_CheckResponse(**status).SerializeToString())
                last = status
            await changed.wait()
            changed.clear()


@contextmanager
def _watching(service: Service) -> Iterator[asyncio.Event]:
    """An event that is set when readiness changes. One timer serves all watchers, and only runs while there are any."""

    def look(was_ready: bool) -> None:
        if (is_ready := service.ready) != was_ready:
            for watcher in _watchers[service]:
                watcher.set()
        if _watchers[service]:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, look, is_ready)
        else:
            del _watchers[service]

    if service not in _watchers:
        _watchers[service] = set()
        asyncio.get_running_loop().call_later(_WATCH_SECONDS, look, service.ready)
    _watchers[service].add(changed := asyncio.Event())
    try:
        yield changed
    finally:
        _watchers[service].remove(changed)


RPCS = [*_V2, *_STANDARD]
