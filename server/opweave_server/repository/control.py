"""When models load: at start, as their files change, by request, or on first use."""

import asyncio
import itertools
from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from opweave import Error, ModelError
from opweave_server.backends.version import Fingerprint, Version
from opweave_server.observe.logs import log
from opweave_server.observe.turns import map_in_turns
from opweave_server.protocol.errors import BadRequest, shown
from opweave_server.repository.entry import Entry
from opweave_server.repository.repository import Repository
from opweave_server.repository.sources import Sources, upload
from opweave_server.repository.sources.disk import ModelLocation, fingerprint

MODES = ("none", "poll", "explicit", "lazy")
# A file that has not changed for this long is taken to be completely written.
_SETTLE_SECONDS = 1
# Loads take turns, but one may hang. An `initialize` holds up the next load for one turn, and a graph for many.
_TURN_SECONDS, _TURNS_OF_A_GRAPH = 5, 12
# How long start-up then waits for the loads that were left running.
_START_SECONDS = 60


@dataclass(frozen=True)
class ControlSettings:
    """`--model-control` and its related flags."""

    mode: str = "none"
    poll_seconds: float = 5
    at_start: Sequence[str] = ()
    """The models that `explicit` and `lazy` load at start. `*` is all of them."""
    waits_for_all: bool = True
    """If not, start-up may end while some slow models are still loading, as long as another model serves."""


class Control:
    """Follows the sources, and tells the repository to load and unload as the control mode says."""

    def __init__(self, repository: Repository, sources: Sources, settings: ControlSettings, scratch: Path) -> None:
        self.repository, self.settings = repository, settings
        self.loads_take_turns, repository.control = repository.loads_take_turns, self
        self._sources, self._scratch = sources, scratch
        self._scanning: asyncio.Task[dict[str, ModelLocation]] | None = None
        self._polling: asyncio.Task[None] | None = None
        if settings.mode == "lazy":
            repository.look_for_new_models = self._shared_rescan
        self._has_scanned = False
        # A mistake in a path is reported at once. A download waits until the ports are open.
        if sources.are_local:
            self._take_in_first(sources.scan())

    def _take_in_first(self, locations: Mapping[str, ModelLocation]) -> None:
        self._has_scanned = True
        self._take_in(locations)
        if unknown := [name for name in self.settings.at_start if name != "*" and name not in locations]:
            raise ModelError(f"--load-model names '{unknown[0]}', which is not in the repository")

    async def find_models(self) -> None:
        """Download and list the models, unless that has been done."""
        if not self._has_scanned:
            self._take_in_first(await asyncio.to_thread(self._sources.scan))

    async def start(self) -> None:
        await self.find_models()
        every = self.settings.mode in ("none", "poll") or "*" in self.settings.at_start
        for name, entry in self.repository.entries.items():
            entry.asked_for |= every or name in self.settings.at_start
        for name, entry in list(self.repository.entries.items()):
            # An ensemble before it may have loaded it already.
            if entry.asked_for and entry.tried is None:
                await self._in_turn(name, self.repository.load(entry))
        await self._wait_for_overtaken()
        if self.settings.mode == "poll":
            self._polling = asyncio.ensure_future(self._poll())

    def stop(self) -> None:
        if self._polling:
            self._polling.cancel()
        for load in self.repository.overtaken.values():
            load.cancel()

    async def _in_turn(self, name: str, load: Coroutine[Any, Any, None]) -> None:
        """Wait for a load, or leave it running if it takes too long."""
        task, overtaken, turns = asyncio.ensure_future(load), self.repository.overtaken, itertools.count(1)
        try:
            while not (await asyncio.wait([task], timeout=_TURN_SECONDS))[0]:
                if next(turns) == _TURNS_OF_A_GRAPH or self.repository.waits_for_a_program(name):
                    log.info("model '%s' is slow to load, and other models load meanwhile", name)
                    overtaken[name] = task
                    return task.add_done_callback(lambda _: overtaken.pop(name))
        except asyncio.CancelledError:
            task.cancel()
            raise
        return task.result()

    async def _wait_for_overtaken(self) -> None:
        overtaken = self.repository.overtaken
        while overtaken:
            await asyncio.wait(overtaken.values(), timeout=_START_SECONDS)
            if overtaken and not self.settings.waits_for_all and self.repository.versions():
                log.warning("start-up ends without waiting any longer for: %s", ", ".join(overtaken))
                return

    async def index(self, ready_only: bool) -> list[dict[str, str]]:
        if self.settings.mode in ("explicit", "lazy"):
            await self._rescan()
        rows = [row for each in await map_in_turns(Entry.index_rows, self.repository.entries.values()) for row in each]
        return [row for row in rows if row.get("state") == "READY"] if ready_only else rows

    async def is_ready(self, name: str, version: str) -> bool:
        return await self.repository.readiness(name, version) is None

    # By request

    async def load(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        """Load or reload a model. It returns once that serves, and goes on even if the caller leaves."""
        self._check_mode()
        upload.check_name(name)
        if files and config is None:
            raise BadRequest("a load request with files also needs the parameter 'config'")
        await asyncio.shield(self.repository.spawn(self._load(name, config, files)))

    async def _load(self, name: str, config: str | None, files: Mapping[str, bytes]) -> None:
        on_disk = await self._rescan()
        location = await asyncio.to_thread(upload.store, name, files, self._scratch) if files else on_disk.get(name)
        if location is None:
            raise BadRequest(f"failed to load {shown(name)}: it is not in the repository")
        entry = self.repository.entries.setdefault(name, Entry(location))
        before, entry.asked_for = entry.location, True
        await self.repository.load(entry, location, config)
        if steps := [self.repository.entries[step] for step in self.repository.steps_of(name) & on_disk.keys()]:
            # As in Triton, an ensemble's steps follow their files with it. It is then checked against them again.
            for step in steps:
                if step is not entry and not step.location.uploaded and step.config_override is None:
                    await self.repository.load(step, on_disk[step.location.name])
            await self.repository.load(entry, location, config)
        if location.uploaded and not entry.serving:
            # Nothing of it is left that could make the server unready.
            del self.repository.entries[name]
            upload.discard(location)
        for unused in [each for each in (before, location) if each is not entry.location]:
            upload.discard(unused)
        if entry.failure:
            raise BadRequest(f"failed to load '{name}': {entry.failure}")

    async def unload(self, name: str, with_dependents: bool) -> None:
        """Triton calls an ensemble's steps its dependents."""
        self._check_mode()
        if entry := self.repository.entries.get(name):
            entry.on_demand, entry.asked_for = self.settings.mode == "lazy", False
            steps, entry.depends_on = entry.depends_on, set()
            busy = await self.repository.unload(entry)
            if with_dependents:
                unloading = self.repository.spawn(self._unload_steps(steps, after=busy))
                if not busy:
                    await asyncio.shield(unloading)

    async def _unload_steps(self, steps: set[str], after: Sequence[Version]) -> None:
        for version in after:
            await version.pipeline.drain()
        entries = self.repository.entries
        for step in steps & entries.keys():
            if not (entries[step].asked_for or any(step in other.depends_on for other in entries.values())):
                await self.unload(step, with_dependents=True)

    def _check_mode(self) -> None:
        if self.settings.mode not in ("explicit", "lazy"):
            raise BadRequest(f"explicit model load / unload is not allowed in the control mode '{self.settings.mode}'")

    # As files change

    async def _rescan(self) -> dict[str, ModelLocation]:
        try:
            locations = await asyncio.to_thread(self._sources.scan)
        except Error as error:
            raise BadRequest(str(error)) from error
        self._take_in(locations)
        return locations

    def _shared_rescan(self) -> Awaitable[object]:
        """However many requests name unknown models, one scan runs at a time."""
        if self._scanning is None or self._scanning.done():
            self._scanning = asyncio.ensure_future(self._rescan())
        return asyncio.shield(self._scanning)

    def _take_in(self, locations: Mapping[str, ModelLocation]) -> None:
        """List the new models, and forget those that are gone and not in use."""
        entries = self.repository.entries
        for name in locations.keys() - entries.keys():
            entries[name] = Entry(locations[name], on_demand=self.settings.mode == "lazy")
        for name in entries.keys() - locations.keys():
            if not entries[name].serving and entries[name].is_idle and not entries[name].location.uploaded:
                del entries[name]
        ordered = sorted(entries.items())
        entries.clear()
        entries.update(ordered)

    async def _poll(self) -> None:
        while True:
            await asyncio.sleep(self.settings.poll_seconds)
            try:
                await self._follow_changes()
            except Error as error:
                # A store that cannot be reached is no reason to unload what came from it.
                log.warning("%s", error)

    async def _follow_changes(self) -> None:
        entries = self.repository.entries
        locations, first = await asyncio.to_thread(self._look)
        changed = [
            name
            for name in first.keys() | entries.keys()
            if name not in entries or first.get(name) != entries[name].tried
            if name not in self.repository.overtaken
        ]
        if not changed:
            return
        await asyncio.sleep(_SETTLE_SECONDS)
        locations, second = await asyncio.to_thread(self._look)
        settled = sorted(name for name in changed if first.get(name) == second.get(name))
        for name in settled:
            if name in locations:
                entries.setdefault(name, Entry(locations[name])).location = locations[name]
        for name in settled:
            if name in locations:
                await self._in_turn(name, self._reload(entries[name]))
            else:
                await self.repository.unload(entries[name])
                del entries[name]
                log.info("model %s is gone, and was unloaded", name)
        for name, entry in list(entries.items()):
            may_load_now = entry.failure and name not in settled and not entry.depends_on.isdisjoint(settled)
            if may_load_now and name not in self.repository.overtaken:
                await self._in_turn(name, self._reload(entry))

    def _look(self) -> tuple[dict[str, ModelLocation], dict[str, Fingerprint]]:
        locations = self._sources.scan()
        return locations, {name: fingerprint(each) for name, each in locations.items()}

    async def _reload(self, entry: Entry) -> None:
        await self.repository.load(entry)
        if entry.failure:
            log.error("model %s: %s", entry.location.name, entry.failure)
        else:
            log.info("model %s serves version %s", entry.location.name, ", ".join(map(str, entry.serving)))
