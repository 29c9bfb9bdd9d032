"""The models that the server has, and which version answers to a name."""

import asyncio
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from opweave import Error, ModelError
from opweave.errors import one_line
from opweave_server.observe.stats import ModelStats
from opweave_server.protocol.errors import NotFound, shown
from opweave_server.repository.config import read_config
from opweave_server.repository.discovery import Found
from opweave_server.repository.graph_model import load_graph_model
from opweave_server.repository.version import Version
from opweave_server.scheduling.workers import Workers

log = logging.getLogger("opweave")


@dataclass
class Entry:
    found: Found
    serving: dict[int, Version] = field(default_factory=dict)
    reason: str = "it is loading"


class Repository:
    def __init__(self, models: Sequence[Found], workers: Workers, providers: Sequence[str] | None) -> None:
        self.entries = {found.name: Entry(found) for found in models}
        self._routes: dict[tuple[str, str], Version] = {}
        self._workers, self._providers = workers, providers
        self._loader = ThreadPoolExecutor(1, "opweave-load")

    def find(self, name: str, version: str) -> Version:
        """An empty version is the highest."""
        try:
            return self._routes[name, version]
        except KeyError:
            entry = self.entries.get(name)
        if entry is None or entry.serving:
            what = f"version {shown(version)} is not found" if entry else "is not found"
            raise NotFound(f"Request for unknown model: {shown(name)} {what}")
        raise NotFound(f"Request for unknown model: '{name}' is not ready: {entry.reason}")

    def versions(self) -> list[Version]:
        return [version for entry in self.entries.values() for version in entry.serving.values()]

    async def load_all(self) -> None:
        for name, entry in self.entries.items():
            try:
                number, version = await asyncio.get_running_loop().run_in_executor(
                    self._loader, self._load, entry.found
                )
            except Exception as error:
                entry.reason = one_line(error)
                if not isinstance(error, Error):
                    log.exception("internal error while loading %s", name)
            else:
                entry.serving = {number: version}
                self._routes[name, ""] = self._routes[name, str(number)] = version

    def _load(self, found: Found) -> tuple[int, Version]:
        if found.problem or not found.versions:
            raise ModelError(found.problem or f"{found.folder} has no version folder, such as 1/")
        number = max(found.versions)
        stats = ModelStats(found.name, str(number))
        config = read_config(found.folder)
        return number, load_graph_model(config, found.versions[number], stats, self._workers, self._providers)
