"""What the server answers, whichever transport asks."""

import math
from collections.abc import Callable, Mapping
from importlib.metadata import version as installed_version
from time import perf_counter
from typing import Any

from opweave_server.config.published import PublishedConfig
from opweave_server.observe.logs import LogSettings
from opweave_server.observe.turns import map_in_turns
from opweave_server.protocol.errors import BadRequest, RequestError, Unavailable, as_request_error, shown
from opweave_server.protocol.request import Request
from opweave_server.repository.control import Control

_EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "system_shared_memory",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
    "logging",
]


class ClientRequest(Request):
    """An inference request that came from outside, and so must say which model it is for."""

    def model(self, service: "Service") -> tuple[str, str]:
        """The name and the version, where an empty version is the highest. Raising refuses the request."""
        raise NotImplementedError


class Service:
    """The running server, as routes and RPCs see it. Only the event loop calls it."""

    def __init__(self, control: Control, logs: LogSettings, max_request_bytes: int, strict_readiness: bool) -> None:
        """With `strict_readiness`, the server is only ready while every model that was asked for is."""
        self.control, self.repository, self.max_request_bytes = control, control.repository, max_request_bytes
        self.regions = self.repository.resources.regions
        self.memory = self.repository.resources.memory
        self.started = self.leaving = False
        self._logs, self._strict = logs, strict_readiness
        self._closed_at: float | None = None

    def submit(self, request: ClientRequest, began: float = math.inf) -> None:
        """`infer`, for a request that names its own model."""
        try:
            name, version = request.model(self)
        except Exception as error:
            return self.repository.refuse(request, as_request_error(error))
        if self._closed_at is None:
            return self.repository.route(name, version, request)
        return self.infer(name, version, request, began)

    def infer(self, name: str, version: str, request: Request, began: float = math.inf) -> None:
        """`began` is when the request's first byte came, if that was before it was whole."""
        if self._closed_at is not None and self._closed_at < began:
            return self.repository.refuse(request, Unavailable("the server is shutting down"), name)
        return self.repository.route(name, version, request)

    @property
    def ready(self) -> bool:
        return self.started and not self.leaving and not (self._strict and self._has_broken_model())

    def _has_broken_model(self) -> bool:
        has_failed = any(entry.failure and not entry.serving for entry in self.repository.entries.values())
        return has_failed or any(version.pipeline.stages[-1].is_broken() for version in self.repository.versions())

    def count(self, error: RequestError, name: str = "") -> RequestError:
        """Count a failure that no model has counted."""
        self.repository.count(error, name)
        return error

    def close(self) -> None:
        """Take no new inference."""
        self._closed_at = perf_counter()

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "opweave", "version": installed_version("opweave"), "extensions": _EXTENSIONS}

    async def readiness(self, name: str, version: str) -> str | None:
        """Why a model is not ready, or None if it is."""
        if reason := await self.repository.readiness(name, version):
            return reason
        return "the server is shutting down" if self.leaving else None

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        loaded = await self.repository.acquire(name, version)
        return loaded.metadata([version] if version else list(map(str, self.repository.entries[name].serving)))

    async def model_config(self, name: str, version: str) -> PublishedConfig:
        return (await self.repository.acquire(name, version)).config

    async def statistics(self, name: str, version: str, encode: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """With no name, every model's; with no version, every version's.

        Each is encoded at once, since the dictionaries of thousands of models would set off a long garbage collection.
        """
        chosen = [s for s in self.repository.all_stats() if name in ("", s.name) and version in ("", s.version)]
        if name and not chosen:
            raise BadRequest(self.repository.why_not_ready(name, version) or f"model '{name}' has not been loaded yet")
        return {"model_stats": await map_in_turns(lambda stats: encode(stats.statistics()), chosen)}

    async def load(self, name: str, parameters: Mapping[str, Any]) -> None:
        """Files must be bytes by now."""
        config = parameters.get("config")
        files = {key.removeprefix("file:"): value for key, value in parameters.items() if key.startswith("file:")}
        if not isinstance(config, str | None) or not all(isinstance(content, bytes) for content in files.values()):
            raise BadRequest("the parameter 'config' must be text, and each 'file:' must be bytes")
        if unknown := [key for key in parameters if key != "config" and not key.startswith("file:")]:
            raise BadRequest(f"a load request has no parameter {shown(unknown[0])}")
        await self.control.load(name, config, files)

    async def unload(self, name: str, parameters: Mapping[str, Any]) -> None:
        await self.control.unload(name, parameters.get("unload_dependents") is True)

    def log_settings(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return self._logs.update(changes)
        except ValueError as error:
            raise BadRequest(str(error)) from None

    def trace_settings(self, name: str, changes: Mapping[str, Any]) -> dict[str, Any]:
        if name and name not in self.repository.entries:
            raise BadRequest(f"Request for unknown model: {shown(name)} is not found")
        try:
            self.repository.tracer.update(name, changes)
        except ValueError as error:
            raise BadRequest(str(error)) from None
        self.repository.apply_tracing(self.repository.versions())
        return self.repository.tracer.settings(name)
