"""The Prometheus metrics, worked out at scrape time."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from opweave_server.observe.process_metrics import ProcessMetrics
from opweave_server.observe.scrape import as_text, models_as_text
from opweave_server.observe.stats import LATENCY_BUCKETS, OUTCOMES, STAGES, ModelStats

BATCH_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Memory(Protocol):
    held: int
    max_memory: int


class Metrics:
    """The `opweave_*` metrics, and those of the process."""

    def __init__(self, models: Callable[[], Iterable[ModelStats]], unrouted: Counter[str], memory: Memory) -> None:
        self._memory = memory
        self._models, self._unrouted = models, unrouted
        self._process = ProcessMetrics()

    async def text(self) -> list[bytes]:
        # It carries no model label, so that a client cannot add time series by asking for unknown models.
        unrouted = Metric("opweave_unrouted_requests", "Inference requests that reached no model.", "counter")
        for outcome in OUTCOMES[1:]:
            unrouted.add_sample("opweave_unrouted_requests_total", {"outcome": outcome}, self._unrouted[outcome])
        held = GaugeMetricFamily("opweave_held_memory_bytes", "Bodies, waiting requests and unsent replies.")
        held.add_metric([], self._memory.held)
        bound = GaugeMetricFamily("opweave_max_memory_bytes", "The bound of --max-memory.", self._memory.max_memory)
        of_models = await models_as_text(list(self._models()), self._collect)
        return [*of_models, as_text([unrouted, held, bound]), await asyncio.to_thread(as_text, self._process.collect())]

    def _collect(self, models: Iterable[ModelStats]) -> Iterator[Metric]:
        requests = Metric("opweave_requests", "Inference requests, by outcome.", "counter")
        depth = Metric("opweave_queue_depth", "Requests that wait for a worker.", "gauge")
        batches = Metric("opweave_batch_size", "Rows in each run of a model.", "histogram")
        whole = Metric("opweave_request_duration_seconds", "Time from a whole request to its reply.", "histogram")
        stages = Metric("opweave_stage_duration_seconds", "Time that a request spends in each stage.", "histogram")
        loads = Metric("opweave_load_duration_seconds", "Time that a model's latest load and warm-up took.", "gauge")
        tokens = Metric("opweave_tokens", "Tokens of the texts that a model has answered, without padding.", "counter")
        restarts = Metric("opweave_worker_restarts", "Deaths of a process that held a model.", "counter")
        for stats in models:
            labels = model_labels(stats)
            restarts.add_sample("opweave_worker_restarts_total", labels, stats.restarts)
            if stats.tokens:
                tokens.add_sample("opweave_tokens_total", labels, stats.tokens)
            loads.add_sample(loads.name, labels, stats.load_seconds)
            for outcome in OUTCOMES:
                count = stats.successes if outcome == "success" else stats.failures[outcome]
                requests.add_sample("opweave_requests_total", labels | {"outcome": outcome}, count)
            depth.add_sample(depth.name, labels, stats.queue_depth())
            sizes, runs = np.array([*stats.batches], int), np.array([*stats.batches.values()], int)
            counts = np.bincount(np.searchsorted(BATCH_BUCKETS, sizes), runs, len(BATCH_BUCKETS) + 1)
            add_histogram(batches, labels, BATCH_BUCKETS, counts, sizes @ runs)
            add_histogram(whole, labels, LATENCY_BUCKETS, stats.bucket_counts[-1], stats.seconds[-1])
            for stage, counts, seconds in zip(STAGES, stats.bucket_counts, stats.seconds, strict=False):
                add_histogram(stages, labels | {"stage": stage}, LATENCY_BUCKETS, counts, seconds)
        yield from (requests, depth, batches, whole, stages, loads, tokens, restarts)


def model_labels(stats: ModelStats, tag_prefix: str = "") -> dict[str, str]:
    tags = {tag_prefix + key: value for key, value in stats.tags.items()}
    return {**tags, "model": stats.name, "version": stats.version}


def add_histogram(
    metric: Metric, labels: Mapping[str, str], bounds: Sequence[float], counts: Iterable[float], total: float
) -> None:
    running = np.cumsum(list(counts)).tolist()
    for bound, count in zip((*bounds, np.inf), running, strict=True):
        metric.add_sample(
            f"{metric.name}_bucket", {**labels, "le": "+Inf" if bound == np.inf else str(float(bound))}, count
        )
    metric.add_sample(f"{metric.name}_count", dict(labels), running[-1])
    metric.add_sample(f"{metric.name}_sum", dict(labels), float(total))
