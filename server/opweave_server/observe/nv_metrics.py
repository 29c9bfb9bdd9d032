"""Triton's metrics under their exact names, so that its dashboards and autoscalers keep working."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from opweave_server.observe.metrics import add_histogram, model_labels
from opweave_server.observe.scrape import as_text, models_as_text
from opweave_server.observe.stats import FIRST_REPLY_BUCKETS_MS, ModelStats

# In the order of `ModelStats.seconds`.
_STAGES = ("compute_input", "queue", "compute_infer", "compute_output", "request")
_REASONS = {"rejected": "REJECTED", "cancelled": "CANCELED", "error": "BACKEND", "invalid": "OTHER"}
_QUANTILES = (0.5, 0.9, 0.95, 0.99, 0.999)
_COUNTER = "Counter."


@dataclass(frozen=True)
class OptIn:
    """The metrics that Triton only gives if --metrics-config asks for them."""

    summaries: bool = False
    histograms: bool = False


class NvMetrics:
    """The `nv_*` metrics, worked out from the same counters as our own."""

    def __init__(self, models: Callable[[], Iterable[ModelStats]], opt_in: OptIn) -> None:
        self._models, self._opt_in = models, opt_in
        self._cpu_ticks = (0, 0)

    async def text(self) -> list[bytes]:
        machine = [GaugeMetricFamily(name, f"As Triton's {name}.", value) for name, value in self._machine().items()]
        return [*await models_as_text(list(self._models()), self._collect, _as_counter), as_text(machine)]

    def _collect(self, models: Iterable[ModelStats]) -> Iterator[Metric]:
        families: dict[str, Metric] = {}

        def family(name: str, kind: str) -> Metric:
            if name not in families:
                text = f"As Triton's {name}. {_COUNTER if kind == 'counter' else ''}".strip()
                families[name] = Metric(name, text, "gauge" if kind == "counter" else kind)
            return families[name]

        for stats in models:
            labels = model_labels(stats, tag_prefix="_")
            for name, value in _counters(stats).items():
                family(name, "counter").add_sample(name, labels, value)
            for outcome, reason in _REASONS.items():
                failures = family("nv_inference_request_failure", "counter")
                failures.add_sample(failures.name, labels | {"reason": reason}, stats.failures[outcome])
            gauges = {
                "nv_inference_pending_request_count": stats.queue_depth(),
                "nv_model_load_duration_secs": stats.load_seconds,
            }
            for name, value in gauges.items():
                family(name, "gauge").add_sample(name, labels, value)
            for index, stage in enumerate(_STAGES if self._opt_in.summaries else ()):
                _add_summary(family(f"nv_inference_{stage}_summary_us", "summary"), labels, stats, index)
            if self._opt_in.histograms:
                first = family("nv_inference_first_response_histogram_ms", "histogram")
                add_histogram(first, labels, FIRST_REPLY_BUCKETS_MS, stats.first_replies, stats.first_reply_ms)
        yield from families.values()

    def _machine(self) -> dict[str, float]:
        """The whole machine's figures, where /proc has them. Utilisation is since the last scrape."""
        with suppress(OSError):
            ticks = [int(n) for n in Path("/proc/stat").read_text().split(maxsplit=9)[1:9]]
            memory = defaultdict(int, re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
            total, available = (int(memory[key]) * 1024 for key in ("MemTotal", "MemAvailable"))
            now = sum(ticks), sum(ticks) - ticks[3] - ticks[4]
            (elapsed, busy), self._cpu_ticks = np.subtract(now, self._cpu_ticks), now
            return {
                "nv_cpu_utilization": min(max(busy / max(elapsed, 1), 0), 1),
                "nv_cpu_memory_total_bytes": total,
                "nv_cpu_memory_used_bytes": total - available,
            }
        return {}


def _as_counter(heading: bytes) -> bytes:
    """prometheus_client would add `_total` to a counter's name, so counters are written as gauges and renamed here."""
    return re.sub(rb"(Counter\.\n# TYPE \S+) gauge", rb"\1 counter", heading)


def _counters(stats: ModelStats) -> dict[str, float]:
    counters: dict[str, float] = {
        "nv_inference_request_success": stats.successes,
        "nv_inference_count": stats.rows,
        "nv_inference_exec_count": stats.batches.total(),
    }
    for stage, seconds in zip(_STAGES, stats.seconds, strict=True):
        counters[f"nv_inference_{stage}_duration_us"] = round(seconds * 1e6)
    for kind, plural in {"hit": "hits", "miss": "misses"}.items() if any(stats.cache_lookups.values()) else ():
        counters[f"nv_cache_num_{plural}_per_model"] = stats.cache_lookups[kind]
        counters[f"nv_cache_{kind}_duration_per_model"] = round(stats.cache_seconds[kind] * 1e6)
    return counters


def _add_summary(metric: Metric, labels: dict[str, str], stats: ModelStats, stage: int) -> None:
    for quantile in _QUANTILES:
        value = np.quantile(stats.recent[stage], quantile) * 1e6 if stats.recent.size else np.nan
        metric.add_sample(metric.name, labels | {"quantile": str(quantile)}, float(value))
    metric.add_sample(f"{metric.name}_count", labels, stats.successes)
    metric.add_sample(f"{metric.name}_sum", labels, stats.seconds[stage] * 1e6)
