"""The points that the page at /ui draws."""

from types import SimpleNamespace

import numpy as np
import orjson
import pytest

from opweave_server.observe import history
from opweave_server.observe.stats import ModelStats


class Watched:
    """Two models under a History, with a clock that the test winds."""

    def __init__(self, monkeypatch):
        self.now, self.timers, self.lost = 0, [], 0
        loop = SimpleNamespace(call_later=lambda _, call: self.timers.append(call))
        monkeypatch.setattr(history, "asyncio", SimpleNamespace(get_running_loop=lambda: loop))
        monkeypatch.setattr(history, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now))
        self.a, self.b = ModelStats("a", "1"), ModelStats("b", "1")
        self.history = history.History(lambda: [self.a, self.b], lambda: self.lost)

    def wait(self, seconds=1):
        for _ in range(seconds):
            self.now += 1
            if self.timers:
                self.timers.pop()()

    def look(self, cursor=""):
        return orjson.loads(orjson.dumps(self.history.since(cursor)))


@pytest.fixture
def watched(monkeypatch):
    return Watched(monkeypatch)


def answer(stats, milliseconds):
    """Requests whose stages take a tenth, two, three and four tenths of their time."""
    for each in milliseconds:
        stats.record_success(1, tuple(np.array([0, 0.1, 0.3, 0.6, 1]) * each / 1000))


def test_a_point_describes_its_own_second(watched):
    answer(watched.a, [9000] * 5)
    watched.look()
    times = np.random.default_rng(0).lognormal(1, 1, 333)
    answer(watched.a, times)
    watched.a.record_failure("invalid", 0)
    watched.a.record_batch(300, 0)
    watched.a.record_batch(33, 0)
    watched.a.queue_depth, watched.lost = lambda: 4, 2
    watched.wait()
    watched.a.queue_depth = int
    watched.wait()
    busy, idle = watched.look()["points"]
    ((name, point),) = busy["models"]
    assert busy["all"] == point | {"failures": 3}
    assert point.pop("quantiles") == pytest.approx(np.percentile(times, [50, 95, 99], method="inverted_cdf"), abs=1e-3)
    assert point.pop("stages") == pytest.approx(times.mean() * np.array([0.1, 0.2, 0.3, 0.4]), abs=1e-3)
    assert (name, point) == ("a", {"successes": 333, "failures": 1, "batches": 2, "rows": 333, "queued": 4})
    assert (idle["models"], set(idle["all"].values())) == ([], {0})


def test_a_busy_model_weighs_as_much_as_all_of_its_requests(watched):
    watched.look()
    answer(watched.a, [1] * 9700)
    answer(watched.b, [50] * 300)
    watched.wait()
    (point,) = watched.look()["points"]
    assert point["all"]["quantiles"] == [1, 1, 50]
    assert sum(point["all"]["stages"]) == pytest.approx(0.97 * 1 + 0.03 * 50)


def test_a_cursor_gets_what_is_new_and_a_strange_one_gets_all(watched):
    watched.look()
    watched.wait(250)
    cursor = watched.look()["cursor"]
    watched.wait(100)
    later = watched.look(cursor)
    assert (later["continues"], [point["time"] for point in later["points"]]) == (True, [*range(251, 351)])
    for strange in "", "other-3", cursor + "x", cursor + "9" * 5000:
        again = watched.look(strange)
        assert (again["continues"], len(again["points"])) == (False, 300)


def test_the_work_ends_when_no_one_looks(watched):
    assert watched.timers == []
    cursor = watched.look()["cursor"]
    watched.wait(301)
    assert watched.timers == []
    again = watched.look(cursor)
    assert (again["continues"], again["points"], len(watched.timers)) == (False, [], 1)
