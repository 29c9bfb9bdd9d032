"""The states of one version of a model, and the transitions between them."""

from dataclasses import dataclass
from enum import Enum, auto

from opweave_server.backends.version import Version


class State(Enum):
    """The life of a version. `TRANSITIONS` has the moves that are allowed."""

    UNLOADED = auto()
    LOADING = auto()
    READY = auto()
    RELOADING = auto()
    """The loaded copy goes on serving while its changed files are loaded."""
    UNLOADING = auto()
    """It takes no new requests, and finishes those that it has."""
    FAILED = auto()


TRANSITIONS = {
    State.UNLOADED: {State.LOADING},
    State.LOADING: {State.READY, State.FAILED},
    State.READY: {State.RELOADING, State.UNLOADING},
    # Also when the reload fails, because the old copy then stays.
    State.RELOADING: {State.READY},
    State.UNLOADING: {State.UNLOADED, State.LOADING},
    State.FAILED: {State.LOADING},
}
_PROTOCOL_NAMES = {State.RELOADING: "READY", State.UNLOADED: "UNAVAILABLE", State.FAILED: "UNAVAILABLE"}


@dataclass
class VersionState:
    """Where one version number of a model stands."""

    state: State = State.UNLOADED
    serving: Version | None = None
    """The copy that takes requests, in the states READY and RELOADING."""
    failure: str = ""
    """Why the latest load failed."""

    def begin_load(self) -> None:
        self._move(State.RELOADING if self.serving else State.LOADING, self.serving)

    def serve(self, version: Version) -> None:
        self._move(State.READY, version)

    def fail(self, reason: str) -> None:
        self._move(State.READY if self.serving else State.FAILED, self.serving)
        self.failure = reason

    def begin_unload(self) -> None:
        self._move(State.UNLOADING, None)

    def end_unload(self) -> None:
        self._move(State.UNLOADED, None)

    def _move(self, state: State, serving: Version | None) -> None:
        if state not in TRANSITIONS[self.state]:
            raise RuntimeError(f"a version cannot go from {self.state.name} to {state.name}")
        self.state, self.serving, self.failure = state, serving, ""

    def index_fields(self) -> dict[str, str]:
        """Its state and reason as the repository index gives them."""
        reason = "unloaded" if self.state is State.UNLOADED else self.failure
        return {"state": _PROTOCOL_NAMES.get(self.state, self.state.name)} | ({"reason": reason} if reason else {})
