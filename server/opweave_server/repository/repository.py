"""Takes versions through their states: load, warm, swap, drain, unload. Only the event loop calls it."""

import asyncio
import operator
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any

from opweave import Error, ModelError
from opweave.errors import one_line
from opweave_server.backends.version import Fingerprint, LoadRequest, ModelControl, Resources, Version
from opweave_server.config.pbtxt import parse_spec, read_spec
from opweave_server.config.spec import ModelSpec
from opweave_server.observe.history import History
from opweave_server.observe.logs import log
from opweave_server.observe.stats import ModelStats
from opweave_server.observe.traces import Finished, Tracer
from opweave_server.protocol.errors import NotFound, RequestError, Unavailable, shown
from opweave_server.protocol.request import Request
from opweave_server.repository.budget import Budget
from opweave_server.repository.entry import Entry
from opweave_server.repository.loader import load_version
from opweave_server.repository.sources.disk import ModelLocation, fingerprint, model_folder, program_files
from opweave_server.repository.states import State, VersionState
from opweave_server.scheduling.policy import DEFAULT_QUEUE_SIZE


class Repository:
    """All models, and the routing of requests to the versions that serve. `Control` decides when models load."""

    control: ModelControl
    """The `Control` that drives this repository sets it."""

    def __init__(self, resources: Resources, tracer: Tracer, memory_budget: int | None) -> None:
        self.entries: dict[str, Entry] = {}
        self.resources, self.tracer = resources, tracer
        self.unrouted = Counter[str]()
        self.history = History()
        self.look_for_new_models: Callable[[], Awaitable[object]] | None = None
        self.overtaken: dict[str, asyncio.Task[None]] = {}
        """By model, the loads that go on although later ones no longer wait for them."""
        self._routes: dict[tuple[str, str], Version] = {}
        self._retiring: set[Version] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self.loads_take_turns = memory_budget is not None
        self._budget = (
            None if memory_budget is None else Budget(memory_budget, self.entries, self._retiring, self._evict)
        )

    # Requests

    def route(self, name: str, version: str, request: Request) -> None:
        """Hand a request to a version. An empty version is the highest."""
        if serving := self._routes.get((name, version)):
            return serving.pipeline.submit(request)
        entry = self.entries.get(name)
        if (entry.serving or not entry.on_demand) if entry else not self.look_for_new_models:
            return self.refuse(request, self._absence(name, version), name)
        if entry and entry.waiting >= DEFAULT_QUEUE_SIZE:
            error = Unavailable(f"Exceeds maximum queue size: model '{name}' is still loading")
            return self.refuse(request, error, name)
        self.spawn(self._route_once_loaded(name, version, request))
        return None

    def _route_after(self, loads: Mapping[str, asyncio.Task[None]], name: str, version: str, request: Request) -> None:
        """A model's warm-up may call a model whose load it has overtaken."""
        if (load := loads.get(name)) and not load.done() and (name, version) not in self._routes:
            return load.add_done_callback(lambda _: self.route(name, version, request))
        return self.route(name, version, request)

    def count(self, error: RequestError, name: str = "") -> None:
        """Count a failed request that no version has counted. `name` is the model that it asked for, if known."""
        self.unrouted[error.outcome] += 1
        entry = self.entries.get(name)
        for history in (self.history, entry.history) if entry else (self.history,):
            history.add_failure(name if entry else None, error.http_status, error.outcome, str(error))

    def refuse(self, request: Request, error: RequestError, name: str = "") -> None:
        """Count, trace and fail a request that reaches no model."""
        self.count(error, name)
        if self.tracer.wants_all:
            moments = (request.arrived, perf_counter())
            self.tracer.record(None, Finished(request.id, request.headers, moments, error.outcome, str(error)))
        request.refuse(error)

    async def _route_once_loaded(self, name: str, version: str, request: Request) -> None:
        memory = self.resources.memory
        try:
            memory.claim(request.size, "the request")
            try:
                serving = await self.acquire(name, version)
            finally:
                memory.held -= request.size
        except RequestError as error:
            return self.refuse(request, error, name)
        return serving.pipeline.submit(request)

    def find(self, name: str, version: str) -> Version:
        if serving := self._routes.get((name, version)):
            return serving
        raise self._absence(name, version)

    async def acquire(self, name: str, version: str, dependents: tuple[str, ...] = ()) -> Version:
        """Like `find`, but first load the model if it loads on demand, or if the ensembles in `dependents` need it."""
        if name not in self.entries and self.look_for_new_models:
            await self.look_for_new_models()
        entry = self.entries.get(name)
        if not self.steps_of(name).isdisjoint(dependents) or name in dependents:
            raise RequestError(f"the ensembles {' and '.join(dependents)} contain each other or themselves")
        # The model may be unloaded again between the end of its load and this caller's turn.
        while entry and not entry.serving and (entry.on_demand or dependents):
            entry.waiting += 1
            try:
                # Shielded, so that a caller who leaves does not leave the others with half a load.
                await asyncio.shield(self.spawn(self._load_once(entry, dependents)))
            finally:
                entry.waiting -= 1
            if entry.failure or entry is not self.entries.get(name):
                break
        return self.find(name, version)

    def _absence(self, name: str, version: str) -> NotFound:
        entry = self.entries.get(name)
        if entry is None or entry.serving:
            what = f"version {shown(version)} is not found" if entry else "is not found"
            return NotFound(f"Request for unknown model: {shown(name)} {what}")
        return NotFound(f"Request for unknown model: '{name}' is not ready: {entry.why_not_ready}")

    def steps_of(self, name: str) -> set[str]:
        """The models that an ensemble needs, directly or not."""
        steps, waiting = set[str](), [name]
        while waiting:
            new = entry.depends_on - steps if (entry := self.entries.get(waiting.pop())) else set()
            steps |= new
            waiting += new
        return steps

    def waits_for_a_program(self, name: str) -> bool:
        """Whether a model's load is inside its own `model.py`, or inside that of a step."""
        return any(self.entries[each].is_initializing for each in {name, *self.steps_of(name)} & self.entries.keys())

    def why_not_ready(self, name: str, version: str) -> str | None:
        """A model that a request would load counts as ready, since clients wait for that before they send one."""
        entry = self.entries.get(name)
        if entry is None or not entry.can_answer or (entry.serving and (name, version) not in self._routes):
            return str(self._absence(name, version))
        absent = [
            step for step in sorted(self.steps_of(name)) if not (step in self.entries and self.entries[step].can_answer)
        ]
        return f"its step '{absent[0]}' is not ready" if absent else None

    async def readiness(self, name: str, version: str) -> str | None:
        """Why a model is not ready, if it is not. Unlike `why_not_ready`, this also asks the model itself."""
        reason, serving = self.why_not_ready(name, version), self._routes.get((name, version))
        if reason or not (serving and serving.why_not_ready):
            return reason
        return await serving.why_not_ready()

    def versions(self) -> list[Version]:
        return [version for entry in self.entries.values() for version in entry.serving.values()]

    def all_stats(self) -> list[ModelStats]:
        return [stats for entry in self.entries.values() for stats in entry.stats.values()]

    # Loading

    async def load(
        self, entry: Entry, location: ModelLocation | None = None, config_override: str | None = None
    ) -> None:
        """Bring a model in line with its files. A failure is kept in the entry, and what served goes on serving."""
        async with entry.changing:
            previous = entry.location, entry.config_override
            entry.location, entry.config_override = location or entry.location, config_override
            await self._load(entry, (), reconfigured=previous[1] != config_override)
            if entry.failure and entry.serving and (entry.location.uploaded or config_override):
                entry.location, entry.config_override = previous

    async def _load_once(self, entry: Entry, dependents: tuple[str, ...]) -> None:
        async with entry.changing:
            if entry.serving:
                return
            if entry.location.folder and not entry.location.uploaded and not entry.location.problem:
                entry.location = await asyncio.to_thread(model_folder, entry.location.folder, entry.location.name)
            # A model that failed is not tried again for each request, only once its files have changed.
            unchanged = entry.failure and entry.tried == await asyncio.to_thread(fingerprint, entry.location)
            if not unchanged or entry.depends_on:
                await self._load(entry, dependents)

    async def _load(self, entry: Entry, dependents: tuple[str, ...], reconfigured: bool = False) -> None:
        location = entry.location
        entry.tried = await asyncio.to_thread(fingerprint, location)
        entry.forget_failures()
        entry.versions = {n: each for n, each in entry.versions.items() if each.serving or n in location.versions}
        try:
            config, numbers = await asyncio.to_thread(_plan, location, entry.config_override, self.resources)
            labels = _version_labels(config) | dict(location.labels)
        except Exception as error:
            entry.config_failure = _reason(entry, error)
            return
        entry.depends_on = {step.model for step in config.steps or ()}
        loaded, complete = {}, True
        for number in numbers:
            files = await asyncio.to_thread(fingerprint, location, number)
            state = entry.versions.setdefault(number, VersionState())
            if state.serving and state.serving.files == files and not (reconfigured or config.is_ensemble):
                continue
            state.begin_load()
            try:
                loaded[number] = await self._build(entry, number, config, (*dependents, location.name), files)
            except Exception as error:
                state.fail(_reason(entry, error))
                complete = False
        entry.labels = labels
        # Older versions stay until all that should replace them have loaded.
        self._swap(entry, loaded, entry.serving.keys() - set(numbers) if complete else ())

    async def _build(
        self, entry: Entry, number: int, config: ModelSpec, chain: tuple[str, ...], files: Fingerprint
    ) -> Version:
        name, began = entry.location.name, perf_counter()
        disk_bytes = sum(max(size, 0) for _, size, _, _ in files)
        earlier = {other: load for other, load in self.overtaken.items() if other not in chain}
        route = partial(self._route_after, earlier) if earlier else self.route
        request = LoadRequest(name, number, config, self.resources, route, self.control, disk_bytes)
        admit = partial(self._budget.admit, on_disk=disk_bytes) if self._budget else operator.call
        acquire = partial(self.acquire, dependents=chain)
        try:
            version = await load_version(request, entry.location, acquire, admit, entry.begin_initializing)
        finally:
            entry.is_initializing = False
        if version.is_program:
            # A Python model may write beside itself as it starts. That is no reason to load it again.
            now = await asyncio.to_thread(fingerprint, entry.location, number)
            if program_files(now) == program_files(files):
                files, entry.tried = now, await asyncio.to_thread(fingerprint, entry.location)
        version.files = files
        # Fresh counters, so that the warm-up is not in them.
        stats = version.pipeline.stats = entry.stats.setdefault(number, ModelStats(name, str(number)))
        stats.tags, stats.load_seconds = dict(config.metric_tags), perf_counter() - began
        stats.histories = entry.history, self.history
        stats.queue_depth = partial(_queue_depth, entry, number)
        log.debug("loaded %s, version %d, in %.2f s", name, number, stats.load_seconds)
        return version

    # Swapping and unloading

    def _swap(self, entry: Entry, loaded: Mapping[int, Version], unwanted: Iterable[int]) -> None:
        """Put the loaded versions into service and take the unwanted ones out, with no request in between."""
        name, old = entry.location.name, entry.serving
        for number, version in loaded.items():
            entry.versions[number].serve(version)
        for number in unwanted:
            entry.versions[number].begin_unload()
        serving = entry.serving
        for number in old:
            self._routes.pop((name, str(number)))
        self._routes.pop((name, ""), None)
        for number, version in serving.items():
            self._routes[name, str(number)] = self._routes[name, ""] = version
            if version.sequences and version not in old.values():
                before = [each.sequences for each in old.values() if each.sequences]
                version.sequences.predecessors = [
                    p for each in before for p in (each, *each.predecessors) if p.is_in_use
                ]
        self.apply_tracing(serving.values())
        for number, version in old.items():
            if version is not serving.get(number):
                self._retiring.add(version)
                self.spawn(self._retire(entry, number, version))

    async def _retire(self, entry: Entry, number: int, version: Version) -> None:
        await version.pipeline.close()
        version.pipeline.stats.settle()
        self._retiring.discard(version)
        if (state := entry.versions.get(number)) and state.state is State.UNLOADING:
            state.end_unload()
            if entry.serving or not entry.on_demand:
                entry.stats.pop(number, None)

    async def unload(self, entry: Entry) -> list[Version]:
        """Take a model out of service now. Returns the versions whose requests in flight still have to finish."""
        async with entry.changing:
            busy = [version for version in entry.serving.values() if version.pipeline.in_flight]
            entry.forget_failures()
            self._swap(entry, {}, entry.serving)
            return busy

    def _evict(self, entry: Entry) -> None:
        log.debug("evicting %s", entry.location.name)
        entry.on_demand = True
        self._swap(entry, {}, entry.serving)

    def apply_tracing(self, versions: Iterable[Version]) -> None:
        for pipeline in (version.pipeline for version in versions):
            traced = self.tracer.wants_all or self.tracer.is_on(pipeline.signature.name)
            pipeline.trace = partial(self.tracer.record, pipeline.stats) if traced else None

    async def drain(self) -> None:
        for version in [*self.versions(), *self._retiring]:
            if version.sequences:
                version.sequences.end_all()
        # A request may be waiting for a load, or go on to another model.
        while self._tasks or any(version.pipeline.in_flight for version in self.versions()):
            await asyncio.sleep(0.01)

    async def close(self) -> None:
        """Let Python models finalise."""
        await asyncio.gather(*(version.pipeline.close() for version in self.versions()))

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


def _plan(location: ModelLocation, override: str | None, resources: Resources) -> tuple[ModelSpec, list[int]]:
    """A model's spec, and the versions that should serve."""
    if location.problem:
        raise ModelError(location.problem)
    folder, parameters = location.folder, dict(resources.parameters)
    if location.member:
        parameters["signature"] = location.member
    config = read_spec(folder, parameters) if override is None else parse_spec(override, folder, parameters)
    config = replace(config, download=location.download)
    config = replace(config, versions=location.policy or config.versions)
    # An ensemble's version folder is empty, so git loses it.
    present = _versions_present(location, resources.like_triton) or [1] * config.is_ensemble
    numbers = config.versions.choose(present)
    for missing in sorted((config.versions.specific or set()) - set(present)):
        error = config.error("version_policy.specific.versions", f"there is no version {missing}")
        if not numbers:
            raise error
        log.warning("%s", error)
    if not numbers:
        raise ModelError(f"{folder} has no version to load, such as a folder called 1")
    return config, numbers


def _versions_present(location: ModelLocation, like_triton: bool) -> list[int]:
    """TF Serving reads a folder such as 00000123 as version 123, and Triton passes over it."""
    for folder in location.zero_padded:
        if like_triton:
            log.warning("%s is skipped, as in Triton: its name has leading zeros", folder)
        elif (chosen := location.versions[int(folder.name)]) != folder:
            log.warning("%s is skipped: %s is the same version", folder, chosen)
    return [number for number, path in location.versions.items() if not (like_triton and path in location.zero_padded)]


def _version_labels(config: ModelSpec) -> dict[str, str]:
    pairs = [pair.strip().partition("=") for pair in config.parameter("version_labels").split(",") if pair.strip()]
    if not all(version.strip().isdecimal() for _, _, version in pairs):
        raise config.parameter_error("version_labels", "must be like stable=1,canary=2")
    return {label.strip(): version.strip() for label, _, version in pairs}


def _reason(entry: Entry, error: Exception) -> str:
    if not isinstance(error, Error | OSError):
        log.error("internal error while loading %s", entry.location.name, exc_info=error)
    return one_line(error)


def _queue_depth(entry: Entry, number: int) -> int:
    return entry.serving[number].pipeline.queue_depth if number in entry.serving else 0
