"""Prometheus's text for any number of models, written a few models at a time so that the event loop goes on."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from opweave_server.observe.stats import ModelStats

_MODELS_A_TURN = 4


@dataclass
class _Collected(Collector):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


def as_text(metrics: Iterable[Metric]) -> bytes:
    return b"".join([generate_latest(_Collected(metric)) for metric in metrics])


async def models_as_text(
    models: Sequence[ModelStats],
    collect: Callable[[Sequence[ModelStats]], Iterable[Metric]],
    mend_heading: Callable[[bytes], bytes] = bytes,
) -> list[bytes]:
    """The text in pieces. The format wants each metric's samples together, under one heading."""
    pieces: dict[str, list[bytes]] = {}
    for start in range(0, len(models) or 1, _MODELS_A_TURN):
        for metric in collect(models[start : start + _MODELS_A_TURN]):
            help_line, type_line, samples = as_text([metric]).split(b"\n", 2)
            if metric.name not in pieces:
                pieces[metric.name] = [mend_heading(b"%s\n%s\n" % (help_line, type_line))]
            pieces[metric.name].append(samples)
        await asyncio.sleep(0)
    return [piece for each in pieces.values() for piece in each]
