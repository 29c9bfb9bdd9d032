"""The queue of requests whose texts or pictures are yet to become tensors."""

import asyncio
import threading
import time

from opweave import InputError
from opweave_server.scheduling.cost import Cost
from opweave_server.scheduling.middleware.preparing import Preparing
from opweave_server.scheduling.pipeline import Pipeline
from opweave_server.scheduling.policy import Policy, QueuePolicy
from opweave_server.workers.pool import Workers
from tests.support.asked import SIGNATURE, Asked
from tests.support.thread_runner import batcher_of


def model(workers, events, prepare=dict, **rules):
    def run(inputs, _):
        events.append(("run", inputs["x"].item()))
        return {"y": inputs["x"]}

    def noted(inputs):
        events.append(("prepare", inputs["x"].item()))
        return prepare(inputs)

    policy = Policy(**rules)
    return Pipeline(SIGNATURE, Preparing(batcher_of(run, policy, Cost(), workers), noted, policy, workers), workers)


def serve(*orders):
    async def submit_all():
        for pipeline, request in orders:
            pipeline.submit(request)
        await asyncio.wait_for(asyncio.gather(*(pipeline.drain() for pipeline, _ in orders)), 60)

    asyncio.run(submit_all())


def slowly(inputs):
    time.sleep(0.01)
    return dict(inputs)


def test_the_model_takes_turns_with_dear_work():
    events, requests = [], list(map(Asked, range(100)))
    pipeline = model(Workers(1), events, slowly, most_rows=4)
    serve(*((pipeline, request) for request in requests))
    assert [request.reply for request in requests] == list(range(100))
    assert events.index(("run", 0)) < events.index(("prepare", 10))


def test_requests_that_need_no_work_do_not_hold_up_those_that_do():
    async def submit_all():
        for request in map(Asked, range(50)):
            pipeline.in_flight += 1
            request.decode(SIGNATURE)
            request.decoded = request.arrived
            pipeline.stages[-1].start(request)
        pipeline.submit(Asked(-1))
        await pipeline.drain()

    events = []
    pipeline = model(Workers(1), events, most_rows=4)
    asyncio.run(submit_all())
    assert events.index(("prepare", -1)) < events.index(("run", 5))


def test_a_flood_of_faulty_pictures_starves_no_other_model():
    def refuse(_):
        time.sleep(0.01)
        raise InputError("not a picture")

    events, workers = [], Workers(1)
    flooded, other = model(workers, events, refuse), model(workers, events)
    serve(*((flooded, Asked(number)) for number in range(30)), (other, Asked(-1)))
    assert events.index(("run", -1)) < events.index(("prepare", 20))


def test_priorities_hold_in_it():
    events, requests = [], list(map(Asked, range(10)))
    requests[-1].parameters = {"priority": 1}
    pipeline = model(Workers(1), events, priority_levels=2, default_level=2)
    serve(*((pipeline, request) for request in requests))
    assert events[0] == ("prepare", 9)


def test_a_timeout_fires_in_it():
    class Impatient(Asked):
        def refuse(self, refusal):
            super().refuse(refusal)
            refused.set()

    def stall(inputs):
        assert refused.wait(60)
        return dict(inputs)

    refused, first, second = threading.Event(), Asked(1), Impatient(2)
    second.parameters = {"timeout": 10_000}
    pipeline = model(Workers(1), [], stall, default_queue=QueuePolicy(timeout=600))
    serve((pipeline, first), (pipeline, second))
    assert [first.reply, second.reply] == [1, "Request timeout expired"]
