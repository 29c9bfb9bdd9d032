"""What becomes of a finished request: a line in the log, OpenTelemetry spans, and Triton's sampled timestamps."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from opweave import Error
from opweave_server.observe.logs import log, log_event
from opweave_server.observe.stats import STAGES, ModelStats

if TYPE_CHECKING:
    from opweave_server.observe.spans import Spans

KEY_LABEL = ":key"
"""Transports put the label of the caller's key among the headers, under a name that no client can send."""
_MOMENT_NAMES = ("REQUEST_START", "QUEUE_START", "COMPUTE_START", "COMPUTE_END", "REQUEST_END")
_LEAST = {"trace_rate": 1, "trace_count": -1, "log_frequency": 0}
_MOST_ID_CHARACTERS, _MOST_ERROR_CHARACTERS = 256, 2000


class Finished(NamedTuple):
    """An inference request that has had its reply."""

    id: str | None
    headers: Mapping[str, str]
    """HTTP's headers or gRPC's metadata, under lower-case names."""
    moments: tuple[float, ...]
    """By `perf_counter`: when it arrived and when each stage ended, or, if it failed, when it arrived and failed."""
    outcome: str = "success"
    error: str = ""


class Tracer:
    """Holds the trace settings, and reports each finished request to the log, the collector or the trace file."""

    def __init__(self, file: str = "", log_requests: bool = False, otlp_endpoint: str | None = None) -> None:
        """Each of Triton's traces is a line of JSON, in `file` or else in the log."""
        self._log_requests = log_requests
        self._spans = _spans_to(otlp_endpoint) if otlp_endpoint else None
        self.wants_all = bool(log_requests or otlp_endpoint)
        """Whether `record` must be called for every request, whatever the trace settings say."""
        self._defaults = {"trace_level": ["OFF"], "trace_rate": "1000", "trace_count": "-1", "log_frequency": "0"}
        self._defaults |= {"trace_file": file, "trace_mode": "triton"}
        self._changed: dict[str, dict[str, Any]] = {"": {}}
        """The settings that clients have changed, by model. The empty name holds those for all models."""
        self._seen = Counter[str]()

    def settings(self, model: str = "") -> dict[str, Any]:
        return self._defaults | self._changed[""] | self._changed.get(model, {})

    def is_on(self, model: str) -> bool:
        return "TIMESTAMPS" in self.settings(model)["trace_level"]

    def update(self, model: str, changes: Mapping[str, Any]) -> None:
        """Apply all of the changes or, with a ValueError, none. A value of None clears a setting."""
        checked = {key: None if value is None else self._checked(key, value) for key, value in changes.items()}
        merged = self._changed.get(model, {}) | checked
        self._changed[model] = {key: value for key, value in merged.items() if value is not None}

    def _checked(self, key: str, value: Any) -> Any:
        if key == "trace_level":
            if value not in (["OFF"], ["TIMESTAMPS"]):
                raise ValueError(f"trace_level is {value!r}; it can be ['OFF'] or ['TIMESTAMPS']")
            return value
        if key in _LEAST and str(value).removeprefix("-").isdecimal() and int(value) >= _LEAST[key]:
            return str(value)
        if key in ("trace_file", "trace_mode") and value == self._defaults[key]:
            return value
        raise ValueError(f"the trace setting {key!r} cannot be changed to {value!r}")

    def record(self, stats: ModelStats | None, finished: Finished) -> None:
        """`stats` is None for a request that reached no model."""
        if self.wants_all:
            self._report(stats, finished)
        if stats and finished.outcome == "success" and self.is_on(stats.name):
            self._sample(stats, finished)

    def close(self) -> None:
        """Send the spans that still wait. A collector that does not answer holds this up for a few seconds at most."""
        if self._spans:
            self._spans.close()

    def _report(self, stats: ModelStats | None, finished: Finished) -> None:
        headers, moments = finished.headers, finished.moments
        request_id = finished.id or headers.get("x-request-id") or os.urandom(8).hex()
        facts = {"request_id": request_id[:_MOST_ID_CHARACTERS]}
        if stats:
            facts |= {"model": stats.name, "version": stats.version}
        if label := headers.get(KEY_LABEL):
            facts["key"] = label
        facts["outcome"] = finished.outcome
        if finished.outcome != "success":
            facts["error"] = finished.error[:_MOST_ERROR_CHARACTERS]
        stages = dict(zip(STAGES, pairwise(moments), strict=True)) if finished.outcome == "success" else {}
        whole = moments[0], moments[-1]
        ids = self._spans.add(facts, headers, whole, stages) if self._spans else {}
        if self._log_requests:
            times = {
                f"{name}_ms": round((end - start) * 1000, 3)
                for name, (start, end) in {"duration": whole, **stages}.items()
            }
            log_event("request", {**facts, **times, **ids})

    def _sample(self, stats: ModelStats, finished: Finished) -> None:
        request_id, moments = finished.id, finished.moments
        settings = self.settings(stats.name)
        self._seen[stats.name] += 1
        left = int(settings["trace_count"])
        if self._seen[stats.name] % int(settings["trace_rate"]) or not left:
            return None
        if left > 0:
            owner = stats.name if "trace_count" in self._changed.get(stats.name, {}) else ""
            self._changed[owner]["trace_count"] = str(left - 1)
        timestamps = [{"name": name, "ns": round(at * 1e9)} for name, at in zip(_MOMENT_NAMES, moments, strict=True)]
        trace = {"model_name": stats.name, "model_version": int(stats.version), "request_id": request_id or ""}
        line = json.dumps(trace | {"timestamps": timestamps})
        if not settings["trace_file"]:
            return log.info("trace %s", line)
        try:
            with Path(settings["trace_file"]).open("a") as file:
                print(line, file=file)
        except OSError as error:
            log.error("cannot write a trace: %s", error)
        return None


def log_admin_call(path: str, headers: Mapping[str, str]) -> None:
    """On a server with keys, the log says who changed it."""
    if label := headers.get(KEY_LABEL):
        log_event("admin call", {"path": path[:_MOST_ID_CHARACTERS], "key": label})


def _spans_to(endpoint: str) -> "Spans":
    try:
        from opweave_server.observe.spans import Spans
    except ImportError as error:
        raise Error(f'--otlp-endpoint needs OpenTelemetry ({error}). Install it with: pip install ".[otel]"') from None
    return Spans(endpoint)
