"""A model's handles to its custom metrics. The server holds the values, which all instances share."""

import itertools
import weakref
from collections.abc import Mapping, Sequence
from enum import Enum

from opweave_server.workers.python_host.errors import TritonModelException
from opweave_server.workers.python_host.link import link

_handles = itertools.count()


class MetricKind(Enum):
    COUNTER = "counter"
    GAUGE = "gauge"
    HISTOGRAM = "histogram"


class Metric:
    """One series of a family. As in Triton, it lasts as long as its `MetricFamily` object, and no longer."""

    def __init__(self, family: int, labels: dict[str, str]) -> None:
        self._series = family, labels

    def increment(self, value: float) -> None:
        link.ask("update_metric", *self._series, "increment", float(value))

    def set(self, value: float) -> None:
        link.ask("update_metric", *self._series, "set", float(value))

    def observe(self, value: float) -> None:
        link.ask("update_metric", *self._series, "observe", float(value))

    def value(self) -> float:
        return float(link.ask("read_metric", *self._series))


_Metric = Metric


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = tuple(MetricKind)

    def __init__(self, name: str, description: str, kind: MetricKind) -> None:
        self._handle = next(_handles)
        link.ask("add_metric_family", self._handle, str(name), str(description), MetricKind(kind).value)
        weakref.finalize(self, link.send, "drop_metric_family", self._handle)

    def Metric(self, labels: Mapping[str, str] | None = None, buckets: Sequence[float] | None = None) -> _Metric:
        labels = {} if labels is None else labels
        if not isinstance(labels, Mapping) or not all(isinstance(text, str) for text in (*labels, *labels.values())):
            raise TritonModelException("the labels of a metric must be a dictionary of strings")
        plain = {str(name): str(value) for name, value in labels.items()}
        link.ask("add_metric", self._handle, plain, None if buckets is None else list(map(float, buckets)))
        return _Metric(self._handle, plain)
