"""Requests that the pipeline splits into parts."""

import asyncio

import numpy as np
import pytest

from opweave import InputError
from opweave_server.protocol.errors import BadRequest, Cancelled
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.middleware.cache import Caching, ResponseCache
from opweave_server.scheduling.middleware.jobs import Job
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.scheduling.policy import Policy
from opweave_server.tasks.task import Task, TaskRequest, TaskSignature
from opweave_server.workers.pool import Workers
from tests.support.asked import SIGNATURE
from tests.support.thread_runner import batcher_of


class Doubler:
    """A model with one worker, which notes each number that it runs and refuses negative ones."""

    def __init__(self, light=False, cached=False, on_run=lambda number: None):
        self.ran, self.outcomes, self.on_run = [], {}, on_run
        task, workers, policy = Task(), Workers(1), Policy()
        task.is_light = lambda request: light
        signature = TaskSignature.of(SIGNATURE, task)
        stage = batcher_of(self.run, policy, Cost(), workers)
        stage = Caching(stage, ResponseCache(1 << 20), workers) if cached else stage
        self.pipeline = Pipeline(signature, signature.layer(stage, policy, workers), workers)

    def run(self, inputs, _):
        self.ran.append(number := inputs["x"].item())
        self.on_run(number)
        if number < 0:
            raise InputError("it is negative")
        return {"y": inputs["x"] * 2}

    def ask(self, name, numbers):
        parts, rounds = [{"x": np.int64([n])} for n in numbers], [[at] for at in reversed(range(len(numbers)))]
        job = Job(parts, ["y"], list, lambda _, answers: answers["y"].item(), rounds)
        request = TaskRequest(lambda _: job, 1, lambda _, outcome, last: self.outcomes.update({name: outcome}))
        self.pipeline.submit(request)
        return request

    def serve(self, begin):
        async def main():
            self.loop = asyncio.get_running_loop()
            begin()
            await asyncio.wait_for(self.pipeline.drain(), 60)

        asyncio.run(main())


@pytest.mark.parametrize("light", [False, True])
def test_results_keep_the_order_of_the_parts_and_count_as_one_request(light):
    model = Doubler(light)
    model.serve(lambda: model.ask("a", [1, 2, 3]))
    assert (model.ran, model.outcomes) == ([3, 2, 1], {"a": [2, 4, 6]})
    statistics = model.pipeline.stats.statistics()
    assert (statistics["inference_count"], statistics["inference_stats"]["success"]["count"]) == (3, 1)


def test_a_short_request_waits_for_one_round_of_a_long_one():
    model = Doubler(True, on_run=lambda n: n == 50 and model.loop.call_soon_threadsafe(model.ask, "short", [1000]))
    model.serve(lambda: model.ask("long", range(100)))
    assert model.ran.index(1000) == model.ran.index(50) + 1
    assert model.outcomes == {"short": [2000], "long": list(range(0, 200, 2))}


def test_a_failed_part_ends_its_request_and_no_other():
    model = Doubler()
    model.serve(lambda: [model.ask("bad", [1, -1, 3]), model.ask("good", [4])])
    assert isinstance(model.outcomes["bad"], BadRequest)
    assert (model.outcomes["good"], sorted(model.ran)) == ([8], [-1, 3, 4])


def test_the_rest_of_an_abandoned_request_is_not_run():
    requests = []
    model = Doubler(on_run=lambda _: model.loop.call_soon_threadsafe(requests[0].abandon))
    model.serve(lambda: requests.append(model.ask("a", range(100))))
    assert (model.ran, type(model.outcomes["a"])) == ([99], Cancelled)


def test_thousands_of_parts_may_come_from_the_cache():
    model = Doubler(cached=True)
    model.serve(lambda: model.ask("a", [7] * 3000))
    assert (model.ran, model.outcomes) == ([7], {"a": [14] * 3000})
