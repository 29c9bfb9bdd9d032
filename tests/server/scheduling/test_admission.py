"""A queue whose clients give up, on a clock that the test moves."""

import asyncio
import heapq
import sys
from collections import Counter

import pytest

from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.middleware.preparing import Preparing
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.scheduling.policy import Policy, QueuePolicy
from tests.support.asked import SIGNATURE, Asked
from tests.support.thread_runner import batcher_of

RUN_SECONDS = 0.05
CAPACITY = 1 / RUN_SECONDS


class World:
    """Stands for the clock and for one worker, whose jobs take `RUN_SECONDS` each."""

    budget = 1

    def __init__(self):
        self.now, self.events, self.count = 1000.0, [], 0
        self.busy, self.waiting = False, {}

    def later(self, seconds, happen):
        self.count += 1
        heapq.heappush(self.events, (self.now + seconds, self.count, happen))

    def room(self, _, retry):
        if self.busy:
            self.when_free(retry)
        return int(not self.busy)

    def when_free(self, callback):
        self.waiting[callback] = None

    def give_way(self, callback):
        self.waiting.pop(callback, None)
        self.when_free(callback)

    def run(self, work, done, *_):
        def finish():
            self.busy = False
            done(work())
            waiting, self.waiting = self.waiting, {}
            for callback in waiting:
                callback()

        self.busy = True
        self.later(RUN_SECONDS, finish)

    def pipeline(self, prepares=False, policy=None):
        policy = policy or Policy()
        stage = batcher_of(lambda inputs, _: {"y": inputs["x"]}, policy, Cost(), self)
        stage = Preparing(stage, dict, policy, self) if prepares else stage
        return Pipeline(SIGNATURE, stage, self)

    def offer(self, pipeline, count, rate, patience):
        """Plays until all is quiet. `patience` gives the seconds for a client's number. Counts the outcomes."""
        requests = []

        def arrive():
            request = Asked(len(requests))
            self.later(patience(len(requests)), lambda: request.reply is None and request.abandon())
            requests.append(request)
            pipeline.submit(request)

        async def play():
            while self.events:
                self.now, _, happen = heapq.heappop(self.events)
                happen()
                await asyncio.sleep(0)

        for number in range(count):
            self.later(number / rate, arrive)
        asyncio.run(play())
        assert pipeline.in_flight == pipeline.queue_depth == 0
        return Counter("good" if request.reply == number else request.reply for number, request in enumerate(requests))


@pytest.fixture
def world(monkeypatch):
    world = World()
    for name, module in list(sys.modules.items()):
        if name.startswith("opweave_server.") and hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", lambda: world.now)
    return world


@pytest.mark.parametrize("patience", [0.5, 2, 10])
@pytest.mark.parametrize("prepares", [False, True])
def test_the_model_works_for_clients_that_still_wait(world, patience, prepares):
    capacity = CAPACITY / (1 + prepares)
    outcomes = world.offer(world.pipeline(prepares), round(600 * capacity), 10 * capacity, lambda _: patience)
    assert outcomes["good"] > 0.9 * 60 * capacity
    assert any("overloaded" in outcome for outcome in outcomes)


def test_a_queue_has_all_its_places_again_after_the_overload(world):
    pipeline = world.pipeline()
    world.offer(pipeline, 2000, 10 * CAPACITY, lambda _: 1)
    world.now += 10
    assert world.offer(pipeline, 400, 1e6, lambda _: 600) == {"good": 400}


def test_bursts_after_a_spike_soon_fit_again(world):
    pipeline, good = world.pipeline(), []
    world.offer(pipeline, 2000, 10 * CAPACITY, lambda _: 1)
    for _ in range(6):
        world.now += 1
        good.append(world.offer(pipeline, 20, 1e6, lambda _: 600)["good"])
    assert good[0] < 20
    assert good[-2:] == [20, 20]


def test_a_few_impatient_clients_cost_the_others_nothing(world):
    outcomes = world.offer(world.pipeline(), 1000, 2 * CAPACITY, lambda number: 600 if number % 10 else number / 40)
    assert outcomes.keys() == {"good", "the client has gone"}
    assert outcomes["good"] >= 900


def test_a_model_with_priorities_keeps_its_queue(world):
    pipeline = world.pipeline(policy=Policy(priority_levels=2, default_level=1))
    assert world.offer(pipeline, 2000, 10 * CAPACITY, lambda _: 1).keys() == {"good", "the client has gone"}


def test_patient_clients_keep_a_standing_queue(world):
    assert world.offer(world.pipeline(), 1000, 2 * CAPACITY, lambda _: 600) == {"good": 1000}


def test_a_request_that_would_miss_its_deadline_is_refused_as_it_arrives(world, monkeypatch):
    pipeline = world.pipeline()
    world.offer(pipeline, 100, CAPACITY, lambda _: 600)
    monkeypatch.setattr(Asked, "deadline", property(lambda request: request.arrived + 3))
    outcomes = world.offer(pipeline, 100, 1e6, lambda _: 3)
    assert 30 <= outcomes.pop("good") <= 3 * CAPACITY
    assert all("miss its deadline" in outcome for outcome in outcomes)


@pytest.mark.parametrize("levels", [0, 2])
@pytest.mark.parametrize("prepares", [False, True])
def test_one_bound_covers_every_place_where_requests_wait(world, levels, prepares):
    queue = QueuePolicy(most_requests=4, timeout=1e-9, delays=True)
    pipeline, depths = world.pipeline(prepares, Policy(1, None, (), 0, levels, levels, queue)), []
    for tick in range(100):
        world.later(tick / 100, lambda: depths.append(pipeline.queue_depth))
    outcomes = world.offer(pipeline, 200, 10 * CAPACITY, lambda _: 600)
    assert any("maximum queue size" in outcome for outcome in outcomes)
    assert 4 <= max(depths) <= 4 * (2 if levels and prepares else 1) + prepares
