"""The metrics that Python models define. They follow Triton's rules, and only the event loop touches them."""

import re
from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

_OPERATIONS = {"counter": ("increment", "read"), "gauge": ("increment", "set", "read"), "histogram": ("observe",)}
# A name that the server also publishes would make Prometheus reject the whole page.
_SERVER_PREFIXES = ("opweave_", "nv_inference_", "nv_cache_", "nv_cpu_", "nv_model_load_")
_PROCESS_METRICS = r"process_((virtual|resident)_memory_bytes|start_time_seconds|cpu_seconds(_total)?|(open|max)_fds)"
_Labels = tuple[tuple[str, str], ...]


@dataclass
class _Series:
    bounds: Sequence[float]
    counts: list[int]
    """For a histogram, the observations in each bucket, and then those above the last."""
    value: float = 0
    """For a histogram, the sum of its observations."""
    owners: set[Hashable] = field(default_factory=set)


@dataclass
class _Family:
    name: str
    description: str
    kind: str
    series: dict[_Labels, _Series] = field(default_factory=dict)

    @property
    def sample_names(self) -> set[str]:
        endings = ("", "_bucket", "_count", "_sum") if self.kind == "histogram" else ("",)
        return {self.name + ending for ending in endings}


class CustomMetrics:
    """Each `MetricFamily` object in a model is an owner. Owners share the series that have the same name and labels,
    and a series goes with its last owner. Whatever breaks a rule raises ValueError."""

    def __init__(self) -> None:
        self._families: dict[str, _Family] = {}
        self._owners: dict[Hashable, _Family] = {}

    def add_family(self, owner: Hashable, name: str, description: str, kind: str) -> None:
        if not re.fullmatch("(?!__)[a-zA-Z_:][a-zA-Z0-9_:]*", name):
            raise ValueError(f"{name!r} is not a valid name for a metric")
        if name.startswith(_SERVER_PREFIXES) or re.fullmatch(_PROCESS_METRICS, name):
            raise ValueError(f"the name {name!r} is reserved for the server's own metrics")
        new = _Family(name, description, kind)
        for other in self._families.values():
            if other.kind != kind and other.sample_names & new.sample_names:
                raise ValueError(f"the {kind} {name!r} clashes with the {other.kind} {other.name!r}")
        self._owners[owner] = self._families.setdefault(name, new)

    def drop_family(self, owner: Hashable) -> None:
        family = self._owners.pop(owner)
        for series in family.series.values():
            series.owners.discard(owner)
        family.series = {labels: series for labels, series in family.series.items() if series.owners}
        if not any(other is family for other in self._owners.values()):
            del self._families[family.name]

    def add_series(self, owner: Hashable, labels: Mapping[str, str], buckets: Sequence[float] | None) -> None:
        family = self._family(owner)
        is_histogram = family.kind == "histogram"
        for name in labels:
            if not re.fullmatch("(?!__)[a-zA-Z_][a-zA-Z0-9_]*", name) or (is_histogram and name == "le"):
                raise ValueError(f"{name!r} is not a valid name for a label of a {family.kind}")
        if is_histogram == (buckets is None):
            raise ValueError(f"a {family.kind} {'needs' if is_histogram else 'has no'} buckets")
        if not all(low < high for low, high in pairwise(buckets or ())):
            raise ValueError(f"the buckets {buckets} must be in increasing order")
        bounds = [bound for bound in buckets or () if bound < float("inf")]
        family.series.setdefault(_key(labels), _Series(bounds, [0] * (len(bounds) + 1))).owners.add(owner)

    def update(self, owner: Hashable, labels: Mapping[str, str], operation: str, value: float) -> None:
        series = self._series(owner, labels, operation)
        if self._family(owner).kind == "counter" and not value >= 0:
            raise ValueError(f"a counter only goes up, so it cannot be incremented by {value}")
        if operation == "observe":
            series.counts[bisect_left(series.bounds, value)] += 1
        series.value = value if operation == "set" else series.value + value

    def read(self, owner: Hashable, labels: Mapping[str, str]) -> float:
        return self._series(owner, labels, "read").value

    def _family(self, owner: Hashable) -> _Family:
        if owner not in self._owners:
            raise ValueError("the MetricFamily of this metric has been deleted; keep it for as long as its metrics")
        return self._owners[owner]

    def _series(self, owner: Hashable, labels: Mapping[str, str], operation: str) -> _Series:
        family = self._family(owner)
        if operation not in _OPERATIONS[family.kind]:
            raise ValueError(f"'{family.name}' is a {family.kind}, which does not support '{operation}'")
        return family.series[_key(labels)]

    async def text(self) -> list[bytes]:
        """Written here because prometheus_client adds `_total` to a counter's name, and Triton does not."""
        lines = (line for family in self._families.values() if family.series for line in _lines(family))
        return ["".join(f"{line}\n" for line in lines).encode(errors="replace")]


def _key(labels: Mapping[str, str]) -> _Labels:
    return tuple(sorted(labels.items()))


def _lines(family: _Family) -> Iterator[str]:
    yield f"# HELP {family.name} {_escaped(family.description)}"
    yield f"# TYPE {family.name} {family.kind}"
    for labels, series in family.series.items():
        if family.kind != "histogram":
            yield _sample(family.name, labels, series.value)
            continue
        yield _sample(f"{family.name}_count", labels, sum(series.counts))
        yield _sample(f"{family.name}_sum", labels, series.value)
        for bound, count in zip((*series.bounds, float("inf")), accumulate(series.counts), strict=True):
            yield _sample(f"{family.name}_bucket", (*labels, ("le", _number(bound))), count)


def _sample(name: str, labels: _Labels, value: float) -> str:
    pairs = ",".join('{}="{}"'.format(label, _escaped(text).replace('"', r"\"")) for label, text in labels)
    return f"{name}{{{pairs}}} {_number(value)}" if pairs else f"{name} {_number(value)}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n")


def _number(value: float) -> str:
    """Triton writes whole numbers without a point, and dashboards match `le="1"` as text."""
    return {"inf": "+Inf", "-inf": "-Inf", "nan": "NaN"}.get(text := repr(float(value)), text.removesuffix(".0"))
