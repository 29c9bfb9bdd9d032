"""The rules of custom metrics, and their text as Prometheus's own parser reads it."""

import asyncio

import pytest
from prometheus_client.parser import text_string_to_metric_families

from opweave_server.observe.custom_metrics import CustomMetrics


@pytest.fixture
def metrics():
    """Each kind has a family, and an owner, of that name."""
    metrics = CustomMetrics()
    for kind in "counter", "gauge", "histogram":
        metrics.add_family(kind, kind, "Two\nlines \\", kind)
        metrics.add_series(kind, {}, [1, 2.5] if kind == "histogram" else None)
    return metrics


def test_a_histogram_counts_up_to_and_including_each_bound(metrics):
    for value in 0.5, 1, 2, 7:
        metrics.update("histogram", {}, "observe", value)
    *_, family = text_string_to_metric_families(asyncio.run(metrics.text())[0].decode())
    assert (family.type, family.documentation) == ("histogram", "Two\nlines \\")
    samples = {sample.labels.get("le", sample.name): sample.value for sample in family.samples}
    assert samples == {"1": 2, "2.5": 3, "+Inf": 4, "histogram_count": 4, "histogram_sum": 10.5}


def test_a_label_stays_text(metrics):
    labels = {"text": 'a"} 1\nforged\\ 2'}
    metrics.add_series("gauge", labels, None)
    _, family, _ = text_string_to_metric_families(asyncio.run(metrics.text())[0].decode())
    assert [sample.labels for sample in family.samples] == [{}, labels]


@pytest.mark.parametrize(
    ("method", "arguments", "cause"),
    [
        ("update", ("counter", {}, "increment", -1), "only goes up"),
        ("update", ("counter", {}, "set", 1), "does not support 'set'"),
        ("update", ("gauge", {}, "observe", 1), "does not support 'observe'"),
        ("update", ("histogram", {}, "increment", 1), "does not support 'increment'"),
        ("read", ("histogram", {}), "does not support 'read'"),
        ("add_series", ("histogram", {}, None), "needs buckets"),
        ("add_series", ("histogram", {}, [2, 1]), "increasing"),
        ("add_series", ("histogram", {"le": "1"}, [1]), "not a valid name"),
        ("add_series", ("gauge", {}, [1]), "has no buckets"),
        ("add_family", ("new", "gauge", "", "counter"), "clashes with the gauge"),
        ("add_family", ("new", "histogram_sum", "", "gauge"), "clashes with the histogram"),
        ("add_family", ("new", "opweave_queue_depth", "", "gauge"), "reserved"),
    ],
)
def test_what_is_refused(metrics, method, arguments, cause):
    with pytest.raises(ValueError, match=cause):
        getattr(metrics, method)(*arguments)
