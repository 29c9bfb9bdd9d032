"""What the server answers, whichever transport asks."""

import math
from collections import Counter
from importlib.metadata import version as installed_version
from time import perf_counter
from typing import Any

from opweave_server.protocol.errors import BadRequest, NotFound, Refusal, Unavailable
from opweave_server.protocol.messages import Message
from opweave_server.protocol.request import Request
from opweave_server.repository.repository import Repository

EXTENSIONS = ["classification", "model_configuration", "binary_tensor_data", "parameters", "statistics"]


class Service:
    def __init__(self, repository: Repository, max_request_bytes: int) -> None:
        self.repository, self.max_request_bytes = repository, max_request_bytes
        self.unrouted = Counter[str]()
        self.started = False
        self._closed_at = math.inf

    def infer(self, name: str, version: str, request: Request, began: float = math.inf) -> None:
        """`began` is when the request's first byte came, if that was before it was whole."""
        try:
            if self._closed_at < math.inf and self._closed_at < began:
                raise Unavailable("the server is shutting down")
            pipeline = self.repository.find(name, version).pipeline
        except Refusal as refusal:
            return self.refuse_unrouted(request, refusal)
        return pipeline.submit(request)

    def refuse_unrouted(self, request: Request, refusal: Refusal) -> None:
        self.unrouted[refusal.outcome] += 1
        request.refuse(refusal)

    @property
    def ready(self) -> bool:
        return self.started and self._closed_at == math.inf

    def close(self) -> None:
        """Turn not ready, and take no new inference."""
        self._closed_at = perf_counter()

    async def drain(self) -> None:
        for version in self.repository.versions():
            await version.pipeline.drain()

    def server_metadata(self) -> dict[str, Any]:
        return {"name": "opweave", "version": installed_version("opweave"), "extensions": EXTENSIONS}

    def why_not_ready(self, name: str, version: str) -> str | None:
        try:
            self.repository.find(name, version)
        except NotFound as error:
            return str(error)
        return None if self._closed_at == math.inf else "the server is shutting down"

    async def model_metadata(self, name: str, version: str) -> dict[str, Any]:
        found = self.repository.find(name, version)
        return found.metadata([version] if version else [str(n) for n in sorted(self.repository.entries[name].serving)])

    async def model_config(self, name: str, version: str) -> Message:
        return self.repository.find(name, version).config

    def statistics(self, name: str, version: str) -> dict[str, Any]:
        """With no name, every model's; with no version, every version's."""
        if name and (reason := self.why_not_ready(name, version)) and self.ready:
            raise BadRequest(reason)
        every = (each.pipeline.stats for each in self.repository.versions())
        return {"model_stats": [s.statistics() for s in every if name in ("", s.name) and version in ("", s.version)]}

    def index(self, ready_only: bool) -> list[dict[str, str]]:
        rows = []
        for name, entry in self.repository.entries.items():
            rows += [{"name": name, "version": str(number), "state": "READY"} for number in entry.serving]
            if not entry.serving and not ready_only:
                rows.append({"name": name, "state": "UNAVAILABLE", "reason": entry.reason})
        return rows
