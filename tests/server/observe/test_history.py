"""The recent past that the page at /ui shows."""

from types import SimpleNamespace

import numpy as np
import pytest

from opweave_server.observe import history, stats
from opweave_server.observe.history import MOST_FAILURES, History

SHARES = np.array([0.1, 0.2, 0.3, 0.4])


class Watched:
    """Two models under one History, with a clock that the test winds and with no event loop."""

    def __init__(self, monkeypatch):
        self.now, self.history = 1000.5, History()
        clock = SimpleNamespace(perf_counter=lambda: self.now, time=lambda: self.now + 5000)
        for module in history, stats:
            monkeypatch.setattr(module, "time", clock)
        self.a, self.b = stats.ModelStats("a", "1"), stats.ModelStats("b", "1")
        self.a.histories = self.b.histories = [self.history]

    def answer(self, model, milliseconds):
        """Requests that end now, and whose stages take SHARES of their time."""
        for each in milliseconds:
            model.record_success(1, tuple(self.now - (1 - np.cumsum([0, *SHARES])).round(9) * each / 1000))

    def look(self):
        self.a.settle()
        self.b.settle()
        return self.history


@pytest.fixture
def watched(monkeypatch):
    return Watched(monkeypatch)


def percentiles(times):
    return pytest.approx(np.percentile(times, [50, 95, 99], method="inverted_cdf"), rel=0.02)


def test_the_figures_cover_the_minute_and_a_point_its_own_second(watched):
    watched.answer(watched.a, [9000] * 50)
    watched.a.record_batch(50, 0)
    watched.a.record_failure(400, "invalid", "old", 0)
    watched.now += 61
    seconds = np.random.default_rng(0).lognormal(1, 1, (20, 333))
    for times in seconds:
        watched.answer(watched.a, times[:300])
        watched.answer(watched.b, times[300:])
        watched.a.record_batch(300, 0)
        watched.b.record_batch(33, 0)
        watched.b.record_failure(503, "rejected", "full", 0)
        watched.now += 1
    minute, points = watched.look().minute(), watched.history.points()
    assert minute.pop("quantiles") == percentiles(seconds)
    assert minute.pop("stages") == pytest.approx(seconds.mean() * SHARES, rel=1e-4)
    assert minute == {"rate": 333, "successes": seconds.size, "failures": 20, "batch": 333 / 2}
    for at, times in enumerate(seconds):
        expected = {"time": 6061 + at, "successes": 333, "failures": 1, "quantiles": percentiles(times)}
        assert points[at - 20] == expected
    assert points[-81:-79] == [
        {"time": 6000, "successes": 50, "failures": 1, "quantiles": pytest.approx([9000] * 3)},
        {"time": 6001, "successes": 0, "failures": 0},
    ]


def test_one_slow_request_at_the_end_moves_neither_the_median_nor_p99(watched):
    watched.answer(watched.a, [1] * 300)
    watched.now += 3
    watched.answer(watched.a, [2000])
    assert watched.look().minute()["quantiles"] == pytest.approx([1, 1, 1], rel=1e-4)


def test_what_is_older_than_five_minutes_is_dropped(watched):
    for _ in range(1000):
        watched.answer(watched.a, [1, 10, 100])
        watched.a.record_failure(400, "invalid", "again", 0)
        watched.now += 1
    assert [(point["successes"], point["failures"]) for point in watched.look().points()] == [(3, 1)] * 300
    assert watched.history.is_active
    watched.now += 300
    assert not watched.history.is_active
    assert watched.history.minute() == {"rate": 0, "successes": 0, "failures": 0}
    assert not any(point["successes"] or point["failures"] for point in watched.history.points())


def test_a_flood_of_one_error_hides_no_other(watched):
    watched.a.record_failure(500, "error", "rare" + "!" * 9000, 0)
    watched.now += 1
    for _ in range(1000):
        watched.b.record_failure(503, "rejected", "full", 0)
    flood, rare = watched.history.failures()
    assert flood == {"model": "b", "status": 503, "outcome": "rejected", "message": "full", "count": 1000, "time": 6001}
    assert (rare["model"], len(rare["message"])) == ("a", 500)
    for number in range(100):
        watched.a.record_failure(400, "invalid", str(number), 0)
    assert [each["message"] for each in watched.history.failures()] == [str(99 - at) for at in range(MOST_FAILURES)]
