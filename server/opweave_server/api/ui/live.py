"""What the page asks for each second: the models' states, and the recent traffic of one model or of all."""

from typing import Any

from opweave_server.api.service import Service
from opweave_server.observe.stats import ModelStats
from opweave_server.observe.turns import map_in_turns
from opweave_server.protocol.errors import encodable
from opweave_server.repository.entry import Entry
from opweave_server.repository.states import State

MOST_LISTED = 200


async def live_view(service: Service, name: str | None, wanted: str, is_admin: bool) -> dict[str, Any]:
    """`name` is the model that is shown, if one is. Only the models whose names hold `wanted` are listed."""
    repository, mode = service.repository, service.control.settings.mode
    await map_in_turns(ModelStats.settle, repository.all_stats())
    entries = list(repository.entries.values())
    states = dict(zip(entries, await map_in_turns(lambda entry: _state(entry, mode), entries), strict=True))
    matching = [entry for entry in entries if wanted.casefold() in entry.location.name.casefold()]
    first = await map_in_turns(lambda entry: bool(entry.failure) or entry.history.is_active, matching)
    listed = {matching[at] for at in sorted(range(len(matching)), key=lambda at: not first[at])[:MOST_LISTED]}
    chosen = next((entry for entry in entries if encodable(entry.location.name) == name), None) if name else None
    history = chosen.history if chosen else repository.history
    return {
        "release": service.server_metadata()["version"],
        "ready": service.ready,
        "is_admin": is_admin,
        "mode": mode,
        "counts": {"all": len(entries), "ready": [*states.values()].count("ready"), "matching": len(matching)},
        "models": await map_in_turns(lambda entry: _row(entry, states[entry]), filter(listed.__contains__, matching)),
        "model": chosen and _row(chosen, states[chosen]),
        "minute": repository.history.minute(),
        "queued": sum(await map_in_turns(_queued, [chosen] if chosen else entries)),
        "points": history.points(),
        # A message may quote another client's data.
        "failures": [failure if is_admin else failure | {"message": None} for failure in history.failures()],
    }


def _row(entry: Entry, state: str) -> dict[str, Any]:
    return {
        "name": entry.location.name,
        "state": state,
        "failure": entry.failure,
        "versions": list(entry.serving),
        "restarts": sum(stats.restarts for stats in entry.stats.values()),
        # It changes with each swap, which is when the page asks for the details again.
        "revision": str(hash(tuple(entry.serving.values()))),
        "minute": entry.history.minute(),
    }


def _queued(entry: Entry) -> int:
    return sum(version.pipeline.queue_depth for version in entry.serving.values())


def _state(entry: Entry, mode: str) -> str:
    if serving := entry.serving:
        return "down" if any(version.pipeline.stages[-1].is_broken() for version in serving.values()) else "ready"
    states = entry.states
    if State.LOADING in states or entry.changing.locked():
        return "loading"
    if entry.failure:
        return "failed"
    if entry.on_demand:
        return "on demand"
    if State.UNLOADING in states:
        return "unloading"
    if State.UNLOADED in states:
        return "unloaded"
    return "waiting" if entry.asked_for or mode in ("none", "poll") else "not loaded"
